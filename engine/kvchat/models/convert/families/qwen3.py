"""Qwen3: Qwen2's layers without its biases, and with a norm on each query and key head."""

from dataclasses import replace

from kvchat.models.convert.architecture import Architecture
from kvchat.models.convert.config import Config
from kvchat.models.convert.families import llama, qwen2

DEFAULTS = qwen2.DEFAULTS | {"head_dim": 128}


def describe(config: Config) -> Architecture:
    decoder = llama.decoder(config, qwen2.layers(config))
    return replace(decoder, tensors={**decoder.tensors, **llama.HEAD_NORMS})

"""Refuses a checkpoint from its config alone, so that nobody downloads what can't run."""

from typing import Any

from kvchat.core.errors import SetupError
from kvchat.models.convert import builder, families
from kvchat.models.convert.config import UnsupportedError

_WRITES_TEXT = ("ForCausalLM", "ForConditionalGeneration", "LMHeadModel")
_BUILDER_READS = ("awq", "gptq", "mxfp4", "olive", "quark")


def check_kind(config: dict[str, Any], name: str) -> None:
    classes = config.get("architectures") or []
    writes_text = not classes or any(one.endswith(_WRITES_TEXT) for one in classes)
    if not writes_text or config.get("is_encoder_decoder"):
        raise SetupError(
            f"{name} is a {next(iter(classes), 'model')}, which can't chat: it may embed, classify "
            "or translate text. Choose a chat model, such as one from: kvchat models"
        )


def check_convertible(config: dict[str, Any], name: str) -> None:
    """For the CPU, with what is installed."""
    try:
        families.describe(config)
    except UnsupportedError as feature:
        quantised = config.get("quantization_config")
        if quantised and quantised.get("quant_method") not in _BUILDER_READS:
            raise SetupError(
                f"{name} is already quantised, in a way that kvchat can't read. Name the "
                "model that it was made from, and choose a --precision."
            ) from None
        builder.check_installed(f"This model has {feature}")

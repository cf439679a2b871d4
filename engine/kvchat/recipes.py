"""Lemonade's `from_pretrained`, on kvchat's engine: each call reuses the KV of earlier ones."""

from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import numpy as np

from kvchat.core.errors import InputError
from kvchat.core.events import Event, Reply, Text, final_reply
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.engine import Engine
from kvchat.prompt.jinja import JinjaTemplate

# One unpadded sequence needs neither, but code written for transformers passes them.
_NEEDLESS = ("attention_mask", "pad_token_id")


def from_pretrained(
    checkpoint: str | Path, recipe: str = "hf-cpu", **options: Any
) -> tuple["Model", "Tokenizer"]:
    """Other keywords are those of Engine."""
    engine = Engine(checkpoint, recipe=recipe, **options)
    return Model(engine), Tokenizer(engine)


class Encoding(dict[str, Any]):
    """Read it as `.input_ids`, or spread it with `**`."""

    @property
    def input_ids(self) -> Any:
        return self["input_ids"]


class Tokenizer:
    def __init__(self, engine: Engine) -> None:
        self._vocabulary = engine.template.vocabulary
        self._jinja = JinjaTemplate(engine.runtime.profile.folder)
        self._tensors = engine.options.uses_transformers
        self._today = date.today()
        self.chat_template = self._jinja.source or None
        self.eos_token = self._jinja.special_tokens.get("eos_token")
        self.eos_token_id = self._vocabulary.controls.get(self.eos_token or "")

    def __call__(
        self, text: str, return_tensors: str | None = None, add_special_tokens: bool = True
    ) -> Encoding:
        """As in Lemonade, "pt" is a batch of one under hf recipes, and a flat array under oga."""
        ids = self.encode(text, add_special_tokens)
        if return_tensors == "pt" and self._tensors:
            import torch

            return Encoding(input_ids=torch.tensor([ids]))
        return Encoding(input_ids=np.array(ids, np.int32) if return_tensors else ids)

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        bos = self._jinja.special_tokens.get("bos_token")
        has_bos = bool(bos and text.startswith(bos))  # Templates write their own.
        return self._vocabulary.encode(text, add_bos=add_special_tokens and not has_bos)

    def decode(self, ids: Any, skip_special_tokens: bool = False) -> str:
        tokens = _flat(ids)
        if skip_special_tokens:
            tokens = [token for token in tokens if not self._vocabulary.is_special(token)]
        text = self._vocabulary.decode(tokens)
        return text.removeprefix(" ") if self._vocabulary.prefixes_space else text

    def apply_chat_template(
        self,
        conversation: Sequence[Mapping[str, Any]],
        *,
        tokenize: bool = True,
        add_generation_prompt: bool = False,
        return_tensors: str | None = None,
        return_dict: bool = False,
        **variables: Any,
    ) -> Any:
        """A control token spelled out in a message stays text, also if the result is text."""
        messages = [
            {**message, "content": self._vocabulary.escape(message["content"])}
            if isinstance(message.get("content"), str)
            else message
            for message in conversation
        ]
        text = self._jinja.render(
            self._today, messages=messages, add_generation_prompt=add_generation_prompt, **variables
        )
        if not tokenize:
            return text
        encoding = self(text, return_tensors, add_special_tokens=False)
        return encoding if return_dict else encoding.input_ids


class Streamer:
    """The text of one reply, to be read while another thread runs `generate`."""

    def __init__(self, tokenizer: Tokenizer | None = None, timeout: float | None = None) -> None:
        """Takes a tokenizer only because the streamers that it stands in for do."""
        self._pieces: SimpleQueue[str | None] = SimpleQueue()
        self._timeout = timeout

    def add_text(self, text: str) -> None:
        self._pieces.put(text)

    def done(self) -> None:
        self._pieces.put(None)

    def __iter__(self) -> Iterator[str]:
        return self

    def __next__(self) -> str:
        if (piece := self._pieces.get(timeout=self._timeout)) is None:
            raise StopIteration
        return piece


class Model:
    """After `generate`, the attributes describe that call. Times are in seconds."""

    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.prompt_tokens: int | None = None
        self.reused_tokens: int | None = None
        self.response_tokens: int | None = None
        self.time_to_first_token: float | None = None
        self.tokens_per_second: float | None = None

    def generate(
        self,
        input_ids: Any,
        max_new_tokens: int = 512,
        min_new_tokens: int = 0,
        do_sample: bool | None = None,
        top_k: int | None = None,
        top_p: float | None = None,
        temperature: float | None = None,
        repeat_penalty: float | None = None,
        streamer: Any = None,
        random_seed: int | None = None,
        **changes: Any,
    ) -> list[list[int]]:
        """A list of one sequence, prompt included. Other keywords are kvchat's settings."""
        try:
            given = {
                "max_tokens": max_new_tokens,
                "min_tokens": min_new_tokens or 0,
                "temperature": self.engine.runtime.profile.temperature(do_sample, temperature),
                "top_k": top_k,
                "top_p": top_p,
                "repetition_penalty": repeat_penalty,
                "seed": random_seed,
            }
            given |= {name: value for name, value in changes.items() if name not in _NEEDLESS}
            prompt = _flat(input_ids)
            reply = self._stream(
                Request(raw=tuple(prompt), settings=Settings.merged(given)), streamer
            )
        finally:
            _send(streamer, None)  # Also after a failure, or its reader would wait for ever.
        return [prompt + list(reply.completion_ids or ())]

    def _stream(self, request: Request, streamer: Any) -> Reply:
        def show(event: Event) -> None:
            if isinstance(event, Text):
                _send(streamer, event.text)

        reply = final_reply(self.engine.generate(request), show)
        self.prompt_tokens, self.reused_tokens = reply.prompt_tokens, reply.reused_tokens
        self.response_tokens = reply.completion_tokens
        self.time_to_first_token = reply.ttft_ms / 1000
        self.tokens_per_second = reply.tokens_per_second
        return reply


def _send(streamer: Any, text: str | None) -> None:
    """To one of transformers' streamers, or to one like Lemonade's. None ends the stream."""
    if hasattr(streamer, "on_finalized_text"):
        streamer.on_finalized_text(text or "", stream_end=text is None)
    elif streamer is not None:
        streamer.done() if text is None else streamer.add_text(text)


def _flat(ids: Any) -> list[int]:
    """One sequence of ids, from a list, an array or a tensor, with or without a batch axis."""
    values = ids.tolist() if hasattr(ids, "tolist") else ids
    values = list(values) if isinstance(values, list | tuple) else [values]
    if len(values) == 1 and isinstance(values[0], list):
        values = values[0]
    if not all(isinstance(token, int | np.integer) and token >= 0 for token in values):
        raise InputError("Give the token ids of one sequence, such as tokenizer(text).input_ids.")
    return list(map(int, values))

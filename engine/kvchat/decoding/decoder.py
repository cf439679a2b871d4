"""Writes a reply one token at a time, and turns its tokens into whole characters."""

import codecs
import threading
from collections.abc import Collection
from dataclasses import dataclass
from time import perf_counter

import numpy as np

from kvchat.core.errors import TurnError
from kvchat.core.events import Finish
from kvchat.decoding.grammar.matcher import Matcher, Matchers
from kvchat.decoding.sampling import Sampler
from kvchat.decoding.stepper import Stepper
from kvchat.prompt.template import Template
from kvchat.runtime.base import Logits


@dataclass(frozen=True)
class TextModel:
    """What decoding needs to know of a model, whatever the request."""

    template: Template
    matchers: Matchers
    stop_tokens: frozenset[int]
    device: str


class Ended(Exception):  # noqa: N818  (it is how a reply ends, not an error)
    def __init__(self, finish: Finish) -> None:
        self.finish = finish


class Decoder:
    def __init__(
        self,
        model: TextModel,
        stepper: Stepper,
        sampler: Sampler,
        cancel: threading.Event,
        *,
        least: int,
        most: int,
    ) -> None:
        self.sampler = sampler
        self.cancel = cancel
        self.first_token_at: float | None = None
        self._model = model
        self._vocabulary = model.template.vocabulary
        self._stepper = stepper
        self._start = len(stepper.tokens)
        self._least, self._most = least, most
        self._utf8 = codecs.getincrementaldecoder("utf-8")(errors="replace")

    @property
    def written(self) -> list[int]:
        return self.since(0)

    @property
    def can_draft(self) -> bool:
        return self._stepper.abilities.drafts

    @property
    def count(self) -> int:
        return len(self._stepper.tokens) - self._start

    @property
    def left(self) -> int:
        return self._most - self.count

    def since(self, count: int) -> list[int]:
        return self._stepper.tokens[self._start + count :]

    async def sample(self, banned: Collection[int] = ()) -> int:
        """The model's next token, not yet written. Asking again gives the same, at no cost."""
        logits = await self.logits()
        if self.count < self._least:
            banned = [*banned, *self._model.stop_tokens]
        if banned:
            logits = logits.copy()
            logits[[token for token in banned if token < len(logits)]] = -np.inf
        return self.pick(logits, self.sampler)

    def pick(self, logits: Logits, sampler: Sampler, *, again: bool = False) -> int:
        return sampler.pick(logits, self._stepper.tokens, again=again)

    async def logits(self, matcher: Matcher | None = None) -> Logits:
        """What follows the reply so far. A draft keeps to the `matcher`."""
        self._check_room()
        logits = await self._stepper.logits(matcher)
        self.first_token_at = self.first_token_at or perf_counter()
        if not np.isfinite(logits.max()):
            self._stepper.discard()
            raise TurnError(
                f"The {self._model.device} provider gave NaN or infinite logits at step "
                f"{self.count + 1}. Check this model on this device with: kvchat doctor"
            )
        return logits

    async def run_prompt(self) -> None:
        """Where a grammar forced every token, no pass has run yet."""
        if not self._stepper.passes:
            await self._stepper.logits()

    def push(self, token: int) -> None:
        """Add a token. Raises Ended if there is no room for it."""
        self._check_room()
        self._stepper.push(token)

    def write(self, token: int) -> str:
        """Add a token of free text, and return the characters that it completes. Raises Ended."""
        self.push(token)
        if token in self._model.stop_tokens:
            raise Ended("stop")
        return self._utf8.decode(self._vocabulary.bytes_of(token))

    def write_markup(self, markup: str) -> None:
        for token in self._vocabulary.encode_continuation(markup) if markup else ():
            self.write(token)

    def back_to(self, count: int) -> None:
        self._stepper.back_to(self._start + count)
        self._utf8.reset()

    def _check_room(self) -> None:
        if self.cancel.is_set():
            raise Ended("cancelled")
        if self.left <= 0:
            raise Ended("length")

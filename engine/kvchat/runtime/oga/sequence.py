"""Drives an OGA Generator by the few moves that are safe. Each trap avoided here is silent."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvchat.core.errors import InputError, TurnError
from kvchat.models.profile import Profile
from kvchat.runtime.base import Abilities, Adapter, Feed, Logits, Sequence
from kvchat.runtime.oga.feature_table import FeatureTable
from kvchat.runtime.vision import with_placeholders

_NO_MEMORY = re.compile("bad.alloc|(could not|failed to|cannot) allocate", re.IGNORECASE)


class OgaSequence(Sequence):
    def __init__(
        self,
        new_generator: Callable[[int, Adapter | None], Any],
        profile: Profile,
        abilities: Abilities,
        window: int,
        table: FeatureTable | None = None,
    ) -> None:
        super().__init__(abilities, window)
        self._new_generator = new_generator
        self._profile = profile
        self._table = table
        self._generator: Any = None
        self._held = 0  # Tokens in the generator, of which `self.tokens` is a prefix.

    def close(self) -> None:
        super().close()
        self._generator, self._held = None, 0

    def reserve(self, length: int) -> None:
        spent = self._held and not self.tokens and not self.abilities.rewind
        if self._generator is None or spent:
            with self._reported():
                self.close()  # Freed before its successor is made.
                self._generator = self._new_generator(self.window, self.adapter)

    def _run(self, feed: Feed) -> Logits:
        tokens = feed.tokens
        self.reserve(len(self.tokens) + len(tokens))
        with self._reported():
            if self.abilities.append or not self.tokens:
                self._append(tokens, at=len(self.tokens))
            else:
                self._step_through(tokens)
            logits: Logits = self._generator.get_logits()[0]
            return logits

    def _append(self, tokens: list[int], *, at: int) -> None:
        tokens = ids_to_feed(tokens, self._profile, self._table)
        # Rewinding twice in a row, or reading logits after a rewind, corrupts the cache.
        if at < self._held:
            self._generator.rewind_to(at)
        self._generator.append_tokens(np.array(tokens, np.int32))
        self._held = at + len(tokens)

    def _step_through(self, tokens: list[int]) -> None:
        if all(force_step(self._generator, [token]) for token in tokens):
            self._held += len(tokens)
            return
        self._generator, self._held = None, 0
        self._generator = self._new_generator(self.window, self.adapter)
        self._append(self.tokens + tokens, at=0)

    @contextmanager
    def _reported(self) -> Iterator[None]:
        try:
            with reported():
                yield
        except BaseException:
            self.close()
            raise


def ids_to_feed(tokens: list[int], profile: Profile, table: FeatureTable | None) -> list[int]:
    # OGA takes any id, and reads outside its tables for a bad one.
    words = with_placeholders(tokens) if table else tokens
    if min(words) < 0 or max(words) >= profile.vocabulary:
        raise InputError("The prompt has a token that this model's vocabulary lacks.")
    return table.stage(tokens) if table else tokens


def force_step(generator: Any, tokens: list[int]) -> bool:
    """Where a second append is refused, leave OGA's own search one choice for each row.

    False if it didn't go along: it never stores EOS, and at Phi-3's RoPE switch it recomputes
    the logits and picks for itself.
    """
    forced = np.full_like(generator.get_logits(), -np.inf)
    forced[range(len(tokens)), 0, tokens] = 0
    generator.set_logits(forced)
    generator.generate_next_token()
    return not generator.is_done() and generator.get_next_tokens().tolist() == tokens


def lacks_memory(error: Exception) -> bool:
    """OGA has one type of error, so only its words tell."""
    return isinstance(error, MemoryError) or bool(_NO_MEMORY.search(str(error)))


@contextmanager
def reported() -> Iterator[None]:
    try:
        yield
    except MemoryError as error:
        raise TurnError(f"Too little memory: {error}. Set a smaller window.") from None
    except RuntimeError as error:
        if lacks_memory(error):  # OGA's own advice names settings that kvchat doesn't have.
            advice = "Shorten it, set a smaller window, or close other programs"
            raise TurnError(f"Too little memory for this conversation. {advice}.") from None
        raise TurnError(f"OGA failed: {error}") from None

"""Drives an OGA Generator by the few moves that are safe. Each trap avoided here is silent."""

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from kvchat.core.errors import InputError, TurnError
from kvchat.models import control_names as names
from kvchat.models.profile import Profile
from kvchat.runtime.base import KV, Abilities, Adapter, Logits, Sequence
from kvchat.runtime.oga.feature_table import FeatureTable
from kvchat.runtime.vision import with_placeholders

_STAGED_TOKENS = 64
_CAPACITY_STEP = 512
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

    def _run(self, tokens: list[int], rows: int) -> Logits:
        self.reserve(len(self.tokens) + len(tokens))
        with self._reported():
            if self.abilities.append or not self.tokens:
                self._append(tokens, at=len(self.tokens))
            else:
                self._step_through(tokens)
            logits: Logits = self._generator.get_logits()[0]
            return logits

    def _append(self, tokens: list[int], *, at: int) -> None:
        # OGA takes any id, and reads outside its tables for a bad one.
        words = with_placeholders(tokens) if self._table else tokens
        if min(words) < 0 or max(words) >= self._profile.vocabulary:
            raise InputError("The prompt has a token that this model's vocabulary lacks.")
        if self._table:
            tokens = self._table.stage(tokens)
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


class ControlledSequence(OgaSequence):
    """A sequence on a graph with kvchat's controls.

    OGA allocates and zeroes KV for a generator's whole length. Since this one's KV can be
    moved, it starts small and moves to a larger generator as it grows.
    """

    _capacity = 0

    def close(self) -> None:
        super().close()
        self._capacity = 0

    def reserve(self, length: int) -> None:
        if min(length, self.window) <= self._capacity:
            return
        wanted = max(length + length // 5, self._capacity + self._capacity // 2)
        capacity = wanted + -wanted % _CAPACITY_STEP
        with self._reported():
            tokens = list(self.tokens)
            starts = range(0, len(tokens), _STAGED_TOKENS)
            saved = [self.read(start, min(start + _STAGED_TOKENS, len(tokens))) for start in starts]
            self.close()
            self._open(min(capacity, self.window))
            for start in starts:
                self.write(tokens[start : start + _STAGED_TOKENS], saved.pop(0))

    def read(self, start: int, stop: int) -> KV:
        # Only an append makes the graph run, so the last token goes in again, and moves nothing.
        with self._reported():
            self._copy(1, at=len(self.tokens) - 1, write=(0, 0), read=(start, stop))
            kv: KV = self._generator.get_output(names.KV_OUT)
            return kv

    def write(self, tokens: list[int], kv: KV) -> None:
        self.reserve(len(self.tokens) + len(tokens))
        with self._reported():
            for done in range(0, len(tokens), _STAGED_TOKENS):
                piece, at = tokens[done : done + _STAGED_TOKENS], len(self.tokens)
                self._inputs[names.KV_IN][:, :, : len(piece)] = kv[:, :, done : done + len(piece)]
                self._copy(len(piece), at=at, write=(at, at + len(piece)), read=(0, 0))
                self.tokens += piece

    def _run(self, tokens: list[int], rows: int) -> Logits:
        self.reserve(len(self.tokens) + len(tokens))
        with self._reported():
            self._inputs[names.COPY][0], self._inputs[names.TAIL][0] = False, rows
            self._append(tokens, at=len(self.tokens))
            logits: Logits = self._generator.get_output(names.TAIL_LOGITS)[0]
            return logits

    def _copy(self, count: int, *, at: int, write: tuple[int, int], read: tuple[int, int]) -> None:
        inputs = self._inputs
        inputs[names.COPY][0] = True
        inputs[names.WRITE_SPAN][:], inputs[names.READ_SPAN][:] = write, read
        self._append([0] * count, at=at)  # A copy reads no ids, so no image is encoded for it.

    def _open(self, capacity: int) -> None:
        self._inputs = control_inputs(self._profile, _STAGED_TOKENS)
        self._generator, self._capacity = self._new_generator(capacity, self.adapter), capacity
        for name, array in self._inputs.items():
            self._generator.set_model_input(name, array)


def control_inputs(profile: Profile, staged: int) -> dict[str, Any]:
    """OGA keeps pointers into these arrays, so writing to them steers each pass."""
    staging = (2 * profile.layers, profile.kv_heads, staged, profile.head_size)
    return {
        names.TAIL: np.ones(1, np.int64),
        names.COPY: np.zeros(1, np.bool_),
        names.WRITE_SPAN: np.zeros(2, np.int64),
        names.READ_SPAN: np.zeros(2, np.int64),
        names.KV_IN: np.zeros(staging, np.float32),
    }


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

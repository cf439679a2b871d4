"""What the cache and the decoder may ask of any runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvchat.models.profile import Profile
from kvchat.runtime.vision import Vision

T = TypeVar("T")
Logits = NDArray[np.float32]
KV = NDArray[np.float32]
"""[2 * layers, heads, positions, head size]: each layer's keys, then its values."""
Batch = Callable[[list[list[int]]], Logits]
"""Takes a prompt for each row, then a token for each, and returns the logits that follow."""


@dataclass(frozen=True)
class Abilities:
    append: bool = True
    """A sequence can be given a second run of several tokens."""
    rewind: bool = True
    drafts: bool = False
    """One pass can return logits for several positions, and the unwanted ones can be undone."""
    snapshots: bool = False
    exact: bool = False
    """Passes of two or more tokens give the same bits however the tokens are divided."""
    late_images: bool = True
    """An image can be appended, or cut off, after a sequence's first pass."""
    chunk_limit: int | None = None
    rope_switch: int | None = None

    def without(self, names: Collection[str]) -> "Abilities":
        """What is left when some are missing. Drafts and snapshots need appends and rewinds."""
        if not names:
            return self
        append = self.append and "append" not in names
        rewind = self.rewind and append and "rewind" not in names
        return replace(
            self, append=append, rewind=rewind, drafts=False, snapshots=False, exact=False
        )


@dataclass(frozen=True)
class Adapter:
    """A LoRA file. Two are equal only if they hold the same weights."""

    path: Path
    checksum: str


@dataclass(frozen=True)
class Pass:
    start: int
    tokens: tuple[int, ...]
    rows: int
    checksum: int


class Sequence(ABC):
    """Tokens whose keys and values are on the device."""

    def __init__(self, abilities: Abilities, window: int) -> None:
        self.abilities = abilities
        self.window = window
        self.adapter: Adapter | None = None
        self.tokens: list[int] = []
        self.passes: list[Pass] = []
        """How the tokens came to be here, kept where the KV itself can't be read back."""
        self.last_pass_seconds = 0.0
        self._peak = 0

    def keepable(self, count: int, goal: int) -> int:
        """How many of the first `count` tokens can stay, if the sequence is to reach `goal`."""
        switch = self.abilities.rope_switch
        crosses = switch is not None and (self._peak > switch) != (goal > switch)
        cuts = count < len(self.tokens)
        return 0 if crosses or (cuts and not self.abilities.rewind) else count

    def pass_end(self, tokens: list[int], wanted: int) -> int:
        """Where the next pass over these tokens can end: at `wanted`, or else after it."""
        return wanted

    def truncate(self, count: int) -> None:
        """Keep a prefix that `keepable` allows. This is free until the next pass."""
        del self.tokens[count:]
        while self.passes and self.passes[-1].start >= count:
            self.passes.pop()
        self._peak = self._peak if count else 0

    def adapt(self, adapter: Adapter | None) -> None:
        """Go on with this adapter. What was computed with another is lost."""
        if adapter != self.adapter:
            self.close()
            self.adapter = adapter

    def feed(self, tokens: list[int], rows: int = 1) -> Logits:
        """Run one pass, and return the logits that follow each of its last `rows` tokens."""
        start, began = len(self.tokens), perf_counter()
        try:
            logits = self._run(tokens, rows)
        except BaseException:
            self.close()  # There is no telling how far the device got.
            raise
        self.last_pass_seconds = perf_counter() - began
        self.tokens += tokens
        self._peak = max(self._peak, len(self.tokens))
        if not self.abilities.snapshots:
            self.passes.append(Pass(start, tuple(tokens), rows, xxh3_64_intdigest(logits.data)))
        return logits

    def reserve(self, length: int) -> None:  # noqa: B027
        """Say that the sequence will soon be this long."""

    def read(self, start: int, stop: int) -> KV:
        """A copy of the keys and values at these positions. Needs `abilities.snapshots`."""
        raise NotImplementedError

    def write(self, tokens: list[int], kv: KV) -> None:
        """Append tokens whose keys and values are known. Needs `abilities.snapshots`."""
        raise NotImplementedError

    def close(self) -> None:
        """Free the device's memory. The sequence is empty afterwards, and can be used again."""
        self.truncate(0)

    @abstractmethod
    def _run(self, tokens: list[int], rows: int) -> Logits:
        """Append after `self.tokens`, first discarding whatever the device holds beyond them."""


@dataclass(frozen=True)
class Feed:
    """One sequence's part of a pass. A coroutine awaits it, and gets the logits."""

    sequence: Sequence
    tokens: list[int]
    rows: int = 1
    """For how many of the last tokens the logits are wanted."""

    def __await__(self) -> Generator["Feed", Logits, Logits]:
        return (yield self)


def run_alone(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, giving each of its feeds a pass of its own."""
    try:
        feed = work.send(None)
        while True:
            feed = work.send(feed.sequence.feed(feed.tokens, feed.rows))
    except StopIteration as end:
        result: T = end.value
        return result


class Runtime(ABC):
    profile: Profile
    abilities: Abilities
    device: str
    identity: str
    """Equal for two runtimes only if each can use the other's keys and values."""

    vision: Vision | None
    """None for a model that reads only text."""

    @abstractmethod
    def open(self, window: int) -> Sequence: ...

    def run(self, feeds: list[Feed]) -> list[Logits | Exception]:
        """The logits for each feed, or its failure, which the other feeds don't share."""
        outcomes: list[Logits | Exception] = []
        for feed in feeds:
            try:
                outcomes.append(feed.sequence.feed(feed.tokens, feed.rows))
            except Exception as error:
                outcomes.append(error)
        return outcomes

    @abstractmethod
    def open_batch(self, size: int, window: int, adapter: Adapter | None) -> Batch:
        """Several sequences in step. Only benchmarks use this."""

    @abstractmethod
    def adapter(self, name: str) -> Adapter:
        """Raises InputError if the model has none of that name."""

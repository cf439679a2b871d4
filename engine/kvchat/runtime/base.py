"""What the cache and the decoder may ask of any runtime."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Coroutine, Generator
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, TypeVar

import numpy as np
import psutil
from numpy.typing import NDArray
from xxhash import xxh3_64_intdigest

from kvchat.models.profile import Profile
from kvchat.runtime.vision import Vision

T = TypeVar("T")
Logits = NDArray[np.float32]
KV = NDArray[np.floating[Any]]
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
    """Exact feeds give the same bits however the tokens are divided, whatever runs beside them."""
    batches: bool = False
    """Feeds share a pass, and so read the weights once."""
    late_images: bool = True
    """An image can be appended, or cut off, after a sequence's first pass."""
    chunk_limit: int | None = None
    rope_switch: int | None = None

    def is_long(self, length: int) -> bool:
        """Whether long RoPE encodes a sequence of this length in its second way."""
        return self.rope_switch is not None and length > self.rope_switch

    def without(self, names: Collection[str]) -> "Abilities":
        """What is left when some are missing. Drafts and snapshots need appends and rewinds."""
        if not names:
            return self
        append = self.append and "append" not in names
        rewind = self.rewind and append and "rewind" not in names
        lost = {"drafts": False, "snapshots": False, "exact": False, "batches": False}
        return replace(self, append=append, rewind=rewind, **lost)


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
        self.last_pass_feeds = 1
        """How many sequences shared it."""
        self.is_long = False
        """Which side of long RoPE's switch the tokens are encoded for."""

    def keepable(self, count: int, goal: int) -> int:
        """How many of the first `count` tokens can stay, if the sequence is to reach `goal`."""
        crosses = self.is_long != self.abilities.is_long(goal)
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

    def adapt(self, adapter: Adapter | None) -> None:
        """Begin a request, with this adapter. What was computed with another is lost."""
        if adapter != self.adapter:
            self.close()
            self.adapter = adapter

    def feed(self, tokens: list[int], rows: int = 1, *, exact: bool = False) -> Logits:
        """Run one pass, and return the logits that follow each of its last `rows` tokens."""
        feed, began = Feed(self, tokens, rows, exact), perf_counter()
        try:
            logits = self._run(feed)
        except BaseException:
            self.close()  # There is no telling how far the device got.
            raise
        self.record(feed, logits, perf_counter() - began, 1)
        return logits

    def record(self, feed: "Feed", logits: Logits, seconds: float, feeds: int) -> None:
        """A feed has run, in a pass of this many."""
        if not self.abilities.snapshots:
            checksum = xxh3_64_intdigest(logits.data)
            self.passes.append(Pass(len(self.tokens), tuple(feed.tokens), feed.rows, checksum))
        self.tokens += feed.tokens
        self.last_pass_seconds, self.last_pass_feeds = seconds, feeds

    def reserve(self, length: int) -> None:  # noqa: B027
        """Say that the sequence will soon be this long."""

    def allocate(self, length: int) -> None:
        """Take the memory for that length now, so that no pass is timed with it."""
        self.reserve(length)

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
    def _run(self, feed: "Feed") -> Logits:
        """Append after `self.tokens`, first discarding whatever the device holds beyond them."""


@dataclass(frozen=True)
class Feed:
    """One sequence's part of a pass. A coroutine awaits it, and gets the logits."""

    sequence: Sequence
    tokens: list[int]
    rows: int = 1
    """For how many of the last tokens the logits are wanted."""
    exact: bool = False
    is_prefill: bool = False
    """Whether the tokens are a prompt's, so that no stream is waiting for them."""

    def __await__(self) -> Generator["Feed", Logits, Logits]:
        return (yield self)

    def run_alone(self) -> Logits:
        return self.sequence.feed(self.tokens, self.rows, exact=self.exact)

    def outcome_alone(self) -> Logits | Exception:
        try:
            return self.run_alone()
        except Exception as error:
            return error


def run_alone(work: Coroutine[Any, Any, T]) -> T:
    """Run a coroutine to its end, giving each of its feeds a pass of its own."""
    try:
        feed = work.send(None)
        while True:
            feed = work.send(feed.run_alone())
    except StopIteration as end:
        result: T = end.value
        return result


def live_budget() -> int:
    """The bytes that the KV of live sequences may take."""
    return int(psutil.virtual_memory().total) // 4


class Runtime(ABC):
    profile: Profile
    abilities: Abilities
    device: str
    identity: str
    """Equal for two runtimes only if each can use the other's keys and values."""

    vision: Vision | None
    """None for a model that reads only text."""

    @abstractmethod
    def open(self, window: int) -> Sequence:
        """The sequence works for as long as the runtime is kept."""

    def run(self, feeds: list[Feed]) -> list[Logits | Exception]:
        """The logits for each feed, or its failure, which the other feeds don't share."""
        return [feed.outcome_alone() for feed in feeds]

    def has_room(self, length: int = 0, adapter: Adapter | None = None) -> bool:
        """Whether what the sequences have reserved fits in memory, and one more of this length.

        Where feeds don't share a pass, so few run at once that their whole windows fit.
        """
        return True

    def trim(self) -> None:  # noqa: B027
        """Give back memory that only a crowd of requests needed."""

    @abstractmethod
    def open_batch(self, size: int, window: int, adapter: Adapter | None) -> Batch:
        """Several sequences in step. Only benchmarks use this."""

    @abstractmethod
    def adapter(self, name: str) -> Adapter:
        """Raises InputError if the model has none of that name."""

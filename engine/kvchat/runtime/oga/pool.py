"""Gives each sequence a slot, in generators that grow and shrink with what they hold.

OGA allocates and zeroes a generator's KV at once, and all its slots have one capacity. So to grow,
its sequences are parked in arrays, and move into a larger one. Sequences share a generator, and
so a pass, only if their lengths are of one class: up to 2,048 tokens, up to 8,192, and so on.
A long one thus never makes many short ones take its capacity.
"""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator
from contextlib import suppress
from itertools import islice
from time import perf_counter
from weakref import WeakSet, WeakValueDictionary

import psutil

from kvchat.models.profile import Profile
from kvchat.runtime.base import KV, Abilities, Adapter, Feed, Logits, Sequence, live_budget
from kvchat.runtime.oga.feature_table import FeatureTable
from kvchat.runtime.oga.packing import Part, reach
from kvchat.runtime.oga.sequence import ids_to_feed, reported
from kvchat.runtime.oga.slots import STAGED_TOKENS, Slots

NewSlots = Callable[[int, int, Adapter | None], Slots]
"""Takes their number, their capacity and their adapter."""

_CAPACITY_STEP = 512
_SHORTEST_CLASS = 2048
_PATIENCE = 64  # Passes with most of its slots empty, until a generator shrinks.


class PooledSequence(Sequence):
    def __init__(self, pool: "Pool", abilities: Abilities, window: int) -> None:
        super().__init__(abilities, window)
        self.wanted = 0
        """The length that it needs room for."""
        self.slots: Slots | None = None
        self.slot = 0
        self._parked: list[tuple[int, KV]] = []
        """While it has no slot: its KV in pieces, each with its start. Later ones overrule."""
        self._pool = pool

    def reserve(self, length: int) -> None:
        self.wanted = max(self.wanted, min(length, self.window))
        self._pool.sequences.add(self)

    def allocate(self, length: int) -> None:
        with reported():
            self._pool.seat(self, length)

    def adapt(self, adapter: Adapter | None) -> None:
        super().adapt(adapter)
        self.wanted = len(self.tokens)  # What the last request reserved is void.

    def read(self, start: int, stop: int) -> KV:
        with reported():
            return self._pool.seat(self, stop).read(self.slot, start, stop)

    def write(self, tokens: list[int], kv: KV) -> None:
        start = len(self.tokens)
        self.reserve(start + len(tokens))
        if self.slots:
            with reported():
                self._pool.seat(self, start + len(tokens)).write(self.slot, start, kv)
        else:  # Requests that arrive together then all get their slots at once.
            self._parked.append((start, kv))
        self.tokens += tokens

    def close(self) -> None:
        super().close()
        self.slots, self._parked, self.wanted = None, [], 0
        self._pool.sequences.discard(self)

    def park(self) -> None:
        if slots := self.slots:
            self._parked = [
                (start, slots.read(self.slot, start, min(start + STAGED_TOKENS, len(self.tokens))))
                for start in range(0, len(self.tokens), STAGED_TOKENS)
            ]
            self.slots = None

    def move_into(self, slots: Slots, slot: int) -> None:
        """After a failure it is still parked, whole."""
        for start, kv in self._parked:
            slots.write(slot, start, kv[:, :, : max(len(self.tokens) - start, 0)])
        self.slots, self.slot, self._parked = slots, slot, []

    def _run(self, feed: Feed) -> Logits:
        with reported():
            self._pool.seat_for(feed)
            return self._pool.compute([feed])[0]


class Pool:
    def __init__(
        self, new_slots: NewSlots, profile: Profile, table: FeatureTable | None, *, batches: bool
    ) -> None:
        """Unless it `batches`, each sequence has a generator to itself."""
        self.budget = live_budget() // profile.kv_bytes_per_token
        """Tokens of KV in all generators. It holds as long as the caller heeds `has_room`."""
        self.sequences: WeakSet[PooledSequence] = WeakSet()
        """Those that hold or have reserved any tokens."""
        self._generators: WeakValueDictionary[Hashable, Slots] = WeakValueDictionary()
        """One for each class. It is freed when its last sequence leaves."""
        self._new_slots = new_slots
        self._profile = profile
        self._table = table
        self._batches = batches

    @property
    def allocated(self) -> int:
        return sum(slots.count * slots.capacity for slots in self._generators.values())

    def has_room(self, length: int, adapter: Adapter | None) -> bool:
        """See Runtime.has_room."""
        needed = self._needed(length, adapter)
        if needed <= self.allocated:
            return True
        parked = sum(len(sequence.tokens) for sequence in self.sequences)  # during the move
        return needed <= self.budget and needed - self.allocated + parked < self._available()

    def trim(self) -> None:
        for kind, slots in list(self._generators.items()):
            if self._is_underused(slots, kind):
                self._empty(slots)

    def run(self, feeds: list[Feed]) -> list[Logits | Exception]:
        """See Runtime.run. Only for a pool that `batches`."""
        outcomes: dict[Sequence, Logits | Exception] = {}
        for group in self._shared_passes(feeds):
            began = perf_counter()
            # After a failure each runs alone below, so that only the guilty one fails.
            with suppress(Exception):
                for feed, logits in zip(group, self.compute(group), strict=True):
                    feed.sequence.record(feed, logits, perf_counter() - began, len(group))
                    outcomes[feed.sequence] = logits
        for feed in feeds:
            if feed.sequence not in outcomes:
                outcomes[feed.sequence] = feed.outcome_alone()
        return [outcomes[feed.sequence] for feed in feeds]

    def seat_for(self, feed: Feed) -> Slots:
        return self.seat(_pooled(feed), reach([_part(feed)]))

    def compute(self, feeds: list[Feed]) -> list[Logits]:
        """One pass. The feeds have their seats in one generator, and are in the order of those."""
        slots = _pooled(feeds[0]).slots
        assert slots
        parts = list(map(_part, feeds))
        tokens = [token for part in parts for token in part.ids]
        ids = iter(ids_to_feed(tokens, self._profile, self._table))
        underused = self._is_underused(slots, self._class_of(_pooled(feeds[0])))
        slots.underused_passes = slots.underused_passes + 1 if underused else 0
        for index, feed in enumerate(feeds):
            offset = self._profile.context if feed.sequence.is_long else 0
            own = list(islice(ids, len(feed.tokens)))
            parts[index] = parts[index]._replace(ids=own, rope_offset=offset)
        return slots.compute(parts)

    def seat(self, sequence: PooledSequence, length: int) -> Slots:
        """The generator in which a sequence has a slot, with room for this many tokens."""
        sequence.wanted = max(sequence.wanted, len(sequence.tokens), length)
        self.sequences.add(sequence)
        kind = self._class_of(sequence)
        # Alone, it may as well keep the room that a longer chat left.
        may_stay = sequence.slots is self._generators.get(kind) or len(self.sequences) == 1
        if may_stay and sequence.slots and self._serves(sequence.slots, sequence):
            return sequence.slots
        sequence.park()
        slots = self._generators.get(kind)
        if slots and not (self._serves(slots, sequence) and self._free_slots(slots)):
            self._empty(slots)
            slots = None  # Freed before its successor is made.
        if slots is None:
            slots = self._generators[kind] = self._make(kind, sequence.adapter)
        sequence.move_into(slots, min(self._free_slots(slots)))
        return slots

    def _shared_passes(self, feeds: list[Feed]) -> Iterator[list[Feed]]:
        """Groups of feeds that can each be one pass."""
        if len(feeds) < 2:
            return
        for feed in feeds * 2:  # Twice, since making room for one may park another.
            with suppress(Exception):
                self.seat_for(feed)
        seated = [feed for feed in feeds if _pooled(feed).slots]
        groups: list[list[Feed]] = []
        for feed in sorted(seated, key=lambda feed: _pooled(feed).slot):
            group = next((group for group in groups if _can_join(feed, group)), None)
            if group is None:
                groups.append([feed])
            else:
                group.append(feed)
        yield from (group for group in groups if len(group) > 1)

    def _make(self, kind: Hashable, adapter: Adapter | None) -> Slots:
        """A generator for all the sequences of a class, with spare slots as memory allows."""
        fellows = self._fellows(kind)
        longest = max(sequence.wanted for sequence in fellows)
        window = max(sequence.window for sequence in fellows)
        capacity = max(min(_capacity(longest), window), longest)
        count, needed = len(fellows), self._needed()
        # Each class may have an equal part of what is left.
        left = min(self.budget - needed, self._available() // 2 - count * capacity)
        classes = len(set(map(self._class_of, self.sequences)))
        count = min(2 ** (count - 1).bit_length(), count + max(left, 0) // classes // capacity)
        if needed <= self.budget < self.allocated + count * capacity:
            for sequence in self.sequences:  # The other generators are larger than they need be.
                sequence.park()
        return self._new_slots(count, capacity, adapter)

    def _needed(self, length: int = 0, adapter: Adapter | None = None) -> int:
        """The least tokens of KV that hold every sequence, and perhaps one more of this length."""
        lengths = defaultdict(list)
        for sequence in self.sequences:
            lengths[self._class_of(sequence)].append(sequence.wanted)
        if length:
            lengths[adapter, _size_class(length)].append(length)
        return sum(len(group) * _capacity(max(group)) for group in lengths.values())

    def _available(self) -> int:
        """For how many more tokens the machine has memory."""
        return int(psutil.virtual_memory().available) // self._profile.kv_bytes_per_token

    def _class_of(self, sequence: PooledSequence) -> Hashable:
        if self._batches:
            return sequence.adapter, _size_class(sequence.wanted)
        return sequence.adapter, id(sequence)

    def _fellows(self, kind: Hashable) -> list[PooledSequence]:
        return [sequence for sequence in self.sequences if self._class_of(sequence) == kind]

    def _serves(self, slots: Slots, sequence: PooledSequence) -> bool:
        return slots.capacity >= sequence.wanted and slots.underused_passes < _PATIENCE

    def _is_underused(self, slots: Slots, kind: Hashable) -> bool:
        needed = len(self._fellows(kind))
        return slots.count > 1 and (needed <= 1 or 4 * needed <= slots.count)

    def _free_slots(self, slots: Slots) -> set[int]:
        taken = {sequence.slot for sequence in self.sequences if sequence.slots is slots}
        return set(range(slots.count)) - taken

    def _empty(self, slots: Slots) -> None:
        for sequence in self.sequences:
            if sequence.slots is slots:
                sequence.park()


def _pooled(feed: Feed) -> PooledSequence:
    assert isinstance(feed.sequence, PooledSequence)
    return feed.sequence


def _part(feed: Feed) -> Part:
    return Part(_pooled(feed).slot, len(feed.sequence.tokens), feed.tokens, feed.rows, feed.exact)


def _can_join(feed: Feed, group: list[Feed]) -> bool:
    slots = _pooled(group[0]).slots
    parts = [_part(member) for member in (*group, feed)]
    return slots is not None and slots is _pooled(feed).slots and slots.fit(parts)


def _size_class(length: int) -> int:
    """0 up to 2,048 tokens, 1 up to 8,192, 2 up to 32,768."""
    return (((length - 1) // _SHORTEST_CLASS).bit_length() + 1) // 2


def _capacity(length: int) -> int:
    """With room to grow by a quarter, so that moving costs a constant for each token."""
    roomy = length + length // 4
    return roomy + -roomy % _CAPACITY_STEP

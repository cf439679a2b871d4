"""An OGA Generator on one of kvchat's graphs, whose batch rows are slots for sequences."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from kvchat.models import control_names as names
from kvchat.models.profile import Profile
from kvchat.runtime.base import KV, Logits
from kvchat.runtime.oga.packing import LONGEST_FOLD, Controls, Heads, Part, pack, pack_one, reach

STAGED_TOKENS = 64


class Slots:
    """OGA holds the KV and runs the graph, and knows nothing of what is in either.

    It keeps pointers into the arrays that it is given, so writing to them steers each pass.
    """

    def __init__(
        self, generator: Any, profile: Profile, count: int, capacity: int, *, batched: bool
    ) -> None:
        self.count = count
        self.capacity = capacity
        self.underused_passes = 0
        self._generator = generator
        self._batched = batched
        self._profile = profile
        self._heads = Heads(profile.decoder["num_attention_heads"], profile.kv_heads)
        self._tick = np.zeros((count, 1), np.int32)
        self._has_run = False
        self._inputs = self._allocate(profile)
        for name, array in self._inputs.items():
            generator.set_model_input(name, array)

    def fit(self, parts: list[Part]) -> bool:
        """Whether they can share a pass."""
        return reach(parts) <= self.capacity

    def compute(self, parts: list[Part]) -> list[Logits]:
        """The logits of each part. They are in the order of their slots."""
        controls: Controls
        if self._batched:
            folded = self._inputs[names.FOLDED][0] = self._can_fold(parts)
            paired = self._profile.pairs_rows and any(part.exact for part in parts)
            controls = pack(parts, self.count, self._heads, folded=folded, paired=paired)
        else:
            controls = pack_one(*parts)
        for control, array in controls.items():
            self._inputs[control.name][: array.size] = array.ravel()
            self._inputs[control.shape_name][:] = array.shape
        self._run(copy=False)
        logits = self._generator.get_output(names.LOGITS)[0]
        outcomes, done = [], 0
        for part in parts:
            outcomes.append(logits[done : done + part.rows])
            done += part.rows
        return outcomes

    def read(self, slot: int, start: int, stop: int) -> KV:
        self._copy(slot, write=(0, 0), read=(start, stop))
        kv: KV = self._generator.get_output(names.KV_OUT)
        return kv

    def write(self, slot: int, start: int, kv: KV) -> None:
        for done in range(0, kv.shape[2], STAGED_TOKENS):
            piece = kv[:, :, done : done + STAGED_TOKENS]
            at, length = start + done, piece.shape[2]
            self._inputs[names.KV_IN][:, :, :length] = piece
            self._copy(slot, write=(at, at + length), read=(0, 0))

    def _can_fold(self, parts: list[Part]) -> bool:
        longest = max(len(part.ids) for part in parts)
        has_room = reach(parts, self._heads.group) <= min(self.capacity, self._profile.context)
        return self._profile.folds and longest <= LONGEST_FOLD and has_room

    def _copy(self, slot: int, *, write: tuple[int, int], read: tuple[int, int]) -> None:
        inputs = self._inputs
        inputs[names.SLOT][0] = slot
        inputs[names.WRITE_SPAN][:], inputs[names.READ_SPAN][:] = write, read
        self._run(copy=True)

    def _run(self, *, copy: bool) -> None:
        """Only an append makes the graph run. The rewind before it leaves the KV as it is."""
        self._inputs[names.COPY][0] = copy
        if self._has_run:
            self._generator.rewind_to(0)
        self._has_run = True
        self._generator.append_tokens(self._tick)

    def _allocate(self, profile: Profile) -> dict[str, NDArray[Any]]:
        """Each buffer has room for the largest pass, and takes memory only as far as it is used."""
        heads, steps = self._heads, self.count * self.capacity
        sizes = dict.fromkeys((names.IDS, names.WANTED, names.POSITIONS, names.MASK), steps)
        sizes[names.ROPE_OFFSET] = 1
        if self._batched:
            sizes |= dict.fromkeys((names.STEPS, names.LAST, names.LONGEST), self.count)
            sizes[names.ROPE_ROWS] = steps
            sizes[names.TO_SLOTS] = steps * (heads.queries + 2 * heads.kv)
            sizes[names.FROM_SLOTS] = steps * heads.queries
            sizes[names.BIAS] = steps * LONGEST_FOLD * heads.group
        inputs: dict[str, NDArray[Any]] = {
            names.COPY: np.zeros(1, np.bool_),
            names.FOLDED: np.zeros(1, np.bool_),
            names.SLOT: np.zeros(1, np.int64),
            names.WRITE_SPAN: np.zeros(2, np.int64),
            names.READ_SPAN: np.zeros(2, np.int64),
            names.KV_IN: np.zeros(profile.kv_shape(STAGED_TOKENS), profile.kv_type),
        }
        for control, size in sizes.items():
            inputs[control.name] = np.zeros(size, control.dtype)
            inputs[control.shape_name] = np.zeros(control.rank, np.int64)
        return inputs

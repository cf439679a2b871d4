"""Lays the tokens of several sequences out as the controls of one pass.

Attention takes each sequence's rows as the steps of its slot, padded to the same number. It works
through them in blocks, and a block of a single step takes other kernels, which round differently.
So for exact bits an odd number of steps gets one more, whose result is dropped.

A short pass is folded instead, where several query heads share a KV head. Each of those heads
then becomes a step of its own, so that the keys and values are read once and not once for each.
With three such heads, the tokens a and b are the steps a0 b0 a1 b1 a2 b2. Only the first two put
their KV where it belongs; a bias hides the rest, and the next pass overwrites it.
"""

from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvchat.models import control_names as names
from kvchat.models.control_names import Control

Controls = dict[Control, NDArray[Any]]
LONGEST_FOLD = 16  # tokens. Beyond this the bias costs more than folding saves.
_HIDDEN = np.float32(-65504)  # the lowest number that half precision has


class Part(NamedTuple):
    """One sequence's share of a pass."""

    slot: int
    start: int
    ids: list[int]
    rows: int
    exact: bool
    rope_offset: int = 0
    """Where its side of long RoPE's tables begins."""

    def steps(self, rounds: int = 1) -> int:
        """A folded pass goes through the tokens in several rounds."""
        steps = len(self.ids) * rounds
        return steps + steps % 2 if self.exact else steps


@dataclass(frozen=True)
class Heads:
    queries: int
    kv: int

    @property
    def group(self) -> int:
        return self.queries // self.kv


def reach(parts: list[Part], rounds: int = 1) -> int:
    """The capacity that a pass needs: each slot, idle ones too, has room for the most steps."""
    return max(1, *(part.start for part in parts)) + max(part.steps(rounds) for part in parts)


def pack_one(part: Part) -> Controls:
    """For the controlled graph, where an extra step is an extra row."""
    end, steps = len(part.ids), part.steps()
    wanted = list(range(end - part.rows, end))
    return {
        names.IDS: np.array([part.ids + [0] * (steps - end)]),
        names.WANTED: _evened(wanted, part.exact),
        names.POSITIONS: np.arange(part.start, part.start + steps)[np.newaxis],
        names.ROPE_OFFSET: np.array([part.rope_offset]),
        names.MASK: np.ones((1, part.start + steps), np.int64),
    }


def pack(parts: list[Part], slots: int, heads: Heads, *, folded: bool, paired: bool) -> Controls:
    """For the batched graph. The parts are in the order of their slots.

    If `paired`, the linear layers get an even number of rows.
    """
    counts, steps, starts = [0] * slots, [0] * slots, [0] * slots
    ids: list[int] = []
    wanted: list[int] = []
    row_positions: list[int] = []
    offsets = np.zeros((slots, 1), np.int64)
    for part in parts:
        counts[part.slot], starts[part.slot] = len(part.ids), part.start
        steps[part.slot] = part.steps(heads.group if folded else 1)
        offsets[part.slot] = part.rope_offset
        ids += part.ids
        row_positions += range(part.start, part.start + len(part.ids))
        wanted += range(len(ids) - part.rows, len(ids))
    tokens, to_slots, from_slots = _indices(tuple(counts), max(steps), heads, folded)
    # An idle slot has no steps, but has to claim one position.
    ends = [max(start + count, 1) for start, count in zip(starts, steps, strict=True)]
    positions = np.array(starts)[:, np.newaxis] + tokens
    bias = np.zeros((1, 1, 1, 1), np.float32)
    if folded:
        bias = (np.arange(max(ends)) > positions[:, np.newaxis, :, np.newaxis]) * _HIDDEN
    return {
        names.IDS: _evened(ids, paired)[np.newaxis],
        names.WANTED: _evened(wanted, paired),
        names.POSITIONS: _evened(row_positions, paired)[np.newaxis],
        names.ROPE_ROWS: positions + offsets,
        names.TO_SLOTS: to_slots,
        names.FROM_SLOTS: _evened(from_slots, paired)[np.newaxis],
        names.STEPS: np.array(steps),
        names.LAST: np.array(ends) - 1,
        names.LONGEST: np.array([max(ends)]),
        names.BIAS: bias,
    }


def _evened(rows: list[int] | NDArray[np.int64], wanted: bool) -> NDArray[np.int64]:
    """The rows, with the last one twice if that makes their number even."""
    return np.concatenate([rows, rows[-1:]]) if wanted and len(rows) % 2 else np.asarray(rows)


@lru_cache(32)
def _indices(
    counts: tuple[int, ...], steps: int, heads: Heads, folded: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64], NDArray[np.int64]]:
    """Which of its slot's tokens each step is, and the two orders in which heads are gathered.

    A row has its query heads first, then its key heads, then its value heads.
    """
    tokens_in = np.array(counts)
    first_rows = np.cumsum(tokens_in) - tokens_in
    rounds, tokens = np.divmod(np.arange(steps), np.maximum(tokens_in, 1)[:, np.newaxis])
    rows = np.where(tokens_in[:, np.newaxis], first_rows[:, np.newaxis] + tokens, 0)
    row_heads = np.arange(heads.queries + 2 * heads.kv)

    slot_of_row = np.repeat(np.arange(len(counts)), tokens_in)
    step_of_row = slot_of_row * steps + np.arange(len(slot_of_row)) - first_rows[slot_of_row]
    queries = row_heads[: heads.queries]
    if folded:
        keys_and_values = row_heads[heads.queries :]
        by_round = [[*queries[n :: heads.group], *keys_and_values] for n in range(heads.group)]
        step_heads = np.array(by_round)[rounds % heads.group]
        kv_head, round_of_head = np.divmod(queries, heads.group)
        later = round_of_head * tokens_in[slot_of_row, np.newaxis]
        from_slots = (step_of_row[:, np.newaxis] + later) * heads.kv + kv_head
    else:
        step_heads = row_heads
        from_slots = step_of_row[:, np.newaxis] * heads.queries + queries
    to_slots = rows[:, :, np.newaxis] * len(row_heads) + step_heads
    return tokens, to_slots, from_slots

"""Shortens a turn whose rounds of tool calls don't fit the window, the oldest first.

As with turns, the cuts lie on a coarse grid that is counted from the first round. So the same cut
holds for several rounds, and the cache survives between them.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from itertools import accumulate, chain

from kvchat.core.messages import Message

Round = list[Message]
"""What the assistant said and called, and then each result."""


def shortened(
    turn: Sequence[Message],
    window: int,
    size: Callable[[Message], int],
    emptied: Callable[[Message], Message],
) -> Iterator[tuple[list[Message], int]]:
    """Ever shorter forms of the turn, each with the number of rounds that it leaves out.

    First old results are `emptied`, so that the model still sees what it has done. Then their
    calls go too. The question and the newest round always stay.
    """
    question, rounds = turn[0], _rounds(turn[1:])
    old, newest = rounds[:-1], rounds[-1:]
    bare = [list(map(emptied, messages)) for messages in old]

    def tokens(part: Sequence[Round]) -> list[int]:
        return [sum(map(size, messages)) for messages in part]

    old_sizes, bare_sizes = tokens(old), tokens(bare)
    for count in _grid(old_sizes, window):
        if sum(bare_sizes[:count] + old_sizes[count:]) < window:
            yield [question, *chain(*bare[:count], *old[count:], *newest)], 0
    for count in _grid(bare_sizes, window):
        if sum(bare_sizes[count:]) < window:
            told = f"{question.hint}\n[Your first {count} rounds of calls are left out.]".strip()
            yield [replace(question, hint=told), *chain(*bare[count:], *newest)], count


def _rounds(messages: Sequence[Message]) -> list[Round]:
    rounds: list[Round] = []
    for message in messages:
        if message.role != "tool" or not rounds:
            rounds.append([])
        rounds[-1].append(message)
    return rounds


def _grid(sizes: list[int], window: int) -> list[int]:
    """The counts of rounds at which another quarter of the window is passed, and then all."""
    quarters = [total // (window // 4) for total in accumulate(sizes, initial=0)]
    counts = range(1, len(quarters))
    return [n for n in counts if quarters[n] > quarters[n - 1] or n == len(sizes)]

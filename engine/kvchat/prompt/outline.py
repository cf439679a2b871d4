"""Where a conversation's turns begin, and at which of them it may be cut.

Cuts lie on a coarse grid that is counted from the first turn, so the same cut holds for many
turns and the cache survives between them.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass

from kvchat.core.messages import Message

Cuts = tuple[int, ...]
"""The turn numbers at which a conversation was cut on its way here, the present one last."""


@dataclass(frozen=True)
class Outline:
    """A turn is a question with all that answers it. Before the first comes the system text."""

    window: int
    messages: tuple[Message, ...] = ()
    starts: tuple[int, ...] = ()
    """The index of each turn's first message."""
    grid: Cuts = ()
    offsets: tuple[int, ...] = (0,)
    """The tokens that go with no cut, and then with each cut of the grid."""
    tokens: int = 0

    def of(
        self, messages: tuple[Message, ...], window: int, size: Callable[[Message, int], int]
    ) -> "Outline":
        """The outline of these messages. If they continue this one's, only the rest is measured."""
        continues = window == self.window and messages[: len(self.messages)] == self.messages
        old = self if continues else Outline(window)
        starts, grid, offsets = list(old.starts), list(old.grid), list(old.offsets)
        tokens, step = old.tokens, window // 3
        for index in range(len(old.messages), len(messages)):
            role = messages[index].role
            if role == "user" or (not starts and role != "system"):
                if tokens // step > offsets[-1] // step:
                    grid.append(len(starts))
                    offsets.append(tokens)
                starts.append(index)
            if starts:
                tokens += size(messages[index], window)
        return Outline(window, messages, tuple(starts), tuple(grid), tuple(offsets), tokens)

    @property
    def head(self) -> tuple[Message, ...]:
        return self.messages[: self._start(0)]

    def turns(self, first: int, stop: int | None = None) -> tuple[Message, ...]:
        return self.messages[self._start(first) : None if stop is None else self._start(stop)]

    def candidates(self) -> Iterator[Cuts]:
        """Each way to cut that might fit, from the mildest to keeping only the last turn."""
        fewest = min(bisect_left(self.offsets, self.tokens - self.window), len(self.grid))
        for count in range(fewest, len(self.grid) + 1):
            yield self.grid[:count]
        if (last := len(self.starts) - 1) > dropped(self.grid):
            yield (*self.grid, last)

    def _start(self, turn: int) -> int:
        return self.starts[turn] if self.starts else len(self.messages)


def dropped(cuts: Cuts) -> int:
    return cuts[-1] if cuts else 0

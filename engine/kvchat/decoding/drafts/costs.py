"""What a pass costs on this machine by its number of tokens, learned from the passes that run.

Only neighbours in time are compared, so a busy spell or a growing context changes nothing.
"""

import math
from collections import defaultdict

import numpy as np

LONGEST_PASS = 64
_SIZES = np.arange(1, LONGEST_PASS + 1)
_KNOTS = [1, 2, 4, 8, 16, 32, 64]
_USUAL = np.log([1, 1.15, 1.33, 1.65, 2.2, 3.2, 5.0])  # of int8 on two cores
_EVEN_CONTEXT = 2400  # Here a step takes about as long to read the KV as to read the weights.
_LEAST_SLOPE = 0.02
_MOST_SURPRISE = 0.3  # A pass that something else interrupted says little about the next.
_LEAST_RATE = 0.04
_RETURN = 0.001  # A size that once seemed dear is tried again in the end.


class PassCosts:
    """Attention changes the shape, so each size of context has a curve of its own."""

    def __init__(self) -> None:
        self._curves: defaultdict[int, _Curve] = defaultdict(_Curve)

    def record(self, context: int, tokens: int, seconds: float) -> None:
        if tokens <= LONGEST_PASS and seconds > 0:
            self._curve(context).record(tokens, seconds)

    def relative(self, context: int, feeds: int = 1) -> list[float]:
        """A request's cost for each size up to LONGEST_PASS, where one token alone costs 1.

        In a shared pass it bears its part of reading the weights, all of reading its own KV, and
        what one more row adds to a pass that is long already. So drafts pay less there.
        """
        alone = self._curve(context).costs
        if feeds == 1:
            return alone
        attention = context / (context + _EVEN_CONTEXT)
        row = (alone[64] - alone[16]) / 48
        return [(1 - attention) / feeds + attention + size * row for size in range(len(alone))]

    def _curve(self, context: int) -> "_Curve":
        return self._curves[(context // 256).bit_length()]


class _Curve:
    def __init__(self) -> None:
        self._logs = _USUAL.copy()
        self._lessons = [0] * len(_KNOTS)
        self._last: tuple[int, float] | None = None
        self._passes = 0
        self._draw()

    def record(self, tokens: int, seconds: float) -> None:
        last, self._last = self._last, (tokens, seconds)
        self._passes += 1
        if last and _knot(last[0]) != _knot(tokens):
            expected = self.costs[tokens] / self.costs[last[0]]
            surprise = math.log(seconds / last[1] / expected)
            surprise = max(-_MOST_SURPRISE, min(surprise, _MOST_SURPRISE))
            self._correct(_knot(tokens), surprise)
            self._correct(_knot(last[0]), -surprise)
            self._draw()
        elif self._passes >= 100:
            self._draw()

    def _correct(self, knot: int, surprise: float) -> None:
        self._lessons[knot] += 1
        self._logs[knot] += surprise * max(1 / (self._lessons[knot] + 3), _LEAST_RATE)

    def _draw(self) -> None:
        self._logs += (_USUAL - self._logs) * _RETURN * self._passes
        self._passes = 0
        costs = np.interp(_SIZES, _KNOTS, np.exp(self._logs - self._logs[0]))
        # Noise mustn't make a longer pass look free.
        floor = _LEAST_SLOPE * _SIZES
        self.costs: list[float] = [0.0, *(np.maximum.accumulate(costs - floor) + floor).tolist()]


def _knot(tokens: int) -> int:
    return round(math.log2(tokens))

"""What a pass costs on this machine, learned from the passes that have run."""

from collections import defaultdict

import numpy as np

LONGEST_PASS = 64
_FIRST_SLOPE = 0.08  # What a token adds to a pass of one, until longer passes have been timed.
_LEAST_SLOPE = 0.02
_SIZES = np.arange(LONGEST_PASS + 1)


class PassCosts:
    """Passes of like size are averaged together, apart for each size of context."""

    def __init__(self) -> None:
        self._means: defaultdict[int, dict[int, tuple[float, float]]] = defaultdict(dict)

    def record(self, context: int, tokens: int, seconds: float) -> None:
        if tokens <= LONGEST_PASS:
            means, group = self._means[_group(context)], tokens.bit_length()
            size, time = means.get(group, (tokens, seconds))
            # A pass that something else interrupted says little about the next.
            seconds = min(seconds, 1.5 * time)
            means[group] = (size + (tokens - size) / 8, time + (seconds - time) / 8)

    def curve(self, context: int) -> list[float]:
        """Seconds for a pass of each size up to LONGEST_PASS."""
        points = sorted(self._means[_group(context)].values()) or [(1, 1.0)]
        size, time = points[0]
        single = time / (1 + _FIRST_SLOPE * (size - 1))
        sizes, times = [1.0], [single]
        for size, time in points:
            # Noise mustn't make a longer pass look free.
            times.append(max(time, times[-1] + single * _LEAST_SLOPE * (size - sizes[-1])))
            sizes.append(size)
        slope = (times[-1] - single) / (size - 1) if size >= 4 else single * _FIRST_SLOPE
        curve = np.interp(_SIZES, sizes, times) + slope * np.maximum(_SIZES - size, 0)
        seconds: list[float] = curve.tolist()
        return seconds


def _group(context: int) -> int:
    return (context // 256).bit_length()

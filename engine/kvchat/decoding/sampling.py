"""Picks a token from logits. A draw depends on the seed and the position alone.

So it doesn't matter in which pass a position was computed, and drafts never change a reply.
"""

from dataclasses import dataclass, replace
from secrets import randbits
from typing import Any

import numpy as np
from xxhash import xxh3_64_intdigest

from kvchat.core.settings import Settings
from kvchat.runtime.base import Logits


@dataclass(frozen=True)
class Sampler:
    seed: int
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0

    @classmethod
    def of(cls, settings: Settings, model_defaults: dict[str, Any]) -> "Sampler":
        names = {"temperature", "top_k", "top_p", "min_p", "repetition_penalty"}
        given = settings.model_dump(include=names, exclude_none=True)
        own = dict(model_defaults)
        if given.get("temperature") and own.get("top_k") == 1:
            del own["top_k"]  # Configs use it to mean greedy, which the user has just overruled.
        sampler = cls(settings.seed or 0, **own | given)
        # Greedy decoding keeps a fixed seed, so that even its retries are repeatable.
        is_random = settings.seed is None and not sampler.greedy
        return replace(sampler, seed=randbits(62)) if is_random else sampler

    @property
    def greedy(self) -> bool:
        return self.temperature < 1e-5 or self.top_k == 1

    def for_retry(self, attempt: int) -> "Sampler":
        """Other draws from a wider field, since the same ones would fail the same way."""
        warmer = max(self.temperature, 0.6 + 0.2 * attempt)
        return replace(self, seed=self.seed + attempt, temperature=warmer, top_k=0, top_p=1.0)

    def pick(self, logits: Logits, history: list[int], *, again: bool = False) -> int:
        """`again` takes a second, independent draw, for when a grammar refused the first."""
        if self.repetition_penalty != 1:
            logits = self._penalised(logits, history)
        if self.greedy:
            return int(logits.argmax())
        ids, weights = self._candidates(logits)
        totals = weights.cumsum(dtype=np.float64)
        target = self._uniform(len(history), again) * totals[-1]
        return int(ids[totals.searchsorted(target, side="right")])

    def _uniform(self, position: int, again: bool) -> float:
        """A number from 0 to 1, made of as many bits of a hash as a float holds, which is 53."""
        bits = xxh3_64_intdigest(f"{self.seed} {position}".encode(), seed=int(again))
        return (bits >> 11) / 2**53

    def _candidates(self, logits: Logits) -> tuple[Any, Logits]:
        """The tokens that pass the filters, with weights of which the largest is 1."""
        weights = logits - logits.max()
        weights *= np.float32(1 / self.temperature)
        np.maximum(weights, -80, out=weights)  # exp is many times slower where it underflows.
        np.exp(weights, out=weights)
        floor = max(self.min_p, 1e-30)
        total = None
        if 0 < self.top_k < len(weights):
            floor = max(floor, _kth_largest(weights, self.top_k))
        elif self.top_p < 1:
            total = float(weights.sum())
            floor = max(floor, _floor_holding(weights, self.top_p * total))
        ids = np.flatnonzero(weights >= floor)
        weights = weights[ids]
        if self.top_p < 1:
            ordered = np.sort(weights)[::-1]
            totals = ordered.cumsum(dtype=np.float64)
            last = int(totals.searchsorted(self.top_p * (total or totals[-1])))
            inside = weights >= ordered[min(last, len(ordered) - 1)]
            ids, weights = ids[inside], weights[inside]
        return ids, weights

    def _penalised(self, logits: Logits, history: list[int]) -> Logits:
        seen = np.array(history)
        seen = seen[seen < len(logits)]
        logits, scores, penalty = logits.copy(), logits[seen], self.repetition_penalty
        logits[seen] = np.where(scores > 0, scores / penalty, scores * penalty)
        return logits


def _floor_holding(weights: Logits, mass: float) -> float:
    """A weight above which at least `mass` lies, so that only those few need sorting."""
    floors = (floor for floor in (1e-3, 1e-5, 1e-7) if weights[weights >= floor].sum() >= mass)
    return next(floors, 0.0)


def _kth_largest(weights: Logits, k: int) -> float:
    few = weights[weights >= 1e-5]
    return float(np.partition(few if len(few) >= k else weights, -k)[-k])

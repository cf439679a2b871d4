"""Checks a warm sequence against a cold run of the same tokens."""

from time import perf_counter

import numpy as np

from kvchat.core.events import Verification
from kvchat.decoding.stepper import Stepper
from kvchat.runtime.base import Runtime, Sequence, run_alone

# Rounding alone stays under 0.1, and one wrong, lost or doubled token is above 0.88.
_NOISE_LIMIT = 0.4
_SPAN = 64


def verify(
    runtime: Runtime, warm: Sequence, prompt_tokens: int, warm_ms: float, *, exact: bool
) -> Verification:
    """Compare the KV where it can be read. Elsewhere, replay the same passes and compare logits."""
    cold = runtime.open(warm.window)
    cold.adapt(warm.adapter)
    try:
        cold.allocate(len(warm.tokens) + 1)
        began = perf_counter()
        stepper = Stepper(cold, warm.tokens[:prompt_tokens], limit=warm.window, exact=exact)
        run_alone(stepper.logits())
        cold_ms = (perf_counter() - began) * 1000
        if not runtime.abilities.snapshots:
            return Verification("replay", _replay(warm, cold), cold_ms, cold_ms - warm_ms)
        for token in warm.tokens[prompt_tokens:]:
            stepper.push(token)
        run_alone(stepper.logits())
        bad = _first_difference(warm, cold, exact=exact)
        return Verification("bits" if exact else "kv", bad, cold_ms, cold_ms - warm_ms)
    finally:
        cold.close()


def _first_difference(warm: Sequence, cold: Sequence, *, exact: bool) -> int | None:
    for start in range(0, len(warm.tokens), _SPAN):
        stop = min(start + _SPAN, len(warm.tokens))
        ours, theirs = warm.read(start, stop), cold.read(start, stop)
        if exact:
            right = (ours == theirs).all(axis=(0, 1, 3))
        else:
            error, size = (np.square(kv).sum(axis=(1, 3)) for kv in (ours - theirs, theirs))
            right = (error <= _NOISE_LIMIT**2 * size).all(axis=0)
        if not right.all():
            return start + int(right.argmin())
    return None


def _replay(warm: Sequence, cold: Sequence) -> int | None:
    cold.close()
    for step in warm.passes:
        cold.truncate(step.start)
        cold.feed(list(step.tokens), step.rows)
        if cold.passes[-1] != step:
            return step.start
    return None

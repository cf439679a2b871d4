"""Checks what OGA's builder made against what transformers makes of the same checkpoint."""

from contextlib import closing
from pathlib import Path

import numpy as np

from kvchat.core.errors import SetupError
from kvchat.core.options import EngineOptions
from kvchat.models.control_names import REFERENCE
from kvchat.models.convert.reference import prompt_ids
from kvchat.models.profile import Profile
from kvchat.runtime.base import Logits

# The share of the logits' variance that may differ. Random weights give 2, and four bits about 0.1.
_MOST_ERROR = {"int4": 0.5, "int8": 0.1, "fp32": 0.02}


def check_agreement(folder: Path, precision: str) -> None:
    """Only on the CPU, since a model may be converted for a device that this machine lacks."""
    if not (folder / REFERENCE).exists():
        return
    expected = np.load(folder / REFERENCE)
    (folder / REFERENCE).unlink()
    if precision not in _MOST_ERROR:
        return
    seen = _logits(folder)[:, : expected.shape[1]]
    error = float((seen - expected).var(axis=1).sum() / expected.var(axis=1).sum())
    if not error <= _MOST_ERROR[precision]:
        raise SetupError(
            f"OGA's builder converted this model, but the result doesn't agree with the checkpoint "
            f"(an error of {error:.0%}). Try a higher --precision, a newer OGA, or recipe hf-cpu."
        )


def _logits(folder: Path) -> Logits:
    from kvchat.runtime.oga.runtime import OgaRuntime

    ids = prompt_ids(folder)
    runtime = OgaRuntime(Profile.read(folder), EngineOptions())
    with closing(runtime.open(len(ids) + 2)) as sequence:
        return np.concatenate([sequence.feed([token]) for token in ids])

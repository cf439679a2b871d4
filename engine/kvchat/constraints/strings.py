"""The grammar of a string, which llguidance makes from the schema's own keywords."""

from collections.abc import Sequence
from typing import Any

from kvchat.constraints.base import grammar_fault
from kvchat.constraints.json_grammar import Scalar, json_term
from kvchat.constraints.patterns import translate
from kvchat.constraints.validator import CHECKED_FORMATS

_MASKED_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname"}
_MASKED_FORMATS |= {"ipv4", "ipv6", "uuid", "uri"}
_MOST_DEMANDS = 16


def string_term(parts: Sequence[dict[str, Any]]) -> Scalar:
    """With as many of the keywords as llguidance can spell. The validator sees to the others."""
    demands: list[dict[str, Any]] = []
    for part in parts:
        demands += [{key: part[key]} for key in ("minLength", "maxLength") if key in part]
        if "pattern" in part:
            demands.append({"pattern": translate(part["pattern"])})
        if part.get("format") in _MASKED_FORMATS:
            demands.append({"format": part["format"]})
    kept = demands
    if fault := _fault(demands):
        if "Unsatisfiable" in fault:
            return Scalar(None)
        kept = []
        for demand in demands[:_MOST_DEMANDS]:
            if not _fault([*kept, demand]):
                kept.append(demand)
    # The mask knows the shape of a date, but not which years have a 29th of February.
    has_format = any(part.get("format") in _MASKED_FORMATS | CHECKED_FORMATS for part in parts)
    term = json_term("string", kept) if kept else "STRING"
    return Scalar(term, complete=kept == demands and not has_format)


def _fault(demands: list[dict[str, Any]]) -> str:
    return grammar_fault(f"start: {json_term('string', demands)}") if demands else ""

"""The grammar of a string, which llguidance makes from the schema's own keywords."""

from collections.abc import Sequence
from typing import Any

from kvchat.constraints.json_grammar import Scalar, json_term
from kvchat.constraints.schema.patterns import translate
from kvchat.constraints.schema.validator import CHECKED_FORMATS
from kvchat.core.constraint import grammar_fault

_MASKED_FORMATS = {"date", "time", "date-time", "duration", "email", "hostname"}
_MASKED_FORMATS |= {"ipv4", "ipv6", "uuid", "uri"}
_CLOCK = r"([01][0-9]|2[0-3]):[0-5][0-9](:[0-5][0-9]([.,][0-9]{1,9})?)?"
_CLOCK += r"([Zz]|[+-][0-9]{2}:?[0-9]{2})?"
_DAY = r"[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])"
_DAYS, _HOURS = (f"([0-9]+([.,][0-9]+)?[{units}]){{1,4}}" for units in ("YMWD", "HMS"))
# ISO 8601 allows what RFC 3339 doesn't, such as a time with no zone. Python's types use these.
_ISO_FORMATS = {
    "iso-time": _CLOCK,
    "iso-date-time": f"{_DAY}([Tt ]{_CLOCK})?",
    "iso-duration": f"[+-]?P({_DAYS}(T{_HOURS})?|T{_HOURS})",
}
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
        if part.get("format") in _ISO_FORMATS:
            demands.append({"pattern": f"^({_ISO_FORMATS[part['format']]})$"})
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

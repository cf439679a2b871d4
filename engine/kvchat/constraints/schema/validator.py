"""Checks a value against a schema in linear time, with a deadline and with exact numbers.

The jsonschema package does the work. Only those of its keywords are replaced that take more than
linear time, divide floats, or read a pattern as Python does.
"""

import json
import threading
from collections.abc import Callable, Hashable, Iterator
from contextvars import ContextVar
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from time import monotonic
from typing import Any

from jsonschema import Draft202012Validator, ValidationError
from jsonschema.validators import extend

from kvchat.constraints.schema.patterns import searcher
from kvchat.constraints.schema.reader import Node, Schema
from kvchat.core.errors import DeadlineError, OutputError

DEADLINE_SECONDS = 5
_PATTERN_SECONDS = 1  # A search can't be interrupted, so this is how long a cancel may take.
Faults = Iterator[ValidationError]


@dataclass
class _Check:
    """The state of one validation."""

    schema: Schema
    cancel: threading.Event
    deadline: float
    verdicts: dict[tuple[int, int], ValidationError | None] = field(default_factory=dict)
    """By the identities of a schema and a value, so that no pair is judged twice."""
    integers: set[int] = field(default_factory=set)
    """The identities of numbers such as 3.0 that were taken for integers."""


_check: ContextVar[_Check] = ContextVar("check")


def validated(
    schema: Schema, value: Any, cancel: threading.Event | None = None, text: str = ""
) -> Any:
    """The value, with an `int` wherever the schema asks for an integer. Raises OutputError.

    `text` is the JSON that the value was read from, which may have more digits than a float.
    """
    try:
        exact = json.loads(text or json.dumps(value, default=float), parse_float=Decimal)
        check = _Check(schema, cancel or threading.Event(), monotonic() + DEADLINE_SECONDS)
        token = _check.set(check)
        try:
            validator = _Validator(schema.root, format_checker=_Validator.FORMAT_CHECKER)
            fault = next(validator.iter_errors(exact), None)
        finally:
            _check.reset(token)
    except RecursionError:
        raise OutputError("The value is too deep, or the schema's $ref has no end.") from None
    if fault is not None:
        place = "/".join(map(str, fault.schema_path))
        rule = f"the schema's '{fault.validator or 'false'}' (#/{place}) at {fault.json_path}"
        message = fault.message[:300].replace("Decimal(", "(")
        raise OutputError(f"The value breaks {rule}: {message}.", path=tuple(fault.path))
    return _plain(exact, check.integers)


def identity(value: Any) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 and 1.0 are, but 1 and true are not."""
    if isinstance(value, dict):
        return frozenset((key, identity(item)) for key, item in value.items())
    if isinstance(value, list):
        return tuple(map(identity, value))
    return (bool, value) if isinstance(value, bool) else value


def matches(pattern: str, text: str) -> bool:
    try:
        return searcher(pattern)(text, _PATTERN_SECONDS)
    except TimeoutError:
        raise DeadlineError(
            f"The schema's pattern {pattern!r:.200} took more than {_PATTERN_SECONDS} s on "
            f"{text!r:.100}. Write it without look-around or back-references."
        ) from None


def _plain(value: Any, integers: set[int]) -> Any:
    if isinstance(value, dict):
        return {key: _plain(item, integers) for key, item in value.items()}
    if isinstance(value, list):
        return [_plain(item, integers) for item in value]
    if isinstance(value, Decimal):
        return int(value) if id(value) in integers else float(value)
    return value


def _first_fault(validator: Any, node: Node, value: Any) -> ValidationError | None:
    verdicts, pair = _check.get().verdicts, (id(node), id(value))
    if pair not in verdicts:
        verdicts[pair] = next(validator.descend(value, node), None)
    fault = verdicts[pair]
    # The caller's callers add their paths to it, so each gets a copy.
    return fault and ValidationError.create_from(fault)


def _ref(validator: Any, name: str, value: Any, node: Any) -> Faults:
    if fault := _first_fault(validator, _check.get().schema.targets[name], value):
        yield fault


def _any_of(validator: Any, options: list[Node], value: Any, node: Any) -> Faults:
    faults = []
    for option in options:
        if (fault := _first_fault(validator, option, value)) is None:
            return
        faults.append(fault)
    # The option that got furthest into the value is likely to be the one that was meant.
    yield max(faults, key=lambda fault: (len(fault.path), fault.validator != "type"))


def _one_of(validator: Any, options: list[Node], value: Any, node: Any) -> Faults:
    yield from _any_of(validator, options, value, node)
    if sum(not _first_fault(validator, option, value) for option in options) > 1:
        yield ValidationError(f"{value!r:.200} fits more than one of the options")


def _is_integer(checker: Any, value: Any) -> bool:
    if isinstance(value, Decimal) and value == value.to_integral_value():
        _check.get().integers.add(id(value))
        return True
    return type(value) is int


def _multiple_of(validator: Any, step: Any, value: Any, node: Any) -> Faults:
    if validator.is_type(value, "number") and Fraction(value) % Fraction(step):
        yield ValidationError(f"{value} is not a multiple of {step}")


def _pattern(validator: Any, pattern: str, value: Any, node: Any) -> Faults:
    if isinstance(value, str) and not matches(pattern, value):
        yield ValidationError(f"{value!r:.200} does not match {pattern!r}")


def _unique_items(validator: Any, wanted: bool, value: Any, node: Any) -> Faults:
    seen: dict[Hashable, int] = {}
    for index, item in enumerate(value if wanted and isinstance(value, list) else ()):
        if seen.setdefault(identity(item), index) != index:
            yield ValidationError(f"{item!r:.200} is given twice", path=[index])


def _pattern_properties(validator: Any, patterns: dict[str, Node], value: Any, node: Any) -> Faults:
    for key in value if isinstance(value, dict) else ():
        for pattern, wanted in patterns.items():
            _watch_the_time()
            if matches(pattern, key):
                yield from validator.descend(value[key], wanted, path=key, schema_path=pattern)


def _additional_properties(validator: Any, wanted: Node, value: Any, node: Any) -> Faults:
    if isinstance(value, dict):
        others = [key for key in value if not _names(node, key)]
        yield from _each(validator, wanted, value, others)


def _unevaluated_properties(validator: Any, wanted: Node, value: Any, node: Any) -> Faults:
    if not isinstance(value, dict):
        return
    others = list(value)
    for part in _applying(validator, node, value):
        if "additionalProperties" in part or (part is not node and "unevaluatedProperties" in part):
            return
        others = [key for key in others if not _names(part, key)]
    yield from _each(validator, wanted, value, others)


def _unevaluated_items(validator: Any, wanted: Node, value: Any, node: Any) -> Faults:
    if not isinstance(value, list):
        return
    others = list(range(len(value)))
    for part in _applying(validator, node, value):
        if "items" in part or (part is not node and "unevaluatedItems" in part):
            return
        listed, contained = len(part.get("prefixItems", ())), part.get("contains", False)
        others = [n for n in others if n >= listed and _first_fault(validator, contained, value[n])]
    yield from _each(validator, wanted, value, others)


def _each(validator: Any, wanted: Node, value: Any, steps: list[Any]) -> Faults:
    for step in steps:
        if wanted is False:
            yield ValidationError(f"{step!r} is not allowed")
        else:
            yield from validator.descend(value[step], wanted, path=step)


def _names(node: dict[str, Any], key: str) -> bool:
    _watch_the_time()
    patterns = node.get("patternProperties", ())
    return key in node.get("properties", ()) or any(matches(pattern, key) for pattern in patterns)


def _applying(validator: Any, node: dict[str, Any], value: Any) -> list[dict[str, Any]]:
    """A schema, and all within it that describe the same value and that the value satisfies."""
    parts, seen = [node], {id(node)}
    for part in parts:
        inner = [*part.get("allOf", ()), *part.get("anyOf", ()), *part.get("oneOf", ())]
        if "$ref" in part:
            inner.append(_check.get().schema.targets[part["$ref"]])
        if "if" in part:
            branch = "else" if _first_fault(validator, part["if"], value) else "then"
            inner += [part["if"], part.get(branch, True)]
        if isinstance(value, dict):
            inner += [
                item for key, item in part.get("dependentSchemas", {}).items() if key in value
            ]
        for item in inner:
            is_new = isinstance(item, dict) and id(item) not in seen
            if is_new and not _first_fault(validator, item, value):
                seen.add(id(item))
                parts.append(item)
    return parts


def _watch_the_time() -> None:
    check = _check.get()
    if check.cancel.is_set():
        raise DeadlineError("The check of the value was cancelled.")
    if monotonic() > check.deadline:
        raise DeadlineError(f"Checking the value took more than {DEADLINE_SECONDS} s.")


def _timed(keyword: Callable[..., Any]) -> Callable[..., Any]:
    def run(*arguments: Any) -> Any:
        _watch_the_time()
        return keyword(*arguments)

    return run


_KEYWORDS: dict[str, Any] = Draft202012Validator.VALIDATORS | {
    "$ref": _ref,
    "anyOf": _any_of,
    "oneOf": _one_of,
    "multipleOf": _multiple_of,
    "pattern": _pattern,
    "uniqueItems": _unique_items,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
}
_Validator: Any = extend(  # type: ignore[no-untyped-call]
    Draft202012Validator,
    {name: _timed(keyword) for name, keyword in _KEYWORDS.items()},
    type_checker=Draft202012Validator.TYPE_CHECKER.redefine("integer", _is_integer),
)
CHECKED_FORMATS = frozenset(_Validator.FORMAT_CHECKER.checkers)

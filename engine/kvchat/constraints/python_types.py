"""A Python type as a constraint, and the reply as a value of that type."""

import json
import re
import sys
import threading
import typing
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from datetime import date, datetime, time
from enum import Enum
from functools import lru_cache
from types import UnionType
from typing import (
    Any,
    Literal,
    NotRequired,
    Required,
    Union,
    cast,
    get_args,
    get_origin,
    get_type_hints,
)

import typing_extensions
from pydantic import PydanticUserError, TypeAdapter, ValidationError

from kvchat.constraints import Choice, Constraint, JsonSchema, Regex
from kvchat.constraints.type_schema import TypeSchema
from kvchat.constraints.unions import validator_for
from kvchat.core.errors import InputError, JsonPath, OutputError

_WORDINGS = {
    int: "a whole number",
    float: "a number",
    bool: "True or False",
    date: "a date, as YYYY-MM-DD",
    time: "a time, as HH:MM:SS",
    datetime: "a date and time, as YYYY-MM-DD HH:MM:SS",
}
# What shows in pydantic's core schema where a type checks more than its JSON Schema says.
_OWN_CHECKS = re.compile(
    r"'type': '(function-|decimal|set|frozenset|date|time|url|multi-host|uuid|complex|bytes|json)"
    r"|'post_init': [T']|'strict': True|'pattern': |'keys_schema': \{'type': '(?!str|any)"
)


@dataclass(frozen=True)
class Typed(Constraint):
    """Stays with the caller: only `constraint` travels in a request."""

    constraint: Constraint
    convert: Callable[[str], Any]
    wording: str = ""
    has_own_checks: bool = False

    @property
    def lark(self) -> str:
        return self.constraint.lark

    def hint(self) -> str:
        return self.wording or self.constraint.hint()

    def parse(self, text: str, cancel: threading.Event | None = None) -> Any:
        try:
            return self.convert(text)
        except ValidationError as error:
            fault = error.errors()[0]
            place = ".".join(map(str, (error.title, *fault["loc"])))
            path = _path_in(json.loads(text), fault["loc"]) if fault["loc"] else ()
            raise OutputError(f"The reply is not a valid {place}: {fault['msg']}.", path) from None


def as_constraint(output: Any) -> Constraint | None:
    """Take a constraint, a JSON Schema as a dict, a list of choices, or a Python type."""
    if output is None or output is str:
        return None
    if isinstance(output, Constraint):
        return output
    if isinstance(output, dict):
        return JsonSchema(output)
    if isinstance(output, list | tuple):
        return Choice(output)
    if isinstance(output, str):
        raise InputError("A string is ambiguous as an output. Wrap it in Regex() or Grammar().")
    try:
        return _from_type(output)
    except (TypeError, RecursionError, PydanticUserError) as error:
        cause = str(error).splitlines()[0]
        raise InputError(f"{output!r} can't be an output type: {cause}") from None


@lru_cache(maxsize=256, typed=True)
def _from_type(kind: Any) -> Typed:
    if members := _members(kind):
        return Typed(Choice(list(members)), members.__getitem__)
    adapter = TypeAdapter(_readable(kind))
    wording = f"Reply with nothing but {_WORDINGS[kind]}." if kind in _WORDINGS else ""
    if kind in (bool, date, time, datetime):
        try:
            from outlines.types import dsl
        except ImportError:  # It has no release for the newest Python. JSON has these types too.
            wording = ""
        else:
            pattern = dsl.to_regex(dsl.python_types_to_terms(kind)).replace(r"\s", " ")
            pattern += "|true|false" if kind is bool else ""
            return Typed(Regex(pattern), adapter.validate_python, wording, has_own_checks=True)
    schema = JsonSchema(adapter.json_schema(schema_generator=TypeSchema))
    described = repr(adapter.core_schema)
    may_nest_unions = "'definition-ref'" in described and "'union'" in described
    validator = validator_for(adapter.core_schema) if may_nest_unions else adapter
    return Typed(schema, validator.validate_json, wording, bool(_OWN_CHECKS.search(described)))


def _path_in(value: Any, location: tuple[str | int, ...]) -> JsonPath:
    """Pydantic's location also has steps that name the option of a union."""
    path = []
    for step in location:
        with suppress(LookupError, TypeError):
            value = value[step]
            path.append(step)
    return tuple(path)


def _readable(kind: Any) -> Any:
    """Before Python 3.12, pydantic takes only the TypedDict of typing_extensions."""
    if sys.version_info >= (3, 12):
        return kind
    if typing.is_typeddict(kind):
        fields = {
            name: (Required if name in kind.__required_keys__ else NotRequired)[_readable(field)]
            for name, field in get_type_hints(kind).items()
        }
        return cast(Any, typing_extensions.TypedDict)(kind.__name__, fields)
    if (origin := get_origin(kind)) in (list, dict, tuple, Union, UnionType):
        parts = tuple(map(_readable, get_args(kind)))
        return cast(Any, Union if origin is UnionType else origin)[parts]
    return kind


def _members(kind: Any) -> dict[str, Any]:
    """Each value of an Enum or a Literal, by its spelling."""
    is_enum = isinstance(kind, type) and issubclass(kind, Enum)
    values = kind if is_enum else get_args(kind) if get_origin(kind) is Literal else ()
    return {str(value.value if isinstance(value, Enum) else value): value for value in values}

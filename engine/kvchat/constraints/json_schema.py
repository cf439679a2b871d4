"""JSON Schema: llguidance enforces what it can, and jsonschema has the last word."""

import json
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache
from typing import TYPE_CHECKING, Any

from kvchat.constraints.base import Constraint, grammar_fault
from kvchat.constraints.sketch import sketch
from kvchat.constraints.text import Regex
from kvchat.errors import InputError, OutputError
from kvchat.files import check_depth, parse_json

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

Schema = dict[str, Any]

# Fixed separators let the grammar force them, and small models answer best with these two.
_LAYOUT = {"item_separator": ", ", "key_separator": ": ", "whitespace_flexible": False}
_BEST_EFFORT = {"lenient": True, "coerce_one_of": True}

_SCHEMA_MAPS = {"properties", "patternProperties", "$defs", "definitions", "dependentSchemas"}
_SCHEMA_HOLDERS = {"items", "prefixItems", "additionalProperties", "allOf", "anyOf", "oneOf"}
# Where any of these occurs, a valid object may need a key that its `properties` doesn't list.
_ADDS_KEYS = ("allOf", "minProperties", "patternProperties", "dependentRequired", "then")


@dataclass(frozen=True)
class JsonSchema(Constraint):
    schema: Schema | bool

    def __post_init__(self) -> None:
        if not isinstance(self.schema, dict | bool):
            raise InputError(f"A JSON Schema is an object, not {type(self.schema).__name__}.")
        check_depth(self.schema, "The schema")
        _compile(self._source)

    @property
    def lark(self) -> str:
        return f"start: {self.expression}"

    @property
    def expression(self) -> str:
        """The schema as a term in a larger Lark grammar."""
        return _compile(self._source).expression

    @property
    def complete(self) -> bool:
        return _compile(self._source).complete

    def hint(self) -> str:
        return f"Reply in JSON: {sketch(self.schema)}"

    def parse(self, text: str) -> Any:
        try:
            value = parse_json(text, "The reply")
        except InputError as error:
            raise OutputError(str(error)) from None
        self.check(value)
        return value

    def check(self, value: Any) -> None:
        from jsonschema.exceptions import best_match
        from referencing.exceptions import Unresolvable

        try:
            fault = best_match(_compile(self._source).validator.iter_errors(value))
        except Unresolvable as error:
            raise OutputError(f"The schema's $ref '{error.ref}' is not in the schema.") from None
        except RecursionError:
            raise OutputError("The schema's $ref leads back to itself without end.") from None
        if fault is not None:
            fault = fault.parent or fault
            place = "/".join(map(str, fault.absolute_schema_path))
            rule = f"the schema's '{fault.validator or 'false'}' (#/{place}) at {fault.json_path}"
            raise OutputError(f"The value breaks {rule}: {fault.message[:300]}")

    @cached_property
    def _source(self) -> str:
        try:
            return json.dumps(self.schema, allow_nan=False)
        except (TypeError, ValueError) as error:
            raise InputError(f"The schema is not JSON: {error}.") from None


@dataclass(frozen=True)
class _Compiled:
    expression: str
    complete: bool
    validator: "Validator"


@lru_cache(maxsize=256)
def _compile(source: str) -> _Compiled:
    given = json.loads(source, parse_float=_number)
    validator = _validator(given)
    if given is False:
        raise InputError("The schema can't be used: no value satisfies 'false'.")
    schema: Schema = {} if given is True else given
    _refuse_example(schema)
    closable = not any(f'"{keyword}"' in source for keyword in _ADDS_KEYS) and not _split(schema)
    shapes = [_rewrite(schema, _close_object), schema] if closable else [schema]
    for complete in (True, False):
        for shape in shapes:
            options = _LAYOUT if complete else _LAYOUT | _BEST_EFFORT
            usable = shape if complete else _rewrite(shape, _without_hard_patterns)
            expression = f"%json {json.dumps(usable | {'x-guidance': options})}"
            if not (fault := grammar_fault(f"start: {expression}")):
                # The mask knows the shape of a format, but not that February has no 30th.
                return _Compiled(expression, complete and '"format"' not in source, validator)
    cause = fault.split("\n   1 |")[0].rpartition("JSON schema: ")[2]
    if "retriev" in cause:
        cause = f"{cause.partition(' is not')[0]} is outside it, and a $ref is never fetched."
    raise InputError(f"The schema can't be used: {cause}")


def _validator(schema: Any) -> "Validator":
    from jsonschema import Draft202012Validator, SchemaError
    from jsonschema.validators import validator_for
    from referencing import Registry

    try:
        named = isinstance(schema, dict) and isinstance(schema.get("$schema"), str)
        kind = validator_for(schema, Draft202012Validator) if named else Draft202012Validator
        kind.check_schema(schema)
    except SchemaError as error:
        cause = error.context[0].message if error.context else error.message
        raise InputError(f"The schema is wrong at {error.json_path}: {cause[:300]}") from None
    except RecursionError:
        raise InputError("The schema is nested too deeply to be checked.") from None
    # With an empty registry of its own, jsonschema never downloads a $ref.
    return kind(schema, registry=Registry(), format_checker=kind.FORMAT_CHECKER)


def _refuse_example(schema: Schema) -> None:
    """Unknown keywords are legal, so {"name": "string"} would allow any value at all."""
    from jsonschema import Draft7Validator, Draft202012Validator

    rules = Draft7Validator.VALIDATORS | Draft202012Validator.VALIDATORS
    if any(key in rules or key.startswith("$") for key in schema):
        return
    for key in schema:
        if key not in Draft7Validator.META_SCHEMA["properties"]:
            raise InputError(
                f"The schema would allow any value: '{key}' is no keyword. A JSON Schema reads "
                '{"type": "object", "properties": {"name": {"type": "string"}}}.'
            )


def _rewrite(schema: Any, change: Callable[[Schema], Schema]) -> Any:
    """Apply a change to a schema and to the subschemas that shape a generated value."""
    if isinstance(schema, list):
        return [_rewrite(item, change) for item in schema]
    if not isinstance(schema, dict):
        return schema
    rewritten = dict(schema)
    for key, value in schema.items():
        if key in _SCHEMA_HOLDERS:
            rewritten[key] = _rewrite(value, change)
        elif key in _SCHEMA_MAPS and isinstance(value, dict):
            rewritten[key] = {name: _rewrite(item, change) for name, item in value.items()}
    return change(rewritten)


def _split(schema: Schema) -> bool:
    """Whether any object has its keys listed in more than one place."""
    places = ("properties", "$ref", "anyOf", "oneOf")
    counts: list[int] = []

    def count(part: Schema) -> Schema:
        counts.append(len(part.keys() & places))
        return part

    _rewrite(schema, count)
    return max(counts) > 1


def _close_object(schema: Schema) -> Schema:
    """Generate only the listed keys: a model that may invent more rarely stops."""
    listed = schema.get("properties")
    if listed is None:
        return schema
    schema = {"type": "object"} | schema  # Left out, it would allow a number too.
    unlisted = set(schema.get("required") or ()) - set(listed)
    return schema if unlisted else {"additionalProperties": False} | schema


def _without_hard_patterns(schema: Schema) -> Schema:
    """Leave to the validator the patterns that llguidance refuses even when it is lenient."""
    hard = set()
    try:
        Regex(schema.get("pattern", "."))
    except InputError:
        hard.add("pattern")
    by_pattern = {"patternProperties": dict.fromkeys(schema.get("patternProperties", ()), True)}
    if grammar_fault(f"start: %json {json.dumps(by_pattern)}"):
        hard |= {"patternProperties", "additionalProperties"}
    return {key: value for key, value in schema.items() if key not in hard}


def _number(literal: str) -> float:
    """2.0 is a valid count in a schema, but not to llguidance."""
    number = float(literal)
    return int(number) if number.is_integer() and abs(number) < 2**53 else number

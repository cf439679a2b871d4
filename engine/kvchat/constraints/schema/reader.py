"""Rewrites a schema of any draft, or of OpenAPI, as draft 2020-12 with its references resolved.

The grammar, the validator and the hint then have only one dialect to understand.
"""

import json
import re
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from jsonschema import Draft202012Validator
from jsonschema.exceptions import best_match
from referencing import Registry, Specification, jsonschema
from referencing.exceptions import Unresolvable

from kvchat.constraints.schema.patterns import searcher
from kvchat.core.errors import InputError

Node = dict[str, Any] | bool

_ONE_SCHEMA = {
    *("items", "contains", "unevaluatedItems", "not", "if", "then", "else"),
    *("additionalProperties", "propertyNames", "unevaluatedProperties"),
}
_SCHEMA_LISTS = {"prefixItems", "allOf", "anyOf", "oneOf"}
_SCHEMA_MAPS = {"properties", "patternProperties", "dependentSchemas"}
_REFERENCES = ("$ref", "$dynamicRef", "$recursiveRef")
_COUNTS = {
    *("minLength", "maxLength", "minItems", "maxItems"),
    *("minContains", "maxContains", "minProperties", "maxProperties"),
}
_KEYWORDS = {*Draft202012Validator.VALIDATORS, *_ONE_SCHEMA, *_COUNTS} - {*_REFERENCES}
_OLDER_KEYWORDS = {"additionalItems", "dependencies", "definitions", "nullable"}
_ANNOTATIONS = {"title", "description", "default", "examples", "readOnly", "writeOnly"}
_ANNOTATIONS |= {"deprecated", "contentMediaType", "contentEncoding", "contentSchema"}


@dataclass(frozen=True)
class Schema:
    """Each `$ref` is a key of `targets`. Numbers with a fraction are Decimal."""

    root: Node
    targets: dict[str, Node]


def read_schema(source: str) -> Schema:
    """Raises InputError with the place and the cause of a fault."""
    given = json.loads(source, parse_float=_number)
    _refuse_example(given)
    named = str(given.get("$schema")) if isinstance(given, dict) else ""
    # Only the older drafts let a reference point into a list of `items`.
    default = jsonschema.DRAFT201909 if '"items": [' in source else jsonschema.DRAFT202012
    draft = jsonschema.specification_with(named, default=default)
    return _Reader(draft, ignores_siblings=bool(re.search(r"draft-0\d", named))).read(given)


class _Reader:
    def __init__(self, draft: Specification[Any], *, ignores_siblings: bool) -> None:
        """Up to draft 7, the keywords beside a `$ref` don't count."""
        self._draft = draft
        self._ignores_siblings = ignores_siblings
        self._names: dict[int, str] = {}
        self._unread: list[tuple[str, Any, Any]] = []

    def read(self, given: Node) -> Schema:
        resolver = Registry().with_resource("", self._draft.create_resource(given)).resolver()
        self._names[id(given)] = "#"
        root = _checked(self._node(given, resolver, "$"), "$")
        targets = {"#": root}
        while self._unread:
            name, target, resolver = self._unread.pop()
            targets[name] = _checked(self._node(target, resolver, name, entered=True), name)
        return Schema(root, targets)

    def _node(self, given: Any, resolver: Any, place: str, *, entered: bool = False) -> Any:
        """What is malformed is passed on as it is, for the meta-schema to name."""
        if not isinstance(given, dict):
            return given
        if not entered and isinstance(given.get("$id", given.get("id")), str):
            resolver = resolver.in_subresource(self._draft.create_resource(given))
        references = [given[keyword] for keyword in _REFERENCES if keyword in given]
        node = {}
        if not (references and self._ignores_siblings):
            for keyword, value in _modern(given).items():
                if keyword in _KEYWORDS:
                    node[keyword] = self._value(keyword, value, resolver, f"{place}.{keyword}")
        if references:
            node["$ref"] = self._resolved(references[0], resolver)
        if given.get("nullable") is True:
            node = {"anyOf": [node, {"type": "null"}]}
        if isinstance(given.get("description"), str):
            node["description"] = given["description"]
        return node

    def _value(self, keyword: str, value: Any, resolver: Any, place: str) -> Any:
        if keyword == "pattern" and isinstance(value, str):
            _check_pattern(value, place)
        if keyword in _ONE_SCHEMA:
            return self._node(value, resolver, place)
        if keyword in _SCHEMA_LISTS and isinstance(value, list):
            return [self._node(item, resolver, f"{place}[{n}]") for n, item in enumerate(value)]
        if keyword in _SCHEMA_MAPS and isinstance(value, dict):
            for pattern in value if keyword == "patternProperties" else ():
                _check_pattern(pattern, place)
            return {
                key: self._node(item, resolver, f"{place}.{key}") for key, item in value.items()
            }
        return value

    def _resolved(self, reference: Any, resolver: Any) -> str:
        try:
            found = resolver.lookup(reference)
        except (Unresolvable, AttributeError, TypeError, ValueError):
            where = "is not in it" if str(reference).startswith("#") else "is outside it"
            raise InputError(
                f"The schema can't be used: {reference!r:.200} {where}, "
                "and a $ref is never fetched."
            ) from None
        if id(found.contents) not in self._names:
            # Under another $id the same words can name another target.
            taken = reference in self._names.values()
            name = f"{reference} ({len(self._names)})" if taken else reference
            self._names[id(found.contents)] = name
            self._unread.append((name, found.contents, found.resolver))
        return self._names[id(found.contents)]


def _modern(given: dict[str, Any]) -> dict[str, Any]:
    """One schema's own keywords, as draft 2020-12 has them."""
    node = dict(given)
    for flag, bound in (("exclusiveMinimum", "minimum"), ("exclusiveMaximum", "maximum")):
        if isinstance(node.get(flag), bool) and node.pop(flag) and bound in node:
            node[flag] = node.pop(bound)
    if isinstance(node.get("items"), list):
        if positions := node["items"]:
            node["prefixItems"] = positions
        node["items"] = node.get("additionalItems", True)
    if isinstance(node.get("dependencies"), dict):
        needs = node["dependencies"].items()
        node.setdefault("dependentRequired", {k: v for k, v in needs if isinstance(v, list)})
        node.setdefault("dependentSchemas", {k: v for k, v in needs if not isinstance(v, list)})
    # Draft 3 and Swagger's parameters mark a required property on the property itself.
    if isinstance(node.get("required"), bool):
        del node["required"]
    properties, required = node.get("properties"), node.get("required", [])
    if isinstance(properties, dict) and isinstance(required, list):
        for key, item in properties.items():
            if isinstance(item, dict) and item.get("required") is True and key not in required:
                node["required"] = required = [*required, key]
    return node


def _checked(node: Any, place: str) -> Node:
    meta = Draft202012Validator(Draft202012Validator.META_SCHEMA)
    if fault := best_match(meta.iter_errors(node)):
        cause = fault.context[0].message if fault.context else fault.message
        raise InputError(f"The schema is wrong at {place}{fault.json_path[1:]}: {cause[:300]}")
    checked: Node = node
    return checked


def _check_pattern(pattern: str, place: str) -> None:
    try:
        searcher(pattern)
    except ValueError as error:
        raise InputError(
            f"The schema is wrong at {place}: {pattern!r:.200} is no regular expression: {error}."
        ) from None


def _refuse_example(given: Node) -> None:
    """Unknown keywords are legal, so {"name": "string"} would allow any value at all."""
    if isinstance(given, bool):
        return
    if any(key in _KEYWORDS or key in _OLDER_KEYWORDS or key.startswith("$") for key in given):
        return
    for key in given:
        if key not in _ANNOTATIONS:
            raise InputError(
                f"The schema would allow any value: '{key}' is no keyword. A JSON Schema reads "
                '{"type": "object", "properties": {"name": {"type": "string"}}}.'
            )


def _number(literal: str) -> Decimal | int:
    """2.0 is as good a count as 2."""
    number = Decimal(literal)
    return int(number) if number == number.to_integral_value() else number

"""Turns a schema into Lark rules that admit every valid value, with its keys in any order.

A value often has to satisfy several schemas at once, as under `allOf` or beside a `$ref`. So each
rule stands for a list of schemas, its `parts`. A keyword that no rule can enforce is left to the
validator: the grammar may admit too much, but never too little.
"""

import json
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from kvchat.constraints.json_grammar import JsonGrammar, Scalar, spell
from kvchat.constraints.schema.numbers import number_term
from kvchat.constraints.schema.objects import Member, object_rules
from kvchat.constraints.schema.reader import Node, Schema
from kvchat.constraints.schema.strings import string_term
from kvchat.constraints.schema.validator import identity, matches, validated
from kvchat.constraints.text import literal
from kvchat.core.errors import InputError, OutputError

Parts = Sequence[dict[str, Any]]

_TYPES = ("object", "array", "string", "number", "integer", "boolean", "null")
_NEED_OTHER_KEYS = {"if", "not", "dependentRequired", "dependentSchemas", "unevaluatedProperties"}
_ONLY_CHECKED = _NEED_OTHER_KEYS | {"contains", "unevaluatedItems", "oneOf"}
_STRUCTURAL = {"type", "enum", "const", "description", "$ref", "allOf", "anyOf", "oneOf"}
_MOST_STEPS = 200_000  # Unions under `allOf` multiply, so the work needs an end.
_MOST_COUNTED = 1_000_000
_NOTHING = r"/[^\s\S]/"
_STRING = {"type": "string"}


def compile_schema(schema: Schema, name: str) -> tuple[JsonGrammar, bool]:
    """The grammar, whose rules begin with `name`, and whether it admits only valid values."""
    listed = opened = _Compiler(schema, name, unlisted_keys=False)
    if listed.left_keys_out:
        opened = _Compiler(schema, name, unlisted_keys=True)
    rules = ("\n".join(listed.rules),), ("\n".join(opened.rules),)
    grammar = JsonGrammar(name, *rules, tuple(listed.keys), tuple(listed.required))
    return grammar, listed.complete and opened.complete


class _Compiler:
    def __init__(self, schema: Schema, name: str, *, unlisted_keys: bool) -> None:
        self.rules: list[str] = []
        self.keys: dict[str, None] = {}
        self.required: dict[str, None] = {}
        self.complete = True
        self.left_keys_out = False
        self._schema = schema
        self._name = name
        self._unlisted_keys = unlisted_keys
        self._names: dict[frozenset[int], str | None] = {}
        self._scalars: dict[str, str] = {}
        self._alive: list[Any] = []  # Rules are found by the identities of their parts.
        self._steps = 0
        self._impossible: Parts = []  # The innermost cause of the latest rule that has no value.
        if (root := self._rule([schema.root])) is None:
            cause = json.dumps(self._impossible, default=float)[1:-1] or "'false'"
            raise InputError(f"The schema can't be used: no value satisfies {cause:.200}.")
        self.rules.append(f"{name}: {root}")

    def _rule(self, nodes: Sequence[Node], chosen: frozenset[int] = frozenset()) -> str | None:
        """The rule for values that satisfy all the nodes, or None if there is no such value.

        `chosen` has the identity of each union of which one option is among the nodes already.
        """
        parts = self._flattened(nodes)
        if parts is None:
            return None
        if self._steps > _MOST_STEPS:
            parts, chosen, self.complete = [], frozenset(), False
        key = chosen.union(map(id, parts))
        if key not in self._names:
            self._alive.append(parts)
            # Named before it is written, since it may refer to itself.
            name = self._names[key] = f"{self._name}_{len(self._names)}"
            options = [option for option in self._options(name, parts, chosen) if option]
            self.rules.append(f"{name}: {' | '.join(options) or _NOTHING}")
            self._impossible = [] if options else self._impossible or parts
            if not options:
                self._names[key] = None
        return self._names[key]

    def _flattened(self, nodes: Sequence[Node]) -> Parts | None:
        """The nodes, and what their `$ref` and `allOf` add, each once."""
        parts: dict[int, dict[str, Any]] = {}
        waiting = list(nodes)
        for node in waiting:
            self._steps += 1
            if node is False:
                return None
            if node is not True and id(node) not in parts:
                parts[id(node)] = node
                waiting += node.get("allOf", ())
                if "$ref" in node:
                    waiting.append(self._schema.targets[node["$ref"]])
        return [part for part in parts.values() if part.keys() - {"$ref", "allOf", "description"}]

    def _options(self, name: str, parts: Parts, chosen: frozenset[int]) -> list[str | None]:
        if any(part.keys() & _ONLY_CHECKED or part.get("uniqueItems") for part in parts):
            self.complete = False
        for union in (part[key] for part in parts for key in ("anyOf", "oneOf") if key in part):
            if id(union) not in chosen:
                return [self._rule([*parts, option], chosen | {id(union)}) for option in union]
        types = _types(parts)
        if any("enum" in part or "const" in part for part in parts):
            return self._members(name, parts, types)
        if not any("type" in part for part in parts) and any("properties" in p for p in parts):
            types = ["object"]  # By the letter a number would do too, but nobody means that.
        if "number" in types:
            types.remove("integer")
        return [self._of_type(kind, name, parts) for kind in types]

    def _of_type(self, kind: str, name: str, parts: Parts) -> str | None:
        match kind:
            case "object":
                return self._object(f"{name}_object", parts)
            case "array":
                return self._array(parts)
            case "string":
                return self._scalar(string_term(parts))
            case "number" | "integer":
                return self._scalar(number_term(kind, parts))
        return '"true" | "false"' if kind == "boolean" else '"null"'

    def _scalar(self, scalar: Scalar) -> str | None:
        self.complete &= scalar.complete
        if scalar.term and scalar.term not in self._scalars:
            self._steps += 100
            name = f"{self._name}_scalar_{len(self._scalars)}"
            name = self._scalars[scalar.term] = name.upper() if scalar.is_lexeme else name
            self.rules.append(f"{name}: {scalar.term}")
        return self._scalars[scalar.term] if scalar.term else None

    def _members(self, name: str, parts: Parts, types: list[str]) -> list[str | None]:
        """Those values of an `enum` or a `const` that the other keywords allow."""
        lists = [part["enum"] for part in parts if "enum" in part]
        lists += [[part["const"]] for part in parts if "const" in part]
        self._steps += sum(map(len, lists)) // 10
        shared = set.intersection(*({identity(value) for value in values} for values in lists))
        members = [v for v in lists[0] if identity(v) in shared and _type_of(v) in types]
        others = [{key: part[key] for key in part.keys() - _STRUCTURAL} for part in parts]
        if any(others):
            members = [value for value in members if self._satisfies(others, value)]
        options = [self._rule([_shape_of(v)]) for v in members if isinstance(v, dict | list)]
        if texts := [literal(spell(v)) for v in members if not isinstance(v, dict | list)]:
            self.rules.append(f"{name.upper()}: {' | '.join(texts)}")
            options.append(name.upper())
        return options

    def _satisfies(self, parts: Parts, value: Any) -> bool:
        self._steps += 1
        with suppress(OutputError):
            validated(Schema({"allOf": parts}, self._schema.targets), value)
            return True
        return False

    def _array(self, parts: Parts) -> str | None:
        least, most = self._counts(parts, "minItems", "maxItems")
        heads = []
        for index in range(max((len(part.get("prefixItems", ())) for part in parts), default=0)):
            if (head := self._rule([_item(part, index) for part in parts])) is None:
                most = index if most is None else min(most, index)
                break
            heads.append(head)
        rest = self._rule([part.get("items", True) for part in parts])
        if rest is None:
            most = len(heads) if most is None else min(most, len(heads))
        if most is not None and least > most:
            return None
        heads = (heads or [str(rest)])[:most]
        items = ""
        if most is None or most > len(heads):
            upper = "" if most is None else most - len(heads)
            items = f'("," ws {rest} ws){{{max(least - len(heads), 0)},{upper}}}'
        for index in reversed(range(len(heads))):
            comma = '"," ws' if index else ""
            items = f"{comma} {heads[index]} ws {items}"
            if index >= least:
                name = f"{self._name}_items_{len(self.rules)}"
                self.rules.append(f"{name}: {items}")
                items = f"{name}?"
        return f'"[" ws {items} "]"'

    def _object(self, name: str, parts: Parts) -> str | None:
        required = dict.fromkeys(key for part in parts for key in part.get("required", ()))
        described = dict.fromkeys(key for part in parts for key in part.get("properties", ()))
        listed = described | required
        least, most = self._counts(parts, "minProperties", "maxProperties")
        self.required |= required
        members = []
        for key in listed:
            self.keys[key] = None
            value = self._rule([node for part in parts for node in _property(part, key)])
            if value:
                members.append(Member(literal(spell(key)), value, key in required))
            elif key in required:
                return None
        # A model that is free to invent keys, once the mask has stopped it, rarely stops.
        keywords = {keyword for part in parts for keyword in part}
        silent = not keywords & {*_NEED_OTHER_KEYS, "additionalProperties"}
        listed_only = bool(described) and silent and least <= len(members)
        self.left_keys_out |= listed_only
        others = self._patterned_members(parts)
        if self._unlisted_keys or not listed_only:
            others += self._additional_members(name, parts, list(listed))
        if any("propertyNames" in part for part in parts) and listed:
            self.complete = False
        rules, complete = object_rules(name, members, others, least, most)
        self.rules += rules
        self.complete &= complete
        return name if rules else None

    def _patterned_members(self, parts: Parts) -> list[Member]:
        members = []
        for part in parts:
            for pattern, node in part.get("patternProperties", {}).items():
                self.complete = False  # A key may match another pattern too, or be a listed one.
                key, value = self._scalar(string_term([{"pattern": pattern}])), self._rule([node])
                if key and value:
                    members.append(Member(key, value))
        return members

    def _additional_members(self, name: str, parts: Parts, listed: list[str]) -> list[Member]:
        value = self._rule([part.get("additionalProperties", True) for part in parts])
        key: str | None = f"{name.upper()}_KEY"
        if value is None:
            return []
        if listed:
            self.rules.append(f"{key}: KEY & ~({' | '.join(literal(spell(k)) for k in listed)})")
        else:
            key = self._rule([_STRING, *(part.get("propertyNames", True) for part in parts)])
        return [Member(key, value)] if key else []

    def _counts(self, parts: Parts, lower: str, upper: str) -> tuple[int, int | None]:
        least = max((part.get(lower, 0) for part in parts), default=0)
        most = min((part.get(upper, _MOST_COUNTED) for part in parts), default=_MOST_COUNTED)
        return min(least, _MOST_COUNTED), most if most < _MOST_COUNTED else None


def _types(parts: Parts) -> list[str]:
    types = list(_TYPES)
    for part in parts:
        named = part.get("type", _TYPES)
        named = {named} if isinstance(named, str) else set(named)
        named |= {"integer"} if "number" in named else set()
        types = [kind for kind in types if kind in named]
    return types


def _type_of(value: Any) -> str:
    types = {dict: "object", list: "array", str: "string", Decimal: "number", int: "integer"}
    return (types | {bool: "boolean"}).get(type(value), "null")


def _shape_of(value: dict[str, Any] | list[Any]) -> Node:
    """A schema that only this value satisfies."""
    if isinstance(value, list):
        items = [{"const": item} for item in value]
        return {"type": "array", "prefixItems": items, "items": False, "minItems": len(items)}
    members = {key: {"const": item} for key, item in value.items()}
    return {"properties": members, "required": list(value), "additionalProperties": False}


def _item(part: dict[str, Any], index: int) -> Any:
    heads = part.get("prefixItems", ())
    return heads[index] if index < len(heads) else part.get("items", True)


def _property(part: dict[str, Any], key: str) -> list[Node]:
    nodes = [node for rx, node in part.get("patternProperties", {}).items() if matches(rx, key)]
    if key in part.get("properties", ()):
        nodes.append(part["properties"][key])
    return nodes or [part.get("additionalProperties", True)]

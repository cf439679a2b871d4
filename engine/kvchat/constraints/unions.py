"""Spares Pydantic from trying every option of a union at every level of a recursive type.

Given `Add | Sub | Mul | Div`, it validates each operand once for each option, which is four times
the work for each level. Here a `Literal` field that rules an option out is looked at first.
"""

from typing import Any

from pydantic_core import SchemaValidator, core_schema

_SCALARS = {"int", "float", "str", "bool", "none", "literal", "enum", "list", "tuple"}
_USERS_OWN = {"default", "metadata"}
_EVERY_OPTION = -1


def validator_for(schema: Any) -> SchemaValidator:
    """Takes Pydantic's core schema of a type."""
    definitions = {part["ref"]: part for part in schema.get("definitions", ())}

    def rewritten(node: Any) -> Any:
        if isinstance(node, list):
            return list(map(rewritten, node))
        if not isinstance(node, dict):
            return node
        copy = {key: item if key in _USERS_OWN else rewritten(item) for key, item in node.items()}
        return _tagged(copy, definitions) if copy.get("type") == "union" else copy

    # Otherwise each class would bring the validator that it already has.
    return SchemaValidator(rewritten(schema), _use_prebuilt=False)


def _tagged(union: Any, definitions: dict[str, Any]) -> Any:
    options = {
        index: option[0] if isinstance(option, tuple) else option
        for index, option in enumerate(union["choices"])
    }
    tags = {
        index: _literal_fields(option, definitions)
        for index, option in options.items()
        if option["type"] not in _SCALARS
    }

    def choose(value: Any) -> int:
        fitting = [
            index
            for index, fields in tags.items()
            if isinstance(value, dict)
            and all(value[key] in fields[key] for key in fields.keys() & value.keys())
        ]
        return fitting[0] if len(fitting) == 1 else _EVERY_OPTION

    name = union.pop("ref", None)
    return core_schema.tagged_union_schema(options | {_EVERY_OPTION: union}, choose, ref=name)


def _literal_fields(option: Any, definitions: dict[str, Any]) -> dict[str, list[Any]]:
    """The values that each `Literal` field of a model allows, where they are text."""
    option = definitions.get(option.get("schema_ref"), option)
    fields = option["schema"].get("fields", {}) if option["type"] == "model" else {}
    found = {}
    for name, field in fields.items():
        kind = (
            field["schema"]["schema"] if field["schema"]["type"] == "default" else field["schema"]
        )
        is_text = kind["type"] == "literal" and {type(one) for one in kind["expected"]} == {str}
        if is_text and "validation_alias" not in field:
            found[name] = kind["expected"]
    return found

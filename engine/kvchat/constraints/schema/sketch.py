"""A schema written as the value that it asks for: shorter, and harder to recite by mistake."""

import json
from typing import Any

from kvchat.constraints.schema.reader import Schema

_BOUNDS: tuple[str, ...] = ("format", "pattern", "minimum", "maximum", "minItems", "maxItems")
_BOUNDS += ("uniqueItems", "minLength", "maxLength")
_BOUNDS += ("exclusiveMinimum", "exclusiveMaximum", "multipleOf")
_MAX_REFS = 50  # References can multiply a small schema without end.


def sketch(whole: Schema) -> str:
    followed: list[str] = []

    def draw(schema: Any, path: tuple[str, ...]) -> str:
        if not isinstance(schema, dict):
            return "any"
        notes = [f"{key} {schema[key]}" for key in _BOUNDS if key in schema]
        notes += [schema["description"]] if path and "description" in schema else []
        return shape(schema, (*path, "")) + (f" ({'; '.join(notes)})" if notes else "")

    def shape(schema: dict[str, Any], path: tuple[str, ...]) -> str:
        if ref := schema.get("$ref"):
            followed.append(ref)
            again = ref in path or ref == "#" or len(followed) > _MAX_REFS
            return "{...}" if again else draw(whole.targets[ref], (*path, ref))
        if "enum" in schema or "const" in schema:
            return " | ".join(map(_quote, schema.get("enum", [schema.get("const")])))
        if properties := schema.get("properties"):
            fields = (f"{_quote(name)}: {draw(item, path)}" for name, item in properties.items())
            own = "{" + ", ".join(fields) + "}"
        else:
            own = plain(schema, path)
        options = schema.get("anyOf") or schema.get("oneOf") or []
        options = options or [schema[key] for key in ("then", "else") if key in schema]
        parts = [own, *(draw(part, path) for part in schema.get("allOf", ()))]
        if "any" not in (drawn := [draw(option, path) for option in options]) and drawn:
            parts = [*parts[not properties :], " | ".join(drawn)]
        return " and ".join(part for part in parts if part != "any") or "any"

    def plain(schema: dict[str, Any], path: tuple[str, ...]) -> str:
        if values := schema.get("additionalProperties"):
            return f'{{"...": {draw(values, path)}}}'
        if items := schema.get("prefixItems"):
            return "[" + ", ".join(draw(item, path) for item in items) + "]"
        if "items" in schema:
            return f"[{draw(schema['items'], path)}, ...]"
        kind = schema.get("type", "any")
        return " | ".join(kind) if isinstance(kind, list) else str(kind)

    return draw(whole.root, ())


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)

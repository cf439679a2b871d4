"""A schema written as the value that it asks for: shorter, and harder to recite by mistake."""

import json
from typing import Any

from kvchat.constraints.schema import Schema

_BOUNDS = ("format", "pattern", "minimum", "maximum", "minItems", "maxItems", "uniqueItems")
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
        if options := schema.get("anyOf") or schema.get("oneOf"):
            return " | ".join(draw(option, path) for option in options)
        if len(schema.get("allOf", ())) == 1 and "properties" not in schema:
            return draw(schema["allOf"][0], path)
        if properties := schema.get("properties"):
            fields = (f"{_quote(name)}: {draw(item, path)}" for name, item in properties.items())
            return "{" + ", ".join(fields) + "}"
        if items := schema.get("prefixItems"):
            return "[" + ", ".join(draw(item, path) for item in items) + "]"
        if "items" in schema:
            return f"[{draw(schema['items'], path)}, ...]"
        kind = schema.get("type", "any")
        return " | ".join(kind) if isinstance(kind, list) else str(kind)

    return draw(whole.root, ())


def _quote(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False, default=float)

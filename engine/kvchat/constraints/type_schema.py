"""The JSON Schema of a Python type or function, which admits all that Pydantic would accept."""

import re
from typing import Any

from pydantic.json_schema import GenerateJsonSchema

Json = dict[str, Any]

# Pydantic names formats that are narrower than its types: `date-time` must have a time zone.
_WIDER_FORMATS = {
    "date-time": "iso-date-time",
    "time": "iso-time",
    "duration": "iso-duration",
    "uri": "iri",
    "email": "idn-email",
}
_WORD = r"\p{L}\p{M}\p{Nd}\p{Pc}"
_ESCAPE = re.compile(r"\\.", re.DOTALL)
_ESCAPE_OR_CLASS = re.compile(r"\\.|\[(?:\\.|[^\]\\])*\]", re.DOTALL)


class TypeSchema(GenerateJsonSchema):
    def generate_inner(self, schema: Any) -> Json:
        generated = super().generate_inner(schema)
        described = self.resolve_ref_schema(generated) if "ref" in schema else generated
        if described.get("format") in _WIDER_FORMATS and schema.get("tz_constraint") != "aware":
            described["format"] = _WIDER_FORMATS[described["format"]]
        if schema["type"] == "str" and "pattern" in described:
            described["pattern"] = _ESCAPE_OR_CLASS.sub(_with_all_letters, described["pattern"])
        # A class has no place for other keys, so what a model put under one would be lost.
        if described.get("properties") and schema["type"] != "model-fields":
            described.setdefault("additionalProperties", False)
        return generated

    def tagged_union_schema(self, schema: Any) -> Json:
        """Pydantic needs the tag, even where each option has a default for it."""
        generated = super().tagged_union_schema(schema)
        if tag := generated.get("discriminator", {}).get("propertyName"):
            generated["required"] = [tag]
        return generated

    def dict_schema(self, schema: Any) -> Json:
        generated = super().dict_schema(schema)
        if schema.get("keys_schema", {}).get("type") == "int":
            generated["propertyNames"] = {"pattern": "^-?[0-9]+$"}
        return generated


def _with_all_letters(found: re.Match[str]) -> str:
    r"""To Pydantic `\w` is a letter of any script. In a JSON Schema it is only ASCII."""
    if found[0] == r"\w":
        return f"[{_WORD}]"
    return _ESCAPE.sub(lambda escape: _WORD if escape[0] == r"\w" else escape[0], found[0])

"""A model's Jinja chat template, run in a sandbox with what transformers gives it."""

import json
import re
from datetime import date
from pathlib import Path
from typing import Any, NoReturn

import jinja2
from jinja2.sandbox import ImmutableSandboxedEnvironment

from kvchat.core.errors import InputError, SetupError
from kvchat.core.files import read_text
from kvchat.models.profile import optional_json


class JinjaTemplate:
    def __init__(self, folder: Path) -> None:
        config = optional_json(folder / "tokenizer_config.json")
        tokens = optional_json(folder / "special_tokens_map.json") | config
        self.special_tokens: dict[str, str] = {
            name: token["content"] if isinstance(token, dict) else token
            for name, token in tokens.items()
            if name.endswith("_token") and isinstance(token, str | dict)
        }
        self.source = _find_source(folder, config)
        environment = ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        environment.filters["tojson"] = _to_json
        environment.globals["raise_exception"] = _refuse
        # These tags mark the assistant's part for training, and render as their content.
        plain = re.sub(r"(\{%[-+]?\s*)generation\b(?=\s*[-+]?%})", r"\1if true", self.source)
        try:
            self._template = environment.from_string(plain.replace("endgeneration", "endif"))
        except jinja2.TemplateSyntaxError as error:
            raise SetupError(
                f"The chat template is broken at line {error.lineno}: {error}"
            ) from None

    def render(self, today: date, **variables: Any) -> str:
        if not self.source:
            raise SetupError(
                "This model has no chat template, so it is probably a base model. "
                "Choose its instruct version, or continue plain text with: kvchat ask --raw"
            )
        try:
            return self._template.render(
                self.special_tokens, strftime_now=today.strftime, **variables
            )
        except (jinja2.TemplateError, TypeError, ValueError, LookupError) as error:
            raise InputError(f"The model's template refuses this conversation: {error}") from None


def _find_source(folder: Path, config: dict[str, Any]) -> str:
    if (file := folder / "chat_template.jinja").exists():
        return read_text(file)
    source = (config | optional_json(folder / "chat_template.json")).get("chat_template") or ""
    if isinstance(source, list):
        source = {entry["name"]: entry["template"] for entry in source}.get("default", "")
    return str(source)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes for HTML and sorts keys, which no model was trained on."""
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def _refuse(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)

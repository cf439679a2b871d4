"""The one optional file that holds a user's defaults for `kvchat chat`."""

from pathlib import Path
from typing import Any, Literal, Self

from pydantic import ConfigDict, Field

from kvchat.core.errors import InputError, suggest
from kvchat.core.files import home, parse_json, read_text
from kvchat.core.options import EngineOptions
from kvchat.core.settings import Settings
from kvchat.core.validation import Checked, at


class Config(Checked):
    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    model: str | None = None
    precision: str = EngineOptions.precision
    system: str | None = None
    settings: dict[str, Any] = Field(default={})
    tools: bool = False
    """Whether the built-in tools start switched on."""
    mcp_servers: dict[str, dict[str, Any]] = Field(default={}, alias="mcpServers")
    theme: Literal["dark", "light"] = "dark"

    @classmethod
    def load(cls, path: Path | None = None) -> Self:
        """A file that was named must exist. The default one need not."""
        if path is None:
            path = home("config") / "config.json"
            if not path.exists():
                return cls()
        value = parse_json(read_text(path).rstrip() or "{}", str(path))
        if not isinstance(value, dict):
            raise InputError(f'{path} should hold an object, such as {{"system": "Be brief."}}.')
        names = {name.lower(): name for name in cls.model_json_schema()["properties"]}
        known = {}
        for key, item in value.items():
            if (name := names.get(key.lower().replace("_", ""))) is None:
                raise InputError(f"{path}: there is no key '{key}'. {suggest(key, names.values())}")
            known[name] = item
        with at(path):
            config = cls.read({key: item for key, item in known.items() if item is not None})
            Settings.merged(config.settings)
            EngineOptions(precision=config.precision)
        return config

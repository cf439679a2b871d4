"""The `mcpServers` configuration that MCP clients share. Reading it starts nothing."""

import os
import re
from typing import Any, Literal

from pydantic import ConfigDict, Field

from kvchat.core.errors import InputError
from kvchat.core.validation import Checked


class ServerConfig(Checked):
    """Other keys are ignored, since the same file serves other clients."""

    model_config = ConfigDict(coerce_numbers_to_str=True)

    type: Literal["stdio", "http", "streamable-http", "streamableHttp", "sse"] | None = None
    command: str = ""
    args: list[str] = Field(default=[])
    env: dict[str, str] = Field(default={})
    cwd: str | None = None
    url: str = ""
    headers: dict[str, str] = Field(default={})
    disabled: bool = False

    def expanded(self) -> "ServerConfig":
        """With each ${NAME} or ${NAME:-default} filled in from the environment."""
        return self.model_validate(_expand(self.model_dump()))


def read_servers(config: Any) -> dict[str, ServerConfig]:
    """The enabled servers, from the value of `mcpServers` or from an object that holds it."""
    if isinstance(config, dict):
        config = config.get("mcpServers", config)
    if not isinstance(config, dict):
        raise InputError("mcpServers must be an object, with an entry for each server's name.")
    servers = {name: _server(entry, f"mcpServers.{name}") for name, entry in config.items()}
    return {name: server for name, server in servers.items() if not server.disabled}


def _server(entry: Any, place: str) -> ServerConfig:
    server = ServerConfig.read(entry, place)
    if bool(server.command) == bool(server.url):
        raise InputError(f"{place} needs either a command or a url.")
    if server.type and (server.type == "stdio") != bool(server.command):
        raise InputError(f"{place} has the wrong type: stdio takes a command, the others a url.")
    if server.url and not server.url.lower().startswith(("http://", "https://", "${")):
        raise InputError(f"{place}.url must begin with http:// or https://.")
    return server


def _expand(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _expand(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_expand(item) for item in value]
    if isinstance(value, str):
        return re.sub(r"\$\{(?:env:)?(\w+)(?::-([^{}]*))?\}", _variable, value)
    return value


def _variable(found: re.Match[str]) -> str:
    if (value := os.environ.get(found[1], found[2])) is None:
        raise InputError(f"The environment variable {found[1]} is not set.")
    return value

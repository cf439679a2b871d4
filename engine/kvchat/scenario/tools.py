"""A scenario's tools. Those that are code or a server run only where the user allows it."""

import json
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from importlib import import_module
from importlib.util import module_from_spec, spec_from_file_location
from pathlib import Path
from typing import Any

from kvchat.core.errors import InputError, suggest
from kvchat.core.messages import ToolSpec
from kvchat.core.request import Request
from kvchat.core.validation import at
from kvchat.scenario.script import Scenario, TurnStep
from kvchat.tools.mcp.servers import McpServers
from kvchat.tools.tool import Tool


def as_result(value: Any) -> str:
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def check_tool_choice(turn: TurnStep, names: Sequence[str]) -> None:
    """A request knows which names and choices go together."""
    Request(turn.messages, tools=tuple(map(ToolSpec, names)), tool_choice=turn.tool_choice)


def check_allowed(scenario: Scenario, *, allow_code: bool) -> None:
    wishes = [f"import {function}" for function in scenario.functions]
    wishes += [f"use the MCP server '{name}'" for name in scenario.mcp_servers]
    if wishes and not allow_code:
        raise InputError(
            f"{scenario.path} wants to {' and '.join(wishes)}. If you trust the file, "
            "pass --allow-code (under pytest, --kvchat-allow-code)."
        )


def check_files(scenario: Scenario) -> None:
    """A stranger's scenario could name any file, and an endpoint would be sent it."""
    folders = (scenario.path.parent.resolve(), Path.cwd().resolve())
    for path in sorted(scenario.attachments):
        if not any(map(path.resolve().is_relative_to, folders)):
            raise InputError(
                f"{scenario.path} would send {path.resolve()} to the endpoint, which is outside "
                "its own folder and the working folder. If you trust the file, pass "
                "--allow-files (under pytest, --kvchat-allow-files)."
            )


@contextmanager
def open_tools(
    scenario: Scenario, on_note: Callable[[str], None], *, allow_code: bool
) -> Iterator[list[Tool]]:
    check_allowed(scenario, allow_code=allow_code)
    with ExitStack() as stack:
        with at(scenario.path):
            tools = [*scenario.tools, *_import_tools(scenario.functions)]
            servers = McpServers(scenario.mcp_servers, reserved=[tool.spec.name for tool in tools])
            tools += stack.enter_context(servers).tools
            for note in servers.skipped:
                on_note(note)
            for turn in scenario.turns:
                check_tool_choice(turn, [tool.spec.name for tool in tools])
        yield tools


def _import_tools(functions: Sequence[str]) -> Iterator[Tool]:
    """A file runs afresh for each scenario, and once for all its functions: they share state."""
    import_once = cache(_import)
    for function in functions:
        source, _, name = function.rpartition(":")
        names = import_once(source)
        if not callable(found := names.get(name)):
            public = [key for key, value in names.items() if callable(value) and key[0] != "_"]
            raise InputError(f"{source} has no function '{name}'. {suggest(name, public)}")
        yield Tool.of(found)


def _import(source: str) -> dict[str, Any]:
    try:
        if not source.endswith(".py"):
            return vars(import_module(source))
        spec = spec_from_file_location(f"kvchat_tools_{Path(source).stem}", source)
        assert spec and spec.loader, "a .py file has a loader"
        # Pydantic and dataclasses look up a module by its name, to read its annotations.
        module = sys.modules[spec.name] = module_from_spec(spec)
        spec.loader.exec_module(module)
        return vars(module)
    except (Exception, SystemExit) as error:
        raise InputError(f"Can't import {source}: {type(error).__name__}: {error}") from None

"""The tools that a chat can switch on: kvchat's own, and those of the user's MCP servers."""

from collections.abc import Callable
from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from threading import Thread
from typing import Any

import kvchat
from kvchat import KvchatError, Tool
from kvchat.chat.conversation import Setup


class Toolbox:
    def __init__(self, servers: dict[str, dict[str, Any]], warn: Callable[[str], None]) -> None:
        self._warn = warn
        self._served: list[Tool] = []
        self._running = ExitStack()
        self._starter = Thread(target=self._start, args=(servers,), daemon=True)

    def start(self) -> None:
        """In the background, while the model loads."""
        self._starter.start()

    def states(self, setup: Setup) -> list[tuple[Tool, bool]]:
        """Every tool, and whether it is on."""
        self._starter.join()
        defaults = [(tool, setup.builtin_tools) for tool in self._builtin]
        defaults += [(tool, True) for tool in self._served]
        return [(tool, setup.switched.get(tool.spec.name, on)) for tool, on in defaults]

    def active(self, setup: Setup) -> list[Tool]:
        self._starter.join()
        # Most chats have none, and need not pay for checking their schemas.
        return [tool for tool, on in self.states(setup) if on] if self.in_use(setup) else []

    def in_use(self, setup: Setup) -> bool:
        """Whether any tool is on. Unlike the other methods, this never waits."""
        served = {tool.spec.name: True for tool in self._served}
        return setup.builtin_tools or any((served | setup.switched).values())

    def close(self) -> None:
        self._running.close()

    @cached_property
    def _builtin(self) -> list[Tool]:
        return kvchat.builtin_tools(Path.cwd())

    def _start(self, servers: dict[str, dict[str, Any]]) -> None:
        if not servers:
            return
        reserved = [tool.spec.name for tool in self._builtin]
        try:
            running = self._running.enter_context(kvchat.McpServers(servers, reserved=reserved))
        except KvchatError as error:
            self._warn(f"{error}\nThe chat goes on without MCP tools.")
            return
        self._served = running.tools
        for sentence in running.skipped:
            self._warn(sentence)

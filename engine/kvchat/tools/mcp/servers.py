"""The tools of MCP servers, for a chat."""

import re
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from functools import partial
from typing import TYPE_CHECKING, Any, Self

from kvchat.core.backend import Closing
from kvchat.core.errors import InputError, missing_extra
from kvchat.core.messages import ToolSpec
from kvchat.tools.mcp.config import read_servers
from kvchat.tools.tool import Tool

if TYPE_CHECKING:
    from kvchat.tools.mcp.connection import Connection


class McpServers(Closing):
    """Making one only checks the configuration. Entering it starts the servers, all or none."""

    def __init__(
        self,
        config: dict[str, Any],
        *,
        reserved: Iterable[str] = (),
        start_timeout: float = 60.0,
        call_timeout: float = 60.0,
    ) -> None:
        """`reserved` holds the names of the chat's other tools, which these must not take."""
        self.tools: list[Tool] = []
        """Each needs approval. Where two would share a name, the server's name comes first."""
        self.skipped: list[str] = []
        """A sentence about each tool that can't be used."""
        self._servers = read_servers(config)
        self._reserved = set(reserved)
        self._start_timeout, self._call_timeout = start_timeout, call_timeout
        self._running = ExitStack()

    def __enter__(self) -> Self:
        self.close()
        if not self._servers:
            return self
        try:
            from anyio.from_thread import start_blocking_portal

            from kvchat.tools.mcp.connection import Connection
        except ImportError:
            raise missing_extra("mcp", "An MCP server") from None
        with ExitStack() as starting:
            portal = starting.enter_context(start_blocking_portal())
            starting.callback(portal.call, portal.stop, True)
            connections = [
                Connection(name, config, portal) for name, config in self._servers.items()
            ]
            self.skipped = []
            self.tools = list(self._gather(connections))
            self._running = starting.pop_all()
        return self

    def close(self) -> None:
        """End every connection, and every process that was started."""
        self._running.close()

    def _gather(self, connections: "list[Connection]") -> Iterator[Tool]:
        offered = [
            (connection, tool)
            for connection in connections
            for tool in connection.tools(self._start_timeout)
        ]
        uses = Counter([*self._reserved, *(tool.name for _, tool in offered)])
        taken = set(self._reserved)
        for connection, tool in offered:
            prefix = re.sub(r"[^A-Za-z0-9-]", "_", connection.name)
            name = tool.name if uses[tool.name] == 1 else f"{prefix}_{tool.name}"
            spec = ToolSpec(name, (tool.description or "").strip(), tool.input_schema)
            run = partial(connection.call, tool.name)
            try:
                if name in taken:
                    raise InputError(f"Another tool is named '{name}'.")
                yield Tool(spec, run, needs_approval=True, timeout=self._call_timeout)
                taken.add(name)
            except InputError as error:
                self.skipped.append(
                    f"A tool of MCP server '{connection.name}' is left out. {error}"
                )

"""The connection to one MCP server, through the official SDK."""

import asyncio
import json
import logging
import os
from collections.abc import AsyncIterator
from concurrent.futures import Future
from contextlib import asynccontextmanager
from threading import Thread
from typing import Any

import anyio
import httpx2
from anyio.from_thread import BlockingPortal
from mcp import Client, StdioServerParameters, types
from mcp.client.sse import sse_client
from mcp.client.stdio import stdio_client
from mcp.client.streamable_http import streamable_http_client

from kvchat.core.errors import SetupError, TurnError
from kvchat.tools.mcp.config import ServerConfig

_MAX_TOOLS = 1000
_KEPT_BYTES = 600

# With no handler at all, Python prints the SDK's tracebacks over whatever the terminal shows.
for _logger in ("mcp", "client"):
    logging.getLogger(_logger).addHandler(logging.NullHandler())


class Connection:
    """Starts connecting at once, and stays connected until the portal cancels its tasks."""

    def __init__(self, name: str, config: ServerConfig, portal: BlockingPortal) -> None:
        self.name = name
        self._portal = portal
        self._ready: Future[tuple[Client, list[types.Tool]]] = Future()
        self._ended = False
        self._printed = b""
        self._collector: Thread | None = None
        portal.start_task_soon(self._stay_connected, config)

    def tools(self, timeout: float) -> list[types.Tool]:
        try:
            return self._ready.result(timeout)[1]
        except TimeoutError:
            cause = f"it gave no answer within {timeout:g} seconds"
        except Exception as error:
            cause = _cause(error)
        raise SetupError(f"MCP server '{self.name}' didn't start: {cause}.{self._last_words()}")

    async def call(self, tool: str, arguments: dict[str, Any]) -> str:
        """If this is cancelled, the SDK tells the server."""
        if self._ended:
            raise TurnError(f"MCP server '{self.name}' has stopped.{self._last_words()}")
        client, _ = self._ready.result()
        try:
            calling = self._portal.start_task_soon(client.call_tool, tool, arguments)
            result = await asyncio.wrap_future(calling)
        except Exception as error:
            fault = f"MCP server '{self.name}' failed: {_cause(error)}.{self._last_words()}"
            raise TurnError(fault) from None
        text = "\n".join(map(_as_text, result.content))
        if not text and result.structured_content is not None:
            text = json.dumps(result.structured_content, ensure_ascii=False)
        return f"Error: {text}" if result.is_error else text

    async def _stay_connected(self, config: ServerConfig) -> None:
        """One task enters and leaves the SDK's contexts, as anyio demands."""
        try:
            async with Client(self._transport(config.expanded())) as client:
                self._ready.set_result((client, await _all_tools(client)))
                await anyio.sleep_forever()
        except Exception as error:
            if not self._ready.done():
                self._ready.set_exception(error)
        finally:
            self._ended = True

    @asynccontextmanager
    async def _transport(self, config: ServerConfig) -> AsyncIterator[Any]:
        if config.command:
            # The SDK adds only PATH, HOME and the like to the variables that it is given.
            launch = StdioServerParameters(
                command=config.command, args=config.args, env=config.env, cwd=config.cwd
            )
            reading, writing = os.pipe()
            self._collector = Thread(target=self._collect, args=(reading,), daemon=True)
            self._collector.start()
            with os.fdopen(writing, "w", encoding="utf-8") as stderr:
                async with stdio_client(launch, stderr) as streams:
                    stderr.close()  # The server has its own copy.
                    yield streams
        elif config.type == "sse":
            async with sse_client(config.url, config.headers) as streams:
                yield streams
        else:
            patience = httpx2.Timeout(30, read=None)  # Each call has a limit of its own.
            async with (
                httpx2.AsyncClient(headers=config.headers, timeout=patience) as http,
                streamable_http_client(config.url, http_client=http) as streams,
            ):
                yield streams

    def _collect(self, pipe: int) -> None:
        while piece := os.read(pipe, 65536):
            self._printed = (self._printed + piece)[-_KEPT_BYTES:]
        os.close(pipe)

    def _last_words(self) -> str:
        if self._collector:
            self._collector.join(0.2)
        lines = self._printed.decode(errors="replace").strip().splitlines()
        return f" It last said: {' '.join(line.strip() for line in lines[-3:])}" if lines else ""


async def _all_tools(client: Client) -> list[types.Tool]:
    tools: list[types.Tool] = []
    cursor = None
    while client.server_capabilities.tools is not None:
        page = await client.list_tools(cursor=cursor)
        tools += page.tools
        if len(tools) > _MAX_TOOLS:
            raise SetupError(f"it has more than the limit of {_MAX_TOOLS:,} tools")
        if not (cursor := page.next_cursor):
            break
    return tools


def _as_text(block: types.ContentBlock) -> str:
    match block:
        case types.TextContent():
            return block.text
        case types.EmbeddedResource(resource=types.TextResourceContents() as resource):
            return resource.text
        case types.ResourceLink():
            return f"[{block.name}: {block.uri}]"
    return f"[{block.type} left out]"


def _cause(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    return str(error).rstrip(".") or type(error).__name__

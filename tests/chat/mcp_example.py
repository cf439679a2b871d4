"""A real MCP server for the tests. Run it with no argument for stdio, or with http or sse."""

import os
import socket
import sys
from pathlib import Path
from typing import Annotated

import anyio
import uvicorn
from mcp.server.mcpserver import Context, Image, MCPServer
from mcp.server.mcpserver.exceptions import ToolError
from pydantic import WithJsonSchema

server = MCPServer("example")


@server.tool()
def add(a: int, b: int) -> int:
    """Add two numbers."""
    print("adding, noisily", file=sys.stderr, flush=True)
    return a + b


@server.tool()
def variable(name: str) -> str:
    return os.environ.get(name, "unset")


@server.tool()
def header(name: str, context: Context) -> str:
    return context.request_context.request.headers.get(name, "unset")


@server.tool()
def pid() -> int:
    return os.getpid()


@server.tool()
def picture() -> Image:
    return Image(data=b"pixels", format="png")


@server.tool()
def refuse() -> str:
    raise ToolError("out of stock")


@server.tool()
async def hang() -> str:
    await anyio.sleep_forever()


@server.tool()
async def pay(receipt: str) -> str:
    """Says in a file how far it got."""
    Path(receipt).write_text("begun", encoding="utf-8")
    try:
        await anyio.sleep_forever()
    finally:
        Path(receipt).write_text("told to stop", encoding="utf-8")


@server.tool()
def die() -> str:
    print("disk on fire", file=sys.stderr, flush=True)
    os._exit(1)


@server.tool()
def unusable(value: Annotated[int, WithJsonSchema({"type": "whole"})]) -> int:
    return value


if __name__ == "__main__":
    if len(sys.argv) == 1:
        os.write(1, b"a banner that is not JSON\n")
        server.run()
    else:
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        app = server.sse_app() if sys.argv[1] == "sse" else server.streamable_http_app()
        uvicorn.Server(uvicorn.Config(app, log_level="critical")).run([listener])

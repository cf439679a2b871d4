"""The socket, and the web server on it."""

import socket
from ipaddress import ip_address
from typing import Any

import uvicorn
from fastapi import FastAPI

from kvchat.core.errors import InputError, SetupError
from kvchat.server.policy import BODY_SECONDS

_TICKS_A_SECOND = 10


def listen(host: str, port: int, *, has_key: bool) -> socket.socket:
    """Called before the model loads, so that a taken port is reported at once."""
    try:
        # IPv4 first, where a name has both, since not every client tries the other.
        found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
        family, *_, address = min(found, key=lambda entry: entry[0])
        if not (has_key or ip_address(address[0]).is_loopback):
            raise InputError(f"Other machines can reach {host}, so serving on it needs --api-key.")
        listener = socket.create_server(address, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", None) or error).partition(" (while")[0]
        raise SetupError(
            f"Can't listen on {host}, port {port}: {cause}. Choose another --host or --port."
        ) from None
    # asyncio leaves Nagle's algorithm on for a socket made this way, which holds tokens back.
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def is_public(listener: socket.socket) -> bool:
    return not ip_address(listener.getsockname()[0]).is_loopback


def url_of(listener: socket.socket) -> str:
    host, port, *_ = listener.getsockname()
    return f"http://[{host}]:{port}/v1" if ":" in host else f"http://{host}:{port}/v1"


def web_server(app: FastAPI) -> uvicorn.Server:
    config = uvicorn.Config(
        app,
        log_level="warning",
        access_log=False,
        lifespan="off",
        ws="none",
        proxy_headers=False,
        server_header=False,
        timeout_keep_alive=75,  # Longer than clients keep a connection, so none is cut in use.
    )
    return _Server(config)


class _Server(uvicorn.Server):
    _unheard: frozenset[object] = frozenset()

    async def on_tick(self, counter: int) -> bool:
        """Hang up on a client that never finishes its headers. uvicorn would wait for ever."""
        if counter % (BODY_SECONDS * _TICKS_A_SECOND) == 0:
            connections: Any = self.server_state.connections
            unheard = frozenset(one for one in connections if one.cycle is None)
            for connection in unheard & self._unheard:
                connection.transport.abort()
            self._unheard = unheard
        return await super().on_tick(counter)

    async def shutdown(self, sockets: list[socket.socket] | None = None) -> None:
        """Hang up on every client, which cancels its work. uvicorn would wait for each reply."""
        for connection in list(self.server_state.connections):
            connection.transport.abort()
        await super().shutdown(sockets)

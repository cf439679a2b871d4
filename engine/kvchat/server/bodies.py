"""Receives the bodies of requests, within limits of size and time."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from starlette.requests import ClientDisconnect, Request

from kvchat.server import policy
from kvchat.server.errors import RefusalError


class Bodies:
    """Used from the event loop only."""

    def __init__(self) -> None:
        self._bytes = 0

    @asynccontextmanager
    async def read(self, http: Request) -> AsyncIterator[bytes]:
        """The body counts against the limit for all bodies until the block ends."""
        body = bytearray()
        try:
            await self._receive(http, body)
            yield bytes(body)
        finally:
            self._bytes -= len(body)

    async def _receive(self, http: Request, body: bytearray) -> None:
        _check_size(int(http.headers.get("content-length", 0)))
        clock = asyncio.get_running_loop().time
        try:
            async with (
                asyncio.timeout(policy.BODY_SECONDS),
                asyncio.timeout(policy.SILENCE_SECONDS) as silence,
            ):
                async for piece in http.stream():
                    silence.reschedule(clock() + policy.SILENCE_SECONDS)
                    body += piece
                    self._bytes += len(piece)
                    _check_size(len(body))
                    if self._bytes > policy.MAX_UNREAD_BYTES and len(body) > policy.SMALL_BYTES:
                        busy = "Too many large requests are arriving at once. Try again."
                        raise RefusalError(429, "queue_full", busy)
        except (TimeoutError, ClientDisconnect):
            late = (
                f"The body didn't arrive within {policy.BODY_SECONDS} seconds, "
                f"or it paused for {policy.SILENCE_SECONDS}."
            )
            raise RefusalError(408, "body_timeout", late) from None


def _check_size(size: int) -> None:
    if size > policy.MAX_BODY_BYTES:
        limit = f"The body is larger than the limit of {policy.MAX_BODY_BYTES // 2**20} MB."
        raise RefusalError(413, "body_too_large", limit)

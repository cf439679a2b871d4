"""Carries one reply from the thread that reads it to the event loop."""

import asyncio
import threading
from collections import deque
from contextlib import closing, suppress
from dataclasses import replace

from kvchat.core.backend import Backend
from kvchat.core.events import Event, Reasoning, Text
from kvchat.core.request import Request
from kvchat.server.errors import RefusalError
from kvchat.worker import WorkerError

TICK_SECONDS = 0.05


class EventChannel:
    """The first and last tokens are passed on at once, and those between on a tick.

    The model keeps every core busy, so waking the server and its client for each token slows it.
    A slow reader never holds the model up: its events pile up here.
    """

    def __init__(self) -> None:
        self.cancel = threading.Event()
        self._loop = asyncio.get_running_loop()
        self._posted: deque[Event | Exception] = deque()
        self._urgent = asyncio.Event()
        self._flowing = False

    def start(self, backend: Backend, request: Request) -> None:
        def generate() -> None:
            begun = False
            for is_last_try in (False, True):
                try:
                    with closing(backend.generate(request, self.cancel)) as events:
                        for event in events:
                            begun = True
                            self.post(event)
                except Exception as error:
                    if isinstance(error, WorkerError) and not (begun or is_last_try):
                        continue  # It was only waiting when the model's process ended.
                    self.post(error)
                return

        threading.Thread(target=generate, name="reply").start()

    def post(self, item: Event | Exception) -> None:
        """From any thread."""
        is_text = isinstance(item, Text | Reasoning)
        can_wait = is_text and self._flowing
        self._flowing |= is_text
        self._posted.append(item)
        if not can_wait:
            with suppress(RuntimeError):  # The server has stopped, and its loop with it.
                self._loop.call_soon_threadsafe(self._urgent.set)

    def abandon(self) -> None:
        self.cancel.set()
        self.post(RefusalError(499, "client_left", "The client has left."))

    async def next_events(self) -> list[Event]:
        """One or more, with neighbouring texts joined. A failure is raised in its turn."""
        while not self._posted:
            with suppress(TimeoutError):
                async with asyncio.timeout(TICK_SECONDS if self._flowing else None):
                    await self._urgent.wait()
            self._urgent.clear()
        if isinstance(failure := self._posted[0], Exception):
            raise failure
        events: list[Event] = []
        while self._posted and not isinstance(event := self._posted[0], Exception):
            self._posted.popleft()
            last = events[-1] if events else None
            if isinstance(event, Text | Reasoning) and isinstance(last, type(event)):
                events[-1] = replace(event, text=last.text + event.text)
            else:
                events.append(event)
        return events

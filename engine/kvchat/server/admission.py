"""Counts the requests in the server, and refuses more than it may hold.

Which of them run, and which wait, is for the engine's scheduler to decide.
"""

from collections.abc import Iterator
from contextlib import contextmanager

from kvchat.server.channel import EventChannel
from kvchat.server.errors import RefusalError


class Admission:
    """Used from the event loop only."""

    def __init__(self, queue: int) -> None:
        self._queue = queue
        self.requests = 0

    def check_room(self) -> None:
        if self.requests > self._queue:
            message = f"The model is busy, and the queue of {self._queue} is full. Try again."
            raise RefusalError(429, "queue_full", message)

    @contextmanager
    def channel(self) -> Iterator[EventChannel]:
        self.check_room()
        channel = EventChannel()
        self.requests += 1
        try:
            yield channel
        finally:
            self.requests -= 1
            channel.cancel.set()

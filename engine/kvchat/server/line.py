"""The bounded queue in which requests wait for the one model, first come first served."""

import asyncio
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager

from kvchat.backend import Backend
from kvchat.request import Request
from kvchat.server.faults import RefusalError
from kvchat.server.place import Place


class Line:
    """Used from the event loop only."""

    def __init__(self, backend: Backend, capacity: int) -> None:
        self._backend = backend
        self._capacity = capacity
        self._model_thread = ThreadPoolExecutor(1, "model")
        self._turn = asyncio.Lock()
        self.length = 0

    def check_room(self) -> None:
        if self.length > self._capacity:
            message = f"The model is busy, and the queue of {self._capacity} is full. Try again."
            raise RefusalError(429, "queue_full", message)

    @contextmanager
    def place(self) -> Iterator[Place]:
        self.check_room()
        place = Place()
        self.length += 1
        try:
            yield place
        finally:
            self.length -= 1
            place.cancel.set()

    async def run(self, request: Request, place: Place) -> None:
        """Cancelling this while it waits takes the request out of the line, and out of memory."""

        def generate() -> None:
            try:
                with closing(self._backend.generate(request, place.cancel)) as events:
                    for event in events:
                        place.post(event)
            except Exception as error:
                place.post(error)

        async with self._turn:
            await asyncio.get_running_loop().run_in_executor(self._model_thread, generate)

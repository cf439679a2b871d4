"""Takes several requests through the model together, one pass at a time.

The scheduler has no thread of its own. Whichever caller is waiting for an event does the next
step for all, so a program with one thread can still read two streams in turn.
"""

from collections import deque
from collections.abc import Generator, Iterator
from contextlib import contextmanager
from threading import Condition

from kvchat.core.errors import InputError, TurnError
from kvchat.core.events import Event
from kvchat.engine.generation import Generation
from kvchat.runtime.base import Logits, Runtime


class Scheduler:
    def __init__(self, runtime: Runtime, slots: int) -> None:
        """Up to `slots` requests run, and the others wait in the order of their arrival."""
        self.steps = 0
        self.busy = False
        """Whether some thread has the model and the cache to itself."""
        self._runtime = runtime
        self._slots = slots
        self._waiting: deque[Generation] = deque()
        self._running: list[Generation] = []
        self._changed = Condition()
        self._pauses_wanted = 0
        self._closed = False

    def stream(self, generation: Generation) -> Generator[Event, None, None]:
        """Run a request, and yield its events. Closing the generator abandons it."""
        with self._changed:
            self._check_open()
            self._waiting.append(generation)
        try:
            while generation.events or not generation.finished:
                if generation.events:
                    yield generation.events.popleft()
                elif self._take_turn(generation):
                    with self._holding():
                        self._step()
        finally:
            self._abandon(generation)
        if generation.error:
            raise generation.error

    @contextmanager
    def paused(self) -> Iterator[None]:
        """Wait for the pass that is running, and let no other begin."""
        with self._changed:
            self._pauses_wanted += 1
            try:
                self._changed.wait_for(lambda: not self.busy)
            finally:
                self._pauses_wanted -= 1
            self._check_open()
            self.busy = True
        with self._holding():
            yield

    def close(self) -> None:
        """Call this while paused. Every request fails, now and later."""
        with self._changed:
            self._closed = True
        for generation in (*self._running, *self._waiting):
            generation.stop(TurnError("The engine was closed before this reply was finished."))
        self._running, self._waiting = [], deque()
        del self._runtime

    def _step(self) -> None:
        planned = self._plan()
        try:
            logits = self._runtime.run([generation.feed for generation in planned])
            self._advance(planned, logits)
        except BaseException:  # Such as Ctrl-C. There is no telling how far each request got.
            for generation in planned:
                generation.stop(TurnError("Another request's thread was interrupted in this pass."))
            raise

    def _plan(self) -> list[Generation]:
        """The requests that have tokens for the next pass."""
        self._running = self._unfinished()
        for generation in (*self._running, *self._waiting.copy()):
            if generation.is_unwanted:
                generation.end_early()
        while self._waiting and self._has_room():
            if not (generation := self._waiting.popleft()).finished:
                self._running.append(generation)
                generation.advance(None)
        unfinished = self._unfinished()
        # A stream that nobody is reading rests, unless it is keeping another request waiting.
        if self._waiting:
            return unfinished
        return [generation for generation in unfinished if not generation.events]

    def _unfinished(self) -> list[Generation]:
        return [generation for generation in self._running if not generation.finished]

    def _has_room(self) -> bool:
        """Prompts are read one at a time, so that each can reuse what those before it computed."""
        running = self._unfinished()
        return len(running) < self._slots and all(generation.is_decoding for generation in running)

    def _advance(self, planned: list[Generation], logits: list[Logits | Exception]) -> None:
        """Sample, emit events and finish, or go on as far as the next pass."""
        for generation, rows in zip(planned, logits, strict=True):
            generation.advance(rows)

    def _take_turn(self, generation: Generation) -> bool:
        """Wait until the request has news, or this thread may do a step. True for the second."""

        def has_news() -> bool:
            return bool(generation.events) or generation.finished

        with self._changed:
            self._changed.wait_for(lambda: has_news() or not (self.busy or self._pauses_wanted))
            if has_news():
                return False
            self.busy = True
            return True

    @contextmanager
    def _holding(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changed:
                self.busy = False
                self.steps += 1
                self._changed.notify_all()

    def _abandon(self, generation: Generation) -> None:
        """This never waits, since the garbage collector may call it in the middle of a step."""
        if generation.finished:
            return
        generation.abandon()
        with self._changed:
            if self.busy:
                return  # The next step sees to it.
            self.busy = True
        with self._holding():
            generation.end_early()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This engine has been closed.")

"""Lets any threads read replies from one scheduler.

The scheduler has no thread of its own. Whichever caller is waiting for an event does the next
step for all, so a program with one thread can still read two streams in turn.

OGA holds the GIL for a whole pass, so other threads run only between passes. After each, the
next waits a moment for the readers that got news, until they have dealt with it and ask for more.
"""

from collections.abc import Generator, Iterator
from contextlib import contextmanager
from threading import Condition, get_ident
from time import perf_counter

from kvchat.core.errors import InputError
from kvchat.core.events import Event
from kvchat.engine.job import Job
from kvchat.engine.scheduler import Scheduler

_GRACE_SECONDS = 0.004


class Streams:
    def __init__(self, scheduler: Scheduler) -> None:
        self.steps = 0
        self.busy = False
        """Whether some thread has the model and the cache to itself."""
        self._scheduler = scheduler
        self._changed = Condition()
        self._pauses_wanted = 0
        self._readers: dict[int, Job] = {}
        """The threads that are waiting for an event, or doing a step for one."""
        self._away: set[int] = set()
        """Those that the last step had news for, and that haven't come back."""
        self._grace_ends = 0.0
        self._closed = False

    def open(self, job: Job) -> Generator[Event, None, None]:
        """Run a request, and yield its events. Closing the generator abandons it."""
        with self._changed:
            if self._closed:
                job.stop()
            self._check_open()
            self._scheduler.add(job)
        try:
            while job.events or not job.finished:
                if job.events:
                    yield job.events.popleft()
                else:
                    self._wait_for_news(job)
        finally:
            self._abandon(job)
        if job.error:
            raise job.error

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
        self._scheduler.close()

    def _wait_for_news(self, job: Job) -> None:
        with self._changed:
            self._readers[get_ident()] = job
            self._away.discard(get_ident())
        try:
            while self._take_turn(job):
                with self._holding():
                    self._scheduler.step()
        finally:
            with self._changed:
                del self._readers[get_ident()]

    def _take_turn(self, job: Job) -> bool:
        """Wait until the request has news, or this thread may do a step. True for the second."""
        with self._changed:
            while not job.has_news:
                grace = self._grace_ends - perf_counter()
                if self.busy or self._pauses_wanted:
                    self._changed.wait()
                elif self._away and grace > 0:
                    self._changed.wait(grace)
                else:
                    self.busy = True
                    return True
            return False

    @contextmanager
    def _holding(self) -> Iterator[None]:
        try:
            yield
        finally:
            with self._changed:
                self.busy = False
                self.steps += 1
                self._away = {thread for thread, job in self._readers.items() if job.has_news}
                self._grace_ends = perf_counter() + _GRACE_SECONDS
                self._changed.notify_all()

    def _abandon(self, job: Job) -> None:
        """This never waits, since the garbage collector may call it in the middle of a step."""
        if job.finished:
            return
        job.abandon()
        with self._changed:
            if self.busy or self._closed:
                return  # The next step sees to it.
            self.busy = True
        with self._holding():
            job.end_early()
            self._scheduler.tidy()

    def _check_open(self) -> None:
        if self._closed:
            raise InputError("This engine has been closed.")

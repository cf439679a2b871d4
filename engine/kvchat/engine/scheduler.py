"""Takes several requests through the model together, one pass at a time."""

from collections import deque
from collections.abc import Callable

from kvchat.core.errors import TurnError
from kvchat.engine.job import Job
from kvchat.runtime.base import Adapter, Logits, Runtime

_UNREAD_EVENTS = 64  # A stream that is this far ahead of its reader rests.
_PREFILL_ALONE = 512
_PREFILL_BESIDE_A_STREAM = 64
_PREFILL_FOR_EACH_STREAM = 16


class Scheduler:
    """One thread at a time may call it, but any may `add`."""

    def __init__(self, runtime: Runtime, slots: int, close_idle: Callable[[], None]) -> None:
        """Up to `slots` requests run, and the others wait in the order of their arrival.

        `close_idle` frees the sequences that no request is using.
        """
        self._close_idle = close_idle
        self._runtime = runtime
        self._slots = slots
        self._arrivals: deque[Job] = deque()
        self._waiting: list[Job] = []
        self._running: list[Job] = []

    def add(self, job: Job) -> None:
        self._arrivals.append(job)

    def step(self) -> None:
        planned = self._plan()
        try:
            logits = self._runtime.run([job.feed for job in planned])
            self._advance(planned, logits)
        except BaseException:  # Such as Ctrl-C. There is no telling how far each request got.
            for job in planned:
                job.stop(TurnError("Another request's thread was interrupted in this pass."))
            raise

    def tidy(self) -> None:
        """Forget the requests that have finished. After the last, give back memory."""
        self._sort_out()
        if not (self._running or self._waiting or self._arrivals):
            self._runtime.trim()

    def close(self) -> None:
        for job in (*self._running, *self._waiting, *self._arrivals):
            job.stop(TurnError("The engine was closed before this reply was finished."))
        self._running, self._waiting, self._arrivals = [], [], deque()
        del self._runtime, self._close_idle

    def _plan(self) -> list[Job]:
        """The requests that have tokens for the next pass."""
        while self._arrivals:
            self._waiting.append(self._arrivals.popleft())
        for job in (*self._running, *self._waiting):
            if job.is_unwanted:
                job.end_early()
        self._sort_out()
        self._admit()
        self._preempt()
        # One that nobody is reading goes on all the same if it keeps another waiting.
        planned = [
            job for job in self._running if self._waiting or len(job.events) < _UNREAD_EVENTS
        ]
        self._share_prefill(planned)
        return planned

    def _advance(self, planned: list[Job], logits: list[Logits | Exception]) -> None:
        """Sample, emit events and finish, or go on as far as the next pass."""
        for job, rows in zip(planned, logits, strict=True):
            job.advance(rows)
        self.tidy()

    def _has_room(self, length: int = 0, adapter: Adapter | None = None) -> bool:
        if self._runtime.has_room(length, adapter):
            return True
        self._close_idle()
        return self._runtime.has_room(length, adapter)

    def _sort_out(self) -> None:
        """Drop the finished. A request that claims room anew, after a summary, is next in line."""
        everyone = [one for one in (*self._running, *self._waiting) if not one.finished]
        self._running = [job for job in everyone if job.is_running]
        self._waiting = [job for job in everyone if not job.is_running]

    def _admit(self) -> None:
        """Start requests in turn while there are slots and memory. A lone one always starts."""
        running, free_slots = len(self._running), self._slots - len(self._running)
        for job in self._waiting:
            if not free_slots:
                break
            claim = job.claim()
            if claim is None:
                continue
            free_slots -= 1  # Also if it waits for its prefix, so that it isn't passed over.
            if claim.should_wait():
                continue
            if running and not self._has_room(claim.length, claim.adapter):
                break
            job.admit()
            running += job.is_running
        self._sort_out()

    def _preempt(self) -> None:
        """Where replies have outgrown the memory, the latest give up their KV, and wait."""
        while len(self._running) > 1 and not self._has_room():
            latest = self._running.pop()
            latest.preempt()
            self._waiting.insert(0, latest)

    def _share_prefill(self, planned: list[Job]) -> None:
        """Cut the prompts' chunks, so that the pass takes at most about six usual steps.

        The budget is in tokens at the start of a sequence. Attention makes later ones dearer: one
        after as many tokens as the model is wide counts twice. Prompts get equal shares, and what
        a short one leaves goes to the others.
        """
        if len(planned) < 2 or not self._runtime.abilities.exact:
            return  # Without exactness, cutting a chunk would change the reply.
        prefilling = [job for job in planned if job.feed.is_prefill]
        budget: float = _PREFILL_ALONE
        if streams := len(planned) - len(prefilling):
            budget = _PREFILL_BESIDE_A_STREAM + streams * _PREFILL_FOR_EACH_STREAM
        width = self._runtime.profile.decoder["hidden_size"]
        prefilling.sort(key=lambda job: len(job.feed.tokens))
        for index, job in enumerate(prefilling):
            token_cost = 1 + len(job.feed.sequence.tokens) / width
            share = budget / (len(prefilling) - index)
            job.cut_feed(max(int(share / token_cost), 1))
            budget -= len(job.feed.tokens) * token_cost

"""A coroutine that pauses wherever it needs room for a sequence, or a pass.

No event loop is involved: the scheduler resumes it once it has the room, or with the logits.
"""

import threading
from collections import deque
from collections.abc import Callable, Coroutine, Generator
from dataclasses import dataclass, replace
from typing import Any

from kvchat.core.events import Done, Event, Reply
from kvchat.decoding.decoder import Ended
from kvchat.decoding.stepper import DEFAULT_CHUNK
from kvchat.runtime.base import Adapter, Feed, Logits


@dataclass(frozen=True)
class Claim:
    """Room for a sequence. A coroutine awaits it before it takes one."""

    length: int
    adapter: Adapter | None
    should_wait: Callable[[], bool] = lambda: False
    """Whether another request is about to compute a part of this one's prompt."""

    def __await__(self) -> Generator["Claim", None, None]:
        yield self


class Job:
    """A request as the scheduler sees it."""

    def __init__(
        self, work: Coroutine[Any, Any, Reply], events: deque[Event], cancel: threading.Event
    ) -> None:
        self.events = events
        """Those that its caller has yet to read."""
        self.finished = False
        self.error: BaseException | None = None
        self._work = work
        self._cancel = cancel
        self._abandoned = False
        self._claim: Claim | None = None
        self._feeds: deque[Feed] = deque()
        """The feed that the coroutine awaits, last, after any pieces that were cut off it."""

    @property
    def feed(self) -> Feed:
        return self._feeds[0]

    @property
    def has_news(self) -> bool:
        return bool(self.events) or self.finished

    @property
    def is_running(self) -> bool:
        return bool(self._feeds) and self._claim is None

    @property
    def is_unwanted(self) -> bool:
        return self._abandoned or self._cancel.is_set()

    def claim(self) -> Claim | None:
        """What a waiting job needs to run, or None if it has finished. This makes its prompt."""
        if self._claim is None and not self.finished:
            self._resume(None)
        return self._claim

    def admit(self) -> None:
        assert self._claim
        length, self._claim = self._claim.length, None
        if self._feeds:
            self.feed.sequence.reserve(length)
        else:
            self._resume(None)

    def cut_feed(self, most: int) -> None:
        """Leave all but this many tokens for later passes, unless their logits are wanted."""
        feed = self.feed
        if most <= len(feed.tokens) - feed.rows:
            self._feeds[0] = replace(feed, tokens=feed.tokens[most:])
            self._feeds.appendleft(replace(feed, tokens=feed.tokens[:most], rows=1))

    def preempt(self) -> None:
        """Free the sequence's memory. Its tokens are computed again when there is room."""
        sequence, exact = self.feed.sequence, self.feed.exact
        lost = list(sequence.tokens)
        sequence.close()
        for start in reversed(range(0, len(lost), DEFAULT_CHUNK)):
            chunk = lost[start : start + DEFAULT_CHUNK]
            self._feeds.appendleft(Feed(sequence, chunk, exact=exact, is_prefill=True))
        self._claim = Claim(sum(len(feed.tokens) for feed in self._feeds), sequence.adapter)

    def advance(self, outcome: Logits | Exception) -> None:
        """Go on from the outcome of its feed, until the next pass is needed."""
        self._feeds.popleft()
        if not self._feeds or isinstance(outcome, Exception):
            self._resume(outcome)

    def abandon(self) -> None:
        self._abandoned = True

    def end_early(self) -> None:
        """End the reply with what it has, in place of the next pass."""
        while self._feeds:
            self._resume(Ended("cancelled"))
        if not self.finished:  # It had no sequence yet.
            self.events.append(Done(Reply(finish="cancelled", prompt_tokens=0, reused_tokens=0)))
            self.stop()

    def stop(self, error: BaseException | None = None) -> None:
        if not self.finished:
            self._work.close()
            self._feeds.clear()
            self.error, self.finished, self._claim = error, True, None

    def _resume(self, outcome: Logits | Exception | None) -> None:
        self._feeds.clear()
        self._claim = None
        try:
            if isinstance(outcome, Exception):
                need = self._work.throw(outcome)
            else:
                need = self._work.send(outcome)
        except StopIteration as end:
            self.events.append(Done(end.value))
            self.stop()
        except Exception as error:
            self.stop(error)
        except BaseException as interruption:
            self.stop(interruption)
            raise
        else:
            if isinstance(need, Claim):
                self._claim = need
            else:
                self._feeds.append(need)

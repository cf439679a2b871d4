"""One child process, from its start to its end."""

import pickle
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from itertools import count
from queue import Empty, SimpleQueue
from threading import Thread
from typing import IO, Any, cast

import psutil

from kvchat.core.errors import InputError, TurnError
from kvchat.worker import wire
from kvchat.worker.watchdog import Watchdog

_POLL_SECONDS = 0.02


class WorkerError(TurnError):
    """The model's process ended. The Worker starts another for the next request."""


class Process:
    """Any number of threads may call it at once."""

    def __init__(self) -> None:
        self._popen = subprocess.Popen(
            [sys.executable, "-P", "-m", "kvchat.worker.child"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
        self.pid = self._popen.pid
        self.watchdog = Watchdog(self.pid)
        self._outbox: SimpleQueue[tuple[int, bytes] | None] = SimpleQueue()
        self._inboxes: dict[int, SimpleQueue[bytes]] = {}
        self._tickets = count(1)
        self._hung_up = threading.Event()
        self._was_stuck = False
        self._printed: deque[bytes] = deque(maxlen=3)
        self._collector = Thread(target=self._collect, daemon=True)
        self._collector.start()
        for pump in (self._write, self._read):
            Thread(target=pump, daemon=True).start()

    @property
    def alive(self) -> bool:
        return self._popen.poll() is None and not self._hung_up.is_set()

    def call(
        self, method: str, *arguments: Any, cancel: threading.Event | None = None
    ) -> Generator[Any, None, Any]:
        """Yield the call's items, and return its result."""
        try:
            payload = pickle.dumps((method, arguments))
        except (pickle.PicklingError, AttributeError, TypeError) as error:
            raise InputError(f"This can't be sent to the model's process: {error}.") from None
        ticket = next(self._tickets)
        self._inboxes[ticket] = SimpleQueue()
        self._outbox.put((ticket, payload))
        try:
            while isinstance(answer := self._receive(ticket, cancel), wire.Item):
                yield answer.value
        except BaseException:
            self._outbox.put((ticket, b""))
            raise
        finally:
            del self._inboxes[ticket]
        if isinstance(answer, wire.Failure):
            raise answer.error
        return answer.value

    def watch(self) -> None:
        """From now on, end the child if it gets stuck. While it loads, it has no heartbeat."""
        Thread(target=self._watch, daemon=True).start()

    def end(self) -> None:
        """The child leaves when its pipe closes."""
        self._outbox.put(None)
        try:
            self._popen.wait(5)
        except subprocess.TimeoutExpired:
            self._kill()
            self._popen.wait()

    def _receive(
        self, ticket: int, cancel: threading.Event | None
    ) -> wire.Item | wire.Result | wire.Failure:
        inbox = self._inboxes[ticket]
        while not (self._hung_up.is_set() and inbox.empty()):
            if cancel and cancel.is_set():
                self._outbox.put((ticket, b""))
                cancel = None
            with suppress(Empty):
                answer = pickle.loads(inbox.get(timeout=_POLL_SECONDS))
                return cast(wire.Item | wire.Result | wire.Failure, answer)
        self.end()
        raise WorkerError(self._obituary())

    def _write(self) -> None:
        """On a thread, since a write waits for a child that is in the middle of a pass."""
        with suppress(OSError), cast(IO[bytes], self._popen.stdin) as calls:
            while frame := self._outbox.get():
                wire.send(calls, *frame)
                del frame  # It may be large, and the next may be long in coming.

    def _read(self) -> None:
        with suppress(EOFError, OSError), cast(IO[bytes], self._popen.stdout) as answers:
            any(line.endswith(wire.GREETING) for line in answers)
            while True:
                ticket, payload = wire.receive(answers)
                self.watchdog.heard()
                if inbox := self._inboxes.get(ticket):
                    inbox.put(payload)
        self._hung_up.set()

    def _watch(self) -> None:
        while not self._hung_up.wait(wire.HEARTBEAT_SECONDS):
            self.watchdog.tick()
            if self.watchdog.stuck:
                self._was_stuck = True
                self._kill()

    def _kill(self) -> None:
        with suppress(psutil.Error):
            for inner in psutil.Process(self.pid).children():
                inner.kill()
        self._popen.kill()

    def _collect(self) -> None:
        with cast(IO[bytes], self._popen.stderr) as printed:
            self._printed.extend(line[:300] for line in printed if line.strip())

    def _obituary(self) -> str:
        if self._was_stuck:
            return "The model's process was stuck, and has been ended."
        self._collector.join(1)
        status = self._popen.returncode
        how = f"was ended by signal {-status}" if status < 0 else f"exited with status {status}"
        guess = " The machine may have run out of memory." if status == -9 else ""
        words = b"".join(list(self._printed)).decode(errors="replace").strip()
        return f"The model's process {how}.{guess}" + (f" It last said: {words}" if words else "")

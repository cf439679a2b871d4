"""The child's side: an Engine that answers calls until its parent goes."""

import _thread
import faulthandler
import os
import pickle
import signal
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial
from threading import Lock, Thread
from typing import IO, TYPE_CHECKING, Any

from kvchat.core.errors import KvchatError
from kvchat.worker import wire

if TYPE_CHECKING:
    from kvchat.engine import Engine

_GRACE_SECONDS = 2.0


class Child:
    """The first call loads the model, on the main thread. Each later one has its own thread."""

    def __init__(self, calls: IO[bytes], answers: IO[bytes]) -> None:
        self._calls = calls
        self._answers = answers
        self._sending = Lock()
        self._cancels: dict[int, threading.Event] = {}
        self._engine: Engine | None = None
        self._orphaned = threading.Event()

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupted)
        self._answers.write(wire.GREETING)
        self._answers.flush()
        ticket, payload = wire.receive(self._calls)
        Thread(target=self._listen, daemon=True).start()
        self._answer(ticket, partial(self._open, ticket, payload))
        if self._engine:
            self._beat(self._engine)
            self._engine.close()

    def _open(self, ticket: int, payload: bytes) -> Any:
        from kvchat.engine import Engine

        _, (model, options) = pickle.loads(payload)
        self._engine = Engine(
            model, on_progress=lambda progress: self._send(ticket, wire.Item(progress)), **options
        )
        return self._engine.info

    def _beat(self, engine: "Engine") -> None:
        """Tell the parent each second that no step has got stuck, until the parent goes."""
        streams, steps = engine.streams, -1
        while not self._orphaned.is_set():
            if not streams.busy or streams.steps != steps:
                # This timer needs no GIL, so it ends even a stuck child whose parent has gone.
                faulthandler.dump_traceback_later(wire.LONGEST_STEP_SECONDS + 10, exit=True)
                self._send_frame(0, b"")
            steps = streams.steps
            self._orphaned.wait(wire.HEARTBEAT_SECONDS)

    def _run(self, ticket: int, payload: bytes) -> Any:
        assert self._engine
        method, arguments = pickle.loads(payload)
        if method != "generate":
            return getattr(self._engine, method)(*arguments)
        request, cancelled = arguments
        cancel = self._cancels[ticket]
        if cancelled:
            cancel.set()
        with closing(self._engine.generate(request, cancel)) as events:
            for event in events:
                self._send(ticket, wire.Item(event))
        return None

    def _answer(self, ticket: int, work: Callable[[], Any]) -> None:
        try:
            self._send(ticket, wire.Result(work()))
        except (KvchatError, OSError) as error:
            self._send(ticket, wire.Failure(error))
        except Exception:  # A fault of ours. Its own type may not survive pickling.
            self._send(ticket, wire.Failure(RuntimeError(traceback.format_exc())))
        finally:
            self._cancels.pop(ticket, None)

    def _send(self, ticket: int, answer: object) -> None:
        self._send_frame(ticket, pickle.dumps(answer))

    def _send_frame(self, ticket: int, payload: bytes) -> None:
        with self._sending, suppress(OSError):  # If the parent has gone, the listener sees to it.
            wire.send(self._answers, ticket, payload)

    def _listen(self) -> None:
        """Runs between passes. The pipe closes however the parent ends, even by kill -9."""
        with suppress(EOFError, OSError):
            while True:
                self._begin(*wire.receive(self._calls))
        self._orphaned.set()
        if self._engine is None:
            _thread.interrupt_main()
            _end_builders()
        # For snapshots to reach the disk, or for half a download or conversion to leave it.
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    def _begin(self, ticket: int, payload: bytes) -> None:
        if payload:
            self._cancels[ticket] = threading.Event()
            work = partial(self._run, ticket, payload)
            Thread(target=self._answer, args=(ticket, work), daemon=True).start()
        elif cancel := self._cancels.get(ticket):
            cancel.set()

    def _interrupted(self, *_: object) -> None:
        """What a real Ctrl-C means is the parent's decision."""
        if self._orphaned.is_set() and self._engine is None:
            raise KeyboardInterrupt


def _end_builders() -> None:
    import psutil

    for builder in psutil.Process().children(recursive=True):
        with suppress(psutil.Error):
            builder.kill()


def main() -> None:
    calls, answers = os.fdopen(os.dup(0), "rb"), os.fdopen(os.dup(1), "wb")
    # From here on, nothing that a native library reads or prints can touch the frames.
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(2, 1)
    with suppress(KeyboardInterrupt, EOFError):
        Child(calls, answers).serve()
    os._exit(0)


if __name__ == "__main__":
    main()

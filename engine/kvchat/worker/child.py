"""The child's side: an Engine that answers calls until its parent goes."""

import _thread
import os
import pickle
import signal
import time
import traceback
from contextlib import closing, suppress
from queue import SimpleQueue
from threading import Event as Flag
from threading import Thread
from typing import IO, TYPE_CHECKING, Any

from kvchat.errors import KvchatError
from kvchat.worker import wire

if TYPE_CHECKING:
    from kvchat.engine import Engine

_GRACE_SECONDS = 2.0


class Child:
    def __init__(self, calls: IO[bytes], answers: IO[bytes]) -> None:
        self._calls = calls
        self._answers = answers
        self._waiting: SimpleQueue[tuple[int, bytes, Flag] | None] = SimpleQueue()
        self._ticket = 0
        self._engine: Engine | None = None
        self._abandoned = False

    def serve(self) -> None:
        signal.signal(signal.SIGINT, self._interrupted)
        self._answers.write(wire.GREETING)
        self._answers.flush()
        Thread(target=self._listen, daemon=True).start()
        while call := self._waiting.get():
            self._ticket, payload, cancel = call
            try:
                method, arguments = pickle.loads(payload)
                self._answer(wire.Result(self._run(method, arguments, cancel)))
            except (KvchatError, OSError) as error:
                self._answer(wire.Failure(error))
            except Exception:  # A fault of ours. Its own type may not survive pickling.
                self._answer(wire.Failure(RuntimeError(traceback.format_exc())))
        if self._engine:
            self._engine.close()

    def _run(self, method: str, arguments: tuple[Any, ...], cancel: Flag) -> Any:
        if self._engine is None:
            from kvchat.engine import Engine

            model, options = arguments
            self._engine = Engine(model, on_progress=self._yield, **options)
            return self._engine.info
        if method != "generate":
            return getattr(self._engine, method)(*arguments)
        request, cancelled = arguments
        if cancelled:
            cancel.set()
        with closing(self._engine.generate(request, cancel)) as events:
            for event in events:
                self._yield(event)
        return None

    def _yield(self, value: object) -> None:
        self._answer(wire.Item(value))

    def _answer(self, answer: object) -> None:
        with suppress(OSError):  # The parent has gone, which the listener deals with.
            wire.send(self._answers, self._ticket, pickle.dumps(answer))

    def _listen(self) -> None:
        """Runs between passes. The pipe closes however the parent ends, even by kill -9."""
        latest, cancel = 0, Flag()
        with suppress(EOFError, OSError):
            while True:
                ticket, payload = wire.receive(self._calls)
                if payload:
                    latest, cancel = ticket, Flag()
                    self._waiting.put((ticket, payload, cancel))
                elif ticket == latest:
                    cancel.set()
        cancel.set()
        self._waiting.put(None)
        if self._engine is None:
            self._abandoned = True
            _thread.interrupt_main()
            _end_builders()
        # For snapshots to reach the disk, or for half a download or conversion to leave it.
        time.sleep(_GRACE_SECONDS)
        os._exit(0)

    def _interrupted(self, *_: object) -> None:
        """What a real Ctrl-C means is the parent's decision."""
        if self._abandoned:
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
    with suppress(KeyboardInterrupt):
        Child(calls, answers).serve()
    os._exit(0)


if __name__ == "__main__":
    main()

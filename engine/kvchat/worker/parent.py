"""The caller's side: an Engine's methods, each passed on to the child."""

import threading
from collections.abc import Generator
from contextlib import closing, suppress
from pathlib import Path
from threading import RLock
from typing import Any, Literal, cast

from kvchat.core.backend import CacheState, Closing, ModelInfo
from kvchat.core.errors import InputError
from kvchat.core.events import Event, OnProgress
from kvchat.core.options import DEFAULT_MODEL
from kvchat.core.request import Request
from kvchat.worker.process import Process, WorkerError


class Worker(Closing):
    """An Engine in a child process. Threads may share it.

    If the child dies or gets stuck, its requests raise WorkerError and the next starts a new one.
    """

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        on_progress: OnProgress = lambda progress: None,
        **options: Any,
    ) -> None:
        """Takes what Engine takes. An exception from `on_progress` abandons the start."""
        self._model = model
        self._options = options
        self._folder: str | Path | None = None
        self._on_progress = on_progress
        self._starting = RLock()
        self._closed = False
        self._process, self.info = self._start()

    @property
    def alive(self) -> bool:
        return self._process.alive

    @property
    def health(self) -> Literal["ok", "stalled", "down"]:
        if not self.alive:
            return "down"
        return "stalled" if self._process.watchdog.stalled else "ok"

    @property
    def pid(self) -> int:
        return self._process.pid

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply. See Backend for the contract."""
        cancelled = cancel is not None and cancel.is_set()
        yield from self._living().call("generate", request, cancelled, cancel=cancel)

    def cache_state(self) -> CacheState:
        return cast(CacheState, self._finish(self._living().call("cache_state")))

    def clear_cache(self, chat_id: str | None = None) -> None:
        """Forget what is cached, on disk too: everything, or what one chat stored."""
        self._finish(self._living().call("clear_cache", chat_id))

    def reopen_cache(self, folder: str | Path | None = None) -> None:
        """Lose all that isn't on disk, as a restart would, and go on with this snapshot folder."""
        self._finish(self._living().call("reopen_cache", folder))
        self._folder = folder

    def close_cache(self, folder: Path) -> None:
        """Free the cache of the requests that name this `cache_folder`. Its files stay."""
        if self.alive:
            self._finish(self._process.call("close_cache", folder))

    def revive(self) -> None:
        """Replace a child that has ended now, and not at the next request."""
        self._living()

    def close(self) -> None:
        """Finish writing snapshots, and end the child."""
        with self._starting:
            was_closed, self._closed = self._closed, True
        try:
            if self.health == "ok" and not was_closed:
                with suppress(WorkerError):
                    self._finish(self._process.call("close"))
        finally:
            self._process.end()

    def _living(self) -> Process:
        with self._starting:
            if self._closed:
                raise InputError("This engine has been closed.")
            if not self._process.alive:
                self._process.end()
                self._process, self.info = self._start()
                if self._folder:
                    self._finish(self._process.call("reopen_cache", self._folder))
            return self._process

    def _start(self) -> tuple[Process, ModelInfo]:
        process = Process()
        try:
            info = self._finish(process.call("open", self._model, self._options))
        except BaseException:
            process.end()
            raise
        process.watch()
        return process, info

    def _finish(self, call: Generator[Any, None, Any]) -> Any:
        with closing(call):
            while True:
                try:
                    progress = next(call)
                except StopIteration as end:
                    return end.value
                self._on_progress(progress)

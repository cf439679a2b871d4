"""The caller's side: an Engine's methods, each passed on to the child."""

from collections.abc import Generator
from contextlib import closing, suppress
from functools import partial
from pathlib import Path
from threading import Event as Flag
from typing import Any, Self, cast

from kvchat.backend import CacheState, ModelInfo
from kvchat.events import Event, OnProgress
from kvchat.options import DEFAULT_MODEL
from kvchat.request import Request
from kvchat.turnstile import Turnstile
from kvchat.worker.process import Process, WorkerError


class Worker:
    """An Engine in a child process. It answers one request at a time; other threads wait.

    If the child dies, the running request raises WorkerError and the next one starts a new child.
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
        self._turnstile = Turnstile()
        self._process, self.info = self._start()

    @property
    def alive(self) -> bool:
        return self._process.alive

    @property
    def pid(self) -> int:
        return self._process.pid

    def generate(
        self, request: Request, cancel: Flag | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply. See Backend for the contract."""
        return self._turnstile.admit(partial(self._reply, request, cancel), cancel or Flag())

    def cache_state(self) -> CacheState:
        with self._turnstile.idle():
            return cast(CacheState, self._finish(self._living().call("cache_state")))

    def clear_cache(self, chat_id: str | None = None) -> None:
        """Forget what is cached, on disk too: everything, or what one chat stored."""
        with self._turnstile.idle():
            self._finish(self._living().call("clear_cache", chat_id))

    def reopen_cache(self, folder: str | Path | None = None) -> None:
        """Lose all that isn't on disk, as a restart would, and go on with this snapshot folder."""
        with self._turnstile.idle():
            self._finish(self._living().call("reopen_cache", folder))
            self._folder = folder

    def close(self) -> None:
        """Finish writing snapshots, and end the child."""
        self._turnstile.close()
        try:
            if self._process.alive:
                with suppress(WorkerError):
                    self._finish(self._process.call("close"))
        finally:
            self._process.end()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reply(self, request: Request, cancel: Flag | None) -> Generator[Event, None, None]:
        process = self._living()
        yield from process.call("generate", request, cancel and cancel.is_set(), cancel=cancel)

    def _living(self) -> Process:
        if not self._process.alive:
            self._process.end()
            self._process, self.info = self._start()
            if self._folder:
                self._finish(self._process.call("reopen_cache", self._folder))
        return self._process

    def _start(self) -> tuple[Process, ModelInfo]:
        process = Process()
        try:
            return process, self._finish(process.call("open", self._model, self._options))
        except BaseException:
            process.end()
            raise

    def _finish(self, call: Generator[Any, None, Any]) -> Any:
        with closing(call):
            while True:
                try:
                    progress = next(call)
                except StopIteration as end:
                    return end.value
                self._on_progress(progress)

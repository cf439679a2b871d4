"""Holds the backend that scenarios play on: one model at a time, and a cache for each scenario."""

import gc
import shutil
import threading
from collections.abc import Callable, Generator
from pathlib import Path
from tempfile import TemporaryDirectory, mkdtemp

from kvchat.core.backend import Backend, LocalBackend, ModelInfo
from kvchat.core.errors import KvchatError
from kvchat.core.events import Event
from kvchat.core.request import Request

OpenBackend = Callable[[str | None, Path], Backend]
"""Takes the model that a scenario names, if any, and the folder for its snapshots."""


class ScenarioBackend:
    def __init__(self, source: Backend | OpenBackend) -> None:
        """A backend that is given stays its owner's: it is never closed or loaded again."""
        self._open = source if callable(source) else None
        self._backend = None if callable(source) else source
        self._model: str | None = None
        self._unavailable: dict[str | None, KvchatError] = {}
        """Models that failed to load, which a thousand scenarios shouldn't each try again."""
        self._root = TemporaryDirectory(prefix="kvchat-", ignore_cleanup_errors=True)
        self._folder = Path(mkdtemp(dir=self._root.name))

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            assert self._open is not None
            if self._model in self._unavailable:
                raise self._unavailable[self._model].with_traceback(None)
            try:
                self._backend = self._open(self._model, self._folder)
            except KvchatError as error:
                self._unavailable[self._model] = error
                raise
        return self._backend

    @property
    def info(self) -> ModelInfo:
        return self.backend.info

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Chats hold this object and not the engine, so that a restart can free the old engine."""
        return self.backend.generate(request, cancel)

    @property
    def is_local(self) -> bool:
        return isinstance(self.backend, LocalBackend)

    def begin(self, model: str | None) -> None:
        """Have the model ready, with an empty cache."""
        if model != self._model:
            self._unload()
        used, self._folder = self._folder, Path(mkdtemp(dir=self._root.name))
        self._model = model
        if isinstance(self.backend, LocalBackend):
            self.backend.reopen_cache(self._folder)
        shutil.rmtree(used, ignore_errors=True)

    def clear_cache(self, *, restart: bool) -> None:
        """A restart loses only what isn't on disk. Both need a local backend."""
        assert isinstance(self.backend, LocalBackend)
        if not restart:
            self.backend.clear_cache()
        elif self._open is None:
            self.backend.reopen_cache(self._folder)
        else:
            self._unload()

    def close(self) -> None:
        self._unload()
        if isinstance(self._backend, LocalBackend):
            self._backend.reopen_cache()
        self._root.cleanup()

    def _unload(self) -> None:
        if self._open is not None and self._backend is not None:
            self._backend.close()
            self._backend = None
            gc.collect()  # Two models may not fit in memory.

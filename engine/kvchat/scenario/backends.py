"""The backend that scenarios play on: one model at a time, and a cache for each scenario."""

import gc
import shutil
import threading
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from uuid import uuid4

from kvchat.core.backend import Backend, LocalBackend, ModelInfo
from kvchat.core.errors import InputError, KvchatError
from kvchat.core.events import Event
from kvchat.core.request import Request

OpenBackend = Callable[[str | None, Path], Backend]
"""Takes the model that a scenario names, if any, and a temporary folder for its snapshots."""


class CurrentModel:
    def __init__(self, source: Backend | OpenBackend) -> None:
        """A backend that is given stays its owner's: it is never closed or loaded again."""
        self._open = source if callable(source) else None
        self._backend = None if callable(source) else source
        self._model: str | None = None
        self._unavailable: dict[str | None, KvchatError] = {}
        """Models that failed to load, which a thousand scenarios shouldn't each try again."""
        self._root = TemporaryDirectory(prefix="kvchat-", ignore_cleanup_errors=True)

    @property
    def backend(self) -> Backend:
        if self._backend is None:
            assert self._open is not None
            if self._model in self._unavailable:
                raise self._unavailable[self._model].with_traceback(None)
            try:
                self._backend = self._open(self._model, self.new_folder())
            except KvchatError as error:
                self._unavailable[self._model] = error
                raise
        return self._backend

    def choose(self, model: str | None) -> Backend:
        if model != self._model:
            self.unload()
        self._model = model
        return self.backend

    def new_folder(self) -> Path:
        return Path(self._root.name, uuid4().hex)

    def unload(self) -> None:
        if self._open is not None and self._backend is not None:
            self._backend.close()
            self._backend = None
            gc.collect()  # Two models may not fit in memory.

    def close(self) -> None:
        self.unload()
        self._root.cleanup()


class ScenarioBackend:
    """What one scenario's chats talk to. They don't hold the engine, so a restart can free it."""

    def __init__(self, model: CurrentModel, stop: threading.Event | None, *, apart: bool) -> None:
        """`stop` cancels every reply. Unless `apart`, it shares the backend's own cache."""
        self.is_local = isinstance(model.backend, LocalBackend)
        self._model = model
        self._stop = stop
        self._folder = model.new_folder() if apart else None
        self._used: LocalBackend | None = None

    @property
    def info(self) -> ModelInfo:
        return self._model.backend.info

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        backend = self._model.backend
        if self._folder and isinstance(backend, LocalBackend):
            request, self._used = replace(request, cache_folder=self._folder), backend
        elif self._folder:
            request = replace(request, scope=self._folder.name)
        return backend.generate(request, self._stop or cancel)

    def restart(self) -> None:
        """Lose all that isn't on disk."""
        self._close_cache()
        self._model.unload()

    def close(self) -> None:
        """Lose the whole cache. A later request finds an empty one."""
        self._close_cache()
        if self._folder:
            shutil.rmtree(self._folder, ignore_errors=True)

    def _close_cache(self) -> None:
        used, self._used = self._used, None
        if used and self._folder:
            with suppress(InputError):  # The engine has been closed, and the cache with it.
                used.close_cache(self._folder)

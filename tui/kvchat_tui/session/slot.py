"""The model in use. It loads in the background, and can be swapped or brought back."""

import threading
from collections.abc import Callable, Generator
from concurrent.futures import Future, wait
from threading import Lock, Thread

from kvchat import (
    Backend,
    Done,
    Event,
    KvchatError,
    ModelInfo,
    Progress,
    Reply,
    Request,
    SetupError,
    Worker,
)
from kvchat.core.events import OnProgress


class ModelSlot:
    """A backend whose requests wait until the model has loaded."""

    def __init__(
        self,
        open_backend: Callable[[str | None, OnProgress], Backend],
        warn: Callable[[str], None],
    ) -> None:
        self.model: str | None = None
        self.progress: Progress | None = None
        """How the load is going, until it is over."""
        self._open_backend = open_backend
        self._warn = warn
        self._loading: Future[Backend] | None = None
        self._last_good: str | None = None
        self._swapping = Lock()

    @property
    def backend(self) -> Backend | None:
        loading = self._loading
        return loading.result() if loading and loading.done() and not self.error else None

    @property
    def error(self) -> BaseException | None:
        loading = self._loading
        return loading.exception() if loading and loading.done() else None

    @property
    def loaded(self) -> ModelInfo | None:
        return backend.info if (backend := self.backend) else None

    @property
    def info(self) -> ModelInfo:
        return self.loaded or ModelInfo(self.model or "", "")

    def load(self, model: str | None) -> None:
        """Begin to load a model, unless it is the one in use and is well."""
        with self._swapping:
            names = (self.model, self.info.name)
            if self._loading and model in names and not self.error and not self.dead:
                return
            previous, self._loading = self._loading, Future()
            self.model, self.progress = model, Progress("load")
            Thread(target=self._swap, args=(previous, self._loading, model), daemon=True).start()

    @property
    def dead(self) -> bool:
        backend = self.backend
        return isinstance(backend, Worker) and not backend.alive

    def loading(self, cancel: threading.Event) -> Generator[Progress, None, None]:
        """Ends when the model has loaded or has failed to, or at a cancel."""
        while self._loading and not wait([self._loading], timeout=0.05).done:
            if cancel.is_set():
                return
            if progress := self.progress:
                yield progress
        if self.error:
            raise self.error

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        cancel = cancel or threading.Event()
        yield from self.loading(cancel)
        if backend := self.backend:
            yield from backend.generate(request, cancel)
        else:
            yield Done(Reply(finish="cancelled"))

    def close(self) -> None:
        """A load that is under way is given up."""
        backend, self._loading = self.backend, None
        if backend:
            backend.close()

    def _swap(
        self, previous: Future[Backend] | None, loading: Future[Backend], model: str | None
    ) -> None:
        try:
            if previous and not previous.exception():
                previous.result().close()  # First, since two models may not fit.
            backend = self._open(loading, model)
            if self._loading is None:
                backend.close()
        except Exception as error:
            self._settle(loading)
            loading.set_exception(error)
        else:
            self._settle(loading)
            loading.set_result(backend)

    def _open(self, loading: Future[Backend], model: str | None) -> Backend:
        def report(progress: Progress) -> None:
            if self._loading is not loading:
                raise SetupError("Another model was chosen meanwhile.")
            self.progress = progress

        try:
            backend = self._open_backend(model, report)
        except KvchatError as error:
            if self._loading is not loading or self._last_good in (None, model):
                raise
            self._warn(f"{error}\nGoing back to {self._last_good}.")
            self.model = self._last_good
            return self._open(loading, self.model)
        self._last_good = backend.info.name
        return backend

    def _settle(self, loading: Future[Backend]) -> None:
        if self._loading is loading:
            self.progress = None

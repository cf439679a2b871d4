"""A loaded model and its cache, as a program sees them."""

import threading
from collections import deque
from collections.abc import Generator
from contextlib import suppress
from pathlib import Path
from typing import Any

from kvchat.core.backend import CacheState, Closing
from kvchat.core.errors import InputError
from kvchat.core.events import Event, OnProgress
from kvchat.core.options import DEFAULT_MODEL, EngineOptions
from kvchat.core.request import Request
from kvchat.engine.generation import Generation
from kvchat.engine.job import Job
from kvchat.engine.loaded import LoadedModel
from kvchat.engine.scheduler import Scheduler
from kvchat.engine.streams import Streams
from kvchat.prompt.template import Template
from kvchat.runtime.base import Runtime


class Engine(Closing):
    """Threads may share it. Their requests run together, and share passes where they can."""

    def __init__(
        self,
        model: str | Path = DEFAULT_MODEL,
        *,
        on_progress: OnProgress = lambda progress: None,
        **options: Any,
    ) -> None:
        """`model` is a hub id or a folder. See EngineOptions for the other keywords."""
        self.options = EngineOptions.of(options)
        self._loaded: LoadedModel | None = LoadedModel(model, self.options, on_progress)
        self.info = self.model.info
        scheduler = Scheduler(self.runtime, self.info.slots or 1, self.model.close_idle)
        self.streams = Streams(scheduler)

    @property
    def model(self) -> LoadedModel:
        if self._loaded is None:
            raise InputError("This engine has been closed.")
        return self._loaded

    @property
    def runtime(self) -> Runtime:
        return self.model.runtime

    @property
    def template(self) -> Template:
        return self.model.text.template

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply. See Backend for the contract."""
        cancel = cancel or threading.Event()
        events: deque[Event] = deque()
        work = Generation(self.model, cancel).reply(request, events.append)
        yield from self.streams.open(Job(work, events, cancel))

    def cache_state(self) -> CacheState:
        with self.streams.paused():
            history = self.model.history()
            cache, memory = history.cache, history.cache.memory
            latest = {turn.request.chat_id: turn for turn in history.explainer.turns}
            warm = {
                chat: cache.known_length(turn.tokens, turn.namespace, on_disk=False)
                for chat, turn in latest.items()
            }
            tokens = memory.bytes // self.runtime.profile.kv_bytes_per_token
            return CacheState(cache.live_tokens, tokens, memory.bytes, memory.budget, warm)

    def clear_cache(self, chat_id: str | None = None) -> None:
        """Forget what is cached, on disk too: everything, or what one chat stored."""
        with self.streams.paused():
            self.model.clear(chat_id)

    def reopen_cache(self, folder: str | Path | None = None) -> None:
        """Lose all that isn't on disk, as a restart would, and go on with this snapshot folder."""
        with self.streams.paused():
            self.model.close_history(None)
            self.model.own_folder = folder or self.options.cache_folder

    def close_cache(self, folder: Path) -> None:
        """Free the cache of the requests that name this `cache_folder`. Its files stay."""
        with self.streams.paused():
            self.model.close_history(folder)

    def close(self) -> None:
        """Finish writing snapshots, and free the model. Replies that are under way fail."""
        with suppress(InputError), self.streams.paused():
            self.streams.close()
            self.model.close()
            self._loaded = None

"""A loaded model and its cache, as a program sees them."""

import threading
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
from kvchat.engine.loaded import LoadedModel
from kvchat.engine.scheduler import Scheduler
from kvchat.prompt.template import Template
from kvchat.runtime.base import Runtime


class Engine(Closing):
    """Threads may share it. Their requests take turns, pass by pass."""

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
        self.scheduler = Scheduler(self.runtime, self.model.slots)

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
        yield from self.scheduler.stream(
            Generation(self.model, request, cancel or threading.Event())
        )

    def cache_state(self) -> CacheState:
        with self.scheduler.paused():
            cache, memory = self.model.cache, self.model.cache.memory
            latest = {turn.request.chat_id: turn for turn in self.model.explainer.turns}
            warm = {
                chat: cache.known_length(turn.tokens, turn.namespace, on_disk=False)
                for chat, turn in latest.items()
            }
            tokens = memory.bytes // self.runtime.profile.kv_bytes_per_token
            return CacheState(cache.live_tokens, tokens, memory.bytes, memory.budget, warm)

    def clear_cache(self, chat_id: str | None = None) -> None:
        """Forget what is cached, on disk too: everything, or what one chat stored."""
        with self.scheduler.paused():
            self.model.cache.clear(chat_id)
            self.model.forget(chat_id)

    def reopen_cache(self, folder: str | Path | None = None) -> None:
        """Lose all that isn't on disk, as a restart would, and go on with this snapshot folder."""
        with self.scheduler.paused():
            self.model.cache.close()
            self.model.open_cache(folder)

    def close(self) -> None:
        """Finish writing snapshots, and free the model. Replies that are under way fail."""
        with suppress(InputError), self.scheduler.paused():
            self.scheduler.close()
            self.model.cache.close()
            self._loaded = None

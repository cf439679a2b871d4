"""The one interface that everything above the engine is written against."""

import threading
from collections.abc import Generator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol, Self, runtime_checkable

from kvchat.core.events import Event
from kvchat.core.request import Request


@dataclass(frozen=True)
class ModelInfo:
    """What is loaded. A figure is None where a remote server doesn't report it."""

    name: str
    device: str
    precision: str | None = None
    window: int | None = None
    """The default, which the setting of that name can raise as far as `max_window`."""
    max_window: int | None = None
    kv_bytes_per_token: int | None = None
    tokenizer_file: Path | None = None
    reads_images: bool | None = None
    slots: int | None = None
    """The most requests that run at once, or that a server holds."""
    batches: bool | None = None
    """Whether those share their passes, and so are faster together than one after another."""

    def __str__(self) -> str:
        parts = [self.name, self.precision, self.device]
        if self.window and self.kv_bytes_per_token:
            size = self.window * self.kv_bytes_per_token / 2**20
            parts.append(f"window {self.window:,} tokens, up to {size:,.0f} MB of KV")
        return ", ".join(filter(None, parts))


@dataclass(frozen=True)
class CacheState:
    live_tokens: int
    memory_tokens: int
    memory_bytes: int
    memory_budget: int
    warm_chats: dict[str, int]
    """For the id of each recent chat, how many of its tokens are live or in memory."""


class Backend(Protocol):
    """Engine serves this in process, Worker from a child process, Remote from an endpoint."""

    @property
    def info(self) -> ModelInfo: ...

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply, ending in Done, or raise a KvchatError.

        Setting `cancel`, from any thread, ends it within one pass with finish "cancelled".
        Closing the generator abandons it. Several streams may be open at once, in any threads.
        """

    def close(self) -> None: ...


@runtime_checkable
class LocalBackend(Protocol):
    """An Engine or a Worker, whose cache is ours to control, as a server's is not."""

    def cache_state(self) -> CacheState: ...

    def clear_cache(self, chat_id: str | None = None) -> None: ...

    def reopen_cache(self, folder: str | Path | None = None) -> None: ...

    def close_cache(self, folder: Path) -> None: ...


class Closing(Protocol):
    """Makes a context manager of a class that has `close`."""

    def close(self) -> None: ...

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

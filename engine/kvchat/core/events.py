"""What a reply reports as it is made. The last event of a stream is always Done."""

from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any, Literal

from kvchat.core.messages import ToolCall

Finish = Literal["stop", "length", "closed", "max_rounds", "cancelled"]
ClosedPaths = dict[str, Literal["cut", "filled"]]
CacheKind = Literal["cold", "extend", "rewind", "restore", "disk"]
_ENDINGS = {
    "length": "cut short by max_tokens or the window",
    "closed": "closed early to fit max_tokens or the window",
    "max_rounds": "max_rounds kept the model from calling more tools",
    "cancelled": "stopped",
}


@dataclass(frozen=True)
class Verification:
    """How the cache compared with a cold run of the same tokens."""

    rule: Literal["bits", "kv", "replay"]
    first_bad_position: int | None
    cold_ms: float
    """How long the prompt took with no cache."""
    saved_ms: float

    @property
    def ok(self) -> bool:
        return self.first_bad_position is None


@dataclass(frozen=True)
class Explanation:
    """Why no more of a prompt was reused."""

    cause: str
    missed: bool = True
    """False where a turn had only its own new tokens to compute."""
    quote: str = ""
    """The text at the first differing token, which may come from another chat."""

    def __str__(self) -> str:
        return f"{self.cause}, {self.quote}" if self.quote else self.cause


@dataclass(frozen=True)
class Reply:
    """A finished reply. A figure is None only where a remote server doesn't report it."""

    text: str = ""
    reasoning: str = ""
    value: Any = None
    finish: Finish = "stop"
    closed_paths: ClosedPaths = field(default_factory=dict)
    """Under the `close` setting, each part of the value that was cut short or made up."""
    tool_calls: tuple[ToolCall, ...] = ()
    call_refused: bool | None = None
    """Whether the model began a call where `tool_choice` allowed none."""
    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    completion_tokens: int | None = None
    passes: int | None = None
    cache: CacheKind | None = None
    explanation: Explanation | None = None
    exact: bool | None = None
    """Whether it was computed in exact mode, so that the same request gives the same reply."""
    dropped_turns: int | None = None
    summarized: bool | None = None
    """Whether the model read a summary in place of the dropped turns."""
    dropped_rounds: int | None = None
    """How many of this turn's earlier rounds of tool calls the model no longer read."""
    clipped_results: int | None = None
    """How many of this turn's tool results the model read only in part, or no longer read."""
    ttft_ms: float = 0.0
    total_ms: float = 0.0
    prompt_ids: tuple[int, ...] | None = field(default=None, repr=False)
    completion_ids: tuple[int, ...] | None = field(default=None, repr=False)
    verification: Verification | None = None

    @property
    def notes(self) -> list[str]:
        """A phrase for each thing that was cut short, left out or made up."""
        return notes_on(self)

    @property
    def cache_reason(self) -> str | None:
        return str(self.explanation) if self.explanation else None

    @property
    def prefilled_tokens(self) -> int | None:
        if self.prompt_tokens is None or self.reused_tokens is None:
            return None
        return self.prompt_tokens - self.reused_tokens

    @property
    def reused_ratio(self) -> float | None:
        if self.prompt_tokens is None or self.reused_tokens is None:
            return None
        return self.reused_tokens / max(self.prompt_tokens, 1)

    @property
    def tokens_per_second(self) -> float | None:
        """The speed after the first token."""
        elapsed = self.total_ms - self.ttft_ms
        if not self.completion_tokens or self.completion_tokens < 2 or elapsed <= 0:
            return None
        return (self.completion_tokens - 1) / elapsed * 1000


def notes_on(reply: Any) -> list[str]:
    """Takes a Reply, or a record with the same fields."""
    notes = [_ENDINGS[reply.finish]] if reply.finish in _ENDINGS else []
    notes += [f"{path} was {fate}" for path, fate in reply.closed_paths.items()]
    for count, noun, fate in (
        (reply.dropped_turns, "earlier turn", "summarised" if reply.summarized else "dropped"),
        (reply.dropped_rounds, "earlier tool round", "dropped"),
        (reply.clipped_results, "tool result", "clipped"),
    ):
        if count:
            notes.append(f"{count:,} {noun}{'s' * (count > 1)} {fate} to fit the window")
    return notes


@dataclass(frozen=True)
class Progress:
    """Downloads count bytes, conversions layers, prefills tokens. A total of 0 is unknown."""

    stage: Literal["download", "convert", "load", "summarize", "prefill"]
    done: int = 0
    total: int = 0
    subject: str = ""
    """What is downloaded."""

    @property
    def label(self) -> str:
        return {
            "download": "Downloading",
            "convert": "Converting",
            "load": "Loading",
            "summarize": "Summarising",
            "prefill": "Reading the prompt",
        }[self.stage]

    @property
    def announcement(self) -> str:
        """A line for when a download or a conversion begins."""
        if self.subject and self.total:  # Some mirrors of the hub list no sizes.
            return f"{self.label} {self.subject}, which has {self.total / 1e6:,.0f} MB."
        return f"{self.label} {self.subject or 'the model'}..."


@dataclass(frozen=True)
class Started:
    """The prompt is built and the cache has been searched; the prefill comes next."""

    prompt_tokens: int
    reused_tokens: int
    window: int
    dropped_turns: int


@dataclass(frozen=True)
class Text:
    text: str


@dataclass(frozen=True)
class Reasoning:
    text: str


@dataclass(frozen=True)
class ToolStarted:
    call: ToolCall


@dataclass(frozen=True)
class ToolFinished:
    call: ToolCall


@dataclass(frozen=True)
class Done:
    reply: Reply


Event = Progress | Started | Text | Reasoning | ToolStarted | ToolFinished | Done
OnProgress = Callable[[Progress], None]


def final_reply(
    events: Generator[Event, None, None], on_event: Callable[[Event], None] = lambda event: None
) -> Reply:
    """Run a stream to its end."""
    with closing(events):
        for event in events:
            on_event(event)
    assert isinstance(event, Done)
    return event.reply

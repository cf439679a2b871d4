"""The result of one turn."""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, NonNegativeFloat, NonNegativeInt

from kvchat.core.errors import KvchatError
from kvchat.core.events import CacheKind, ClosedPaths, Finish, Reply, Verification, notes_on
from kvchat.core.validation import Checked

Ending = Literal[Finish, "error"]
_TRACE = {"prompt_ids", "completion_ids"}


class CallRecord(BaseModel):
    model_config = ConfigDict(frozen=True, from_attributes=True)

    name: str
    arguments: dict[str, Any]
    result: str | None


class Record(Checked):
    """A figure is None where the turn failed, or where a server doesn't report it."""

    model_config = ConfigDict(allow_inf_nan=False)

    version: Literal[1] = 1
    scenario: str
    turn: str | int
    chat: str = "main"
    model: str = ""
    passed: bool = True
    user: str = ""
    text: str = ""
    reasoning: str = ""
    value: Any = None
    finish: Ending
    closed_paths: ClosedPaths = Field(default={})
    error: str | None = None
    failures: tuple[str, ...] = ()
    tool_calls: tuple[CallRecord, ...] = ()
    prompt_tokens: NonNegativeInt | None = None
    reused_tokens: NonNegativeInt | None = None
    prefilled_tokens: NonNegativeInt | None = None
    reused_ratio: NonNegativeFloat | None = None
    completion_tokens: NonNegativeInt | None = None
    passes: NonNegativeInt | None = None
    cache: CacheKind | None = None
    cache_reason: str | None = None
    exact: bool | None = None
    dropped_turns: NonNegativeInt | None = None
    summarized: bool | None = None
    dropped_rounds: NonNegativeInt | None = None
    clipped_results: NonNegativeInt | None = None
    ttft_ms: NonNegativeFloat | None = None
    total_ms: NonNegativeFloat | None = None
    verification: Verification | None = None
    prompt_ids: tuple[int, ...] | None = None
    completion_ids: tuple[int, ...] | None = None
    fatal: bool = Field(default=False, exclude=True)
    """The runner raises this error next, and so whoever catches it tells it. It isn't saved."""

    @classmethod
    def of(cls, reply: Reply, **identity: Any) -> Self:
        shared = {name: getattr(reply, name) for name in cls.model_fields if hasattr(reply, name)}
        return cls(**shared, **identity)

    @classmethod
    def of_failure(cls, error: KvchatError, **identity: Any) -> Self:
        """With what the turn had written and done by then."""
        so_far = error.reply or Reply()
        calls = tuple(map(CallRecord.model_validate, so_far.tool_calls))
        return cls(finish="error", error=str(error), text=so_far.text, tool_calls=calls, **identity)

    @property
    def notes(self) -> list[str]:
        """What was cut short, left out or made up."""
        return notes_on(self)

    @property
    def problems(self) -> tuple[str, ...]:
        """Each reason why the turn didn't pass."""
        if self.passed:
            return ()
        return (f"error: {self.error}", *self.failures) if self.error else self.failures

    def untraced(self) -> Self:
        return self.model_copy(update=dict.fromkeys(_TRACE))

    def as_json(self, *, trace: bool) -> dict[str, Any]:
        return self.model_dump(exclude=None if trace else _TRACE)

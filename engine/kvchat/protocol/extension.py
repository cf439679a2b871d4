"""What OpenAI's format has no words for. It travels in a `kvchat` field, between kvchats only."""

from dataclasses import asdict, fields, replace
from datetime import date
from typing import Any, Literal

from pydantic import ConfigDict, Field, StrictInt, TypeAdapter

from kvchat.constraints import OutputSpec
from kvchat.core.errors import (
    InputError,
    JsonPath,
    KvchatError,
    OutputError,
    SetupError,
    TurnError,
    WindowError,
)
from kvchat.core.events import Progress, Reply, Started
from kvchat.core.request import ATTEMPTS, Request
from kvchat.core.validation import Checked
from kvchat.protocol.openai import Json

NAME = "kvchat"
"""The field, and also the `owned_by` of a model, by which a client knows that it may be sent."""

CUT = "cut"
"""In an answer: the LengthError's words, if a value or a call was cut short."""

ERRORS: dict[str, tuple[type[KvchatError], int]] = {
    "context_length_exceeded": (WindowError, 400),
    "invalid_output": (OutputError, 422),
    "invalid_request": (InputError, 400),
    "model_unavailable": (SetupError, 503),
    "reply_failed": (TurnError, 500),
}
"""For each code of an error: its class, the most particular first, and its HTTP status."""

_NOTICES: dict[str, TypeAdapter[Any]] = {
    "progress": TypeAdapter(Progress),
    "started": TypeAdapter(Started),
}
_REPLY = TypeAdapter(Reply)
_IN_OPENAIS_FORMAT = {
    "text",
    "reasoning",
    "tool_calls",
    "prompt_tokens",
    "completion_tokens",
    "reused_tokens",
}
_THE_CLIENTS_OWN = {"value", "ttft_ms", "total_ms"}
_FIGURES = {field.name for field in fields(Reply)} - _IN_OPENAIS_FORMAT - _THE_CLIENTS_OWN


class Extras(Checked):
    """The `kvchat` field of a request."""

    model_config = ConfigDict(extra="forbid")

    version: Literal[1] = 1
    settings: dict[str, Any] = Field(default={})
    regex: str | None = None
    choice: tuple[str, ...] | None = None
    grammar: str | None = None
    raw: str | tuple[StrictInt, ...] | None = None
    today: date = Field(default_factory=date.today)
    chat_id: str = Field(default="", max_length=200)
    faults: tuple[JsonPath, ...] = Field(default=(), max_length=ATTEMPTS)

    @classmethod
    def of(cls, request: Request) -> "Extras":
        settings = request.settings
        spec = OutputSpec.of(request.output) if request.output else None
        # A schema travels in OpenAI's own `response_format`.
        output = {spec.kind: spec.source} if spec and spec.kind != "json_schema" else {}
        return cls(
            # Any hint is in the messages already, and this client can see which turns are dropped.
            settings=settings.given() | {"hint": False, "overflow": settings.overflow},
            **output,
            raw=request.raw,
            today=request.today,
            chat_id=request.chat_id,
            faults=request.faults,
        )

    def outputs(self) -> list[OutputSpec]:
        return OutputSpec.among(regex=self.regex, choice=self.choice, grammar=self.grammar)


def notice(event: Progress | Started) -> Json:
    return {type(event).__name__.lower(): asdict(event)}


def read_notices(field: Json) -> list[Progress | Started]:
    return [_NOTICES[name].validate_python(field[name]) for name in _NOTICES if name in field]


def figures(reply: Reply) -> Json:
    return {"reply": _REPLY.dump_python(reply, mode="json", include=_FIGURES)}


def with_figures(reply: Reply, field: Json) -> Reply:
    reported = field.get("reply", {})
    theirs = _REPLY.validate_python(reported)
    return replace(reply, **{name: getattr(theirs, name) for name in _FIGURES & reported.keys()})

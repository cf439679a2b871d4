"""The scenario file as it is written. The published JSON Schema is made from these classes."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Discriminator, Field, Tag, model_validator

from kvchat.core.errors import InputError, suggest
from kvchat.core.settings import Settings
from kvchat.core.validation import Strict
from kvchat.scenario.expect import Expect, Label, Phrase

MAX_TURNS = 100_000
_ACTIONS = ("rewind", "retry", "fork", "clear_cache", "restart")


def _check_settings(value: Any) -> Any:
    try:
        return Settings.merged(value) if isinstance(value, dict) else value
    except InputError as error:
        raise ValueError(str(error)) from None


CheckedSettings = Annotated[Settings, BeforeValidator(_check_settings)]


class OutputEntry(Strict):
    """What the reply is held to. Give exactly one."""

    json_schema: dict[str, Any] | bool | str | None = Field(
        default=None, description="Inline, or a path."
    )
    regex: str | None = None
    choice: list[str] | None = None
    grammar: str | None = Field(default=None, description="Lark, or the path of a .lark file.")

    @model_validator(mode="after")
    def _has_one_kind(self) -> Self:
        if sum(value is not None for _, value in self) != 1:
            raise ValueError(f"Give exactly one of: {', '.join(type(self).model_fields)}.")
        return self


class ScriptedToolEntry(Strict):
    """A tool that always gives the same answer."""

    name: Phrase
    description: str = ""
    parameters: dict[str, Any] | None = Field(
        default=None, description="A JSON Schema of the arguments."
    )
    returns: Any = None


class PythonToolEntry(Strict):
    """A function as a tool. It is imported only under --allow-code."""

    python: str = Field(
        pattern=r"^.+:\w+$", description="file.py:function or package.module:function."
    )


class CallEntry(Strict):
    name: Phrase
    arguments: dict[str, Any] = Field(default={})
    result: Any
    id: str = ""


class RoundEntry(Strict):
    """Given history: one message in which the assistant called tools, and what they answered."""

    text: str = ""
    reasoning: str = ""
    tool_calls: list[CallEntry] = Field(min_length=1)


class TurnEntry(Strict):
    """A question. With `assistant` it is given history, and nothing is generated."""

    id: Label | None = Field(default=None, description="Names the turn, in place of its position.")
    chat: Phrase = Field(default="main", description="Which conversation it belongs to.")
    user: str
    files: list[str] = Field(default=[], description="Text files, which come before the question.")
    images: list[str] = Field(default=[])
    rounds: list[RoundEntry] = Field(default=[])
    reasoning: str = Field(default="", description="The thinking that led to `assistant`.")
    assistant: str | None = None
    output: OutputEntry | None = None
    tool_choice: str = Field(default="auto", description="auto, none, required or a tool's name.")
    settings: CheckedSettings = Field(default_factory=Settings)
    expect: Expect = Field(default_factory=Expect)

    @model_validator(mode="after")
    def _is_given_or_generated(self) -> Self:
        idle = self.model_fields_set & {"output", "tool_choice", "settings", "expect"}
        if self.assistant is not None and idle:
            raise ValueError(f"A turn with 'assistant' generates nothing: remove '{min(idle)}'.")
        if self.assistant is None and self.reasoning:
            raise ValueError("'reasoning' is given history, and needs 'assistant'.")
        return self


class RewindEntry(Strict):
    """Go back to just before a turn."""

    action: Literal["rewind"]
    to: Label = Field(description="The turn's id, or its position from 1.")
    chat: Phrase | None = Field(default=None, description="By default, the chat of that turn.")


class RetryEntry(Strict):
    """Answer a chat's last question again."""

    action: Literal["retry"]
    id: Label | None = None
    chat: Phrase = "main"
    settings: CheckedSettings = Field(default_factory=Settings)
    expect: Expect = Field(default_factory=Expect)


class ForkEntry(Strict):
    """Start a chat that shares another's past."""

    action: Literal["fork"]
    chat: Phrase = "main"
    name: Phrase = Field(alias="as")


class CacheEntry(Strict):
    """clear_cache forgets everything. restart loads a new engine, which finds what is on disk."""

    action: Literal["clear_cache", "restart"]


def _step_kind(entry: str | dict[str, Any]) -> str:
    if isinstance(entry, str):
        return "<text>"
    if "action" not in entry:
        return "<turn>"
    return "<cache>" if entry["action"] in ("clear_cache", "restart") else f"<{entry['action']}>"


def _check_step(entry: Any) -> Any:
    if not isinstance(entry, str | dict):
        raise ValueError(f"A turn is text or an object, not {entry!r:.60}.")
    if isinstance(entry, dict) and (action := entry.get("action", "retry")) not in _ACTIONS:
        raise ValueError(f"There is no action {action!r:.60}. {suggest(str(action), _ACTIONS)}")
    return entry


def _tool_kind(entry: Any) -> str:
    return "<python>" if isinstance(entry, dict) and "python" in entry else "<scripted>"


StepEntry = Annotated[
    Annotated[str, Tag("<text>")]
    | Annotated[TurnEntry, Tag("<turn>")]
    | Annotated[RewindEntry, Tag("<rewind>")]
    | Annotated[RetryEntry, Tag("<retry>")]
    | Annotated[ForkEntry, Tag("<fork>")]
    | Annotated[CacheEntry, Tag("<cache>")],
    Discriminator(_step_kind),
    BeforeValidator(_check_step),
]
ToolEntry = Annotated[
    Annotated[ScriptedToolEntry, Tag("<scripted>")] | Annotated[PythonToolEntry, Tag("<python>")],
    Discriminator(_tool_kind),
]


class ScenarioEntry(Strict):
    """A scripted conversation for `kvchat run`. Paths are relative to the file."""

    schema_address: str = Field(
        default="", alias="$schema", description="For editors. It is never read."
    )
    version: Literal[1] = 1
    name: Phrase | None = Field(default=None, description="By default, the file's name.")
    description: str = ""
    model: Phrase | None = Field(default=None, description="A hub id or a folder.")
    system: str | None = None
    settings: CheckedSettings = Field(default_factory=Settings)
    tools: list[ToolEntry] = Field(default=[])
    mcp_servers: dict[str, dict[str, Any]] = Field(
        default={}, alias="mcpServers", description="They are started only under --allow-code."
    )
    turns: list[StepEntry] = Field(min_length=1, max_length=MAX_TURNS)


def json_schema() -> dict[str, Any]:
    """Of a whole file, which holds one scenario or a list of them."""
    one = ScenarioEntry.model_json_schema()
    parts = one.pop("$defs") | {"ScenarioEntry": one}
    scenario = {"$ref": "#/$defs/ScenarioEntry"}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "kvchat scenario file",
        "if": {"type": "array"},
        "then": {"items": scenario},
        "else": scenario,
        "$defs": parts,
    }

"""Version 1 of a saved chat's lines. These classes are the format.

They stand apart from the classes that a running chat uses, so that renaming one of those can't
change what is stored. A field may be added with a default. Any other change needs a new version.
"""

from typing import Any, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, field_serializer, model_validator


class _Stored(BaseModel):
    model_config = ConfigDict(from_attributes=True, populate_by_name=True)


class SavedOutput(_Stored):
    kind: Literal["json_schema", "regex", "choice", "grammar"]
    source: dict[str, Any] | bool | list[str] | str

    @model_validator(mode="after")
    def _source_fits(self) -> Self:
        shapes = {"json_schema": (dict, bool), "choice": (list,)}
        if not isinstance(self.source, shapes.get(self.kind, (str,))):
            raise ValueError(f"a {self.kind} can't be made of a {type(self.source).__name__}")
        return self


class SavedSetup(_Stored):
    title: str = ""
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = {}
    output: SavedOutput | None = Field(default=None, alias="rule")
    builtin_tools: bool = False
    switched: dict[str, bool] = {}


class SavedImage(_Stored):
    png: bytes
    """The name of its file."""
    digest: str
    width: int
    height: int
    name: str = ""

    @field_serializer("png")
    def _as_text(self, png: bytes) -> str:
        return png.decode()


class SavedCall(_Stored):
    name: str
    arguments: dict[str, Any]
    id: str = ""
    result: str | None = None


class SavedMessage(_Stored):
    role: Literal["system", "user", "assistant", "tool"]
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[SavedCall, ...] = ()
    call_id: str = ""
    images: tuple[SavedImage, ...] = ()
    hint: str = ""


class SavedExplanation(_Stored):
    cause: str
    missed: bool = True
    quote: str = ""


class SavedVerification(_Stored):
    rule: Literal["bits", "kv", "replay"]
    first_bad_position: int | None
    cold_ms: float
    saved_ms: float


class SavedFigures(_Stored):
    finish: Literal["stop", "length", "closed", "max_rounds", "cancelled"] = "stop"
    closed_paths: dict[str, Literal["cut", "filled"]] = {}
    call_refused: bool | None = None
    prompt_tokens: int | None = None
    reused_tokens: int | None = None
    completion_tokens: int | None = None
    passes: int | None = None
    cache: Literal["cold", "extend", "rewind", "restore", "disk"] | None = None
    explanation: SavedExplanation | None = None
    exact: bool | None = None
    dropped_turns: int | None = None
    summarized: bool | None = None
    dropped_rounds: int | None = None
    clipped_results: int | None = None
    ttft_ms: float = 0.0
    total_ms: float = 0.0
    verification: SavedVerification | None = None


class SavedStarted(_Stored):
    prompt_tokens: int
    reused_tokens: int
    window: int
    dropped_turns: int


class SavedTurn(_Stored):
    typed: str
    messages: tuple[SavedMessage, ...] = Field(min_length=1)
    figures: SavedFigures | None = None
    started: SavedStarted | None = None
    settings: dict[str, Any] = {}
    output: SavedOutput | None = Field(default=None, alias="rule")
    id: str

    @model_validator(mode="after")
    def _begins_with_a_question(self) -> Self:
        if self.messages[0].role != "user":
            raise ValueError("a turn begins with a question")
        return self


class SavedPending(_Stored):
    turn: SavedTurn
    at: int


class SavedChange(_Stored, extra="forbid"):
    """One change."""

    setup: SavedSetup | None = None
    cut: str | None = None
    turn: SavedTurn | None = None
    pending: SavedPending | None = None

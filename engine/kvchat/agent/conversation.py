"""A chat as people see it and as it is saved: turns, with how each was asked and how it went."""

from dataclasses import dataclass, field, replace
from datetime import date
from typing import Any, Literal, Self
from uuid import uuid4

from kvchat.constraints import Choice, Constraint, Grammar, JsonSchema, Regex
from kvchat.events import Reply, Started
from kvchat.messages import Message

_TITLE_CHARACTERS = 60


def _new_id() -> str:
    return uuid4().hex


@dataclass(frozen=True)
class Rule:
    """A constraint as plain data, named as a scenario's `output` names it."""

    kind: Literal["json_schema", "regex", "choice", "grammar"]
    source: dict[str, Any] | bool | list[str] | str

    @property
    def label(self) -> str:
        return self.kind.replace("json_", "JSON ")

    def constraint(self) -> Constraint:
        kinds: dict[str, Any] = {
            "json_schema": JsonSchema,
            "regex": Regex,
            "choice": Choice,
            "grammar": Grammar,
        }
        made: Constraint = kinds[self.kind](self.source)
        return made

    def __post_init__(self) -> None:
        shapes = {"json_schema": (dict, bool), "choice": (list,)}
        if not isinstance(self.source, shapes.get(self.kind, (str,))):
            raise ValueError(f"a {self.kind} can't be made of a {type(self.source).__name__}")


@dataclass(frozen=True)
class Setup:
    """What holds for the next turn."""

    title: str = ""
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    rule: Rule | None = None
    builtin_tools: bool = False
    """Whether they are on. The tools of MCP servers are."""
    switched: dict[str, bool] = field(default_factory=dict)
    """Tools that were switched on or off by name."""


@dataclass(frozen=True)
class Turn:
    typed: str
    """What the user wrote, before files were attached to it."""
    messages: tuple[Message, ...]
    """The question, then all that the model and its tools said."""
    figures: Reply | None = None
    """The reply without its content. None until the turn ends, or if it was broken off."""
    started: Started | None = None
    """The prompt of the last round, where `figures` adds up all rounds."""
    settings: dict[str, Any] = field(default_factory=dict)
    rule: Rule | None = None
    id: str = field(default_factory=_new_id)

    def __post_init__(self) -> None:
        if not self.messages or self.messages[0].role != "user":
            raise ValueError("a turn begins with a question")

    @property
    def question(self) -> Message:
        return self.messages[0]

    @property
    def answer(self) -> str:
        said = (message.content for message in self.messages if message.role == "assistant")
        return "\n\n".join(filter(None, said))

    @property
    def stopped(self) -> bool:
        return self.figures is None or self.figures.finish == "cancelled"

    def result_of(self, position: int, call: int) -> str | None:
        """What a tool answered to a call in the message at `position`. Results follow in order."""
        following = self.messages[position + 1 + call : position + 2 + call]
        return next((message.content for message in following if message.role == "tool"), None)


@dataclass(frozen=True)
class Pending:
    """A turn that is still being answered. Once it ends, it replaces the turns from `at` on."""

    turn: Turn
    at: int


@dataclass(frozen=True)
class Conversation:
    setup: Setup = field(default_factory=Setup)
    turns: tuple[Turn, ...] = ()
    pending: Pending | None = None
    id: str = field(default_factory=_new_id)
    today: date = field(default_factory=date.today)

    @property
    def blank(self) -> bool:
        """Such a chat has no file."""
        return not self.turns and not self.pending

    @property
    def title(self) -> str:
        first = self.turns[0] if self.turns else self.pending and self.pending.turn
        words = " ".join(first.typed[: 4 * _TITLE_CHARACTERS].split()) if first else "New chat"
        shortened = words[: _TITLE_CHARACTERS - 1] + "…" * (len(words) >= _TITLE_CHARACTERS)
        return self.setup.title or shortened

    def fork(self, length: int | None = None) -> Self:
        """A chat of its own with the first turns of this one, and so with their cache."""
        setup = replace(self.setup, title=f"{self.title.removesuffix(' (fork)')} (fork)")
        return replace(self, setup=setup, turns=self.turns[:length], id=_new_id())

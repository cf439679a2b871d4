"""A scenario once it is read and checked, whichever format it came in."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Literal

from kvchat.constraints import Constraint
from kvchat.core.messages import Message
from kvchat.scenario.expect import Expect, Label
from kvchat.tools.tool import Tool


@dataclass(frozen=True)
class GivenStep:
    """A turn of history, which generates nothing."""

    label: Label
    messages: tuple[Message, ...]
    chat: str = "main"

    def asked(self) -> "TurnStep":
        """The same question, for the model to answer."""
        return TurnStep(self.label, self.messages[:1], self.messages[0].content, self.chat)


@dataclass(frozen=True)
class TurnStep:
    label: Label
    messages: tuple[Message, ...]
    """The question, and any given tool rounds. The model answers the last."""
    user: str
    """The question without its attachments, for reports."""
    chat: str = "main"
    output: Constraint | None = None
    tool_choice: str = "auto"
    settings: dict[str, Any] = field(default_factory=dict)
    expect: Expect = field(default_factory=Expect)
    retry: bool = False
    """Whether it takes the place of the chat's last turn."""
    recorded: tuple[Message, ...] = ()
    """If there is any, this enters the history, and not what the model writes."""


@dataclass(frozen=True)
class RewindStep:
    chat: str
    turns_kept: int


@dataclass(frozen=True)
class ForkStep:
    chat: str
    name: str


@dataclass(frozen=True)
class CacheStep:
    name: Literal["clear_cache", "restart"]


Step = GivenStep | TurnStep | RewindStep | ForkStep | CacheStep


@dataclass(frozen=True)
class Scenario:
    name: str
    path: Path
    steps: tuple[Step, ...]
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    tools: tuple[Tool, ...] = ()
    functions: tuple[str, ...] = ()
    """Python tools, which are not yet imported."""
    mcp_servers: dict[str, dict[str, Any]] = field(default_factory=dict)
    attachments: frozenset[Path] = frozenset()
    """Each other file that it reads."""

    @property
    def turns(self) -> list[TurnStep]:
        """Those that generate, and so give a record."""
        return [step for step in self.steps if isinstance(step, TurnStep)]

    def replayed(self) -> "Scenario":
        """The model answers each given turn too, and then the given answer takes its place."""
        steps = [
            replace(step.asked(), recorded=step.messages)
            if isinstance(step, GivenStep) and step.messages[0].role == "user"
            else step
            for step in self.steps
        ]
        return replace(self, steps=tuple(steps))

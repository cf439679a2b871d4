"""Everything that a reply depends on. The engine needs no memory of earlier requests."""

from dataclasses import dataclass, field
from datetime import date
from pathlib import Path

from kvchat.core.constraint import Constraint
from kvchat.core.errors import InputError, JsonPath, suggest
from kvchat.core.messages import Message, ToolSpec
from kvchat.core.settings import Settings

ATTEMPTS = 5
"""At a valid output, before the turn fails."""


@dataclass(frozen=True)
class Request:
    messages: tuple[Message, ...] = ()
    settings: Settings = field(default_factory=Settings)
    output: Constraint | None = None
    tools: tuple[ToolSpec, ...] = ()
    tool_choice: str = "auto"
    """auto, none, required, or a tool's name."""
    raw: str | tuple[int, ...] | None = None
    """Text or token ids to continue with no template, in place of messages."""
    today: date = field(default_factory=date.today)
    """For templates that print the date. A chat holds it fixed, so midnight costs no cache."""
    chat_id: str = ""
    """Whose snapshots these are, so that deleting a chat can remove them."""
    scope: str = ""
    """Requests share KV only within a scope. The empty one is the user's own.

    Any other may have several people in it, so there only whole messages and blocks are shared.
    """
    cache_folder: Path | None = None
    """Requests that name a folder have a cache apart from the engine's, with its snapshots there.

    It has budgets of its own, so what it holds never depends on other requests.
    """
    faults: tuple[JsonPath, ...] = ()
    """Where each earlier answer failed a check of the caller's. Those values are drawn anew."""

    def __post_init__(self) -> None:
        if not self.messages and not self.raw:
            raise InputError("There is nothing to answer: the prompt is empty.")
        names = [tool.name for tool in self.tools]
        if len(set(names)) < len(names):
            raise InputError(f"Two tools are named '{max(names, key=names.count)}'.")
        choices = ["auto", "none", *(["required"] if names else []), *names]
        if self.tool_choice not in choices:
            advice = suggest(self.tool_choice, choices)
            raise InputError(f"tool_choice can't be '{self.tool_choice}' here. {advice}")

    @property
    def must_call(self) -> bool:
        return self.tool_choice not in ("auto", "none")

    @property
    def callable_tools(self) -> tuple[ToolSpec, ...]:
        if self.tool_choice in ("auto", "required"):
            return self.tools
        return tuple(tool for tool in self.tools if tool.name == self.tool_choice)

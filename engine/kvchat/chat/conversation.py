"""A chat as it stands at one moment, which is what is saved and shown."""

from dataclasses import dataclass, field
from datetime import date
from typing import Any

from kvchat.chat.turn import Pending, Turn, new_id
from kvchat.constraints import OutputSpec

_TITLE_CHARACTERS = 60


@dataclass(frozen=True)
class Setup:
    """What holds for the next turn."""

    title: str = ""
    model: str | None = None
    system: str | None = None
    settings: dict[str, Any] = field(default_factory=dict)
    output: OutputSpec | None = None
    builtin_tools: bool = False
    """Whether they are on. The tools of MCP servers are."""
    switched: dict[str, bool] = field(default_factory=dict)
    """Tools that were switched on or off by name."""


@dataclass(frozen=True)
class Conversation:
    setup: Setup = field(default_factory=Setup)
    turns: tuple[Turn, ...] = ()
    pending: Pending | None = None
    id: str = field(default_factory=new_id)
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

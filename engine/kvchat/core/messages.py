"""What a conversation is made of."""

import re
from dataclasses import dataclass, field
from typing import Any, Literal

from kvchat.core.images import Image

Role = Literal["system", "user", "assistant", "tool"]
_MARKERS = re.compile(
    r"(\n\[clipped: (?P<count>\d[\d,]*) more characters])?(?P<own>\n\[clipped: .*])?\Z"
)


@dataclass(frozen=True)
class ToolSpec:
    """What the model is told about a tool. `parameters` is a JSON Schema."""

    name: str
    description: str = ""
    parameters: dict[str, Any] = field(default_factory=lambda: {"type": "object", "properties": {}})

    def as_openai(self) -> dict[str, Any]:
        """The shape that chat templates and OpenAI-compatible servers both take."""
        spec = {"name": self.name, "description": self.description, "parameters": self.parameters}
        return {"type": "function", "function": spec}


@dataclass(frozen=True)
class ToolCall:
    name: str
    arguments: dict[str, Any]
    id: str = ""
    result: str | None = None
    """What the tool answered, once it has run."""


@dataclass(frozen=True)
class Message:
    role: Role
    content: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    call_id: str = ""
    """For a tool's result: the id of the call that it answers."""
    images: tuple[Image, ...] = ()
    hint: str = ""
    """What the model is told about the wanted output. It stays in history, and so in the cache."""
    storable: int | None = None
    """If set, snapshots on disk end after this many characters of the content."""

    @property
    def text(self) -> str:
        """The text that the model reads."""
        return f"{self.content}\n\n{self.hint}" if self.hint else self.content


def clipped(result: str, kept: str, first_line: int | None = None) -> str:
    """The start of a tool's result, marked if that isn't all of it.

    What an earlier clip took off is counted in, and a tool's own marker stays. If the result is a
    page of a file that begins at `first_line`, the marker names the line to go on with instead.
    """
    marks = _markers(result)
    if (missing := marks.start() - len(kept)) <= 0:
        return result
    own = marks["own"] or ""
    if first_line is not None and "\n" in result[: marks.start()]:
        if "\n" in kept:
            missing += len(kept) - kept.rindex("\n")
            kept = kept[: kept.rindex("\n")]
        lines_kept = kept.count("\n") + 1 if kept else 0
        own = f"\n[clipped: go on with first_line={first_line + lines_kept}]"
    missing += int((marks["count"] or "0").replace(",", ""))
    return f"{kept}\n[clipped: {missing:,} more characters]{own}"


def is_clipped(result: str) -> bool:
    return bool(_markers(result)["count"])


def _markers(result: str) -> re.Match[str]:
    marks = _MARKERS.search(result, max(len(result) - 200, 0))
    assert marks, "the pattern matches at the end of any text"
    return marks

"""What the transcript is made of."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import count
from typing import Literal

from kvchat import Message, Progress, ToolCall, Turn
from kvchat.chat.turn import Pending
from kvchat_tui.session import figures


@dataclass(frozen=True)
class Part:
    """A block of a turn. These are the ones that can be walked to."""

    key: str
    """Stays the same while the block grows."""
    turn: int


@dataclass(frozen=True)
class Question(Part):
    text: str
    message: Message


@dataclass(frozen=True)
class Thinking(Part):
    text: str
    running: bool


@dataclass(frozen=True)
class Answer(Part):
    text: str
    language: str | None
    """Guided output is shown as code, never as Markdown."""


@dataclass(frozen=True)
class Call(Part):
    call: ToolCall
    result: str | None

    @property
    def text(self) -> str:
        return f"{figures.call(self.call)}\n{self.result or ''}"


@dataclass(frozen=True)
class Figures:
    notes: str
    timing: tuple[str, ...]
    reuse: str
    left_out: str


@dataclass(frozen=True)
class Horizon:
    """What is above it, the model no longer reads."""

    text: str


@dataclass(frozen=True)
class Notice:
    text: str
    tone: Literal["plain", "warning", "error"] = "plain"


@dataclass(frozen=True)
class Waiting:
    progress: Progress
    beat: int
    """Turns the spinner."""


@dataclass(frozen=True)
class Welcome:
    pass


Walkable = Question | Thinking | Answer | Call
Entry = Walkable | Figures | Horizon | Notice | Waiting | Welcome


def history(turns: Sequence[Turn]) -> list[Entry]:
    dropped = turns[-1].figures.dropped_turns if turns and turns[-1].figures else 0
    blocks: list[Entry] = []
    before = ""
    for index, turn in enumerate(turns):
        if dropped and index == dropped:
            blocks.append(Horizon(figures.left_out(turns[-1])))
        blocks += _parts(turn, index, running=False)
        left_out = figures.left_out(turn)
        news = left_out if left_out != before else ""
        timing = tuple(figures.timing(turn))
        notes = " · ".join(note for note in figures.notes(turn) if note != left_out)
        blocks.append(Figures(notes, timing, figures.reuse(turn), news))
        before = left_out
    return blocks


def unfinished(live: Pending) -> list[Entry]:
    return list(_parts(live.turn, live.at, running=True))


def _parts(turn: Turn, index: int, *, running: bool) -> Iterator[Entry]:
    yield Question(turn.id, index, turn.typed, turn.question)
    language = ("json" if turn.output.kind == "json_schema" else "text") if turn.output else None
    keys = (f"{turn.id} {number}" for number in count())
    for position, message in enumerate(turn.messages):
        if message.role != "assistant":
            continue
        if message.reasoning.strip():
            latest = running and message is turn.messages[-1]
            going = latest and not (message.content or message.tool_calls)
            yield Thinking(next(keys), index, message.reasoning, going)
        if message.content.strip():
            yield Answer(next(keys), index, message.content, language)
        for number, call in enumerate(message.tool_calls):
            yield Call(next(keys), index, call, turn.result_of(position, number))

"""A question with all that answered it."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Self
from uuid import uuid4

from kvchat.constraints import OutputSpec
from kvchat.core.events import Progress, Reply, Started
from kvchat.core.messages import Message

UNKNOWN_RESULT = "Error: the call was broken off. Whether it took effect is unknown."


def new_id() -> str:
    return uuid4().hex


@dataclass(frozen=True)
class Turn:
    typed: str
    """What the user wrote, before files were attached to it."""
    messages: tuple[Message, ...]
    """The question, then all that the model and its tools said."""
    figures: Reply | None = None
    """The reply without its content. None for given history, and if the turn was broken off."""
    started: Started | None = None
    """The prompt of the last round, where `figures` adds up all rounds."""
    settings: dict[str, Any] = field(default_factory=dict)
    output: OutputSpec | None = None
    id: str = field(default_factory=new_id)
    options: Mapping[str, Any] = field(default_factory=dict, compare=False, repr=False)
    """The keywords that it was asked with, for a retry. They aren't saved."""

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

    @property
    def written(self) -> tuple[Message, ...]:
        """The messages after the question, and after any rounds that were given with it."""
        return self.messages[1 + len(self.options.get("rounds", ())) :]

    @property
    def answered(self) -> bool:
        """Whether it ends in words for the user, and not in thinking or tool calls."""
        last = self.messages[-1]
        return last.role == "assistant" and bool(last.content) and not last.tool_calls

    @property
    def ran_tools(self) -> bool:
        return any(message.tool_calls for message in self.written)

    @property
    def awaits_answer(self) -> bool:
        return self.ran_tools and not self.answered

    @property
    def rounds(self) -> tuple[Message, ...]:
        """The calls and results between the question and the answer."""
        return self.closed().messages[1:-1]

    def goes_on_from(self, earlier: "Turn") -> bool:
        if not earlier.awaits_answer:
            return False
        rounds = earlier.rounds
        return self.messages[1 : 1 + len(rounds)] == rounds

    def result_of(self, position: int, call: int) -> str | None:
        """What a tool answered to a call in the message at `position`. Results follow in order."""
        following = self.messages[position + 1 + call : position + 2 + call]
        return next((message.content for message in following if message.role == "tool"), None)

    def closed(self) -> Self:
        """As history that any template takes: each call has a result, and an answer comes last."""
        messages = list(self.messages)
        last = max(index for index, message in enumerate(messages) if message.role != "tool")
        for call in messages[last].tool_calls[len(messages) - last - 1 :]:
            messages.append(Message("tool", UNKNOWN_RESULT, call_id=call.id))
        if messages[-1].role == "tool":
            messages.append(Message("assistant"))
        return replace(self, messages=tuple(messages))


@dataclass(frozen=True)
class Pending:
    """A turn that is still being answered. Once it ends, it replaces the turns from `at` on."""

    turn: Turn
    at: int
    progress: Progress | None = field(default=None, compare=False)
    """What is being waited for, until the model speaks."""


def split_into_turns(messages: Sequence[Message]) -> list[Turn]:
    groups: list[list[Message]] = []
    for message in messages:
        if message.role == "user" or not groups:
            groups.append([])
        groups[-1].append(message)
    return [Turn(group[0].content, tuple(group)) for group in groups]

"""A conversation: its history, and the loop in which the model calls tools."""

from collections.abc import Callable, Generator, Iterable, Sequence
from contextlib import closing
from dataclasses import replace
from datetime import date
from pathlib import Path
from threading import Event as Flag
from time import perf_counter
from typing import Any
from uuid import uuid4

from kvchat.agent.tools import Tool
from kvchat.backend import Backend
from kvchat.constraints import Constraint
from kvchat.constraints.python_types import Typed, as_constraint
from kvchat.errors import InputError, OutputError
from kvchat.events import (
    Done,
    Event,
    Reasoning,
    Reply,
    Text,
    ToolFinished,
    ToolStarted,
    final_reply,
)
from kvchat.files import read_content
from kvchat.images import Image, ImageSource
from kvchat.messages import Message, ToolCall
from kvchat.request import ATTEMPTS, Request
from kvchat.settings import Settings

_SUMMED = ("prompt_tokens", "reused_tokens", "completion_tokens", "passes")


class Chat:
    """The attributes are plain values, and may be changed between turns.

    Each turn sends the whole history, so any edit of `messages` costs only what changed.
    A turn that fails leaves the history as it was.
    """

    def __init__(
        self,
        engine: Backend,
        system: str | None = None,
        *,
        tools: Iterable[Tool | Callable[..., Any]] = (),
        approve: Callable[[ToolCall], bool] | None = None,
        messages: Iterable[Message] = (),
        settings: Settings | None = None,
        **changes: Any,
    ) -> None:
        self.engine = engine
        self.system = system
        self.tools = [tool if isinstance(tool, Tool) else Tool.of(tool) for tool in tools]
        self.approve = approve
        self.messages = list(messages)
        if not all(isinstance(message, Message) for message in self.messages):
            raise InputError('History is a list of Message, such as Message("user", "Hi").')
        self.settings = (settings or Settings()).updated(**changes)
        self.id = uuid4().hex
        self.today = date.today()
        self._cancel = Flag()

    def ask(self, prompt: str | Message, **options: Any) -> Reply:
        """The finished reply. Takes what `stream` takes."""
        return final_reply(self.stream(prompt, **options))

    def stream(
        self,
        prompt: str | Message,
        *,
        output: Any = None,
        files: Sequence[str | Path] = (),
        images: Sequence[ImageSource] = (),
        tool_choice: str = "auto",
        **changes: Any,
    ) -> Generator[Event, None, None]:
        """The reply as events. Keywords beyond those named change settings for this turn."""
        settings = self.settings.updated(**changes)
        constraint = as_constraint(output)
        hint = constraint.hint() if constraint and settings.hint else ""
        question = replace(user_message(prompt, files, images), hint=hint)
        request = Request(
            messages=(question,),
            settings=settings,
            output=constraint.constraint if isinstance(constraint, Typed) else constraint,
            tools=tuple(tool.spec for tool in self.tools),
            tool_choice=tool_choice,
            today=self.today,
            chat_id=self.id,
        )
        self._cancel = Flag()
        return self._turn(request, constraint, self._cancel)

    def cancel(self) -> None:
        """End the running turn, from any thread. What was written so far is kept."""
        self._cancel.set()

    def add(self, prompt: str | Message, answer: str) -> None:
        """Append a turn as given history, without generating."""
        self.messages += [user_message(prompt), Message("assistant", answer)]

    def undo(self) -> Message:
        """Remove the last turn, and return its question."""
        for index in reversed(range(len(self.messages))):
            if (question := self.messages[index]).role == "user":
                del self.messages[index:]
                return question
        raise InputError("There is no turn to go back from.")

    def retry(self, **options: Any) -> Reply:
        """Answer the last question again. If that fails, the old answer stays."""
        before = list(self.messages)
        try:
            return self.ask(self.undo(), **options)
        except BaseException:
            self.messages = before
            raise

    def fork(self) -> "Chat":
        """A chat that shares this one's past, and its cache, but not its future."""
        twin = Chat(
            self.engine,
            self.system,
            tools=self.tools,
            approve=self.approve,
            messages=self.messages,
            settings=self.settings,
        )
        twin.today = self.today
        return twin

    def _turn(
        self, request: Request, constraint: Constraint | None, cancel: Flag
    ) -> Generator[Event, None, None]:
        began = perf_counter()
        turn = list(request.messages)
        try:
            reply = yield from self._rounds(request, constraint, turn, cancel)
        except (GeneratorExit, KeyboardInterrupt):
            self._keep(turn)
            raise
        self._keep(turn)
        if reply.tool_calls:
            reply = replace(reply, total_ms=(perf_counter() - began) * 1000)
        yield Done(reply)

    def _rounds(
        self, request: Request, constraint: Constraint | None, turn: list[Message], cancel: Flag
    ) -> Generator[Event, None, Reply]:
        """Alternate between the model and its tools, appending each message to `turn`."""
        past = [Message("system", self.system)] if self.system else []
        past += self.messages
        replies: list[Reply] = []
        while True:
            if len(replies) == request.settings.max_rounds:
                request = replace(request, tool_choice="none")
            asking = replace(request, messages=(*past, *turn))
            if isinstance(constraint, Typed):
                reply = yield from self._typed_round(asking, constraint, turn, cancel)
            else:
                reply = yield from self._round(asking, turn, cancel)
            calls = yield from self._run_tools(reply.tool_calls, request, turn, cancel)
            replies.append(replace(reply, tool_calls=calls))
            if not calls:
                return _total(replies)
            if cancel.is_set():
                return replace(_total(replies), finish="cancelled")
            request = replace(request, tool_choice="auto")

    def _typed_round(
        self, request: Request, kind: Typed, turn: list[Message], cancel: Flag
    ) -> Generator[Event, None, Reply]:
        """A type's own validators are in this process, so this is where they get their retries."""
        while True:
            reply = yield from self._round(request, turn, cancel, quiet=kind.has_own_checks)
            try:
                if not reply.tool_calls and reply.finish != "cancelled":
                    reply = replace(reply, value=kind.parse(reply.text))
                break
            except OutputError as error:
                del turn[-1]
                if not kind.has_own_checks:
                    raise
                request = replace(request, faults=(*request.faults, error.path))
                if len(request.faults) >= ATTEMPTS:
                    raise error.after(ATTEMPTS) from None
        if kind.has_own_checks and reply.text:
            yield Text(reply.text)
        return reply

    def _round(
        self, request: Request, turn: list[Message], cancel: Flag, *, quiet: bool = False
    ) -> Generator[Event, None, Reply]:
        text: list[str] = []
        reasoning: list[str] = []
        reply = None
        try:
            with closing(self.engine.generate(request, cancel)) as events:
                for event in events:
                    if isinstance(event, Done):
                        reply = event.reply
                        continue
                    if isinstance(event, Text | Reasoning):
                        (text if isinstance(event, Text) else reasoning).append(event.text)
                    if not (quiet and isinstance(event, Text)):
                        yield event
        finally:
            if text or reasoning or (reply and reply.finish != "cancelled"):
                turn.append(Message("assistant", "".join(text), "".join(reasoning)))
        assert reply is not None, "a backend ends its stream with Done"
        return reply

    def _run_tools(
        self, calls: tuple[ToolCall, ...], request: Request, turn: list[Message], cancel: Flag
    ) -> Generator[Event, None, tuple[ToolCall, ...]]:
        allowed = {spec.name for spec in request.callable_tools}
        for call in calls:
            if call.name not in allowed:
                raise OutputError(f"The model called '{call.name}', which it was not offered.")
        asking = len(turn) - 1
        words = turn[asking].content.rstrip()  # Templates put their own line break before a call.
        finished: list[ToolCall] = []
        for count, call in enumerate(calls, 1):
            yield ToolStarted(call)
            result = self._result(call, cancel)
            # History never holds a call without its result, wherever the turn is abandoned.
            turn[asking] = replace(turn[asking], content=words, tool_calls=calls[:count])
            turn.append(Message("tool", result, call_id=call.id))
            finished.append(replace(call, result=result))
            yield ToolFinished(finished[-1])
        return tuple(finished)

    def _result(self, call: ToolCall, cancel: Flag) -> str:
        tool = next(tool for tool in self.tools if tool.spec.name == call.name)
        asks = tool.needs_approval and not cancel.is_set()
        if asks and not (self.approve and self.approve(call)):
            return "Error: the user did not approve this call."
        return tool.call(call.arguments, cancel)

    def _keep(self, turn: list[Message]) -> None:
        if len(turn) == 1:
            return
        # Many templates refuse a question that follows anything but an answer.
        closer = [Message("assistant")] if turn[-1].role == "tool" else []
        self.messages += turn + closer


def user_message(
    prompt: str | Message, files: Sequence[str | Path] = (), images: Sequence[ImageSource] = ()
) -> Message:
    """A question with files attached. They come first, so that another question reuses them."""
    if not isinstance(prompt, str | Message):
        raise InputError(f"A prompt is text, not {type(prompt).__name__}.")
    if isinstance(files, str | Path) or not isinstance(images, list | tuple):
        raise InputError("`files` and `images` are lists, even of one.")
    message = Message("user", prompt) if isinstance(prompt, str) else prompt
    attached = [f"File {path.name}:\n{read_content(path).rstrip()}" for path in map(Path, files)]
    content = "\n\n".join([*attached, message.content])
    return replace(message, content=content, images=(*message.images, *map(Image.open, images)))


def _total(rounds: list[Reply]) -> Reply:
    """One reply for a whole turn: how it began, how it ended, and the sums in between."""
    first, last = rounds[0], rounds[-1]
    figures = {name: [getattr(reply, name) for reply in rounds] for name in _SUMMED}
    sums: dict[str, Any] = {
        name: None if None in values else sum(values) for name, values in figures.items()
    }
    checks = [reply.verification for reply in rounds if reply.verification]
    return replace(
        last,
        text="".join(reply.text for reply in rounds),
        reasoning="\n\n".join(reply.reasoning for reply in rounds if reply.reasoning),
        tool_calls=tuple(call for reply in rounds for call in reply.tool_calls),
        cache=first.cache,
        explanation=first.explanation,
        ttft_ms=first.ttft_ms,
        verification=min(checks, key=lambda check: check.ok, default=None),
        **sums,
    )

"""A conversation, and all that can be done with its turns."""

import threading
from collections.abc import Callable, Generator, Iterable, Sequence
from dataclasses import replace
from datetime import date
from pathlib import Path
from typing import Any

from kvchat.chat.loop import ToolLoop
from kvchat.chat.turn import Pending, Turn, new_id, split_into_turns
from kvchat.constraints import OutputSpec
from kvchat.constraints.python_types import Typed, as_constraint
from kvchat.core.backend import Backend
from kvchat.core.errors import InputError, reads_only_text
from kvchat.core.events import Done, Event, Reply, final_reply
from kvchat.core.files import read_content
from kvchat.core.images import Image, ImageSource
from kvchat.core.messages import Message, ToolCall
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.tools.tool import Tool

Stream = Generator[Event, None, None]


class Chat:
    """The attributes are plain values, and may be changed between turns.

    Each turn sends the whole history, so any edit of `messages` costs only what changed.
    A turn that fails leaves the history as it was, unless it has run a tool.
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
        self.id = new_id()
        self.today = date.today()
        self.on_change: Callable[[], None] = lambda: None
        """Called whenever there is something new to save in `turns` or `pending`."""
        self._turns: tuple[Turn, ...] = ()
        self._in_turns: list[Message] = []  # What `messages` held when `_turns` was made.
        self._loop: ToolLoop | None = None
        self._cancel = threading.Event()

    @property
    def turns(self) -> tuple[Turn, ...]:
        """The messages by turn. A turn whose messages have been edited loses its figures."""
        if self.messages != self._in_turns:
            known = {id(turn.question): turn for turn in self._turns}
            turns = []
            for turn in split_into_turns(self.messages):
                old = known.get(id(turn.question), turn)
                turns.append(old if old.messages == turn.messages else turn)
            self._turns, self._in_turns = tuple(turns), list(self.messages)
        return self._turns

    @turns.setter
    def turns(self, turns: Sequence[Turn]) -> None:
        self._turns = tuple(turns)
        self._in_turns = [message for turn in turns for message in turn.messages]
        self.messages[:] = self._in_turns

    @property
    def pending(self) -> Pending | None:
        """The turn that is being answered. Any thread may read this."""
        loop = self._loop
        return loop.pending if loop else None

    def ask(self, prompt: str | Message, **options: Any) -> Reply:
        """The finished reply. Takes what `stream` takes."""
        return final_reply(self.stream(prompt, **options))

    def stream(
        self,
        prompt: str | Message,
        *,
        files: Sequence[str | Path] = (),
        images: Sequence[ImageSource] = (),
        typed: str | None = None,
        replacing: int | None = None,
        **options: Any,
    ) -> Stream:
        """The reply as events. `options` are `output`, `tool_choice`, `rounds` and any setting.

        With `replacing`, the new turn takes the place of the turns from that index on. They stay
        until it has an answer. `typed` is what the user wrote, if the prompt was made from that.
        """
        if images and self.engine.info.reads_images is False:
            raise reads_only_text()
        question = user_message(prompt, files, images)
        if typed is None:
            typed = prompt if isinstance(prompt, str) else prompt.content
        return self._prepare(Turn(typed, (question,), options=options), replacing, **options)

    def retry(self, **options: Any) -> Reply:
        """Answer the last question again. Takes what `stream_retry` takes."""
        return final_reply(self.stream_retry(**options))

    def stream_retry(self, **options: Any) -> Stream:
        """Ask as the last question was asked, except for the options that are given here.

        If the turn ran tools and then gave no answer, it goes on from their results.
        """
        last = self._last_turn()
        typed = options.pop("typed", last.typed)
        question = user_message(last.question, options.pop("files", ()), options.pop("images", ()))
        done = {"rounds": last.rounds, "tool_choice": "auto"} if last.awaits_answer else {}
        turn = Turn(typed, (question,), options={**last.options, **options})
        return self._prepare(turn, len(self.turns) - 1, **{**last.options, **done, **options})

    def cancel(self) -> None:
        """End the running turn, from any thread. What was written so far is kept."""
        self._cancel.set()

    def add(self, prompt: str | Message, answer: str) -> None:
        """Append a turn as given history, without generating."""
        self.messages += [user_message(prompt), Message("assistant", answer)]
        self.on_change()

    def undo(self) -> Message:
        """Remove the last turn, and return its question."""
        question = self._last_turn().question
        self.rewind(len(self.turns) - 1)
        return question

    def rewind(self, length: int) -> None:
        """Keep only this many turns."""
        self.turns = self.turns[:length]
        self.on_change()

    def fork(self, length: int | None = None) -> "Chat":
        """A chat with this one's turns, or its first few, and their cache, but not its future."""
        twin = Chat(
            self.engine, self.system, tools=self.tools, approve=self.approve, settings=self.settings
        )
        twin.turns, twin.today = self.turns[:length], self.today
        return twin

    def recover(self, pending: Pending) -> bool:
        """Keep what there is of a turn that was broken off, and say whether there was any.

        It never displaces finished turns. If it was to, and ran a tool, it comes after them.
        """
        turn = pending.turn
        if kept := turn.ran_tools or (bool(turn.written) and pending.at >= len(self.turns)):
            takes_over = pending.at == len(self.turns) - 1 and turn.goes_on_from(self.turns[-1])
            self.turns = (*self.turns[: -1 if takes_over else None], turn.closed())
        return kept

    def _prepare(
        self,
        turn: Turn,
        replacing: int | None,
        /,
        *,
        output: Any = None,
        tool_choice: str = "auto",
        rounds: Sequence[Message] = (),
        **changes: Any,
    ) -> Stream:
        """Check all that can be checked before the stream is read."""
        settings = self.settings.updated(**changes)
        constraint = as_constraint(output)
        hint = constraint.hint() if constraint and settings.hint else ""
        typed = constraint if isinstance(constraint, Typed) else None
        constraint = typed.constraint if typed else constraint
        turn = replace(
            turn,
            messages=(replace(turn.question, hint=hint), *rounds),
            settings=settings.given(),
            output=OutputSpec.of(constraint) if constraint else None,
        )
        request = Request(
            messages=turn.messages,
            settings=settings,
            output=constraint,
            tools=tuple(tool.spec for tool in self.tools),
            tool_choice=tool_choice,
            today=self.today,
        )
        self._cancel = threading.Event()
        return self._answer(turn, replacing, request, typed, self._cancel)

    def _answer(
        self,
        turn: Turn,
        replacing: int | None,
        request: Request,
        typed: Typed | None,
        cancel: threading.Event,
    ) -> Stream:
        earlier, length = self.turns[:replacing], len(self.turns)
        past = [Message("system", self.system)] if self.system else []
        past += [message for old in earlier for message in old.messages]
        pending = Pending(turn, len(earlier))
        loop = ToolLoop(
            self.engine, pending, typed, self.tools, self.approve, cancel, self.on_change
        )
        self._loop = loop
        try:
            self.on_change()
            request = replace(request, messages=(*past, *turn.messages), chat_id=self.id)
            reply = yield from loop.run(request)
        except Exception:
            self._keep_calls(loop.pending)
            raise
        except BaseException:  # Ctrl-C, or the stream was closed.
            self.recover(loop.pending)
            raise
        else:
            turn = loop.pending.turn
            if replacing is None:
                self.recover(Pending(turn, len(self.turns)))
            elif reply.finish == "cancelled" and not turn.answered:
                self.recover(loop.pending)
            else:  # Any turn that was asked meanwhile stays too.
                self.turns = (*self.turns[:replacing], turn.closed(), *self.turns[length:])
        finally:
            self._loop = None
            self.on_change()
        yield Done(reply)

    def _keep_calls(self, failed: Pending) -> None:
        """What a tool did is never forgotten. The words of the round that failed are."""
        if failed.turn.ran_tools:
            *messages, last = failed.turn.messages
            if last.role == "tool" or last.tool_calls:
                messages.append(last)
            self.recover(replace(failed, turn=replace(failed.turn, messages=tuple(messages))))

    def _last_turn(self) -> Turn:
        if not self.turns or self.turns[-1].question.role != "user":
            raise InputError("There is no turn to go back from.")
        return self.turns[-1]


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

"""Answers one question: the model and its tools take turns, until the model calls no more."""

import threading
from collections.abc import Callable, Generator, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from time import perf_counter
from typing import Any

from kvchat.chat.turn import Pending, Turn
from kvchat.constraints.python_types import Typed
from kvchat.core.backend import Backend
from kvchat.core.errors import KvchatError, OutputError
from kvchat.core.events import (
    Done,
    Event,
    Progress,
    Reasoning,
    Reply,
    Started,
    Text,
    ToolFinished,
    ToolStarted,
)
from kvchat.core.messages import Message, ToolCall
from kvchat.core.request import ATTEMPTS, Request
from kvchat.tools.tool import Tool

_SUMMED = ("prompt_tokens", "reused_tokens", "completion_tokens", "passes")
_GREATEST = ("dropped_rounds", "clipped_results")


@dataclass
class ToolLoop:
    engine: Backend
    pending: Pending
    """The turn so far. It is replaced at each event, so that another thread may read it."""
    typed: Typed | None
    tools: Sequence[Tool]
    approve: Callable[[ToolCall], bool] | None
    cancel: threading.Event
    on_call: Callable[[], None]
    """Called just before a tool runs, and again with its result, so that both can be saved."""
    _replies: list[Reply] = field(default_factory=list)
    _calls: list[ToolCall] = field(default_factory=list)

    def run(self, request: Request) -> Generator[Event, None, Reply]:
        """`request` has the messages before the turn. A failure tells what was done until then."""
        began = perf_counter()
        try:
            reply = yield from self._rounds(request)
        except KvchatError as error:
            if self._replies:
                error.reply = self._total(error.reply or Reply(finish="cancelled"))
            raise
        if reply.tool_calls:
            reply = replace(reply, total_ms=(perf_counter() - began) * 1000)
        content: dict[str, Any] = {"text": "", "reasoning": "", "value": None, "tool_calls": ()}
        self._update(figures=replace(reply, prompt_ids=None, completion_ids=None, **content))
        return reply

    @property
    def _turn(self) -> Turn:
        return self.pending.turn

    def _rounds(self, request: Request) -> Generator[Event, None, Reply]:
        past = request.messages[: -len(self._turn.messages)]
        while True:
            used_up = len(self._replies) == request.settings.max_rounds
            held_back = used_up and bool(request.callable_tools)
            request = replace(
                request,
                messages=(*past, *self._turn.messages),
                tool_choice="none" if used_up else request.tool_choice,
            )
            reply = yield from self._valid_round(request)
            if not reply.tool_calls:
                # A server that can't say whether the model wanted to call is taken to have.
                if held_back and reply.finish == "stop" and reply.call_refused is not False:
                    reply = replace(reply, finish="max_rounds")
                return self._total(reply)
            yield from self._run_tools(reply.tool_calls, request)
            self._replies.append(replace(reply, tool_calls=()))
            if self.cancel.is_set():
                return replace(self._total(self._replies.pop()), finish="cancelled")
            request = replace(request, tool_choice="auto")

    def _valid_round(self, request: Request) -> Generator[Event, None, Reply]:
        """A type's own validators are in this process, so this is where they get their retries."""
        before = self._turn.messages
        may_retry = bool(self.typed and self.typed.has_own_checks)
        while True:
            reply = yield from self._round(request, shows_text=not may_retry)
            try:
                if self.typed and not reply.tool_calls and reply.finish != "cancelled":
                    reply = replace(reply, value=self.typed.parse(reply.text))
                break
            except OutputError as error:
                self._update(messages=before)
                request = replace(request, faults=(*request.faults, error.path))
                if not may_retry:
                    raise
                if len(request.faults) >= ATTEMPTS:
                    raise error.after(ATTEMPTS) from None
        if may_retry and reply.text:
            self._say(text=reply.text)
            yield Text(reply.text)
        return reply

    def _round(self, request: Request, *, shows_text: bool) -> Generator[Event, None, Reply]:
        reply = None
        with closing(self.engine.generate(request, self.cancel)) as events:
            for event in events:
                if isinstance(event, Done):
                    reply = event.reply
                elif shows_text or not isinstance(event, Text):
                    self._observe(event)
                    yield event
        assert reply is not None, "a backend ends its stream with Done"
        if reply.finish != "cancelled" and not reply.tool_calls:
            self._say()  # An empty answer is an answer too.
        return reply

    def _run_tools(
        self, calls: Sequence[ToolCall], request: Request
    ) -> Generator[Event, None, None]:
        tools = {tool.spec.name: tool for tool in self.tools}
        allowed = {spec.name for spec in request.callable_tools}
        for call in calls:
            if call.name not in allowed:
                raise OutputError(f"The model called '{call.name}', which it was not offered.")
        for index, call in enumerate(calls):
            yield ToolStarted(call)
            tool = tools[call.name]
            asks = tool.needs_approval and not self.cancel.is_set()
            approved = not asks or (self.approve is not None and self.approve(call))
            # From here on the turn holds the call, so that a crash can't hide what the tool did.
            self._add_call(call, index)
            result = "Error: the user did not approve this call."
            if approved:
                self.on_call()
                result = tool.call(call.arguments, self.cancel)
            self._update(messages=(*self._turn.messages, Message("tool", result, call_id=call.id)))
            self._calls.append(replace(call, result=result))
            self.on_call()
            yield ToolFinished(self._calls[-1])

    def _add_call(self, call: ToolCall, results: int) -> None:
        """To the message that asked for it, which this many results have followed."""
        messages = list(self._turn.messages)
        if not results and messages[-1].role != "assistant":
            messages.append(Message("assistant"))
        asking = messages[-1 - results]
        words = asking.content.rstrip()  # Templates put their own line break before a call.
        messages[-1 - results] = replace(
            asking, content=words, tool_calls=(*asking.tool_calls, call)
        )
        self._update(messages=tuple(messages))

    def _observe(self, event: Event) -> None:
        match event:
            case Progress():
                self._update(progress=event)
            case Started(prompt_tokens, reused_tokens):
                self._update(Progress("prefill", reused_tokens, prompt_tokens), started=event)
            case Text(text):
                self._say(text=text)
            case Reasoning(text):
                self._say(reasoning=text)

    def _say(self, *, text: str = "", reasoning: str = "") -> None:
        *before, last = self._turn.messages
        if last.role != "assistant":
            before, last = [*before, last], Message("assistant")
        last = replace(last, content=last.content + text, reasoning=last.reasoning + reasoning)
        self._update(messages=(*before, last))

    def _update(self, progress: Progress | None = None, **changes: Any) -> None:
        self.pending = Pending(replace(self._turn, **changes), self.pending.at, progress)

    def _total(self, last: Reply) -> Reply:
        """One reply for a whole turn: how it began, how it ended, and the sums in between."""
        rounds = [*self._replies, last]
        figures: dict[str, Any] = {}
        for name in (*_SUMMED, *_GREATEST):
            values = [getattr(reply, name) for reply in rounds]
            combine: Any = sum if name in _SUMMED else max
            figures[name] = None if None in values else combine(values)
        checks = [reply.verification for reply in rounds if reply.verification]
        return replace(
            last,
            text="".join(reply.text for reply in rounds),
            reasoning="\n\n".join(reply.reasoning for reply in rounds if reply.reasoning),
            tool_calls=(*self._calls, *last.tool_calls),
            cache=rounds[0].cache,
            explanation=rounds[0].explanation,
            ttft_ms=rounds[0].ttft_ms,
            verification=min(checks, key=lambda check: check.ok, default=None),
            **figures,
        )

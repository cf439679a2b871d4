"""Reads a server's stream into events and a reply, taking nothing on trust."""

from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from time import perf_counter
from typing import Any

from kvchat.constraints import JsonSchema
from kvchat.core.errors import InputError, LengthError, OutputError, TurnError, WindowError
from kvchat.core.events import Event, Reasoning, Reply, Text
from kvchat.core.messages import ToolCall
from kvchat.core.request import Request
from kvchat.protocol import extension
from kvchat.protocol.openai import Delta, FunctionEntry, Json


class StreamReader:
    """Give it each chunk, then take the reply. Its clock starts when it is made."""

    def __init__(self, request: Request) -> None:
        self._request = request
        self._began = perf_counter()
        self._first: float | None = None
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._calls: dict[int, dict[str, str]] = defaultdict(lambda: defaultdict(str))
        self._finish: str | None = None
        self._usage: Json = {}
        self._extras: Json = {}

    def read(self, chunk: Json) -> Iterator[Event]:
        self._usage = chunk.get("usage") or self._usage
        if extras := chunk.get(extension.NAME):
            self._extras |= extras
            yield from extension.read_notices(extras)
        for choice in chunk.get("choices") or ():
            self._finish = choice.get("finish_reason") or self._finish
            delta = choice.get("delta") or {"content": choice.get("text")}
            thought, text = _words(delta)
            if thought or text or delta.get("tool_calls"):
                self._first = self._first or perf_counter()
            self._add_to_calls(delta.get("tool_calls") or [])
            if thought:
                self._reasoning.append(thought)
                yield Reasoning(thought)
            if text:
                self._text.append(text)
                yield Text(text)

    def reply(self, *, cancelled: bool) -> Reply:
        ended = perf_counter()
        details = self._usage.get("prompt_tokens_details") or {}
        reply = Reply(
            text="".join(self._text),
            reasoning="".join(self._reasoning),
            finish="length" if self._finish == "length" else "stop",
            prompt_tokens=_count(self._usage.get("prompt_tokens")),
            reused_tokens=_count(details.get("cached_tokens")),
            completion_tokens=_count(self._usage.get("completion_tokens")),
            ttft_ms=((self._first or ended) - self._began) * 1000,
            total_ms=(ended - self._began) * 1000,
        )
        if cancelled:
            return replace(reply, finish="cancelled")
        if self._finish in (None, "abort", "error", "content_filter"):
            raise TurnError(
                f"The server broke off its reply ({self._finish or 'no reason given'})."
            )
        self._check_window(reply.prompt_tokens)
        reply = extension.with_figures(reply, self._extras)
        request, is_cut = self._request, reply.finish == "length"
        must_call = request.must_call
        if is_cut and (self._calls or request.output or must_call or extension.CUT in self._extras):
            error = LengthError.of("before it was whole. Raise max_tokens.", reply.text)
            if extension.CUT in self._extras:
                error = LengthError(str(self._extras[extension.CUT]))
            error.reply = replace(reply, tool_calls=self._whole_calls())
            raise error
        if self._calls:
            return replace(reply, tool_calls=tuple(map(self._checked, self._calls.values())))
        if must_call:
            raise OutputError("The server's model had to call a tool, and didn't.")
        # A server may ignore a constraint that it doesn't know, and say nothing.
        return replace(reply, value=request.output.parse(reply.text)) if request.output else reply

    def _check_window(self, prompt_tokens: int | None) -> None:
        """Other servers know nothing of the setting, and only they can count the tokens."""
        window = self._request.settings.window
        if window and prompt_tokens and prompt_tokens >= window:
            raise WindowError(
                f"The prompt has {prompt_tokens:,} tokens, too many for a window of {window:,}, "
                "and this endpoint drops no turns. Shorten it, or set a larger window."
            )

    def _add_to_calls(self, pieces: list[Json]) -> None:
        for piece in pieces:
            call = self._calls[piece.get("index", len(self._calls))]
            function = piece.get("function") or {}
            call["id"] = piece.get("id") or call["id"]
            call["name"] = function.get("name") or call["name"]
            call["arguments"] += function.get("arguments") or ""

    def _whole_calls(self) -> tuple[ToolCall, ...]:
        calls = []
        with suppress(OutputError):
            for entry in self._calls.values():
                calls.append(self._checked(entry))
        return tuple(calls)

    def _checked(self, entry: Json) -> ToolCall:
        try:
            call = FunctionEntry.read(entry).call()
        except InputError as error:
            raise OutputError(f"The model's tool call is malformed: {error}") from None
        schemas = {tool.name: tool.parameters for tool in self._request.callable_tools}
        if call.name not in schemas:
            raise OutputError(f"The model called {call.name!r}, which it was not offered.")
        return replace(call, arguments=JsonSchema(schemas[call.name]).check(call.arguments))


def _words(delta: Json) -> tuple[str, str]:
    try:
        words = Delta.read(delta, "delta")
    except InputError as error:
        raise TurnError(f"The server's reply is malformed: {error}") from None
    return words.reasoning_content or words.reasoning, words.content


def _count(figure: Any) -> int | None:
    return figure if isinstance(figure, int) else None

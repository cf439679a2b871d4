"""A reply as OpenAI writes it: whole, or as server-sent events."""

import json
from collections.abc import AsyncIterator, Iterator
from time import time
from uuid import uuid4

from kvchat.core.errors import LengthError
from kvchat.core.events import Done, Event, Progress, Reasoning, Reply, Started, Text
from kvchat.protocol import extension
from kvchat.protocol.openai import Json
from kvchat.protocol.to_openai import calls_to_openai
from kvchat.server.channel import EventChannel
from kvchat.server.errors import RefusalError
from kvchat.server.parameters import CompletionRequest


class Completion:
    def __init__(self, asked: CompletionRequest, model: str) -> None:
        self._asked = asked
        self._head = {"id": f"chatcmpl-{uuid4().hex}", "created": int(time()), "model": model}
        self._cut: Json = {}

    async def next_events(self, channel: EventChannel) -> list[Event]:
        """To OpenAI's clients, a value or a call that was cut short is an answer too."""
        try:
            return await channel.next_events()
        except LengthError as error:
            assert error.reply, "a backend says what it had written"
            self._cut = {extension.CUT: str(error)}
            return [Done(error.reply)]

    async def whole(self, channel: EventChannel) -> Json:
        while not isinstance(event := (await self.next_events(channel))[-1], Done):
            pass
        reply = event.reply
        message: Json = {"role": "assistant", "content": reply.text, "refusal": None}
        if reply.reasoning:
            message["reasoning_content"] = reply.reasoning
        if reply.tool_calls:
            message |= {"content": reply.text or None, "tool_calls": self._calls(reply)}
        choice = {"index": 0, "message": message, "logprobs": None, "finish_reason": _finish(reply)}
        body = {"object": "chat.completion", "choices": [choice], "usage": _usage(reply)}
        return self._head | body | self._figures(reply)

    async def stream(self, events: list[Event], channel: EventChannel) -> AsyncIterator[str]:
        """The caller awaits the first events, so that an early fault gets its HTTP status."""
        chunks = [self._delta({"role": "assistant", "content": ""})]
        try:
            while True:
                chunks += [chunk for event in events for chunk in self._chunks(event)]
                if isinstance(events[-1], Done):
                    break
                if chunks:
                    yield _frames(chunks)
                chunks, events = [], await self.next_events(channel)
        except Exception as error:
            yield _frames([RefusalError.of(error).body()])
        else:
            yield _frames(chunks) + "data: [DONE]\n\n"

    def _chunks(self, event: Event) -> Iterator[Json]:
        match event:
            case Text(text):
                yield self._delta({"content": text})
            case Reasoning(text):
                yield self._delta({"reasoning_content": text})
            case Started() | Progress() if self._asked.with_extras:
                yield self._chunk([]) | {extension.NAME: extension.notice(event)}
            case Done(reply):
                for index, call in enumerate(self._calls(reply)):
                    yield self._delta({"tool_calls": [{"index": index} | call]})
                yield self._delta({}, _finish(reply)) | self._figures(reply)
                if self._asked.with_usage:
                    yield self._chunk([]) | {"usage": _usage(reply)}

    def _delta(self, delta: Json, finish: str | None = None) -> Json:
        return self._chunk([{"index": 0, "delta": delta, "finish_reason": finish}])

    def _chunk(self, choices: list[Json]) -> Json:
        return self._head | {"object": "chat.completion.chunk", "choices": choices}

    def _calls(self, reply: Reply) -> list[Json]:
        return calls_to_openai(reply.tool_calls[:1] if self._asked.one_call else reply.tool_calls)

    def _figures(self, reply: Reply) -> Json:
        if not self._asked.with_extras:
            return {}
        return {extension.NAME: extension.figures(reply) | self._cut}


def _finish(reply: Reply) -> str:
    """Output that was closed early is valid, but a client must learn that it was cut short."""
    if reply.finish != "stop":
        return "length"
    return "tool_calls" if reply.tool_calls else "stop"


def _usage(reply: Reply) -> Json:
    return {
        "prompt_tokens": reply.prompt_tokens,
        "completion_tokens": reply.completion_tokens,
        "total_tokens": (reply.prompt_tokens or 0) + (reply.completion_tokens or 0),
        "prompt_tokens_details": {"cached_tokens": reply.reused_tokens},
    }


def _frames(chunks: list[Json]) -> str:
    return "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks)

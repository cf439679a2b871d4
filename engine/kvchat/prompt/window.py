"""Fits a conversation into the window by leaving out its oldest turns.

What is left out depends on the request alone, never on earlier ones, so a warm run and a cold
one see the same prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import takewhile

from kvchat.core.errors import InputError, WindowError
from kvchat.core.messages import Message, ToolSpec, clipped, is_clipped
from kvchat.core.request import Request
from kvchat.prompt.outline import Cuts, Outline, dropped
from kvchat.prompt.pictures import encode_with_images
from kvchat.prompt.rounds import shortened
from kvchat.prompt.template import Template, with_system_text

_MARKUP_TOKENS = 4  # About what a template adds to each message.
_MAX_CHARACTERS_PER_TOKEN = 100
_REMEMBERED_SIZES = 100_000
_SMALLEST_RESULT = 8
_MARKER_CHARACTERS = 40  # A result as short as this is no longer than the marker for it.


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    cuts: Cuts = ()
    opens_thinking: bool = False
    summarized: bool = False
    dropped_rounds: int = 0
    clipped_results: int = 0
    """In the last turn."""
    storable_tokens: int | None = None
    """How many of the first tokens may be written to disk, if not all."""

    @property
    def dropped_turns(self) -> int:
        return dropped(self.cuts)


def summary_tokens(window: int) -> int:
    return min(window // 8, 400)


def summarized(head: Sequence[Message], summary: str) -> Sequence[Message]:
    text = f"Summary of the conversation so far: {summary}"
    return with_system_text(head, text) if summary else head


class WindowFitter:
    def __init__(self, template: Template) -> None:
        self._template = template
        self._vocabulary = template.vocabulary
        self._sizes: dict[int, int] = {}
        self._latest = Outline(0)

    def fit(self, request: Request, window: int) -> Prompt:
        """The longest allowed prompt that leaves room for a reply. Raises WindowError."""
        if request.raw is not None:
            return self._checked(self._raw(request.raw, window), window)
        if request.settings.overflow == "error":
            return self._checked(self._encode(request, request.messages, window), window)
        outline = self.outline(request, window)
        room = window - min(request.settings.max_tokens or window // 4, window // 2)
        spare = summary_tokens(window) + 12 if request.settings.overflow == "summarize" else 0
        head = outline.head
        for cuts in outline.candidates():
            turns = outline.turns(dropped(cuts))
            prompt = self._encode(
                request, [*head, *self._clipped(request, turns, window // 3)], window
            )
            if len(prompt.ids) <= room - (spare if cuts else 0):
                return replace(prompt, cuts=cuts)
        if len(prompt.ids) > room and len(turns) > 1:
            prompt = self._fit_last_turn(request, head, turns, window, room)
        return self._checked(replace(prompt, cuts=cuts), window)

    def with_summary(self, request: Request, window: int, bare: Prompt, summary: str) -> Prompt:
        """The same cut with a summary of what went, unless even that doesn't fit."""
        outline = self.outline(request, window)
        turns = self._clipped(request, outline.turns(bare.dropped_turns), window // 3)
        prompt = self._encode(request, [*summarized(outline.head, summary), *turns], window)
        if not summary or len(prompt.ids) >= window * 7 // 8:
            return bare
        return replace(prompt, cuts=bare.cuts, summarized=True)

    def outline(self, request: Request, window: int) -> Outline:
        self._latest = self._latest.of(request.messages, window, self._size)
        return self._latest

    def _fit_last_turn(
        self,
        request: Request,
        head: Sequence[Message],
        turn: Sequence[Message],
        window: int,
        room: int,
    ) -> Prompt:
        """Old rounds give way first, and only then is the newest result clipped further."""
        kept = self._clipped(request, turn, window // 3)
        emptied = dict(zip(map(id, kept), self._clipped(request, turn, 0), strict=True))
        left_out = 0
        forms = shortened(
            kept, window, lambda one: self._size(one, window), lambda one: emptied[id(one)]
        )
        for messages, left_out in forms:
            prompt = self._encode(request, [*head, *messages], window)
            if len(prompt.ids) <= room:
                return replace(prompt, dropped_rounds=left_out)
            kept = messages
        limit = window // 4
        while True:
            prompt = self._encode(request, [*head, *self._clipped(request, kept, limit)], window)
            limit = limit * 3 // 4
            if len(prompt.ids) <= room or limit < _SMALLEST_RESULT:
                return replace(prompt, dropped_rounds=left_out)

    def _size(self, message: Message, window: int) -> int:
        text = _text_of(message)
        if len(text) > window * _MAX_CHARACTERS_PER_TOKEN:
            return window // 3 if message.role == "tool" else window
        if (key := hash(text)) not in self._sizes:
            if len(self._sizes) >= _REMEMBERED_SIZES:
                self._sizes.clear()
            self._sizes[key] = len(self._plain(text)) + _MARKUP_TOKENS
        size = self._sizes[key]
        for image in message.images:
            size += len(self._template.seeing().spell(image))
        return min(size, window // 3 if message.role == "tool" else window)

    def _clipped(self, request: Request, messages: Sequence[Message], limit: int) -> list[Message]:
        """With each tool's result cut to `limit` tokens."""
        kept, first_lines = [], {}
        for message in messages:
            if message.tool_calls:
                first_lines = _first_lines(message, request.tools)
            content = message.content
            if message.role == "tool" and len(content) > max(limit // 4, _MARKER_CHARACTERS):
                ids = self._plain(content[: limit * _MAX_CHARACTERS_PER_TOKEN + 1])
                if len(ids) > limit:
                    start = self._vocabulary.decode(ids[:limit]).rstrip("\ufffd")
                    content = clipped(content, start, first_lines.get(message.call_id))
                    message = replace(message, content=content)
            kept.append(message)
        return kept

    def _plain(self, text: str) -> list[int]:
        return self._vocabulary.encode(self._vocabulary.escape(text))

    def _encode(self, request: Request, messages: Sequence[Message], window: int) -> Prompt:
        _refuse_hopeless(sum(len(_text_of(message)) for message in messages), window)
        text = self._template.render(request, messages)
        _refuse_hopeless(len(text), window)  # Now with the tools, and with any thinking.
        thinking = self._template.thinking
        opens = thinking is not None and text.rstrip().endswith(thinking.openers)
        if images := [image for message in messages for image in message.images]:
            ids = encode_with_images(text, images, self._vocabulary, self._template.seeing())
        else:
            ids = self._vocabulary.encode(text)
        last_turn = takewhile(lambda message: message.role != "user", reversed(messages))
        clips = sum(message.role == "tool" and is_clipped(message.content) for message in last_turn)
        storable = self._storable_tokens(request, messages, window, ids)
        return Prompt(ids, opens_thinking=opens, clipped_results=clips, storable_tokens=storable)

    def _storable_tokens(
        self, request: Request, messages: Sequence[Message], window: int, ids: list[int]
    ) -> int | None:
        for index, message in enumerate(messages):
            if message.storable is not None:
                start = Message(
                    message.role, message.content[: message.storable], images=message.images
                )
                public = self._encode(request, [*messages[:index], start], window).ids
                pairs = zip(public, ids, strict=False)
                return sum(1 for _ in takewhile(lambda pair: pair[0] == pair[1], pairs))
        return None

    def _raw(self, raw: str | tuple[int, ...], window: int) -> Prompt:
        if not isinstance(raw, str):
            size = self._vocabulary.size
            if min(raw) < 0 or max(raw) >= size:
                raise InputError(f"This model's token ids go from 0 to {size - 1:,}.")
            return Prompt(list(raw))
        _refuse_hopeless(len(raw), window)
        text = raw.encode(errors="replace").decode()
        return Prompt(self._vocabulary.encode(text, add_bos=True))

    def _checked(self, prompt: Prompt, window: int) -> Prompt:
        if not prompt.ids:
            raise InputError("There is nothing to answer: the prompt is empty.")
        if len(prompt.ids) >= window:
            raise WindowError(
                f"The prompt has {len(prompt.ids):,} tokens, and a window of {window:,} holds at "
                f"most {window - 1:,} and a reply. Shorten it, or set a larger window."
            )
        return prompt


def _text_of(message: Message) -> str:
    """About what a template writes of it. Most leave old thinking out."""
    return message.text + "".join(f"{call.name} {call.arguments}" for call in message.tool_calls)


def _first_lines(message: Message, tools: Sequence[ToolSpec]) -> dict[str, int]:
    """By a call's id, where its page begins. A tool reads by pages if it takes `first_line`."""
    paged = {tool.name for tool in tools if "first_line" in tool.parameters.get("properties", ())}
    lines = {c.id: c.arguments.get("first_line", 1) for c in message.tool_calls if c.name in paged}
    return {call: line for call, line in lines.items() if isinstance(line, int)}


def _refuse_hopeless(characters: int, window: int) -> None:
    if characters > window * _MAX_CHARACTERS_PER_TOKEN:
        raise WindowError(
            f"The prompt has {characters:,} characters, far more than fit in a window of "
            f"{window:,} tokens. Shorten it."
        )

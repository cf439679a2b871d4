"""Fits a conversation into the window by leaving out its oldest turns.

What is left out depends on the request alone, never on earlier ones, so a warm run and a cold
one see the same prompt.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from kvchat.errors import InputError, WindowError
from kvchat.messages import Message, clipped
from kvchat.prompt.outline import Cuts, Outline, dropped
from kvchat.prompt.pictures import encode_with_images
from kvchat.prompt.template import Template, with_system_text
from kvchat.request import Request

_MARKUP_TOKENS = 4  # About what a template adds to each message.
_MAX_CHARACTERS_PER_TOKEN = 100
_REMEMBERED_SIZES = 100_000
_SMALLEST_RESULT = 8


@dataclass(frozen=True)
class Prompt:
    ids: list[int]
    cuts: Cuts = ()
    opens_thinking: bool = False

    @property
    def dropped_turns(self) -> int:
        return dropped(self.cuts)


def summary_tokens(window: int) -> int:
    return min(window // 8, 400)


def summarized(head: Sequence[Message], summary: str) -> Sequence[Message]:
    text = f"Summary of the conversation so far: {summary}"
    return with_system_text(head, text) if summary else head


class Fitter:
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
        for cuts in outline.candidates():
            turns = outline.turns(dropped(cuts))
            prompt = self._encode(request, self._kept(outline.head, turns, window // 3), window)
            if len(prompt.ids) <= room - (spare if cuts else 0):
                return replace(prompt, cuts=cuts)
        # The last turn alone is too long. Only its tools' results may give way.
        limit = window // 4
        while len(prompt.ids) > room and limit > _SMALLEST_RESULT and len(turns) > 1:
            limit //= 2
            prompt = self._encode(request, self._kept(outline.head, turns, limit), window)
        return self._checked(replace(prompt, cuts=cuts), window)

    def with_summary(self, request: Request, window: int, bare: Prompt, summary: str) -> Prompt:
        """The same cut with a summary of what went, unless even that doesn't fit."""
        outline = self.outline(request, window)
        head, turns = summarized(outline.head, summary), outline.turns(bare.dropped_turns)
        prompt = self._encode(request, self._kept(head, turns, window // 3), window)
        return replace(prompt, cuts=bare.cuts) if len(prompt.ids) < window * 7 // 8 else bare

    def outline(self, request: Request, window: int) -> Outline:
        self._latest = self._latest.of(request.messages, window, self._size)
        return self._latest

    def _kept(self, head: Sequence[Message], turns: Sequence[Message], limit: int) -> list[Message]:
        return [*head, *(self._clipped(message, limit) for message in turns)]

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

    def _clipped(self, message: Message, limit: int) -> Message:
        if message.role != "tool" or len(message.content.encode(errors="replace")) <= limit:
            return message
        ids = self._plain(message.content[: limit * _MAX_CHARACTERS_PER_TOKEN])
        if len(ids) <= limit:
            return message
        kept = self._vocabulary.decode(ids[:limit]).rstrip("\ufffd")
        return replace(message, content=clipped(message.content, kept))

    def _plain(self, text: str) -> list[int]:
        return self._vocabulary.encode(self._vocabulary.escape(text))

    def _encode(self, request: Request, messages: Sequence[Message], window: int) -> Prompt:
        _refuse_hopeless(sum(len(_text_of(message)) for message in messages), window)
        text = self._template.render(request, messages)
        thinking = self._template.thinking
        opens = thinking is not None and text.rstrip().endswith(thinking.openers)
        if images := [image for message in messages for image in message.images]:
            ids = encode_with_images(text, images, self._vocabulary, self._template.seeing())
            return Prompt(ids, opens_thinking=opens)
        return Prompt(self._vocabulary.encode(text), opens_thinking=opens)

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


def _refuse_hopeless(characters: int, window: int) -> None:
    if characters > window * _MAX_CHARACTERS_PER_TOKEN:
        raise WindowError(
            f"The prompt has {characters:,} characters, far more than fit in a window of "
            f"{window:,} tokens. Shorten it."
        )

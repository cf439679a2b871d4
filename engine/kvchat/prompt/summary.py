"""The `summarize` overflow policy: the turns that leave the window become a summary."""

from collections import OrderedDict
from collections.abc import Awaitable, Callable
from dataclasses import replace
from hashlib import blake2b

from kvchat.core.events import OnProgress, Progress, Reply
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.prompt.outline import Cuts, Outline
from kvchat.prompt.window import summarized, summary_tokens

_REMEMBERED = 1024
_QUESTION = Message(
    "user",
    "Summarize our conversation so far in a few sentences. "
    "Keep every name, number, fact and decision, also those from the earlier summary.",
)


class Summaries:
    """Each summary extends the one before it, so writing it reuses the prompt that overflowed."""

    def __init__(self) -> None:
        self._known: OrderedDict[bytes, str] = OrderedDict()
        self._latest: tuple[object, str] = (None, "")
        """What the last summary covers, and its text. It holds until the cut moves."""

    async def up_to(
        self,
        request: Request,
        outline: Outline,
        cuts: Cuts,
        generate: Callable[[Request], Awaitable[Reply]],
        on_progress: OnProgress,
    ) -> str:
        head, window = outline.head, outline.window
        covered = (request.scope, window, cuts, head, outline.turns(0, cuts[-1]))
        if covered == self._latest[0]:
            return self._latest[1]
        summary = ""
        for done, (start, stop) in enumerate(zip((0, *cuts), cuts, strict=False)):
            messages = (*summarized(head, summary), *outline.turns(start, stop), _QUESTION)
            key = blake2b(repr((request.scope, window, messages)).encode()).digest()
            if key not in self._known:
                on_progress(Progress("summarize", done, len(cuts)))
                reply = await generate(_asking(request, messages, window))
                if reply.finish == "cancelled":
                    return summary
                self._known[key] = reply.text.strip()
            self._known.move_to_end(key)
            summary = self._known[key]
            while len(self._known) > max(_REMEMBERED, len(cuts)):
                self._known.popitem(last=False)
        self._latest = covered, summary
        return summary


def _asking(request: Request, messages: tuple[Message, ...], window: int) -> Request:
    plain = {"temperature": 0, "thinking": False, "stop": (), "min_tokens": 0, "verify": False}
    settings = request.settings.updated(max_tokens=summary_tokens(window), overflow="drop", **plain)
    return replace(request, messages=messages, settings=settings, output=None, tool_choice="none")

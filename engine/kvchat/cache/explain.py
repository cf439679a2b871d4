"""Says in words why reuse stopped where it did, by comparing a request with earlier ones."""

from dataclasses import dataclass, replace
from itertools import zip_longest

from kvchat.cache.blocks import Tokens, shared_length
from kvchat.cache.cache import Lease
from kvchat.events import Explanation
from kvchat.messages import Message
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.request import Request
from kvchat.runtime.vision import FIRST_IMAGE_ID

_REMEMBERED = 128
_EXCERPT_TOKENS = 8
_NEW = Explanation("the rest is new", missed=False)
_WHOLE = Explanation(
    "the whole prompt was cached; its last token runs again to give logits", missed=False
)


@dataclass(frozen=True, eq=False)
class Trail:
    """What an earlier turn left in the cache, whether or not it is still there."""

    request: Request
    answer: str
    tokens: Tokens
    space: str
    dropped_turns: int


class Explainer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.trails: list[Trail] = []

    def remember(self, trail: Trail) -> None:
        self.trails = [
            old
            for old in self.trails[-_REMEMBERED:]
            if old.request.chat_id != trail.request.chat_id
            or shared_length(old.tokens, trail.tokens) < len(old.tokens)
        ]
        self.trails.append(trail)

    def forget(self, chat_id: str | None = None) -> None:
        self.trails = [old for old in self.trails if chat_id not in (None, old.request.chat_id)]

    def explain(self, request: Request, ids: Tokens, dropped: int, lease: Lease) -> Explanation:
        if not request.settings.cache:
            return Explanation("the cache is switched off")
        if lease.reused == len(ids) - 1:
            return _WHOLE
        own = [trail for trail in self.trails if trail.request.chat_id == request.chat_id]
        if dropped and own and own[-1].dropped_turns != dropped:
            fate = "summarised" if request.settings.overflow == "summarize" else "dropped"
            return Explanation(f"the oldest turns ({dropped}) were {fate} to fit the window")
        # Among equals, the chat's own latest turn explains best.
        matches = ((shared_length(old.tokens, ids), old) for old in reversed(self.trails + own))
        shared, trail = max(matches, key=lambda match: match[0], default=(0, None))
        if trail is None or lease.reused > shared:
            return _NEW if lease.reused else Explanation("nothing is cached yet")
        found = self._divergence(request, ids, trail, shared)
        if lease.reused >= shared:
            return found
        if trail.space != lease.space:
            setting = "another `exact` or `adapter` setting"
            return Explanation(f"what is cached was computed with {setting}")
        if lease.obstacle:
            cause = f"rebuilt because {lease.obstacle}; {found.cause}"
            return replace(found, cause=cause, missed=True)
        lost = shared - lease.reused
        return Explanation(f"{lost:,} more tokens were cached once, and have been evicted")

    def _divergence(self, request: Request, ids: Tokens, trail: Trail, shared: int) -> Explanation:
        if shared in (len(trail.tokens), len(ids)):
            return _NEW
        was, now = (
            self._vocabulary.decode(tokens[shared : shared + _EXCERPT_TOKENS].tolist())
            for tokens in (trail.tokens, ids)
        )
        if request.raw is not None or trail.request.raw is not None:
            what = "the prompt differs from the closest cached one"
        elif request.tools != trail.request.tools:
            what = "the tools changed"
        elif (index := _first_change(trail, request.messages)) is not None:
            same_chat = trail.request.chat_id == request.chat_id
            how = "changed" if same_chat else "differs from the closest cached chat"
            what = f"message {index + 1} ({request.messages[index].role}) {how}"
        elif was.startswith(now) or now.startswith(was):
            what = "the reply's text encodes to other tokens than it was written in"
        elif trail.request.settings.stop and len(trail.tokens) - shared < _EXCERPT_TOKENS:
            what = "the stop string is no part of the history"
        else:
            what = "the template rewrote history"
        cause = f"{what}: at token {shared:,}"
        if min(trail.tokens[shared], ids[shared]) >= FIRST_IMAGE_ID:
            return Explanation(f"{cause}, the image is another one")
        return Explanation(cause, quote=f"{was!r} became {now!r}")


def _first_change(trail: Trail, messages: tuple[Message, ...]) -> int | None:
    asked = trail.request.messages
    for index, (old, new) in enumerate(zip_longest(asked, messages[: len(asked) + 1])):
        if new is not None and (new.content != trail.answer if old is None else old != new):
            return index
    return None

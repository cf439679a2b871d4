"""Says in words why reuse stopped where it did, by comparing a request with earlier ones."""

from dataclasses import dataclass, replace
from functools import cached_property
from itertools import zip_longest

from kvchat.cache.blocks import Tokens, as_tokens, shared_length
from kvchat.cache.cache import Cache, Lease, Namespace
from kvchat.core.events import Explanation
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.prompt.window import Prompt
from kvchat.runtime.vision import FIRST_IMAGE_ID

_REMEMBERED_TURNS = 128
_REMEMBERED_BYTES = 16 * 2**20
_EXCERPT_TOKENS = 8
_NEW = Explanation("the rest is new", missed=False)
_WHOLE = Explanation(
    "the whole prompt was cached; its last token runs again to give logits", missed=False
)


@dataclass(frozen=True, eq=False)
class CachedTurn:
    """What an earlier turn left in the cache, whether or not it is still there."""

    request: Request
    answer: str
    tokens: Tokens
    namespace: Namespace
    dropped_turns: int

    @cached_property
    def size(self) -> int:
        """Roughly, in bytes."""
        size = self.tokens.nbytes + len(repr(self.request.tools))
        for message in self.request.messages:
            size += 100 + len(message.content) + len(message.reasoning) + len(message.hint)
            if message.images or message.tool_calls:
                size += sum(len(image.png) for image in message.images)
                size += len(repr(message.tool_calls))
        return size


class Explainer:
    def __init__(self, vocabulary: Vocabulary) -> None:
        self._vocabulary = vocabulary
        self.turns: list[CachedTurn] = []

    def remember(self, turn: CachedTurn) -> None:
        self.turns = [
            old
            for old in self.turns[-_REMEMBERED_TURNS:]
            if old.request.chat_id != turn.request.chat_id
            or shared_length(old.tokens, turn.tokens) < len(old.tokens)
        ]
        self.turns.append(replace(turn, request=replace(turn.request, output=None)))
        while len(self.turns) > 1 and sum(old.size for old in self.turns) > _REMEMBERED_BYTES:
            del self.turns[0]

    def forget(self, chat_id: str | None = None) -> None:
        self.turns = [old for old in self.turns if chat_id not in (None, old.request.chat_id)]

    def explain(self, request: Request, prompt: Prompt, lease: Lease, cache: Cache) -> Explanation:
        ids, dropped = as_tokens(prompt.ids), prompt.dropped_turns
        if not request.settings.cache:
            return Explanation("the cache is switched off")
        if lease.reused == len(ids) - 1:
            return _WHOLE
        known = [turn for turn in self.turns if turn.request.scope == request.scope]
        own = [turn for turn in known if turn.request.chat_id == request.chat_id]
        if dropped and own and own[-1].dropped_turns != dropped:
            fate = "summarised" if prompt.summarized else "dropped"
            return Explanation(f"the oldest turns ({dropped}) were {fate} to fit the window")
        # Among equals, the chat's own latest turn explains best.
        lengths = [(shared_length(old.tokens, ids), old) for old in reversed(known + own)]
        longest = max((length for length, _ in lengths), default=0)
        # An explanation must give away no more of another's text than the reuse itself does.
        shared = cache.shareable(ids, lease.namespace, longest)
        turn = next((old for length, old in lengths if length >= shared), None)
        if turn is None or lease.reused > shared:
            return _NEW if lease.reused else Explanation("nothing is cached yet")
        found = self._divergence(request, ids, turn, shared)
        if request.scope:
            found = replace(found, quote="")
        if lease.reused >= shared:
            return found
        if turn.namespace.is_long != lease.namespace.is_long:
            switch = lease.sequence.abilities.rope_switch
            return Explanation(f"long RoPE encodes all anew on each side of {switch:,} tokens")
        if turn.namespace not in lease.namespace.readable:
            setting = "another `exact` or `adapter` setting"
            return Explanation(f"what is cached was computed with {setting}")
        if lease.obstacle:
            cause = f"rebuilt because {lease.obstacle}; {found.cause}"
            return replace(found, cause=cause, missed=True)
        lost = shared - lease.reused
        return Explanation(f"{lost:,} more tokens were cached once, and have been evicted")

    def _divergence(
        self, request: Request, ids: Tokens, turn: CachedTurn, shared: int
    ) -> Explanation:
        if shared in (len(turn.tokens), len(ids)):
            return _NEW
        was, now = (
            self._vocabulary.decode(tokens[shared : shared + _EXCERPT_TOKENS].tolist())
            for tokens in (turn.tokens, ids)
        )
        if request.raw is not None or turn.request.raw is not None:
            what = "the prompt differs from the closest cached one"
        elif request.tools != turn.request.tools:
            what = "the tools changed"
        elif (index := _first_change(turn, request.messages)) is not None:
            same_chat = turn.request.chat_id == request.chat_id
            how = "changed" if same_chat else "differs from the closest cached chat"
            what = f"message {index + 1} ({request.messages[index].role}) {how}"
        elif was.startswith(now) or now.startswith(was):
            what = "the reply's text encodes to other tokens than it was written in"
        elif turn.request.settings.stop and len(turn.tokens) - shared < _EXCERPT_TOKENS:
            what = "the stop string is no part of the history"
        else:
            what = "the template rewrote history"
        cause = f"{what}: at token {shared:,}"
        if min(turn.tokens[shared], ids[shared]) >= FIRST_IMAGE_ID:
            return Explanation(f"{cause}, the image is another one")
        return Explanation(cause, quote=f"{was!r} became {now!r}")


def _first_change(turn: CachedTurn, messages: tuple[Message, ...]) -> int | None:
    asked = turn.request.messages
    for index, (old, new) in enumerate(zip_longest(asked, messages[: len(asked) + 1])):
        if new is not None and (new.content != turn.answer if old is None else old != new):
            return index
    return None

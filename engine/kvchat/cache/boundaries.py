"""Where reuse may end in a scope that several people share.

If reuse could end at any token, a client could guess another's text a token at a time, and learn
from its count of cached tokens, or from the clock, whether each guess was right. So it ends only
after a whole block, a control token (and so a whole message), or a whole earlier request.
"""

from cachetools import LRUCache

from kvchat.cache.blocks import BLOCK_TOKENS, Tokens, chain, name_of

_REMEMBERED_ENDS = 20_000


class Boundaries:
    def __init__(self, control_tokens: frozenset[int]) -> None:
        self._control_tokens = control_tokens
        self._ends: LRUCache[str, None] = LRUCache(_REMEMBERED_ENDS)

    def remember(self, root: str, tokens: Tokens) -> None:
        """These tokens are a whole prompt, or a whole prompt and its reply."""
        if keys := list(chain(root, tokens)):
            self._ends[keys[-1].name] = None

    def floor(self, root: str, tokens: Tokens, length: int) -> int:
        """The last boundary within the first `length` tokens."""
        if length % BLOCK_TOKENS == 0:
            return length
        *_, last = chain(root, tokens[:length])
        for count in range(len(last.tokens), 0, -1):
            after_control = int(last.tokens[count - 1]) in self._control_tokens
            if after_control or name_of(last.parent, last.tokens[:count]) in self._ends:
                return last.start + count
        return last.start

"""Guesses that a JSON value copies a name, a phrase or a number from the prompt.

This looks at text: after a quotation mark, a word splits into other tokens than after a space.
"""

import re
from functools import cached_property
from itertools import takewhile

from kvchat.decoding.drafts.guess import END_OF_VALUE, Guess
from kvchat.prompt.vocabulary import Vocabulary

_SEARCHED_TOKENS = 1000
_BEGUN = re.compile(r'(?:"(?P<text>\w[^"]*)|[:,\[] ?(?P<number>\d[\d.e-]*))$')
# How each sort of value goes on in the prompt.
_GOES_ON = {"text": r'(?:[^\n",.;:!?]|[,.:](?=\w)){0,80}', "number": r"(?:[\d.e-]{0,30}\d)?"}


class Quotes:
    def __init__(self, vocabulary: Vocabulary, prompt: list[int]) -> None:
        self._vocabulary = vocabulary
        self._tokens = prompt[-_SEARCHED_TOKENS:]

    def rest_of_value(self, written: str) -> list[Guess]:
        """The rest of the value that `written` stops in, and its end. Empty if there is none."""
        value = _BEGUN.search(written)
        if value is None:
            return []
        sort = "text" if value["text"] else "number"
        begun = value[sort]
        pattern = rf"(?<![\w.]){re.escape(begun)}({_GOES_ON[sort]})"
        found = re.findall(pattern, self._text) or re.findall(pattern, self._text, re.IGNORECASE)
        if not found:
            return []
        rest, *words = found[-1].split(" ")
        if name := begun.istitle():
            words = list(takewhile(lambda word: word[:1].isupper(), words))
        encode = self._vocabulary.encode_continuation
        copied = enumerate(encode(" ".join([rest, *words])))
        return [
            *(Guess(token, (sort, name, index > 0), 0.8) for index, token in copied),
            Guess(END_OF_VALUE, (sort, name, "end"), 0.8),
        ]

    @cached_property
    def _text(self) -> str:
        return self._vocabulary.decode(self._tokens)

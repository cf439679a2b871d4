"""The model's tokenizer, in which users' text can never become a control token."""

import re
from collections.abc import Iterable
from functools import cached_property
from pathlib import Path

from tokenizers import AddedToken, Tokenizer, normalizers

from kvchat.core.errors import SetupError
from kvchat.core.files import read_text
from kvchat.runtime.vision import FIRST_IMAGE_ID

# Unicode reserves these for a program's own use. Put inside a control token's spelling, they stop
# it being recognised; the normaliser, which runs after recognition, then takes them out again.
_BREAK = "\ufdd0\ufdef"
_SURROGATE = re.compile("[\ud800-\udfff]")

# Byte-level BPE spells each byte as a printable character.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = sorted(set(range(256)) - set(_PRINTABLE))
_TO_LATIN_1 = {256 + index: byte for index, byte in enumerate(_UNPRINTABLE)}


class Vocabulary:
    def __init__(self, file: Path, markup: str, image_marker: str = "") -> None:
        """`markup` is text in which the model's control tokens occur, such as its template."""
        source = read_text(file)
        try:
            self._tokenizer = tokenizer = Tokenizer.from_str(source)
        except Exception as error:  # The library raises nothing narrower.
            raise SetupError(f"{file} is damaged ({error}). Download or copy it again.") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        self._added = tokenizer.get_added_tokens_decoder()
        # Some added tokens are ordinary text, such as runs of spaces or HTML tags.
        self.controls: dict[str, int] = {
            token.content: index
            for index, token in self._added.items()
            if token.special
            or token.content.startswith("<|")
            or (token.content[0] in "<[" and len(token.content) > 2 and token.content in markup)
        }
        self.control_tokens = frozenset(self.controls.values())
        self._control = _any_of([*self.controls, image_marker])
        self._byte_level = "ByteLevel" in repr(tokenizer.decoder)
        self._shield_controls()

    def escape(self, text: str) -> str:
        """Text that `encode` will treat as nothing but text."""
        text = _SURROGATE.sub("\ufffd", text)
        while self._control.search(text):
            text = self._control.sub(lambda found: found[0][0] + _BREAK + found[0][1:], text)
        return text

    def encode(self, text: str, *, add_bos: bool = False) -> list[int]:
        (encoding,) = self._tokenizer.encode_batch_fast([text], add_special_tokens=add_bos)
        ids: list[int] = encoding.ids
        return ids

    def encode_continuation(self, text: str) -> list[int]:
        """Encode text that follows other text, with no space put in front of it."""
        ids = self.encode(text)
        if self.prefixes_space and self.decode(ids) != text:
            return self.encode("\n" + text)[len(self.encode("\n")) :]
        return ids

    def decode(self, tokens: Iterable[int]) -> str:
        return b"".join(map(self.bytes_of, tokens)).decode(errors="replace")

    def bytes_of(self, token: int) -> bytes:
        if token in self._added:
            return str(self._added[token].content).encode()
        if token >= FIRST_IMAGE_ID:
            return b""
        spelling: str = self._tokenizer.id_to_token(token) or ""  # Models pad their vocabulary.
        if self._byte_level:
            return spelling.translate(_TO_LATIN_1).encode("latin-1", errors="replace")
        if re.fullmatch("<0x[0-9A-F]{2}>", spelling):
            return bytes.fromhex(spelling[3:5])
        return spelling.replace("▁", " ").encode()

    def is_special(self, token: int) -> bool:
        return token in self._added and self._added[token].special

    def split(self, markup: str) -> list[str | int]:
        """Markup as its control tokens and the text between them."""
        parts = re.split(f"({self._control.pattern})", markup)
        return [self.controls.get(part, part) for part in parts if part]

    def same_as(self, other: "Vocabulary") -> bool:
        return bool(self._tokenizer.get_vocab() == other._tokenizer.get_vocab())

    @cached_property
    def size(self) -> int:
        return max(self._tokenizer.get_vocab_size(False), max(self._added, default=0) + 1)

    @cached_property
    def prefixes_space(self) -> bool:
        """SentencePiece puts a space before the first word, which is no part of the text."""
        return self.decode(self.encode("a")) == " a"

    def _shield_controls(self) -> None:
        tokenizer = self._tokenizer
        steps = [normalizers.Replace(_BREAK, ""), *filter(None, [tokenizer.normalizer])]
        tokenizer.normalizer = normalizers.Sequence(steps)
        # A token that is recognised after normalising would be whole again by then.
        for token in (self._added[index] for index in self.controls.values()):
            if token.normalized:
                keep = {"lstrip": token.lstrip, "rstrip": token.rstrip, "special": token.special}
                tokenizer.add_tokens([AddedToken(token.content, normalized=False, **keep)])


def _any_of(spellings: Iterable[str]) -> re.Pattern[str]:
    longest_first = sorted((text for text in spellings if len(text) > 1), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")

"""Counts a draft's tokens in this process, without a word to the model's, and offline."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import tiktoken

_WORDS = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+|%s| ?[^\s\p{L}\p{N}]+|\s+(?!%s)|\s+"
_GPT2 = _WORDS % (r" ?\p{N}+", r"\S")
_GPT2_WITH_SINGLE_DIGITS = _WORDS % (r"\p{N}", r"[^\s\p{N}]")
_BYTES_PER_TOKEN = 4
# Past this the count is scaled up, since it is redone at every pause in typing.
_COUNTED_CHARACTERS = 100_000


@dataclass(frozen=True)
class Count:
    tokens: int
    exact: bool

    def __str__(self) -> str:
        return f"{'' if self.exact else '~'}{self.tokens:,}"


class TokenCounter:
    """Exact with a byte-level BPE tokenizer.json. With any other, or none, it estimates."""

    def __init__(self, tokenizer_file: Path | None = None) -> None:
        self.tokenizer_file = tokenizer_file
        try:
            self._encoding = tokenizer_file and _encoding(json.loads(tokenizer_file.read_bytes()))
        except (OSError, ValueError, KeyError, TypeError):
            self._encoding = None

    def count(self, text: str) -> Count:
        if not self._encoding:
            return Count(-(-len(text.encode(errors="replace")) // _BYTES_PER_TOKEN), exact=False)
        tokens = len(self._encoding.encode_ordinary(text[:_COUNTED_CHARACTERS]))
        if len(text) <= _COUNTED_CHARACTERS:
            return Count(tokens, exact=True)
        return Count(tokens * len(text) // _COUNTED_CHARACTERS, exact=False)


def _encoding(tokenizer: dict[str, Any]) -> "tiktoken.Encoding | None":
    import tiktoken

    splitter = tokenizer["pre_tokenizer"] or {}
    steps = {step.get("type"): step for step in splitter.get("pretokenizers", [splitter])}
    if tokenizer["model"]["type"] != "BPE" or "ByteLevel" not in steps:
        return None
    if "Split" in steps:
        pattern = steps["Split"]["pattern"]["Regex"]
    else:
        pattern = _GPT2_WITH_SINGLE_DIGITS if "Digits" in steps else _GPT2

    byte_of = _byte_alphabet()
    added = {token["content"] for token in tokenizer["added_tokens"]}
    ranks = {
        bytes(byte_of[letter] for letter in token): rank
        for token, rank in tokenizer["model"]["vocab"].items()
        if token not in added
    }
    spare = max(ranks.values()) + 1
    for byte in range(256):  # tiktoken panics on a byte that the vocabulary lacks.
        ranks.setdefault(bytes([byte]), spare + byte)
    return tiktoken.Encoding("draft", pat_str=pattern, mergeable_ranks=ranks, special_tokens={})


def _byte_alphabet() -> dict[str, int]:
    """Byte-level BPE writes a visible byte as itself, and the others as U+0100 onwards."""
    hidden = [byte for byte in range(256) if not chr(byte).isprintable() or byte == 32]
    visible = {chr(byte): byte for byte in range(256) if byte not in hidden}
    return visible | {chr(256 + index): byte for index, byte in enumerate(hidden)}

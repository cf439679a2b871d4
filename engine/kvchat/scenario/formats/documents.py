"""Reads a JSON or JSON Lines file, and tells which format it is in.

The pytest plugin asks this of other projects' files, so it imports nothing heavy.
"""

import json
from difflib import get_close_matches
from pathlib import Path
from typing import Any, Literal

from kvchat.core.errors import InputError
from kvchat.core.files import parse_json, read_text

SUFFIXES = (".json", ".jsonl")
Kind = Literal["native", "mt-bench", "openai", "sharegpt", "amd", "message", "results"]

_SIGNS: tuple[tuple[set[str], Kind], ...] = (
    ({"scenario", "finish"}, "results"),
    ({"turns", "question_id"}, "mt-bench"),
    ({"turns"}, "native"),
    ({"conversations"}, "sharegpt"),
    ({"messages"}, "openai"),
    ({"prompt"}, "amd"),
    ({"role"}, "message"),
)


def read_entries(path: Path) -> list[tuple[str, Any]]:
    """Each entry with its place, whether the file holds one, a list, or one a line."""
    text = read_text(path)
    # Not splitlines(), which also breaks at characters that a JSON string may hold.
    lines = [(at, line) for at, line in enumerate(text.split("\n"), 1) if line.strip()]
    if not lines:
        return []
    if len(lines) > 1 and _is_json(lines[0][1]):
        return [(f"{path}, line {at}", _parse_line(line, path, at)) for at, line in lines]
    value = parse_json(text, str(path), unique_keys=True)
    if isinstance(value, list):
        return [(f"{path}, entry {at}", item) for at, item in enumerate(value, 1)]
    return [(str(path), value)]


def _parse_line(line: str, path: Path, number: int) -> Any:
    try:
        return parse_json(line, f"{path}, line {number}", unique_keys=True)
    except InputError as error:
        raise InputError(str(error).replace(", line 1, column", ", column", 1)) from None


def kind_of(entry: Any) -> Kind | None:
    if isinstance(entry, list) and entry and kind_of(entry[0]) == "message":
        return "openai"
    if not isinstance(entry, dict):
        return None
    for keys, kind in _SIGNS:
        if keys <= entry.keys():
            return kind
    # Better an error that names the misspelt key, than a scenario that is passed over.
    misspelt = get_close_matches("turns", map(str.lower, entry), cutoff=0.8)
    return "native" if misspelt and isinstance(entry.get(misspelt[0], []), list) else None


def _is_json(line: str) -> bool:
    try:
        json.loads(line)
    except (ValueError, RecursionError):
        return False
    return True

"""Where kvchat keeps things, and how it reads and writes the files that people name."""

import json
import math
import os
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from kvchat.errors import InputError, SetupError

MAX_FILE_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 100
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


def home(kind: str) -> Path:
    """The folder for one kind of stored thing: models, snapshots, chats or config."""
    if root := os.environ.get("KVCHAT_HOME"):
        return Path(root).expanduser().absolute() / kind
    import platformdirs

    disposable = kind in ("models", "snapshots")
    locate = platformdirs.user_cache_path if disposable else platformdirs.user_data_path
    return locate("kvchat", appauthor=False) / kind


def read_text(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return decode_text(file.read(MAX_FILE_BYTES + 1), str(path))
    except OSError as error:
        raise InputError(f"Can't read {path}: {error.strerror}.") from None


def read_content(path: Path) -> str:
    """The text of a file that can only be empty by mistake, such as a prompt or a grammar."""
    if not (text := read_text(path)).strip():
        raise InputError(f"{path} is empty.")
    return text


def write_text(path: Path, text: str) -> None:
    with writing(path):
        path.write_text(text, encoding="utf-8")


@contextmanager
def writing(path: Path) -> Iterator[None]:
    """Name the file in any failure, as the system doesn't for a full disk."""
    try:
        yield
    except OSError as error:
        raise InputError(f"Can't write {path}: {error.strerror}.") from None


@contextmanager
def deleting(path: Path) -> Iterator[None]:
    """Name the whole path in any failure, as rmtree doesn't."""
    try:
        yield
    except OSError as error:
        raise SetupError(f"Can't delete {path}: {error.strerror}.") from None


def decode_text(data: bytes, origin: str) -> str:
    """Text in whichever encoding it was saved, with no BOM and plain line ends."""
    from charset_normalizer import from_bytes

    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB.")
    # By its own ranking the library often takes short UTF-8 for a code page, so Unicode goes first.
    readings = from_bytes(data, cp_isolation=_ENCODINGS, threshold=math.inf)
    match = min(readings, key=lambda reading: reading.encoding == "cp1252", default=None)
    if match is None or "\0" in str(match) or (match.encoding == "cp1252" and match.chaos >= 1):
        raise InputError(f"{origin} is not text in a known encoding. Save it as UTF-8.")
    return str(match).replace("\r\n", "\n").replace("\r", "\n")


def read_json(path: Path) -> Any:
    return parse_json(read_text(path), str(path))


def parse_json(text: str, origin: str, *, unique_keys: bool = False) -> Any:
    if not text.strip():
        raise InputError(f"{origin} is empty, and should hold JSON.")
    try:
        pairs = _unique if unique_keys else None
        value = json.loads(
            text, parse_float=_finite, parse_constant=_finite, object_pairs_hook=pairs
        )
    except json.JSONDecodeError as error:
        place = f"line {error.lineno}, column {error.colno}"
        raise InputError(f"{origin}, {place}: not valid JSON: {_slip(error)}.") from None
    except ValueError as error:
        raise InputError(f"{origin}: not valid JSON: {error}.") from None
    except RecursionError:
        raise _too_deep(origin) from None
    check_depth(value, origin)
    return value


def check_depth(value: Any, origin: str) -> None:
    """Refuse nesting that would overflow the stack of whatever walks the value next."""
    level = [value]
    for _ in range(MAX_JSON_DEPTH + 1):
        containers = {id(item): item for item in level if isinstance(item, dict | list)}
        if not containers:
            return
        level = [
            child
            for item in containers.values()
            for child in (item.values() if isinstance(item, dict) else item)
        ]
    raise _too_deep(origin)


def _slip(error: json.JSONDecodeError) -> str:
    """For the usual slips of a hand-written file, Python says only what it expected instead."""
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if error.msg.startswith("Invalid \\"):
        return f"{error.msg}. In a path or a regex, write each backslash twice"
    if rest.startswith("```"):
        return "remove the ``` lines round it"
    if rest.startswith(("//", "/*", "#")):
        return "JSON has no comments"
    if rest.startswith(("'", "\u201c")):
        return 'JSON takes only straight double quotes (")'
    if before.endswith(",") and rest.startswith(("]", "}")):
        return "remove the trailing comma"
    return error.msg


def _too_deep(origin: str) -> InputError:
    return InputError(f"{origin} is nested deeper than the limit of {MAX_JSON_DEPTH} levels.")


def _unique(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    if len(members := dict(pairs)) < len(pairs):
        key, _ = Counter(key for key, _ in pairs).most_common(1)[0]
        raise ValueError(f"the key {key!r} is given twice in one object")
    return members


def _finite(literal: str) -> float:
    if not math.isfinite(number := float(literal)):
        raise ValueError(f"{literal[:20]} is not a finite number")
    return number

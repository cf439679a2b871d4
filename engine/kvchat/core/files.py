"""Where kvchat keeps things, and how it reads and writes the files that people name."""

import json
import logging
import math
import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from kvchat.core.errors import InputError, SetupError

MAX_FILE_BYTES = 64 * 2**20
MAX_JSON_DEPTH = 100
ENCODING_VARIABLE = "KVCHAT_ENCODING"
notes = logging.getLogger("kvchat.notes")
"""For what the user must be told, though nothing failed."""

_PDF = re.compile(rb"(\xef\xbb\xbf)?\s{0,1024}%PDF-")
_UNICODE = ["utf-16", "utf-32"]  # Only with a BOM.
_OTHER_SCRIPTS = ["cp1251", "cp1253", "cp932", "gb18030", "cp949", "big5"]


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


class Decoded(NamedTuple):
    text: str
    doubt: str
    """Why the text may not be what was meant, if it may not."""


def decode_text(data: bytes, origin: str) -> str:
    """Text with no BOM and with plain line ends. If it may be misread, a note says why."""
    if len(data) > MAX_FILE_BYTES:
        raise InputError(f"{origin} is larger than the limit of {MAX_FILE_BYTES // 2**20} MB.")
    if _PDF.match(data):
        raise InputError(f"{origin} is a PDF. Save its text to a file, as pdftotext does.")
    if (decoded := try_decoding(data)) is None:
        raise InputError(
            f"{origin} is not text in a known encoding. Save it as UTF-8, or name its encoding "
            f"with --encoding or {ENCODING_VARIABLE}."
        )
    if decoded.doubt:
        notes.warning("%s %s", origin, decoded.doubt)
    return decoded.text


def try_decoding(data: bytes) -> Decoded | None:
    """None for what isn't text."""
    text, doubt = data.decode("utf-8-sig", errors="replace"), ""
    bad = text.count("\ufffd") - data.count("\ufffd".encode())
    # In a code page, hardly any of the characters beyond ASCII are valid UTF-8 by chance.
    beyond_ascii = len(text) - len(text.encode("ascii", errors="ignore"))
    if "\0" in text or 2 * bad > beyond_ascii:
        import chardet

        named = os.environ.get(ENCODING_VARIABLE)
        # On a few accents a detector guesses wrongly, and would change what Windows-1252 says.
        # Only other scripts have whole words beyond ASCII.
        pages = ["cp1252", *(_OTHER_SCRIPTS if re.search(rb"[\x80-\xff]{4}", data) else ())]
        found = chardet.detect(data, include_encodings=_UNICODE + pages, compat_names=False)[
            "encoding"
        ]
        encoding = found if found in _UNICODE else named or found
        if encoding and encoding not in _UNICODE and not named:
            doubt = (
                f"is not UTF-8, and was read as {encoding}. If that is wrong, name its encoding "
                f"with --encoding or {ENCODING_VARIABLE}."
            )
        try:
            text = data.decode(encoding) if encoding else "\0"
        except UnicodeError:
            return None
        except LookupError:
            raise InputError(f"There is no encoding '{encoding}'. Try one like cp1250.") from None
    elif bad:
        doubt = f"is UTF-8, but is damaged in {bad:,} place(s), which were read as \ufffd."
    if "\0" in text or _PDF.match(data):
        return None
    return Decoded(text.replace("\r\n", "\n").replace("\r", "\n"), doubt)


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

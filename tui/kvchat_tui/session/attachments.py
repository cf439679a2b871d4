"""`@path` in a message attaches that file or image."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from kvchat import Image, InputError, Message
from kvchat.chat.chat import user_message
from kvchat.core.images import IMAGE_SUFFIXES

MAX_MENTIONS = 200
# Code comes first and is passed over, so that a pasted decorator is never taken for a file.
_MENTION = re.compile(r'```(?s:.*?)(?:```|\Z)|`[^`\n]*`|(?<!\S)@(?:"([^"\n]+)"|(\S+))')
_PUNCTUATION = ".,;:!?)'\""
_MOST_WORDS = 8


@dataclass(frozen=True)
class Mention:
    start: int
    end: int
    name: str
    """As it was typed, without the @ or quotes."""
    exists: bool

    @property
    def path(self) -> Path:
        return expand(self.name)

    @property
    def is_image(self) -> bool:
        return self.name.lower().endswith(IMAGE_SUFFIXES)


def expand(name: str) -> Path:
    """Path.expanduser would raise on `~nobody`."""
    return Path(os.path.expanduser(name.strip().strip('"')))


def mentions(text: str) -> Iterator[Mention]:
    """Those that name a file, or plainly were meant to. `@alice` is neither."""
    found = (match for match in _MENTION.finditer(text) if match.lastindex)
    end = 0
    for match in islice(found, MAX_MENTIONS):
        if match.start() < end:
            continue
        if quoted := match[1]:
            yield Mention(*match.span(), quoted, _is_file(quoted))
            continue
        names = list(_readings(text, match.start(2)))
        existing = next(filter(_is_file, names), None)
        name = existing or names[0].rstrip(_PUNCTUATION)
        if existing or re.search(r"\.\w{1,5}$|^[~.]*/|\\", name):
            end = match.start(2) + len(name)
            yield Mention(match.start(), end, name, bool(existing))


def question_from(text: str, known: Sequence[Image] = ()) -> tuple[Message, list[str]]:
    """The message, and the names that stayed text because no such file exists.

    `known` are the images of a question that is being edited, whose files may have gone.
    """
    files: dict[Path, None] = {}
    images, missing, words, position = [], [], "", 0
    for mention in mentions(text):
        if mention.is_image:
            images.append(_image(mention, known))
        elif mention.exists:
            files[mention.path] = None
        else:
            missing.append(mention.name)
            continue
        words += text[position : mention.start]
        in_a_sentence = words.rstrip(" ")[-1:] not in ("", *".?!:\n")
        words += mention.name if in_a_sentence or not mention.is_image else ""
        position = mention.end
    words += text[position:]
    return user_message(words.strip() if images else words, list(files), images), missing


def completions(typed: str) -> list[str]:
    """Paths that begin so. A folder's ends in a slash."""
    folder, start = re.fullmatch(r"(.*[/\\])?(.*)", typed).groups("")  # type: ignore[union-attr]
    try:
        with os.scandir(expand(folder or ".")) as entries:
            names = [
                entry.name + "/" * entry.is_dir()
                for entry in islice(entries, 5000)
                if entry.name.lower().startswith(start.lower()) and (start or entry.name[0] != ".")
            ]
    except (OSError, ValueError):
        return []
    return [folder + name for name in sorted(names, key=str.lower)]


def _image(mention: Mention, known: Sequence[Image]) -> Image:
    if mention.exists:
        return Image.open(mention.path)
    for image in known:
        if image.name == mention.path.name:
            return image
    raise InputError(f"There is no image {mention.name}. To send its name as text, drop the @.")


def _readings(text: str, start: int) -> Iterator[str]:
    """A name may hold spaces, and be followed by punctuation. The shortest reading comes first."""
    line = text[start : start + 1000].partition("\n")[0]
    for word in islice(re.finditer(r"\S+", line), _MOST_WORDS):
        yield line[: word.end()]
        yield line[: word.end()].rstrip(_PUNCTUATION)


def _is_file(name: str) -> bool:
    return os.path.isfile(expand(name))  # noqa: PTH113 (Path.is_file raises on too long a name)

"""A chat's images, each stored once under the hash of its bytes."""

import hashlib
import re
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from tempfile import NamedTemporaryFile

from kvchat.chat.turn import Turn
from kvchat.core.images import Image


class Pictures:
    """In a stored turn, an image's `png` is the name of its file in this folder."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.lost: list[str] = []
        """The names of the images that `fetched` had to leave out."""

    def stored(self, turn: Turn) -> Turn:
        return _with_images(turn, self._store)

    def fetched(self, turn: Turn) -> Turn:
        return _with_images(turn, self._fetch)

    def _store(self, image: Image) -> Image:
        path = self.folder / _file_name(image.png)
        if not path.exists():
            self.folder.mkdir(mode=0o700, exist_ok=True)
            with NamedTemporaryFile(dir=self.folder, delete=False) as file:
                partial = Path(file.name)
            try:
                partial.write_bytes(image.png)
                partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
        return replace(image, png=path.name.encode())

    def _fetch(self, image: Image) -> Image | None:
        name = image.png.decode(errors="replace")
        if re.fullmatch(r"[0-9a-f]{64}\.png", name) and (self.folder / name).is_file():
            png = (self.folder / name).read_bytes()
            if _file_name(png) == name:  # OGA ends the process on a damaged image.
                return replace(image, png=png)
        self.lost.append(image.name)
        return None


def _with_images(turn: Turn, swap: Callable[[Image], Image | None]) -> Turn:
    if not any(message.images for message in turn.messages):
        return turn
    messages = (
        replace(message, images=tuple(filter(None, map(swap, message.images))))
        for message in turn.messages
    )
    return replace(turn, messages=tuple(messages))


def _file_name(png: bytes) -> str:
    return f"{hashlib.sha256(png).hexdigest()}.png"

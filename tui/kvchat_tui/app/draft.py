"""What the draft would send: how many tokens, and a preview of what it attaches."""

from dataclasses import dataclass, replace
from functools import lru_cache
from itertools import zip_longest
from pathlib import Path
from threading import Lock

from textual.strip import Strip

from kvchat import Image, InputError
from kvchat.core.files import read_text
from kvchat_tui.app.colors import Colors
from kvchat_tui.app.transcript.lines import BLANK, line
from kvchat_tui.app.transcript.picture import picture_lines
from kvchat_tui.session import commands
from kvchat_tui.session.attachments import Mention, mentions
from kvchat_tui.session.token_counter import Count, TokenCounter

_PREVIEW_ROWS = 4
_PREVIEWED = 4


@dataclass(frozen=True)
class Draft:
    count: Count | None = None
    preview: tuple[Strip, ...] = ()


class DraftReader:
    """Reads files and builds a tokenizer, so it is called off the app's thread."""

    def __init__(self) -> None:
        self._counter = TokenCounter()
        self._alone = Lock()

    def read(self, text: str, tokenizer_file: Path | None, colors: Colors) -> Draft:
        with self._alone:
            if tokenizer_file != self._counter.tokenizer_file:
                self._counter = TokenCounter(tokenizer_file)
            if not text or commands.split(text) or text == "/":
                return Draft()
            texts, cards = [text], []
            attached = [mention for mention in mentions(text) if mention.exists]
            for mention in attached[:_PREVIEWED]:
                try:
                    cards.append(self._card(mention, texts, colors))
                except (InputError, OSError) as error:
                    cards.append([line((str(error), colors.error))])
            count = self._counter.count("\n\n".join(texts))
            # Images aren't counted, nor are the files beyond those shown.
            whole = len(texts) == 1 + len(attached)
            return Draft(replace(count, exact=count.exact and whole), _side_by_side(cards))

    def _card(self, mention: Mention, texts: list[str], colors: Colors) -> list[Strip]:
        content = _open(mention.path, mention.path.stat().st_mtime_ns, mention.is_image)
        name = (mention.path.name, colors.draft)
        if isinstance(content, Image):
            caption = line(name, (f" {content.width}×{content.height}", colors.muted))
            return [*picture_lines(content, 20, _PREVIEW_ROWS), caption]
        texts.append(content)
        return [line(name, (f" {self._counter.count(content)} tokens", colors.muted))]


@lru_cache(maxsize=_PREVIEWED)
def _open(path: Path, _changed: int, is_image: bool) -> Image | str:
    return Image.open(path) if is_image else read_text(path)


def _side_by_side(cards: list[list[Strip]]) -> tuple[Strip, ...]:
    """With their captions on one line."""
    widths = [max(one.cell_length for one in card) + 3 for card in cards]
    rows = zip_longest(*map(reversed, cards), fillvalue=BLANK)
    return tuple(Strip.join(map(Strip.extend_cell_length, row, widths)) for row in rows)[::-1]

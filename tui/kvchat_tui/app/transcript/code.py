"""A block of code, highlighted in the theme's own colours."""

from collections.abc import Iterator
from functools import lru_cache

from pygments.lexer import Lexer
from pygments.lexers import get_lexer_by_name
from pygments.token import Comment, Generic, Keyword, Name, Number, Operator, String
from pygments.util import ClassNotFound
from textual.strip import Strip

from kvchat_tui.app.colors import Colors
from kvchat_tui.app.transcript.lines import Span, filled, indented, line, wrapped

_HIGHLIGHTED_CHARACTERS = 30_000  # In one piece.
_PIECE_LINES = 20
_LONGEST_PIECE = 10 * _PIECE_LINES


class CodeLines:
    """Keeps the lines of all but the last few, so a block that grows costs the same at any size."""

    def __init__(self, language: str, width: int, colors: Colors, margin: int = 0) -> None:
        self._lexer = _lexer(language.lower())
        self._width, self._colors = width, colors
        self._margin = line((" " * margin, ""))
        self._settled_code = ""
        self._settled: list[Strip] = []

    def of(self, code: str) -> list[Strip]:
        code = code.rstrip("\n")
        if not code.startswith(self._settled_code):
            self._settled_code, self._settled = "", []
        rows = code[len(self._settled_code) :].split("\n")
        while count := self._next_piece(rows):
            piece = "\n".join(rows[:count])
            self._settled += self._lines(piece)
            self._settled_code += piece + "\n"
            del rows[:count]
        return self._settled + self._lines("\n".join(rows))

    def _next_piece(self, rows: list[str]) -> int:
        """How many rows to settle. The lexer starts anew after them, so no string may be open."""
        for count in range(_PIECE_LINES, min(len(rows), _LONGEST_PIECE), _PIECE_LINES):
            *_, (_, style) = self._spans("\n".join(rows[:count]) + "\n\n")
            if not style:
                return count
        return _LONGEST_PIECE if len(rows) > _LONGEST_PIECE else 0

    def _spans(self, code: str) -> list[Span]:
        if self._lexer and 0 < len(code) <= _HIGHLIGHTED_CHARACTERS:
            return list(_highlighted(code, self._lexer, self._colors)) or [(code, "")]
        return [(code, "")]

    def _lines(self, code: str) -> list[Strip]:
        edge = line(("▏ ", self._colors.faint))
        lines = indented(wrapped(self._spans(code), self._width - 3), edge, edge)
        return indented(filled(lines, self._width, self._colors.surface), self._margin)


@lru_cache(maxsize=64)
def _lexer(language: str) -> Lexer | None:
    try:
        return get_lexer_by_name(language, stripnl=False, ensurenl=False)
    except ClassNotFound:
        return None


def _highlighted(code: str, lexer: Lexer, colors: Colors) -> Iterator[Span]:
    styles = {
        Comment: f"italic {colors.muted}",
        Keyword: colors.draft,
        Operator.Word: colors.draft,
        String: colors.reused,
        Number: colors.prefilled,
        Keyword.Constant: colors.prefilled,
        Generic.Inserted: colors.reused,
        Generic.Deleted: colors.error,
    }
    styles |= dict.fromkeys(
        (Name.Function, Name.Class, Name.Builtin, Name.Decorator, Name.Tag), colors.accent
    )
    for kind, text in lexer.get_tokens(code):
        while kind is not None and kind not in styles:
            kind = kind.parent
        yield text, styles.get(kind, "")

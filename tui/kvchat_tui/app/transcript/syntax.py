"""Markdown as models write it, in which much that looks like markup is code, a path or a sum.

Where CommonMark would take characters out of such text, this parser leaves them in.
"""

import re
from functools import cache

from markdown_it import MarkdownIt
from markdown_it.rules_inline import StateInline, emphasis

_CELL = re.compile(r"(?:(`+).+?\1|\\\||[^|])*")


@cache
def parser() -> MarkdownIt:
    """HTML, link definitions, backslashes and deeply nested text would vanish by default."""
    markdown = _Parser("commonmark", {"html": False, "maxNesting": 10_000})
    markdown.inline.ruler.at("emphasis", _emphasis)
    return markdown.enable(["table", "strikethrough"]).disable(["reference", "escape", "entity"])


def cells(row: str) -> list[str]:
    """Of a table. A bar inside backticks divides nothing."""
    row, found, start = row.strip().removeprefix("|"), [], 0
    while start < len(row) and (cell := _CELL.match(row, start)):
        found.append(cell[0].strip().replace("\\|", "|"))
        start = cell.end() + 1
    return found


class _Parser(MarkdownIt):
    def validateLink(self, url: str) -> bool:  # noqa: N802
        """`table[i](x)` is no link."""
        return bool(re.match(r"\w+://|mailto:|www\.", url))


def _emphasis(state: StateInline, silent: bool) -> bool:
    """Only asterisks round whole words, so `2*3*4`, `f(*)`, `src/**/*.py` and `__init__` stay."""
    start, known = state.pos, len(state.delimiters)
    if state.src[start] != "*" or not emphasis.tokenize(state, silent):
        return False
    before, after = state.src[max(start - 1, 0) : start], state.src[state.pos : state.pos + 1]
    for delimiter in state.delimiters[known:]:
        delimiter.open &= not re.match(r"[\w)\]/\\.]", before, re.ASCII) and after not in "./)]},"
        delimiter.close &= not re.match(r"[\w(/]", after, re.ASCII) and before not in "/\\"
    return True

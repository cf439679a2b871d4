"""Markdown into lines, at a cost that doesn't grow with the part of a reply that is finished."""

import re
from collections.abc import Iterator, Sequence

from markdown_it.tree import SyntaxTreeNode as Node
from textual.strip import Strip

from kvchat.core.terminal import printable
from kvchat_tui.app.colors import Colors
from kvchat_tui.app.transcript.code import CodeLines
from kvchat_tui.app.transcript.lines import BLANK, Span, indented, line, wrapped
from kvchat_tui.app.transcript.syntax import cells, parser

_EMPHASIS = {"strong": "bold", "em": "italic", "s": "strike"}
_COLUMN_GAP = 3
_FENCE = re.compile(r"```(\w*)\n")


class MarkdownLines:
    """Keeps the lines of every block but the last, which alone can change as text is added."""

    def __init__(self, width: int, colors: Colors, margin: int = 0) -> None:
        self._width = width
        self._colors = colors
        self._margin = line((" " * margin, ""))
        self._settled_source = ""
        self._settled: list[Strip] = []
        self._rows: list[str] = []
        self._code: dict[tuple[str, str, int, int], CodeLines] = {}

    def of(self, source: str) -> list[Strip]:
        try:
            return self._extend(source.replace("\r", ""))
        except RecursionError:  # A model that is stuck may nest without end.
            return indented(wrapped([(source, "")], self._width), self._margin)

    def _extend(self, source: str) -> list[Strip]:
        if not source.startswith(self._settled_source):
            self._settled_source, self._settled = "", []
        rest = source[len(self._settled_source) :]
        # A fence that is still open may be long, and needs no parsing.
        if (fence := _FENCE.match(rest)) and "```" not in (code := rest[fence.end() :]):
            return self._settled + self._code_lines(code, fence[1], self._width, outermost=True)
        nodes = Node(parser().parse(printable(rest))).children
        self._rows = rows = rest.split("\n")
        # Until a block's first line is whole, it may yet turn out to continue the one before.
        if len(nodes) > 1 and (where := nodes[-1].map) and where[0] < len(rows) - 1:
            self._settled += [*self._outermost(nodes[:-1]), BLANK]
            self._settled_source += "\n".join(rows[: where[0]]) + "\n"
            self._code.clear()
            nodes = nodes[-1:]
        return self._settled + self._outermost(nodes)

    def _outermost(self, nodes: Sequence[Node]) -> list[Strip]:
        lines: list[Strip] = []
        for node in nodes:
            lines += [BLANK] * bool(lines)
            if node.type == "fence":
                lines += self._code_lines(node.content, node.info, self._width, outermost=True)
            else:
                lines += indented(self._block(node, self._width), self._margin)
        return lines or [BLANK]

    def _code_lines(self, code: str, info: str, width: int, *, outermost: bool) -> list[Strip]:
        language = info.strip().partition(" ")[0]
        margin = self._margin.cell_length if outermost else 0
        key = code[:40], language, width, margin
        if key not in self._code:
            self._code[key] = CodeLines(language, width, self._colors, margin)
        return self._code[key].of(code)

    def _blocks(self, nodes: Sequence[Node], width: int, *, tight: bool = False) -> list[Strip]:
        lines: list[Strip] = []
        for index, node in enumerate(nodes):
            lines += [BLANK] * (index > 0 and not tight) + self._block(node, width)
        return lines or [BLANK]

    def _block(self, node: Node, width: int) -> list[Strip]:
        colors = self._colors
        match node.type:
            case "heading":
                return wrapped(self._spans(node, f"bold {colors.accent}"), width)
            case "fence" | "code_block":
                return self._code_lines(node.content, node.info, width, outermost=False)
            case "bullet_list" | "ordered_list":
                return self._list(node, width)
            case "blockquote":
                bar = line(("│ ", colors.muted))
                return indented(self._blocks(node.children, width - 2), bar, bar)
            case "table":
                return self._table(node, width)
            case "hr":
                return [line(("─" * width, colors.faint))]
        return wrapped(self._spans(node, ""), width)

    def _list(self, node: Node, width: int) -> list[Strip]:
        lines: list[Strip] = []
        tight = any(part.hidden for item in node.children for part in item.children)
        for item in node.children:
            marker = line(
                (f"{item.info}{item.markup} " if item.info else "• ", self._colors.accent)
            )
            body = self._blocks(item.children, width - marker.cell_length, tight=tight)
            lines += [BLANK] * bool(lines and not tight) + indented(body, marker)
        return lines

    def _table(self, node: Node, width: int) -> list[Strip]:
        """Rich's Table would wrap every cell anew for each token, which doubles a repaint."""
        # The parser's own cells end at any bar, and it drops those beyond the header's count.
        first, end = node.map or (0, 0)
        header, _, *body = (cells(row.lstrip("> ")) for row in self._rows[first:end])
        columns = max(map(len, [header, *body]))
        rows = [
            [self._inline(cell, "bold" if row is header else "") for cell in row]
            + [[]] * (columns - len(row))
            for row in [header, *body]
        ]
        wanted = [
            max(line(*cell).cell_length for cell in column) for column in zip(*rows, strict=True)
        ]
        widths = _shares(wanted, width - _COLUMN_GAP * (len(wanted) - 1))
        gap = line((" " * _COLUMN_GAP, ""))
        lines = []
        for row in rows:
            boxes = [wrapped(cell, room) for cell, room in zip(row, widths, strict=False)]
            for y in range(max(map(len, boxes))):
                pieces = (cell[y] if y < len(cell) else BLANK for cell in boxes)
                padded = map(Strip.extend_cell_length, pieces, widths)
                lines.append(Strip.join([part for piece in padded for part in (gap, piece)][1:]))
            if row is rows[0]:
                lines.append(line(("─" * lines[-1].cell_length, self._colors.faint)))
        return lines

    def _inline(self, text: str, style: str) -> list[Span]:
        return list(self._spans(Node(parser().parseInline(text)), style))

    def _spans(self, node: Node, style: str) -> Iterator[Span]:
        colors = self._colors
        match node.type:
            case "text":
                yield node.content, style
            case "softbreak" | "hardbreak":  # In a chat, a line break is meant.
                yield "\n", style
            case "code_inline":
                yield node.content, f"{style} {colors.prefilled}"
            case "link" | "image":  # The address is always shown, and nothing is ever opened.
                for child in node.children:
                    yield from self._spans(child, f"{style} underline")
                if node.markup != "autolink":
                    yield (
                        f" ({' '.join(filter(None, map(str, node.attrs.values())))})",
                        colors.muted,
                    )
            case kind:
                for child in node.children:
                    yield from self._spans(child, f"{style} {_EMPHASIS.get(kind, '')}".strip())


def _shares(wanted: list[int], room: int) -> list[int]:
    """Narrow columns get all they want, and the others share the rest."""
    widths = list(wanted)
    for done, column in enumerate(sorted(range(len(wanted)), key=wanted.__getitem__)):
        widths[column] = max(min(wanted[column], room // (len(wanted) - done)), 2)
        room -= widths[column]
    return widths

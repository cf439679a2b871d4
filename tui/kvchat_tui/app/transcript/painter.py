"""How each kind of block looks."""

from textual.strip import Strip

from kvchat import Progress
from kvchat_tui.app.colors import Colors
from kvchat_tui.app.transcript import blocks
from kvchat_tui.app.transcript.code import CodeLines
from kvchat_tui.app.transcript.lines import BLANK, clipped, filled, indented, line, wrapped
from kvchat_tui.app.transcript.markdown import MarkdownLines
from kvchat_tui.app.transcript.picture import picture_lines
from kvchat_tui.session import figures

_FOLDED_QUESTION_LINES = 10
_SPINNER = "⠋⠙⠹⠸⠼⠴⠦⠧⠇⠏"
_BAR_CELLS = 20
_HINTS = (
    ("Enter", "send"),
    ("Ctrl+J", "new line"),
    ("/", "commands"),
    ("@", "attach a file or an image"),
    ("F1", "every key"),
)


class Painter:
    """For one width and theme. Every block but a reply's figures begins with a blank line."""

    def __init__(self, width: int, colors: Colors) -> None:
        self.width = width
        self.colors = colors
        self._inner = width - 2
        self._growing: tuple[str, MarkdownLines | CodeLines] | None = None

    def paint(self, block: blocks.Entry, *, unfolded: bool) -> list[Strip]:
        margin = line(("  ", ""))
        match block:
            case blocks.Question():
                return [BLANK, *self._question(block, unfolded)]
            case blocks.Horizon():
                rule = f" ↑ {block.text} ".center(self.width, "╌")
                return [BLANK, line((rule, self.colors.prefilled))]
            case blocks.Answer():
                return [BLANK, *self._answer(block)]
            case blocks.Figures():
                return indented(self._figures(block), margin)
            case blocks.Thinking():
                body = self._thinking(block, unfolded)
            case blocks.Call():
                body = self._call(block, unfolded)
            case blocks.Notice():
                body = self._notice(block)
            case blocks.Waiting():
                body = [self._waiting(block.progress, block.beat)]
            case blocks.Welcome():
                body = self._welcome()
        return [BLANK, *indented(body, margin)]

    def _question(self, block: blocks.Question, unfolded: bool) -> list[Strip]:
        colors = self.colors
        number = line((f" {block.turn + 1} ", colors.muted))
        room = self._inner - number.cell_length
        shown = block.text if unfolded else block.text[: _FOLDED_QUESTION_LINES * room]
        lines = wrapped([(shown, "bold")], room)
        if not unfolded and (shown != block.text or len(lines) > _FOLDED_QUESTION_LINES):
            more = f"▸ {len(block.text):,} characters in all"
            lines[_FOLDED_QUESTION_LINES - 1 :] = [line((more, colors.muted))]
        lines[0] = Strip.join([lines[0].extend_cell_length(room), number])
        for image in block.message.images:
            lines += picture_lines(image, min(room, 32), 8)
            lines.append(line((f"{image.name}, {image.width}×{image.height}", colors.muted)))
        if (attached := len(block.message.content) - len(block.text)) > 0:
            lines.append(line((f"with {attached:,} characters attached", colors.muted)))
        marked = indented(lines, line(("❯ ", f"bold {colors.accent}")))
        return filled(marked, self.width, colors.surface)

    def _answer(self, block: blocks.Answer) -> list[Strip]:
        if not self._growing or self._growing[0] != block.key:
            look = self._inner, self.colors, self.width - self._inner
            lines = CodeLines(block.language, *look) if block.language else MarkdownLines(*look)
            self._growing = block.key, lines
        return self._growing[1].of(block.text)

    def _thinking(self, block: blocks.Thinking, unfolded: bool) -> list[Strip]:
        colors = self.colors
        words = figures.plural(len(block.text.split()), "word")
        title = line(
            ("▾ " if unfolded else "▸ ", colors.draft),
            ("Thinking" if block.running else "Thought", colors.draft),
            (f" · {words}", colors.muted),
        )
        text, style = block.text.strip(), f"italic {colors.muted}"
        if unfolded:
            return [title, *self._aside(text, style)]
        if block.running:
            return [title, *self._aside(text.rpartition("\n")[2], style)[-2:]]
        return [title]

    def _call(self, block: blocks.Call, unfolded: bool) -> list[Strip]:
        colors, name = self.colors, block.call.name
        failed = (block.result or "").startswith("Error: ")
        tint = colors.error if failed else colors.accent
        title = [
            ("▾ " if unfolded else "▸ ", tint),
            (name, f"bold {tint}"),
            (figures.call(block.call).removeprefix(name), colors.muted),
        ]
        if unfolded:
            return wrapped(title, self._inner) + self._aside(block.result or "", "")
        outcome = "…" if block.result is None else " ".join(block.result[:400].split())
        summary = clipped(line(*title), self._inner * 2 // 3)
        result = line((" → ", colors.muted), (outcome, colors.error if failed else ""))
        return [clipped(Strip.join([summary, result]), self._inner)]

    def _figures(self, block: blocks.Figures) -> list[Strip]:
        colors = self.colors
        parts = [
            (block.notes, colors.prefilled),
            *((part, colors.muted) for part in block.timing),
            (block.reuse, colors.reused),
            (block.left_out, colors.prefilled),
        ]
        spans = [span for part in parts if part[0] for span in ((" · ", colors.faint), part)]
        return wrapped(spans[1:], self._inner)

    def _notice(self, block: blocks.Notice) -> list[Strip]:
        colors = self.colors
        tint = {"plain": colors.muted, "warning": colors.prefilled, "error": colors.error}[
            block.tone
        ]
        return self._aside(block.text, tint, tint)

    def _waiting(self, progress: Progress, beat: int) -> Strip:
        colors = self.colors
        spans = [
            (f"{_SPINNER[beat % len(_SPINNER)]} ", colors.accent),
            (f"{progress.label} {progress.subject}".strip(), colors.muted),
        ]
        if progress.total:
            done = _BAR_CELLS * min(progress.done, progress.total) // progress.total
            amount = figures.size if progress.stage == "download" else "{:,}".format
            spans += [
                ("  " + "━" * done, colors.prefilled),
                ("━" * (_BAR_CELLS - done), colors.faint),
                (f"  {amount(progress.done)} of {amount(progress.total)}", colors.muted),
            ]
        return line(*spans)

    def _welcome(self) -> list[Strip]:
        colors = self.colors
        promise = "Each turn reads only what is new. The bar below shows how much was reused."
        return [
            line(("kv", f"bold {colors.reused}"), ("chat", "bold")),
            *wrapped([(promise, colors.muted)], self._inner),
            BLANK,
            *(line((f"{key:8}", colors.accent), (does, colors.muted)) for key, does in _HINTS),
        ]

    def _aside(self, text: str, style: str, edge: str = "") -> list[Strip]:
        bar = line(("│ ", edge or self.colors.faint))
        return indented(wrapped([(text, style)], self._inner - 2), bar, bar)

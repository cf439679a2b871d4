"""The line at the top, and the context bar under the composer."""

from collections.abc import Sequence

from textual.strip import Strip

from kvchat_tui.app.lines_view import LinesView
from kvchat_tui.app.transcript.lines import Span, clipped, line
from kvchat_tui.session import Session
from kvchat_tui.session.token_counter import Count

_SHORTEST_BAR = 8


class TitleBar(LinesView):
    def show(self, session: Session) -> None:
        colors, setup, slot = self.tints, session.conversation.setup, session.slot
        name = (slot.loaded.name if slot.loaded else slot.model or "").rstrip("/\\")
        facts = [name.replace("\\", "/").rpartition("/")[2]]
        facts += [slot.loaded.precision or "", slot.loaded.device] if slot.loaded else []
        modes = [
            setup.output.label if setup.output else "",
            "tools" if session.toolbox.in_use(setup) else "",
        ]
        light = colors.error if slot.error else colors.reused if slot.loaded else colors.prefilled
        right = line(
            *((f"{mode}  ", colors.draft) for mode in modes if mode),
            ("● ", light),
            (" · ".join(filter(None, facts)), colors.muted),
        )
        right = clipped(right, max(self.size.width * 3 // 4, 1))
        room = max(self.size.width - right.cell_length, 3)
        left = clipped(line((session.conversation.title, "bold")), room - 2)
        self.set_lines([Strip.join([left.extend_cell_length(room), right])])


class ContextBar(LinesView):
    """The window as the latest turn left it, and what the draft would add."""

    def show(self, session: Session, draft: Count | None) -> None:
        colors, chat, info = self.tints, session.conversation, session.slot.loaded
        turns = [*chat.turns[-1:], *([session.live.turn] if session.live else [])]
        turn = next((one for one in reversed(turns) if one.started or one.figures), None)
        prompt = turn and (turn.started or turn.figures)
        total, reused = (prompt.prompt_tokens, prompt.reused_tokens) if prompt else (0, 0)
        written = turn.figures.completion_tokens if turn and turn.figures else 0
        if turn and written and len(turn.messages) > 2:  # Earlier rounds are in the last prompt.
            held = session.cache.warm_chats.get(chat.id, 0) if session.cache else 0
            written = min(written, max(held - (total or 0), 0))
        window = chat.setup.settings.get("window") or (info and info.window)

        parts = [
            (reused or 0, "reused", colors.reused),
            (
                (total or 0) - (reused or 0),
                "prompt" if reused is None else "prefilled",
                colors.prefilled,
            ),
            (written or 0, "reply", colors.accent),
            (draft.tokens if draft else 0, "draft", colors.draft),
        ]
        legend: list[Span] = []
        for tokens, name, color in parts:
            if tokens > 0:
                figure = str(draft) if name == "draft" else f"{tokens:,}"
                legend += [(f"  {figure}", color), (f" {name}", colors.muted)]
        if not isinstance(window, int):
            self.set_lines([line(*legend)])
            return
        free = window - sum(tokens for tokens, *_ in parts)
        legend += [
            (f"  {abs(free):,}", "" if free >= 0 else colors.error),
            (" free" if free >= 0 else " over", colors.muted),
        ]
        words = line(*legend)
        if words.cell_length + _SHORTEST_BAR > self.size.width:  # The colours must then do.
            words = line(*legend[:-2:2], *legend[-2:])
        cells = max(self.size.width - words.cell_length, _SHORTEST_BAR)
        bar = stacked([(tokens, color) for tokens, _, color in parts], window, cells, "━")
        rest = line(("━" * (cells - bar.cell_length), colors.faint))
        self.set_lines([Strip.join([bar, rest, words])])


def stacked(parts: Sequence[tuple[int, str]], whole: int, cells: int, mark: str) -> Strip:
    """Amounts side by side, each in its colour. However small, an amount gets a cell."""
    parts = [(amount, color) for amount, color in parts if amount > 0]
    whole = max(whole, sum(amount for amount, _ in parts), 1)
    spare = max(cells - len(parts), 0)
    return line(*((mark * (1 + spare * amount // whole), color) for amount, color in parts))

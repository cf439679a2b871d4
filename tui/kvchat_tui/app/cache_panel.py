"""What is warm, what it costs, why the last miss happened, and reuse turn by turn."""

from collections.abc import Mapping, Sequence

from textual.strip import Strip

from kvchat import CacheState, ModelInfo, Turn
from kvchat.chat.conversation import Conversation
from kvchat_tui.app.bars import stacked
from kvchat_tui.app.lines_view import LinesView
from kvchat_tui.app.transcript.lines import BLANK, clipped, line, wrapped
from kvchat_tui.session import Session, figures

_WARM_CHATS = 4


class CachePanel(LinesView):
    _shown: object = None

    def show(self, session: Session, titles: Mapping[str, str]) -> None:
        chat, state, info = session.conversation, session.cache, session.slot.loaded
        inputs = (chat.id, id(chat.turns), state, info, titles, self.size, self.tints)
        if inputs == self._shown:
            return
        self._shown = inputs
        lines = [self._heading("Cache")]
        if session.launch.remote:
            lines += self._words("The server keeps the cache.")
        else:
            lines += self._memory(state, info) + self._warm(chat, state, titles)
        miss = figures.last_miss(chat.turns) or "None so far."
        lines += [BLANK, self._heading("Last miss"), *self._words(miss), BLANK]
        self.set_lines(lines + self._chart(chat.turns, self.size.height - len(lines) - 2))

    def _memory(self, state: CacheState | None, info: ModelInfo | None) -> list[Strip]:
        if not state or not info:
            return self._words("Nothing is in memory yet.")
        live = figures.size(state.live_tokens * (info.kv_bytes_per_token or 0))
        return [
            self._pair("Live", f"{state.live_tokens:,} tokens, {live}"),
            self._pair("Snapshots", figures.memory(state)),
        ]

    def _warm(
        self, chat: Conversation, state: CacheState | None, titles: Mapping[str, str]
    ) -> list[Strip]:
        known = {**titles, chat.id: "This chat"}
        latest = reversed(state.warm_chats.items()) if state else ()
        warm = [(key, tokens) for key, tokens in latest if tokens and key in known]
        warm.sort(key=lambda pair: pair[0] != chat.id)
        rows = [self._pair(known[key], f"{tokens:,}") for key, tokens in warm[:_WARM_CHATS]]
        return [BLANK, self._heading("Warm tokens"), *rows] if rows else []

    def _chart(self, turns: Sequence[Turn], room: int) -> list[Strip]:
        colors = self.tints
        first = max(len(turns) - max(room, 1), 0)
        bars = [
            (number, reply.reused_tokens, reply.prompt_tokens)
            for number, turn in enumerate(turns[first:], first + 1)
            if (reply := turn.figures) and reply.prompt_tokens and reply.reused_tokens is not None
        ]
        if not bars:
            return []
        longest, digits = max(total for *_, total in bars), len(str(len(turns)))
        cells = self.size.width - digits - 6
        lines = [self._heading("Prompt by turn")]
        for number, reused, total in bars:
            parts = [(reused, colors.reused), (total - reused, colors.prefilled)]
            bar = stacked(parts, longest, cells, "■").extend_cell_length(cells)
            label, share = f"{number:{digits}} ", f"{reused * 100 // total:4}%"
            lines.append(
                Strip.join([line((label, colors.muted)), bar, line((share, colors.muted))])
            )
        key = [("■ ", colors.reused), ("reused  ", colors.muted)]
        return [*lines, line(*key, ("■ ", colors.prefilled), ("prefilled", colors.muted))]

    def _heading(self, text: str) -> Strip:
        return line((text, f"bold {self.tints.accent}"))

    def _words(self, text: str) -> list[Strip]:
        return wrapped([(text, self.tints.muted)], self.size.width)

    def _pair(self, name: str, value: str) -> Strip:
        room = max(self.size.width - len(value), 2)
        label = clipped(line((name, self.tints.muted)), room - 1)
        return Strip.join([label.extend_cell_length(room), line((value, ""))])

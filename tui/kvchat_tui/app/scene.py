"""From the state of a session to the blocks that show it."""

from time import monotonic

from kvchat import Turn
from kvchat_tui.app.bridge import Bridge
from kvchat_tui.app.transcript import blocks
from kvchat_tui.app.transcript.blocks import Entry, Notice, Waiting, Welcome

_BEATS_A_SECOND = 6


class Scene:
    """The finished turns are turned into blocks once, and not at each frame."""

    def __init__(self, bridge: Bridge) -> None:
        self._bridge = bridge
        self._turns: tuple[Turn, ...] = ()
        self._history: list[Entry] = []

    def blocks(self) -> list[Entry]:
        session = self._bridge.session
        live, turns = session.live, session.conversation.turns
        if live and turns and turns[-1].id == live.turn.id:  # It has just ended.
            live = None
        if (turns := turns[: live.at if live else None]) != self._turns:
            self._turns, self._history = turns, blocks.history(turns)
        shown = self._history + (blocks.unfinished(live) if live else []) or [Welcome()]

        notices = list(self._bridge.notices)
        if error := session.slot.error:
            notices += [Notice(str(error), "error"), Notice("/model NAME loads another model.")]
        shown += dict.fromkeys(notices)
        if progress := session.slot.progress or (live and live.progress):
            shown.append(Waiting(progress, int(monotonic() * _BEATS_A_SECOND)))
        return shown + [Notice(f"Next: {line:.200}") for line in self._bridge.waiting]

"""The line-by-line chat. Replies and commands' answers go to stdout, and all else to stderr."""

import codecs
import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import closing, suppress
from io import BufferedReader
from typing import cast

from kvchat import Done, Event, KvchatError, Progress, Reasoning, Text, ToolFinished, ToolStarted
from kvchat.core.files import decode_text
from kvchat.core.terminal import printable
from kvchat_tui.session import Launch, Session, commands, figures

_QUOTES = '"""'


def run_plain(launch: Launch) -> int:
    """The exit status: without a terminal, that of the worst line."""
    front = PlainFront()
    with closing(Session(launch, front)) as session:
        session.start()
        for progress in session.slot.loading(threading.Event()):
            front.show(progress)
        if front.interactive:
            front.note(
                f"{session.slot.info}\n/help lists the commands, and {_QUOTES} quotes many lines."
            )
            front.recall(session)
            signal.signal(signal.SIGINT, lambda *_: front.interrupt(session))
        return front.serve(session)


class PlainFront:
    def __init__(self) -> None:
        self.interactive = sys.stdin is not None and sys.stdin.isatty()
        self._lines = _typed_lines() if self.interactive else _piped_lines()
        self._leaving = self._asking = False
        self._open = ""  # Which of "text", "thought" and "progress" has a line unfinished.
        self._stage = ""

    def serve(self, session: Session) -> int:
        status = 0
        while not self._leaving and (line := self._message()) is not None:
            before = session.conversation
            try:
                if line.strip():
                    commands.handle(session, line)
            except KvchatError as error:
                self.note(f"error: {error}")
                status = max(status, error.exit_status)
            except KeyboardInterrupt:
                if not self.interactive:
                    raise
                self.note("Stopped.")
            else:
                self._report(session, before.id, {turn.id for turn in before.turns[-2:]})
        return 0 if self.interactive else status

    def interrupt(self, session: Session) -> None:
        """Ctrl+C ends a reply as Esc does in the app, and so never lands inside a save."""
        session.cancel()
        if self._asking or not session.live:
            raise KeyboardInterrupt

    def recall(self, session: Session) -> None:
        """Show where a resumed chat left off."""
        if turns := session.conversation.turns:
            self.note(f"{session.conversation.title}: {figures.plural(len(turns), 'turn')}")
            self.note(f"> {turns[-1].typed}\n{turns[-1].answer}")

    def show(self, event: Event) -> None:
        match event:
            case Text():
                self._write("text", event.text)
            case Reasoning() if self.interactive:
                self._write("thought", event.text)
            case Progress():
                self._progress(event)
            case ToolStarted():
                self.note(f"→ {figures.call(event.call)}")
            case ToolFinished():
                self.note(f"← {' '.join((event.call.result or '').split()):.200}")
            case Done() if not event.reply.text:
                self._write("text", "")  # An empty reply is a line too.

    def say(self, text: str) -> None:
        self._write("text", text)
        self._end_line()

    def warn(self, text: str) -> None:
        self.note(f"note: {text}")

    def note(self, text: str) -> None:
        self._end_line()
        print(printable(text), file=sys.stderr, flush=True)

    def confirm(self, question: str, detail: str) -> bool:
        """A piped line is never taken for a yes: it was written without seeing the question."""
        self.note(f"{question}\n{detail}")
        if not self.interactive:
            self.warn(
                "Declined, since there is no terminal to ask. For tools, see --approve-tools."
            )
            return False
        self._asking = True
        try:
            return input("[y/N] ").strip().lower() in ("y", "yes")
        except (EOFError, KeyboardInterrupt):
            return False
        finally:
            self._asking = False

    def give_back(self, draft: str) -> None:
        """The terminal's own history has it."""

    def copy(self, text: str) -> None:
        self.say(text)

    def leave(self) -> None:
        self._leaving = True

    def _message(self) -> str | None:
        line = next(self._lines, None)
        if line is None or line.strip() != _QUOTES:
            return line
        return "\n".join(iter(lambda: next(self._lines, _QUOTES), _QUOTES))

    def _report(self, session: Session, chat_id: str, seen: set[str]) -> None:
        self._end_line()
        chat = session.conversation
        if chat.id != chat_id:
            if self.interactive:
                self.recall(session)
        elif chat.turns and (turn := chat.turns[-1]).id not in seen:
            measures = [*figures.timing(turn), figures.reuse(turn)] if self.interactive else []
            if parts := [*filter(None, [*figures.notes(turn), *measures])]:
                self.note(f"[{' · '.join(parts)}]")

    def _progress(self, progress: Progress) -> None:
        is_slow = progress.stage in ("download", "convert") and not sys.stderr.isatty()
        if progress.stage != self._stage and (progress.subject or is_slow):
            self.note(progress.announcement)
        if sys.stderr.isatty():
            share = f" {progress.done / progress.total:.0%}" if progress.total else "…"
            self._write("progress", f"\r{progress.label + share:30}")
        self._stage = progress.stage

    def _write(self, kind: str, text: str) -> None:
        if kind != self._open:
            self._end_line()
        stream = sys.stdout if kind == "text" else sys.stderr
        safe = printable(text) if stream.isatty() and kind != "progress" else text
        print(safe, end="", file=stream, flush=True)
        self._open = kind

    def _end_line(self) -> None:
        if self._open:
            ending = f"\r{'':30}\r" if self._open == "progress" else "\n"
            print(end=ending, file=sys.stdout if self._open == "text" else sys.stderr, flush=True)
        self._open = ""


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):  # It gives input() editing and history, which Windows has anyway.
        import readline  # noqa: F401
    while True:
        try:
            yield input("> ")
        except KeyboardInterrupt:
            print("\nCtrl+D or /quit leaves.", file=sys.stderr)
        except EOFError:
            print(file=sys.stderr)
            return


def _piped_lines() -> Iterator[str]:
    """Each as it arrives, so that a program can hold a conversation."""
    if sys.stdin is None:
        return
    pipe = cast(BufferedReader, sys.stdin.buffer)
    wide = pipe.peek(2).startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    for data in [pipe.read()] if wide else pipe:  # UTF-16 can't be cut at a newline's byte.
        yield from decode_text(data, "The input").removesuffix("\n").split("\n")

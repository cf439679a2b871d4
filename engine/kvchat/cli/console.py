"""What commands show: answers on stdout, and notes and progress on stderr."""

import logging
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from time import monotonic
from typing import TYPE_CHECKING

import kvchat
from kvchat.core.files import notes
from kvchat.core.terminal import printable

if TYPE_CHECKING:
    import rich.progress

    Events = Generator[kvchat.Event, None, None]


def tell(text: object, end: str = "\n") -> None:
    print(printable(str(text)), end=end, file=sys.stderr, flush=True)


class NoteHandler(logging.Handler):
    """Tells each of the library's notes once, unless a chat has a handler that shows them."""

    def __init__(self) -> None:
        super().__init__()
        self._told: set[str] = set()

    def emit(self, record: logging.LogRecord) -> None:
        if record.name != notes.name:
            tell(self.format(record))
        elif not notes.handlers and record.getMessage() not in self._told:
            self._told.add(record.getMessage())
            tell(f"note: {record.getMessage()}")


def print_reply(
    events: "Events",
    *,
    thinking: bool,
    whole: bool = False,
    label: str = "",
) -> "kvchat.Reply":
    """With `whole`, nothing is printed until the value is known to be valid."""
    shown = printable if sys.stdout.isatty() else str
    with closing(events), progress_bar() as bar:
        for event in events:
            if isinstance(event, kvchat.Progress):
                bar.show(event)
                continue
            bar.clear()
            if isinstance(event, kvchat.Text) and not whole:
                print(label + shown(event.text), end="", flush=True)
                label = ""
            elif isinstance(event, kvchat.Reasoning) and thinking:
                tell(event.text, end="")
            elif isinstance(event, kvchat.Done):
                reply = event.reply
    print(label + (shown(reply.text) if whole else ""), flush=True)
    for note in reply.notes:
        tell(f"note: {note}.")
    return reply


def tell_figures(reply: "kvchat.Reply") -> None:
    tell(
        f"{reply.prompt_tokens} prompt tokens ({reply.reused_tokens} reused), "
        f"{reply.completion_tokens} generated in {reply.passes} passes; "
        f"first after {reply.ttft_ms:.0f} ms, last after {reply.total_ms:.0f} ms"
    )
    if reply.cache_reason:
        tell(f"cache: {reply.cache_reason}")


class ProgressBar:
    """On stderr. Without a terminal, only a download and a conversion get a line each."""

    def __init__(self) -> None:
        self._display: rich.progress.Progress | None = None
        self._stage = ""
        self._since = 0.0

    def show(self, progress: "kvchat.Progress") -> None:
        slow = progress.stage in ("download", "convert")
        if progress.stage != self._stage:
            self.clear()
            self._stage, self._since = progress.stage, monotonic()
            if progress.subject or (slow and not sys.stderr.isatty()):
                tell(progress.announcement)
        if sys.stderr.isatty() and (slow or monotonic() - self._since > 0.3):
            display = self._display = self._display or _start_display(progress)
            display.update(
                display.task_ids[0], completed=progress.done, total=progress.total or None
            )

    def clear(self) -> None:
        if self._display:
            self._display.stop()
        self._display, self._stage = None, ""


@contextmanager
def progress_bar() -> Iterator[ProgressBar]:
    bar = ProgressBar()
    try:
        yield bar
    finally:
        bar.clear()


def _start_display(step: "kvchat.Progress") -> "rich.progress.Progress":
    from rich import progress
    from rich.console import Console

    amount = (
        progress.DownloadColumn() if step.stage == "download" else progress.TaskProgressColumn()
    )
    columns = ("{task.description}", progress.BarColumn(), amount, progress.TimeRemainingColumn())
    display = progress.Progress(
        *columns, console=Console(stderr=True), transient=True, redirect_stdout=False
    )
    display.add_task(step.label, total=None)
    display.start()
    return display

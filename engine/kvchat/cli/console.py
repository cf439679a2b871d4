"""What commands show: answers on stdout, and notes and progress on stderr."""

import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from time import monotonic
from typing import TYPE_CHECKING

from kvchat.terminal import printable

if TYPE_CHECKING:
    import rich.progress

    from kvchat.events import Event, Progress, Reply


def tell(text: object, end: str = "\n") -> None:
    print(printable(str(text)), end=end, file=sys.stderr, flush=True)


def print_reply(
    events: "Generator[Event, None, None]", *, thinking: bool, whole: bool = False, label: str = ""
) -> "Reply":
    """With `whole`, nothing is printed until the value is known to be valid."""
    from kvchat.events import Done, Progress, Reasoning, Text

    shown = printable if sys.stdout.isatty() else str
    with closing(events), progress_bar() as bar:
        for event in events:
            if isinstance(event, Progress):
                bar.show(event)
                continue
            bar.clear()
            if isinstance(event, Text) and not whole:
                print(label + shown(event.text), end="", flush=True)
                label = ""
            elif isinstance(event, Reasoning) and thinking:
                tell(event.text, end="")
            elif isinstance(event, Done):
                reply = event.reply
    print(label + (shown(reply.text) if whole else ""), flush=True)
    if reply.dropped_turns:
        tell(f"note: the oldest turns ({reply.dropped_turns}) were left out to fit the window.")
    if reply.finish in ("length", "closed"):
        tell("note: the reply was cut short by max_tokens or the window.")
    for path, fate in reply.closed_paths.items():
        tell(f"note: {path} was {fate}.")
    return reply


def tell_figures(reply: "Reply") -> None:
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

    def show(self, progress: "Progress") -> None:
        slow = progress.stage in ("download", "convert")
        if progress.stage != self._stage:
            self.clear()
            self._stage, self._since = progress.stage, monotonic()
            if slow and not sys.stderr.isatty():
                tell(f"{progress.label} the model...")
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


def _start_display(step: "Progress") -> "rich.progress.Progress":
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

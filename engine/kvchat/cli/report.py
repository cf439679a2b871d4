"""`kvchat report`: show saved results, or compare them."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from kvchat.cli import flags
from kvchat.cli.app import command
from kvchat.cli.outputs import check_outputs
from kvchat.core.files import write_text


@command("kvchat report warm.jsonl cold.jsonl --html report.html")
def report(
    paths: Annotated[list[Path], Argument(metavar="RESULTS", help="Files of JSON lines.")],
    html: Annotated[
        Path | None, Option(metavar="FILE", help="Write one self-contained page, with charts.")
    ] = None,
    verbose: flags.Verbose = False,
) -> None:
    """Show what `run --results` wrote: one run, or several side by side."""
    from kvchat.scenario.report.compare import print_side_by_side, read_runs
    from kvchat.scenario.report.page import page
    from kvchat.scenario.report.turns import TurnPrinter, open_console

    check_outputs({"a report": html}, paths)
    runs = read_runs(paths)
    console = open_console()
    if html:
        write_text(html, page(runs))
        print(f"Wrote {html}")
    elif len(runs) > 1:
        print_side_by_side(console, runs)
    else:
        printer = TurnPrinter(console, whole=verbose)
        for record in runs[0].records:
            printer.turn(record)
        printer.summary(runs[0].records)

"""`kvchat doctor`: a report on the install and on a model, fit to paste into a bug report."""

from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

from typer import Exit

from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.choices import Choices
from kvchat.cli.console import progress_bar
from kvchat.core.errors import SetupError
from kvchat.core.options import EngineOptions
from kvchat.core.terminal import printable

if TYPE_CHECKING:
    from kvchat.doctor.finding import Finding


@command("kvchat doctor -m HuggingFaceTB/SmolLM2-360M-Instruct")
@choosing(flags.LOADING)
def doctor(
    choices: Choices,
    model: flags.Model = None,
) -> None:
    """Check the install, and probe a model on this device. Exits with 1 if anything is wrong."""
    options = choices.only_options()
    statuses = set()
    for finding in _findings(model, options):
        statuses.add(finding.exit_status)
        line = str(finding)
        if (home := Path.home()).name:  # A report is made to be shared.
            line = line.replace(str(home), "~")
        print(printable(line), flush=True)
    raise Exit(1 if 1 in statuses else max(statuses))


def _findings(model: str | None, options: EngineOptions) -> "Iterator[Finding]":
    from kvchat.doctor.finding import Finding
    from kvchat.doctor.install import examine_install

    yield from examine_install()
    if model is None:
        yield Finding("model", "absent", "name one with -m to probe it")
        return
    from kvchat.doctor.examination import examine_model
    from kvchat.models.prepare import prepare
    from kvchat.runtime.agreement import check_agreement

    try:
        with progress_bar() as bar:
            stored = prepare(model, options, bar.show, check_agreement)
    except SetupError as error:
        yield Finding("model", "error", str(error))
        return
    yield Finding("model", "ok", stored.name)
    yield from examine_model(model, options)

"""`kvchat pull`: get a model ready, so that it works offline."""

from typing import Annotated

from typer import Argument, Option

from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.choices import Choices
from kvchat.cli.console import progress_bar
from kvchat.core.errors import InputError
from kvchat.core.options import DEFAULT_MODEL


@command("kvchat pull HuggingFaceTB/SmolLM2-360M-Instruct --precision int4")
@choosing(flags.LOADING)
def pull(
    choices: Choices,
    name: Annotated[str | None, Argument(metavar="MODEL", help="The same as -m.")] = None,
    model: flags.Model = None,
    update: Annotated[
        bool, Option("--update", help="Get the hub's latest revision, if there is a newer one.")
    ] = False,
) -> None:
    """Download and convert a model, without running it."""
    from kvchat.models.prepare import prepare
    from kvchat.runtime.agreement import check_agreement

    if name and model:
        raise InputError("Name one model, with -m or without.")
    options = choices.only_options()
    with progress_bar() as bar:
        wanted = name or model or DEFAULT_MODEL
        stored = prepare(wanted, options, bar.show, check_agreement, update=update)
    print(f"{stored.name} ({stored.precision}, {stored.bytes / 2**20:,.0f} MB): {stored.folder}")

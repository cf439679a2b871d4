"""`kvchat cache`: show and clear the snapshots on disk."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvchat.cli.app import choosing, command
from kvchat.cli.choices import Choices


@command("kvchat cache --clear")
@choosing({})
def cache(
    choices: Choices,
    clear: Annotated[bool, Option("--clear", help="Delete them. No chat is lost.")] = False,
) -> None:
    """Show the KV snapshots on disk."""
    from kvchat.cache import disk

    options = choices.only_options()
    before = disk.usage(Path(options.cache_folder) if options.cache_folder else None)
    amount = f"{before.files:,} snapshot blocks, {before.bytes / 2**20:,.0f} MB"
    if clear:
        disk.clear(before.folder)
        print(f"Deleted {amount}, from {before.folder}")
    else:
        print(f"{amount} of at most {options.disk_cache / 2**20:,.0f} MB, in {before.folder}")

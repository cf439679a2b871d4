"""`kvchat cache`: show and clear the snapshots on disk."""

from pathlib import Path
from typing import Annotated

from typer import Option

from kvchat.cli import flags
from kvchat.cli.app import command
from kvchat.cli.choices import choose_options


@command("kvchat cache --clear")
def cache(
    clear: Annotated[bool, Option("--clear", help="Delete them. No chat is lost.")] = False,
    sets: flags.Set = None,
) -> None:
    """Show the KV snapshots on disk."""
    from kvchat.cache import disk

    options = choose_options(sets)
    before = disk.usage(Path(options.cache_folder) if options.cache_folder else None)
    amount = f"{before.files:,} snapshot blocks, {before.bytes / 2**20:,.0f} MB"
    if clear:
        disk.clear(before.folder)
        print(f"Deleted {amount}, from {before.folder}")
    else:
        print(f"{amount} of at most {options.disk_cache / 2**20:,.0f} MB, in {before.folder}")

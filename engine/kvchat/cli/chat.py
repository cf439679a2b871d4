"""`kvchat chat`: the terminal UI, or a line-by-line chat."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Exit, Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.choices import Choices
from kvchat.core.errors import InputError
from kvchat.core.options import DEFAULT_MODEL, EngineOptions

if TYPE_CHECKING:
    from kvchat.core.events import OnProgress


@command('kvchat chat -m HuggingFaceTB/SmolLM2-360M-Instruct -s "Be brief."')
@choosing(flags.REPLYING)
def chat(
    choices: Choices,
    model: flags.Model = None,
    system: flags.System = None,
    latest: Annotated[bool, Option("-c", "--continue", help="Reopen the last chat.")] = False,
    resume: Annotated[
        str | None, Option(metavar="CHAT", help="Reopen a chat, by its id or title.")
    ] = None,
    plain: Annotated[
        bool, Option("--plain", help="Go line by line, as without a terminal.")
    ] = False,
    tools: Annotated[
        bool, Option("--tools", help="Let the model read this folder's files, and calculate.")
    ] = False,
    approve_tools: flags.ApproveTools = False,
    config_file: Annotated[
        Path | None, Option("--config", metavar="FILE", help="Read defaults from this file.")
    ] = None,
    endpoint: flags.Endpoint = None,
) -> None:
    """Chat in the terminal. Chats are saved as they go; F1 or /help shows the rest."""
    from kvchat.chat.conversation import Setup
    from kvchat.chat.saved import ChatStore
    from kvchat_tui.config import Config
    from kvchat_tui.session import Launch

    config = Config.load(config_file)
    options = choices.options_over(precision=config.precision)
    snapshots = EngineOptions.of(options).cache_folder

    def open_backend(name: str | None, on_progress: "OnProgress") -> "kvchat.Backend":
        if endpoint:
            return kvchat.Remote(endpoint, name)
        return kvchat.Worker(name or DEFAULT_MODEL, on_progress=on_progress, **options)

    store = ChatStore(snapshots=Path(snapshots) if snapshots else None)
    chat_id = store.find(resume) if resume else store.latest() if latest else None
    if latest and not chat_id:
        raise InputError(f"There is no saved chat in {store.folder} to continue.")
    launch = Launch(
        open_backend=open_backend,
        store=store,
        defaults=Setup(
            model=None if endpoint else config.model or DEFAULT_MODEL,
            system=config.system,
            settings=config.settings,
            builtin_tools=config.tools,
        ),
        flags=Setup(
            model=model, system=system, settings=choices.overrides({}), builtin_tools=tools
        ),
        resume=chat_id,
        remote=bool(endpoint),
        mcp_servers=config.mcp_servers,
        approve_tools=approve_tools,
    )
    if plain or not all(stream.isatty() for stream in (sys.stdin, sys.stdout, sys.stderr)):
        from kvchat_tui.plain import run_plain

        raise Exit(run_plain(launch))
    from kvchat_tui.app import run_app

    raise Exit(run_app(launch, config.theme))

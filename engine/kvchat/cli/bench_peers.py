"""`kvchat bench-peers`: whole conversations, timed beside other servers and a plain OGA loop."""

import os
import shlex
import sys
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from kvchat.cli import flags
from kvchat.cli.app import command
from kvchat.cli.choices import choose
from kvchat.cli.console import tell
from kvchat.core.errors import InputError

if TYPE_CHECKING:
    from kvchat.bench.peers import Peer

_SPECULATION = (
    "--spec-type ngram-mod --spec-ngram-mod-n-match 4 "
    "--spec-ngram-mod-n-min 2 --spec-ngram-mod-n-max 16"
)


@command("kvchat bench-peers my-scenarios -m HuggingFaceTB/SmolLM2-360M-Instruct --gguf Q8_0.gguf")
def bench_peers(
    folder: Annotated[
        Path, Argument(metavar="FOLDER", help="A folder of scenarios, one workload to a file.")
    ],
    model: flags.Model = None,
    gguf: Annotated[
        list[Path] | None,
        Option(metavar="FILE", help="The same checkpoint for llama-server. Repeatable."),
    ] = None,
    llama_server: Annotated[
        str, Option(metavar="PROGRAM", help="The llama-server program.")
    ] = "llama-server",
    speculation: Annotated[
        list[str] | None,
        Option(
            metavar="FLAGS",
            help=f"Flags for one more run of each GGUF. Repeatable. [default: {_SPECULATION}]",
        ),
    ] = None,
    server: Annotated[
        list[str] | None,
        Option(
            metavar="NAME=COMMAND",
            help="Another server, to be given --host and --port. {slots} stands for the number of "
            "clients. Repeatable: of those with one name, the fastest on each workload counts.",
        ),
    ] = None,
    oga: Annotated[
        Path | None, Option(metavar="FOLDER", help="A builder-made model for the plain loop.")
    ] = None,
    also: Annotated[
        list[str] | None,
        Option(metavar="KEY=VALUE", help="Time kvchat once more with this set. Repeatable."),
    ] = None,
    rounds: Annotated[int, Option(min=1, metavar="N", help="How often each is timed.")] = 3,
    sets: flags.Set = None,
) -> None:
    """Time scenarios beside other programs, and print ratios."""
    from kvchat.bench.comparison import compare, table
    from kvchat.bench.peers import PlainLoop, Server
    from kvchat.core.options import DEFAULT_MODEL
    from kvchat.scenario.loader import load
    from kvchat.scenario.runner import DEFAULTS

    workloads = sorted(set(folder.glob("*.json")) - set(folder.glob("*.schema.json")))
    if not workloads:
        raise InputError(f"{folder} is not a folder with scenario files in it.")
    named = [scenario.model for workload in workloads for scenario in load(workload)]
    peers: list[Peer] = []
    for extra in ([], *([pair] for pair in also or ())):
        pairs = [*(sets or ()), *extra]
        settings = choose(pairs).overrides(DEFAULTS)
        words = [sys.executable, "-m", "kvchat", "serve", "-m", model or named[0] or DEFAULT_MODEL]
        words += [f"--set={pair}" for pair in ("cache_folder={folder}", *pairs)]
        peers.append(Server(" ".join(["kvchat", *extra]), tuple(words), settings))
    peers += _llama_servers(llama_server, gguf or [], speculation or [_SPECULATION])
    peers += map(_other_server, server or ())
    peers += [PlainLoop("plain OGA", oga)] if oga else []

    timings = []
    for timing in compare(peers, workloads, rounds):
        tell(f"{timing.workload}, {timing.peer.name}: {timing.seconds:.2f} s")
        timings.append(timing)
    print("\n".join(table(timings)))


def _llama_servers(program: str, models: list[Path], speculations: list[str]) -> "list[Peer]":
    from shutil import which

    from kvchat.bench.peers import Server

    if models and not which(program):
        raise InputError(f"There is no program '{program}'. Name it with --llama-server.")
    servers: list[Peer] = []
    for model in models:
        name, command = f"llama-server {model.stem}", (program, "-m", str(model), "-np", "{slots}")
        servers.append(Server(name, command))
        for number, extra in enumerate(speculations, 1):
            label = "speculation" if len(speculations) == 1 else f"speculation {number}"
            if extra:
                servers.append(Server(f"{name}, {label}", (*command, *extra.split())))
    return servers


def _other_server(given: str) -> "Peer":
    from shutil import which

    from kvchat.bench.peers import Server

    name, _, line = given.partition("=")
    try:
        words = [word.strip('"') for word in shlex.split(line, posix=os.name == "posix")]
    except ValueError as error:
        raise InputError(f"Can't read the command of --server {name}: {error}.") from None
    if not words or not which(words[0]):
        raise InputError(f"--server takes NAME=COMMAND, and '{given}' names no program.")
    return Server(name, tuple(words))

"""Runs the probes in a child process, since a provider's fault often ends the process."""

import multiprocessing
import signal
from collections.abc import Iterator
from dataclasses import asdict, replace
from multiprocessing.connection import Connection

from kvchat.core.errors import KvchatError
from kvchat.core.options import EngineOptions
from kvchat.doctor.finding import Finding
from kvchat.doctor.probes import PROBES
from kvchat.engine import Engine

PATIENCE_SECONDS = 900  # An NPU may compile for minutes.
_LOAD = "load"
_WAYS_ROUND = {"second append": "append", "rewind": "rewind", "snapshots": "snapshots"}


def examine_model(model: str, options: EngineOptions) -> Iterator[Finding]:
    """A finding for each probe. After a crash, a new process runs the rest."""
    waiting = list(PROBES)
    while waiting:
        for finding in _in_child(model, replace(options, disk_cache=0), list(waiting)):
            if finding.name != _LOAD:
                waiting.remove(finding.name)
                yield _advised(finding)
            elif finding.verdict != "ok":
                yield finding
                return


def _advised(finding: Finding) -> Finding:
    if finding.exit_status and finding.name in _WAYS_ROUND:
        advice = f"To do without it, use: --set disable={_WAYS_ROUND[finding.name]}"
        return replace(finding, detail=f"{finding.detail}\n{advice}")
    return finding


def _in_child(model: str, options: EngineOptions, names: list[str]) -> Iterator[Finding]:
    context = multiprocessing.get_context("spawn")
    ours, theirs = context.Pipe(duplex=False)
    child = context.Process(target=_probe, args=(theirs, model, options, names), daemon=True)
    child.start()
    theirs.close()
    try:
        for name in [_LOAD, *names]:
            if not ours.poll(PATIENCE_SECONDS):
                yield Finding(name, "crash", f"no answer in {PATIENCE_SECONDS} seconds")
                return
            yield ours.recv()
    except (EOFError, BrokenPipeError):
        child.join()
        yield Finding(name, "crash", f"the process ended with status {child.exitcode}")
    finally:
        child.kill()
        child.join()
        ours.close()


def _probe(parent: Connection, model: str, options: EngineOptions, names: list[str]) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # On Ctrl-C, the parent ends this process.
    try:
        engine = Engine(model, **asdict(options))
    except Exception as error:
        parent.send(Finding(_LOAD, "error", _described(error)))
        return
    parent.send(Finding(_LOAD, "ok", ""))
    for name in names:
        try:
            parent.send(Finding(name, *PROBES[name](engine)))
        except Exception as error:
            parent.send(Finding(name, "wrong", _described(error)))


def _described(error: Exception) -> str:
    return str(error) if isinstance(error, KvchatError) else f"{type(error).__name__}: {error}"

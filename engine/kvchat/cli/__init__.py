"""The `kvchat` command, with one file for each subcommand.

Each imports what it needs inside its function, so that `--help` stays quick.
"""

import io
import logging
import os
import pkgutil
import signal
import sys
from importlib import import_module
from pathlib import Path

from kvchat.cli.app import app
from kvchat.cli.console import NoteHandler, tell
from kvchat.core.errors import KvchatError, too_little_memory


def main() -> None:
    _prepare_streams()
    # What is open gets closed and what is temporary gets deleted, as after Ctrl-C.
    for name in {"SIGTERM", "SIGHUP"} & signal.Signals.__members__.keys():
        if signal.getsignal(signal.Signals[name]) != signal.SIG_IGN:  # As under nohup.
            signal.signal(signal.Signals[name], signal.default_int_handler)
    logging.getLogger("kvchat").addHandler(NoteHandler())
    try:
        add_commands()
        app(prog_name="kvchat")
    except (KeyboardInterrupt, ImportError) as error:
        # Ctrl-C while a native module loads arrives wrapped in an ImportError.
        if not isinstance(error.__cause__ or error, KeyboardInterrupt):
            raise
        sys.exit(130)
    except KvchatError as error:
        tell(f"error: {error}")
        sys.exit(error.exit_status)
    except MemoryError:
        tell(f"error: {too_little_memory('go on')}")
        sys.exit(2)
    except OSError as error:
        place = f": {error.filename}" if error.filename else ""
        tell(f"error: {error.strerror or error}{place}")
        # What stdout still holds may be the very thing that can't be written.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(2)


def add_commands() -> None:
    for module in pkgutil.iter_modules(__path__):
        import_module(f"{__name__}.{module.name}")


def _prepare_streams() -> None:
    for name, mode in (("stdin", "r"), ("stdout", "w"), ("stderr", "w")):
        if getattr(sys, name) is None:  # It was closed before the command began.
            setattr(sys, name, Path(os.devnull).open(mode, encoding="utf-8"))  # noqa: SIM115
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            # A pipe on Windows defaults to a code page that lacks most characters.
            stream.reconfigure(encoding="utf-8", errors="replace")

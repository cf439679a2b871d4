"""Runs a command in this process, which is quicker where a test needs many runs."""

from typer.testing import CliRunner

from kvchat.cli import add_commands
from kvchat.cli.app import app

add_commands()


def invoke(*arguments, stdin=""):
    """Errors are raised, not printed."""
    return CliRunner().invoke(app, list(map(str, arguments)), stdin, catch_exceptions=False)

"""Joins a command's flags and its --set pairs, and checks them before any slow work."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import kvchat
from kvchat.cli.console import tell
from kvchat.core.errors import InputError, suggest
from kvchat.core.options import OPTION_NAMES, EngineOptions


@dataclass(frozen=True)
class Choices:
    settings: dict[str, Any]
    options: dict[str, Any]
    reset: list[str]
    """The settings and options that were given as KEY=."""

    def overrides(self, defaults: Mapping[str, Any]) -> dict[str, Any]:
        """The settings to lay over a file's, in which those that were reset have their defaults."""
        usual = {**kvchat.Settings().model_dump(), **defaults}
        return {name: usual[name] for name in usual.keys() & self.reset} | self.settings

    def options_over(self, **defaults: Any) -> dict[str, Any]:
        """The options, with a file's or a command's own wherever one was not given or reset."""
        kept = {name: value for name, value in defaults.items() if name not in self.reset}
        return kept | self.options

    def only_options(self) -> EngineOptions:
        """For a command that writes no reply."""
        for name in self.settings:
            raise InputError(f"This command takes engine options, and {name} is a reply's setting.")
        return EngineOptions.of(self.options)


def known_names() -> list[str]:
    """All that --set takes."""
    return [*kvchat.Settings.model_fields, *OPTION_NAMES]


def choose(sets: list[str] | None, *, endpoint: str | None = None, **flags: Any) -> Choices:
    """A flag that is None wasn't given. A pair overrides the flags and the pairs before it."""
    from kvchat.core.settings import parse_setting

    given = {name: value for name, value in flags.items() if value is not None}
    given |= map(parse_setting, sets or ())
    names = known_names()
    for name in given.keys() - names:
        raise InputError(f"There is no setting '{name}'. {suggest(name, names)}")
    reset = [name for name in names if given.get(name) == ""]
    settings = {name: value for name, value in given.items() if value != ""}
    options = {name: settings.pop(name) for name in OPTION_NAMES if name in settings}
    EngineOptions.of(options)
    if endpoint and options:
        tell(f"note: with --endpoint, these have no effect: {', '.join(options)}.")
    return Choices(kvchat.Settings.merged(settings).given(), options, reset)

"""What could follow the text before the cursor."""

import re
from dataclasses import dataclass

from kvchat import Settings
from kvchat_tui.session import attachments
from kvchat_tui.session.commands import COMMANDS

_MOST = 50


@dataclass(frozen=True)
class Suggestion:
    start: int
    """Where in the text the replacement begins."""
    text: str
    label: str
    note: str = ""


def complete(before: str) -> list[Suggestion]:
    if match := re.fullmatch(r"/([a-z]*)", before):
        return [
            Suggestion(0, f"/{name}" + " " * bool(command.arguments), command.usage, command.help)
            for name, command in COMMANDS.items()
            if name.startswith(match[1])
        ]
    if before.startswith("/set ") and (match := re.search(r"(?<= )\w*$", before[:1000])):
        return [
            Suggestion(match.start(), f"{name}=", name, field.description or "")
            for name, field in Settings.model_fields.items()
            if name.startswith(match[0])
        ]
    if match := re.fullmatch(r"/(?:schema|grammar|model) ([^{\n]+)", before):
        return _paths(match.start(1), match[1])
    line = before.rfind("\n") + 1
    if match := re.compile(r"(?<!\S)@(\S*)$").search(before, max(line, len(before) - 1000)):
        return _paths(match.start(1), match[1])
    return []


def _paths(start: int, typed: str) -> list[Suggestion]:
    paths = attachments.completions(typed)[:_MOST]
    return [Suggestion(start, path + " " * (not path.endswith("/")), path) for path in paths]

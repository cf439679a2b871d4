"""The pages that are made from the code. Run this file to write them again."""

import json
from inspect import cleandoc
from pathlib import Path

from typer.main import get_command

from kvchat.cli import add_commands
from kvchat.cli.app import app
from kvchat.scenario.formats.entries import json_schema

INTRODUCTION = """\
# Commands

This page is made from the code, and says what `kvchat COMMAND --help` says.
In any flag, `_` and `-` are the same.
`--set` takes any [setting or engine option](python.md#settings).

The exit status is 0 for success, 1 if a turn or an expectation failed,
2 for bad input or set-up, and 130 after Ctrl-C.
"""


def _row(parameter):
    is_flag = parameter.param_type_name == "option"
    names = ", ".join(f"`{name}`" for name in parameter.opts) if is_flag else ""
    value = f"`{parameter.metavar}`" if parameter.metavar else ""
    meaning = (parameter.help or "").replace("  [", " [")
    if parameter.default not in (None, False, "") and "[default" not in meaning:
        meaning += f" [default: {parameter.default}]"
    cells = (f"{names} {value}".strip(), meaning)
    return "| " + " | ".join(cell.replace("|", r"\|") for cell in cells) + " |"


def commands_page():
    add_commands()
    lines = [INTRODUCTION]
    for name, command in get_command(app).commands.items():
        example, *remarks = command.epilog.partition("Example: ")[2].split("\n")
        example += "".join(f"  # {remark}" for remark in remarks)
        lines += [f"## kvchat {name}\n", cleandoc(command.help) + "\n", f"```sh\n{example}\n```\n"]
        rows = [_row(parameter) for parameter in command.params if not parameter.hidden]
        lines += ["| Argument | Meaning |", "|---|---|", *rows, ""]
    return "\n".join(lines)


def generated():
    docs = Path(__file__).parents[2] / "docs"
    schema = json.dumps(json_schema(), indent=2) + "\n"
    return {docs / "commands.md": commands_page(), docs / "scenario.schema.json": schema}


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text, encoding="utf-8", newline="\n")

"""Flags that several commands share, so that each has one name and one meaning everywhere."""

import codecs
import os
from pathlib import Path
from typing import Annotated

from typer import Option

from kvchat.core.errors import InputError
from kvchat.core.files import ENCODING_VARIABLE


def _name_encoding(name: str | None) -> None:
    """Through the variable, so that every reader of a file gets to know."""
    if name:
        try:
            os.environ[ENCODING_VARIABLE] = codecs.lookup(name).name
        except LookupError:
            raise InputError(f"There is no encoding '{name}'. Try one like cp1250.") from None


Encoding = Annotated[
    str | None,
    Option(
        metavar="NAME",
        callback=_name_encoding,
        help="The code page of files and input that aren't Unicode, such as cp1250.",
    ),
]
Model = Annotated[
    str | None,
    Option("-m", "--model", "--model_path", metavar="MODEL", help="A hub id or a folder."),
]
Endpoint = Annotated[
    str | None,
    Option(metavar="URL", help="Use an OpenAI-compatible server in place of a local model."),
]
Set = Annotated[
    list[str] | None,
    Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change a setting or an engine option; KEY= resets it. Repeatable.",
    ),
]
System = Annotated[
    str | None, Option("-s", "--system", "--system_prompt", metavar="TEXT", help="The system text.")
]
Verbose = Annotated[bool, Option("-v", "--verbose", help="Show more of what happens.")]
ApproveTools = Annotated[bool, Option("--approve-tools", help="Approve every call of an MCP tool.")]

# Flags that are short for --set, by the name of what they set.
LOADING = {
    "precision": Annotated[
        str | None,
        Option(
            metavar="int8|int4|fp32", help="What a checkpoint is converted to.  [default: int8]"
        ),
    ],
    "recipe": Annotated[
        str | None,
        Option(metavar="NAME", help="oga-cpu, oga-igpu, oga-hybrid, oga-npu, hf-cpu or hf-dgpu."),
    ],
    "provider": Annotated[
        str | None,
        Option(
            "-e",
            "--provider",
            "--execution_provider",
            metavar="NAME",
            help="cpu, cuda, dml, ryzenai, amdgpu or follow_config.",
        ),
    ],
}
LENGTHS = {
    "max_tokens": Annotated[int | None, Option(metavar="N", help="The most tokens in a reply.")],
    "window": Annotated[int | None, Option(metavar="N", help="Tokens of prompt plus reply.")],
}
REPLYING = {
    **LENGTHS,
    **LOADING,
    "draft_model": Annotated[
        str | None,
        Option(metavar="MODEL", help="A small model with the same tokenizer, to guess ahead."),
    ],
}

# Those of AMD's scripts that more than one command stands in for.
MaxLength = Annotated[
    int | None,
    Option("-l", "--max-length", min=16, metavar="N", help="A window, or less if the model's is."),
]
ImageSize = Annotated[
    tuple[int, int] | None, Option(metavar="W H", help="Resize each image first.")
]
ShowPrompt = Annotated[bool, Option("--show-prompt", help="Print the model's prompt on stderr.")]
JsonOutput = Annotated[
    Path | None,
    Option("-o", "--output_json", "--json", metavar="FILE", help="Write the figures here too."),
]

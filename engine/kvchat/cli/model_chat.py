"""`kvchat model-chat`: AMD's model_chat.py, flag for flag."""

import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated

from typer import Exit, Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.backends import amd_window, open_engine
from kvchat.cli.choices import Choices
from kvchat.cli.console import print_reply, tell, tell_figures
from kvchat.core.errors import InputError, TurnError
from kvchat.core.files import MAX_FILE_BYTES, decode_text

_SAMPLING = {
    "top_p": Annotated[
        float | None, Option("-p", "--top_p", metavar="X", help="Sample within this share.")
    ],
    "top_k": Annotated[
        int | None, Option("-k", "--top_k", metavar="N", help="Sample among the k likeliest.")
    ],
    "temperature": Annotated[
        float | None, Option("-t", "--temperature", metavar="X", help="0 is greedy.")
    ],
    "repetition_penalty": Annotated[
        float | None, Option("-re", "--repetition_penalty", metavar="X", help="1 is none.")
    ],
}


@command("kvchat model-chat -m HuggingFaceTB/SmolLM2-360M-Instruct -tm")
@choosing(_SAMPLING | flags.REPLYING)
def model_chat(
    choices: Choices,
    model: flags.Model = None,
    prompt_file: Annotated[
        Path | None,
        Option("-pr", "--prompt_file", metavar="FILE", help="The whole file is one prompt."),
    ] = None,
    json_file: Annotated[
        Path | None,
        Option("-j", "--json_file", metavar="FILE", help='Turns, as [{"id": 1, "prompt": "..."}].'),
    ] = None,
    max_length: Annotated[
        int | None,
        Option(
            "-mpt",
            "--max_prompt_tokens",
            min=16,
            metavar="N",
            help="The window, at most.  [default: 4096]",
        ),
    ] = None,
    prompt_length: Annotated[
        int | None,
        Option(
            "-l",
            "--prompt_length",
            "-ipl",
            min=1,
            metavar="N",
            help="Keep the file's first N tokens.",
        ),
    ] = None,
    reserve: Annotated[
        int,
        Option(
            "-or",
            "--output_reserve",
            min=0,
            metavar="N",
            help="Room left when a prompt is cut to fit.",
        ),
    ] = 256,
    min_length: Annotated[
        int, Option("-i", "--min_length", min=0, metavar="N", help="Prompt plus answer, at least.")
    ] = 0,
    do_sample: Annotated[
        bool, Option("-ds", "--do_sample", help="Sample, even if the model's config is greedy.")
    ] = False,
    system: flags.System = "You are a helpful AI assistant.",
    rewind: Annotated[
        bool, Option("-r", "--rewind", help="Go back to the system text after each answer.")
    ] = False,
    guidance_type: Annotated[
        str,
        Option(
            "-gtype",
            "--guidance_type",
            metavar="KIND",
            help="none, json_schema, regex or lark_grammar.",
        ),
    ] = "none",
    guidance_info: Annotated[
        str,
        Option(
            "-ginfo",
            "--guidance_info",
            metavar="TEXT|FILE",
            help="Schemas, tools, a regex or Lark; or their file.",
        ),
    ] = "",
    verbose: flags.Verbose = False,
    timings: Annotated[bool, Option("-tm", "--timings", help="Print each turn's speed.")] = False,
) -> None:
    """Chat as AMD's model_chat.py does. With no file it is interactive, until quit()."""
    from kvchat.amd.model_chat import Limits, fit, read_guidance, read_prompts, timing_line
    from kvchat.models.ryzenai import PLAIN_WINDOW

    if prompt_length and not prompt_file:
        raise InputError("--prompt_length cuts the file that --prompt_file names. Give that too.")
    prompts = read_prompts(prompt_file, json_file)
    output, tools = read_guidance(guidance_type, guidance_info)

    long = (choices.settings.get("window") or max_length or 0) > PLAIN_WINDOW
    # Typed text is in no saved chat, so nobody could delete its snapshots later.
    private = {} if prompts or "cache_folder" in choices.options else {"disk_cache": 0}
    with open_engine(model, **choices.options_over(long_context=long, **private)) as engine:
        defaults = {"window": amd_window(engine.info, max_length, PLAIN_WINDOW)}
        settings = kvchat.Settings.merged(defaults, choices.settings)
        heat = engine.runtime.profile.temperature(do_sample or None, settings.temperature)
        settings = settings.updated(temperature=heat)
        if verbose:
            tell(engine.info)
            tell(f"Settings: {settings.model_dump(exclude_defaults=True)}")
        chat = kvchat.Chat(engine, "\n\n".join(filter(None, [system, tools])), settings=settings)
        failed = False
        for prompt in prompts or _typed():
            try:
                fitted = fit(engine, chat, prompt, output, Limits(prompt_length, reserve))
                if fitted.cut_to is not None:
                    tell(f"note: the prompt was cut to its first {fitted.cut_to:,} tokens.")
                least = max(min_length - fitted.prompt_tokens, settings.min_tokens)
                events = chat.stream(fitted.text, output=output, min_tokens=least)
                reply = print_reply(events, thinking=True, label="Output: ")
                print(f"\n{timing_line(reply)}" if timings else "", flush=True)
                if verbose:
                    tell_figures(reply)
            except TurnError as error:
                failed = True
                tell(f"error: {error}")
            if rewind:
                chat.messages.clear()
    raise Exit(int(failed))


def _typed() -> Iterator[str]:
    for line in _lines():
        if (prompt := line.strip()) == "quit()":
            return
        if prompt:
            yield prompt


def _lines() -> Iterator[str]:
    if not sys.stdin.isatty():
        # Line by line, since another program may wait for each answer before it writes more.
        while line := sys.stdin.buffer.readline(MAX_FILE_BYTES + 1):
            yield decode_text(line, "The input")
        return
    try:
        while True:
            yield input("Prompt (Use quit() to exit): ")
    except EOFError:
        print()

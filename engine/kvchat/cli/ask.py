"""`kvchat ask`: one answer on stdout, and nothing else there."""

import sys
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from threading import Timer
from typing import Annotated

from typer import Argument, Option

import kvchat
from kvchat.cli import flags
from kvchat.cli.app import choosing, command
from kvchat.cli.backends import amd_window, open_backend
from kvchat.cli.choices import Choices
from kvchat.cli.console import print_reply, tell, tell_figures
from kvchat.core.errors import InputError
from kvchat.core.files import MAX_FILE_BYTES, decode_text, parse_json, read_content, read_json
from kvchat.core.options import DEFAULT_VISION_MODEL

# The defaults of AMD's vlm_run.py, which hold for a question about an image.
IMAGE_PROMPT = "Describe this image in detail."
IMAGE_WINDOW = 16384
_IMAGE_REPLY_TOKENS = 256


@command('kvchat ask "Is the sky blue on a clear day?" --choice yes --choice no')
@choosing(flags.REPLYING)
def ask(
    choices: Choices,
    question: Annotated[str | None, Argument(metavar="PROMPT", help="The question.")] = None,
    model: flags.Model = None,
    prompt: Annotated[
        str | None, Option("-p", "--prompt", metavar="TEXT", help="The same as PROMPT.")
    ] = None,
    system: flags.System = None,
    files: Annotated[
        list[Path] | None,
        Option("-f", "--file", metavar="FILE", help="Attach a text file. Repeatable."),
    ] = None,
    images: Annotated[
        list[Path] | None,
        Option("-i", "--image", "--image_path", metavar="FILE", help="Attach an image."),
    ] = None,
    image_size: flags.ImageSize = None,
    schema: Annotated[
        str | None, Option(metavar="FILE|JSON", help="Reply with JSON valid for this JSON Schema.")
    ] = None,
    regex: Annotated[
        str | None, Option(metavar="PATTERN", help="Reply with text that matches this.")
    ] = None,
    choice: Annotated[
        list[str] | None, Option(metavar="TEXT", help="Reply with one of these. Repeatable.")
    ] = None,
    grammar: Annotated[
        Path | None, Option(metavar="FILE", help="Reply in this Lark grammar.")
    ] = None,
    raw: Annotated[bool, Option("--raw", help="Continue the text, with no chat template.")] = False,
    max_length: flags.MaxLength = None,
    show_prompt: flags.ShowPrompt = False,
    verbose: flags.Verbose = False,
    endpoint: flags.Endpoint = None,
) -> None:
    """Answer one prompt. Text on stdin comes before it, or is the prompt."""
    from kvchat.chat.chat import Chat, user_message

    output = _constraint(schema, regex, choice, grammar)
    pictures = [kvchat.Image.open(path, size=image_size) for path in images or ()]
    text = _gather(question, prompt, raw=raw) or (IMAGE_PROMPT if pictures else "")
    message = user_message(text, files or (), pictures)
    if not message.content.strip():
        raise InputError("There is nothing to answer. Give a prompt, or pipe text in.")
    if raw and (system or pictures):
        raise InputError("--raw applies no template, so it takes no system text and no image.")
    if pictures:
        model = model or (None if endpoint else DEFAULT_VISION_MODEL)
    # What is typed or piped stays off the disk, unless the user asks for it there. Files are on the
    # disk already, and a second question about them is answered sooner from a snapshot.
    options = choices.options
    if not options.keys() & {"disk_cache", "cache_folder"}:
        attached = [*(files or ()), *(images or ())]
        if attached and all(map(Path.is_file, attached)) and not system and not raw:
            message = replace(message, storable=len(message.content) - len(text))
        else:
            options = options | {"disk_cache": 0}

    with closing(open_backend(model, endpoint, **options)) as backend:
        if verbose:
            tell(backend.info)
        defaults = {
            "max_tokens": _IMAGE_REPLY_TOKENS if pictures else None,
            "window": amd_window(backend.info, max_length, IMAGE_WINDOW if pictures else None),
        }
        settings = kvchat.Settings.merged(defaults, choices.settings)
        if raw:
            events = backend.generate(
                kvchat.Request(raw=message.content, settings=settings, output=output)
            )
        else:
            events = Chat(backend, system, settings=settings).stream(message, output=output)
        reply = print_reply(events, thinking=verbose, whole=output is not None)
        if show_prompt:
            tell(_prompt_text(backend.info.tokenizer_file, reply.prompt_ids))
        if verbose:
            tell_figures(reply)


def _gather(*prompts: str | None, raw: bool) -> str:
    piped = ""
    if not sys.stdin.isatty():
        # A program that starts this one often leaves stdin open by mistake.
        reminder = Timer(2, tell, ["Waiting for the end of stdin..."])
        reminder.daemon = True
        reminder.start()
        piped = decode_text(sys.stdin.buffer.read(MAX_FILE_BYTES + 1), "The input")
        reminder.cancel()
    return "\n\n".join(filter(None, [piped if raw else piped.rstrip(), *prompts]))


def _constraint(
    schema: str | None, regex: str | None, choice: list[str] | None, grammar: Path | None
) -> "kvchat.Constraint | None":
    from kvchat.constraints import OutputSpec

    given = OutputSpec.among(
        json_schema=schema, regex=regex, choice=choice or None, grammar=grammar
    )
    if len(given) > 1:
        raise InputError("Give only one of --schema, --regex, --choice and --grammar.")
    if schema is not None:
        inline = schema.lstrip()[:1] in ("{", "")
        source = parse_json(schema, "--schema") if inline else read_json(Path(schema))
        return OutputSpec("json_schema", source).constraint()
    if grammar is not None:
        return OutputSpec("grammar", read_content(grammar)).constraint()
    return given[0].constraint() if given else None


def _prompt_text(tokenizer: Path | None, ids: tuple[int, ...] | None) -> str:
    from kvchat.prompt.vocabulary import Vocabulary

    if tokenizer is None or ids is None:
        return "note: a server doesn't show its prompt."
    return Vocabulary(tokenizer, "").decode(ids)

"""Tool calls in a dialect: the grammar that holds a model to them, and reading them back."""

import json
import re
import threading
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from hashlib import blake2b
from typing import Any

from kvchat.constraints import JsonSchema
from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.constraints.text import literal
from kvchat.core.errors import OutputError
from kvchat.core.messages import ToolCall, ToolSpec
from kvchat.prompt.dialects import Dialect
from kvchat.prompt.vocabulary import Vocabulary

MAX_CALLS = 16
_PUNCTUATION_OR_SPACE = re.compile(r"([][{},:]|\s+)")


def call_grammar(
    dialect: Dialect,
    vocabulary: Vocabulary,
    tools: Sequence[ToolSpec],
    *,
    unwritten: str,
    optional: bool,
) -> JsonGrammar:
    """From the `unwritten` rest of the opener to the end of the reply."""

    def term(markup: str) -> str:
        """Any whitespace will do where the dialect has some, and round its JSON punctuation."""
        terms = []
        for part in vocabulary.split(markup):
            if isinstance(part, int):
                terms.append(f"<[{part}]>")
                continue
            for piece in filter(None, _PUNCTUATION_OR_SPACE.split(part)):
                spaced = f"ws {literal(piece)} ws" if piece in "[]{},:" else literal(piece)
                terms.append("ws" if piece.isspace() else spaced)
        return " ".join(terms)

    before, middle, after = dialect.call
    middles = " | ".join(term(text) for text in (middle, *dialect.other_middles))
    more = f"({term(dialect.between)} call){{0,{MAX_CALLS - 1}}}" if dialect.between else ""
    calls = f"(call {more})?" if optional and dialect.lead == "[" else f"call {more}"
    any_tool = " | ".join(f"tool_{index}" for index in range(len(tools)))
    start = f"{term(unwritten)} {term(dialect.lead)} {calls} {term(dialect.closer)}"
    rules = [f"call: {term(before)} ({any_tool}) {term(after)}"]
    grammars = [_schema(tool).grammar for tool in tools]
    for index, (tool, grammar) in enumerate(zip(tools, grammars, strict=True)):
        name = json.dumps(tool.name, ensure_ascii=False)[1:-1]
        rules.append(f"tool_{index}: {literal(name)} ({middles}) ws {grammar.start}")
    whole = JsonGrammar.around(start.removesuffix(" ws"), grammars, rules)
    return replace(whole, keys=("name", "arguments", "parameters", *whole.keys))


def read_calls(
    dialect: Dialect, text: str, tools: Sequence[ToolSpec], position: int, cancel: threading.Event
) -> tuple[ToolCall, ...]:
    """Raises OutputError unless each call is of a real tool, with valid arguments."""
    try:
        written = list(dialect.read(text))
    except (ValueError, RecursionError) as error:
        raise OutputError(f"The model's tool call is malformed ({error}): {text[:200]!r}") from None
    if not written and dialect.lead != "[":
        raise OutputError(f"The model's tool call is malformed: {text[:200]!r}")
    if len(written) >= MAX_CALLS:
        # A small model can repeat itself until the limit stops it. Nobody meant those calls.
        repeats = (index for index, call in enumerate(written) if call in written[:index])
        del written[next(repeats, len(written)) :]
    return tuple(_checked(written, tools, f"{position} {text}", cancel))


def whole_calls(
    dialect: Dialect, text: str, tools: Sequence[ToolSpec], position: int, cancel: threading.Event
) -> tuple[ToolCall, ...]:
    """The valid calls with which a text begins that was cut short."""
    calls = []
    with suppress(ValueError, RecursionError, OutputError):
        for call in _checked(dialect.read(text), tools, f"{position} {text}", cancel):
            calls.append(call)
    return tuple(calls)


def _checked(
    written: Iterable[tuple[Any, Any]],
    tools: Sequence[ToolSpec],
    origin: str,
    cancel: threading.Event,
) -> Iterator[ToolCall]:
    for index, (name, arguments) in enumerate(written):
        tool = next((tool for tool in tools if tool.name == name), None)
        if tool is None:
            raise OutputError(f"The model called {name!r}, which is not one of its tools.")
        try:
            arguments = _schema(tool).check(arguments, cancel)
        except OutputError as error:
            message = f"The model's call of {name} is not valid. {error}"
            raise type(error)(message, error.path) from None
        # Nine letters and digits, as Mistral demands, and the same whenever the chat is replayed.
        digest = blake2b(f"{index} {origin}".encode(), digest_size=5).hexdigest()
        yield ToolCall(name, arguments, digest[:9])


def _schema(tool: ToolSpec) -> JsonSchema:
    return JsonSchema({"type": "object"} | tool.parameters)

"""How each family of models writes its thinking and its tool calls."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from kvchat.core.messages import ToolCall


@dataclass(frozen=True)
class ThinkingMarkup:
    openers: tuple[str, ...]
    closer: str
    resume: str = ""
    """What always follows the closer."""
    answer: str = ""
    """What opens the answer, where it has an opener."""
    before_closer: str = ""
    """What the model would end a thought with. One that is cut short without it derails."""


THINK_TAGS = ThinkingMarkup(("<think>",), "</think>", before_closer="\n")
CHANNELS = ThinkingMarkup(
    openers=("<|channel|>analysis<|message|>", "<|channel|>commentary<|message|>"),
    closer="<|end|>",
    resume="<|start|>assistant",
    answer="<|channel|>final<|message|>",
)


@dataclass(frozen=True)
class Dialect:
    """A run of calls is `opener + lead + call + (between + call)* + closer`."""

    name: str
    signs: tuple[str, ...]
    """Text that a template of this family contains."""
    opener: str
    lead: str = ""
    call: tuple[str, ...] = ('{"name": "', '", "arguments": ', "}")
    """The text before the name, between the name and the arguments, and after them."""
    between: str | None = None
    """None where a message holds one call."""
    closer: str = ""
    other_openers: tuple[str, ...] = ()
    other_middles: tuple[str, ...] = ()
    anywhere: bool = True
    """Whether a call may follow text, and not only start a reply."""

    def write(self, calls: Sequence[ToolCall]) -> str:
        before, middle, after = self.call
        written = (
            before + call.name + middle + json.dumps(call.arguments, ensure_ascii=False) + after
            for call in calls
        )
        return self.opener + self.lead + (self.between or "").join(written) + self.closer

    def read(self, text: str) -> Iterator[tuple[Any, Any]]:
        """Each call's name and arguments, from text that starts with an opener.

        Raises ValueError on reaching JSON that is malformed, or is cut short.
        """
        decoder = json.JSONDecoder()
        addressed = re.match(r"[^{]*to=functions\.([^\s<]+)", text)
        listed = self.lead == "["
        position = text.index("[", len(self.opener) - 1) + 1 if listed else 0
        while (start := text.find("{", position)) >= 0:
            if listed and text[position:start].strip() not in ("", ","):
                break
            found, position = decoder.raw_decode(text, start)
            if addressed:
                yield addressed[1], found
            else:
                yield found.get("name"), found.get("arguments", found.get("parameters", {}))
        if listed and not text[position:].lstrip().startswith("]"):
            raise ValueError("the list has no end, or holds something that is no call")


# Also for every template that knows no tools, whose system text then describes them.
TAGGED_LIST = Dialect("tagged list", (), "<tool_call>", "[", between=", ", closer="]</tool_call>")

_DIALECTS = (
    Dialect(
        "harmony",
        signs=("<|channel|>", "<|call|>"),
        opener=" to=functions",
        other_openers=("<|channel|>commentary to=functions",),
        call=(".", "<|channel|>commentary json<|message|>", ""),
        other_middles=(
            "<|channel|>commentary <|constrain|>json<|message|>",
            " <|constrain|>json<|message|>",
            " json<|message|>",
        ),
        anywhere=False,
    ),
    Dialect("mistral", ("[TOOL_CALLS]",), "[TOOL_CALLS]", "[", between=", ", closer="]"),
    Dialect("phi", ("<|/tool|>",), "<|tool_call|>", "[", between=", ", closer="]<|/tool_call|>"),
    Dialect(
        "llama",
        signs=("<|start_header_id|>", '"parameters"'),
        opener='{"name',
        other_openers=('<|python_tag|>{"name', '{"type": "function", "name'),
        call=('": "', '", "parameters": ', "}"),
        anywhere=False,
    ),
    Dialect(
        "hermes",
        signs=("<tool_call>", "<args-json-object>"),
        opener="<tool_call>",
        lead="\n",
        between="\n</tool_call>\n<tool_call>\n",
        closer="\n</tool_call>",
    ),
)


def dialect_of(template: str) -> Dialect:
    fitting = (dialect for dialect in _DIALECTS if all(sign in template for sign in dialect.signs))
    return next(fitting, TAGGED_LIST)


def thinking_of(template: str) -> ThinkingMarkup | None:
    if "<|channel|>" in template:
        return CHANNELS
    return THINK_TAGS if "think>" in template else None

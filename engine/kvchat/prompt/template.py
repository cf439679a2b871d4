"""Renders a conversation with the model's template, making up for what that template lacks."""

import json
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import date
from functools import cached_property
from itertools import groupby
from pathlib import Path
from typing import Any

from kvchat.core.errors import KvchatError, reads_only_text
from kvchat.core.messages import Message, ToolCall, ToolSpec
from kvchat.core.request import Request
from kvchat.prompt.dialects import CHANNELS, THINK_TAGS, dialect_of, thinking_of
from kvchat.prompt.jinja import JinjaTemplate
from kvchat.prompt.vocabulary import Vocabulary
from kvchat.runtime.vision import Vision

_TOOL_GUIDE = """You answer questions, and can call functions to do so. \
If none of the functions fits the question, say so and make no call.

You have these tools:
<tools>{tools}</tools>

To call them, reply in exactly this format, with no other text:
{example}"""
# Small models copy any tag that they are shown, and call again unless told what comes next.
_RESULTS = "{results}\n\nUsing this, answer my question in plain words."


@dataclass(frozen=True)
class _Shown:
    """Which parts of a conversation the template itself writes out."""

    system: bool
    tools: bool
    calls: bool
    results: bool


class Template:
    def __init__(self, folder: Path, vision: Vision | None = None) -> None:
        self.vision = vision
        self._jinja = JinjaTemplate(folder)
        source = self._jinja.source
        self.dialect = dialect_of(source)
        self.thinking = thinking_of(source)
        markup = source + self.dialect.write([]) + ("<think></think>" if self.thinking else "")
        marker = vision.marker if vision else ""
        self.vocabulary = Vocabulary(folder / "tokenizer.json", markup, marker)

    def render(self, request: Request, messages: Sequence[Message]) -> str:
        """The prompt as text, in which only the template's own markup can be control tokens."""
        entries = [self._entry(message) for message in self._adapted(messages, request.tools)]
        variables: dict[str, Any] = {"tools": None}
        if request.tools and self._shown.tools:
            variables = self._offer(entries, request.tools)
        if (thinking := request.settings.thinking) is not None:
            variables["enable_thinking"] = bool(thinking)
            variables |= {} if thinking else {"reasoning_effort": "low"}
        return self._jinja.render(
            request.today, messages=entries, add_generation_prompt=True, **variables
        )

    def seeing(self) -> Vision:
        if self.vision is None:
            raise reads_only_text()
        return self.vision

    @cached_property
    def stop_tokens(self) -> set[int]:
        """What ends a reply according to the tokenizer and the template; configs often omit it."""
        closing = self._probe([Message("user", "q"), Message("assistant", "ANSWER")])
        after = self.vocabulary.split(closing.partition("ANSWER")[2].lstrip())[:1]
        names = [self._jinja.special_tokens.get("eos_token", "")]
        names += ["<|call|>", "<|return|>"] if self.thinking is CHANNELS else []
        ids = [*after, *map(self.vocabulary.controls.get, names)]
        return {token for token in ids if isinstance(token, int)}

    @cached_property
    def adds_space(self) -> bool:
        """Whether a space at the start of a reply belongs to the format, and not to the text."""
        question = [Message("user", "q")]
        answered = self._probe([*question, Message("assistant", "ANSWER")])
        spaced = answered.startswith(self._probe(question, add_generation_prompt=True) + " ANSWER")
        return spaced or self.vocabulary.prefixes_space

    def _adapted(self, messages: Sequence[Message], tools: Sequence[ToolSpec]) -> list[Message]:
        """The conversation in only those roles and fields that the template writes out."""
        adapted = list(messages)
        if tools or any(message.tool_calls or message.role == "tool" for message in adapted):
            adapted = self._adapted_tools(adapted)
        if tools and not self._shown.tools:
            adapted = with_system_text(adapted, self._describe(tools))
        if len(adapted) > 1 and adapted[0].role == "system" and not self._shown.system:
            system, first, *rest = adapted
            return [replace(first, content=f"{system.text}\n\n{first.content}"), *rest]
        return adapted

    def _adapted_tools(self, messages: list[Message]) -> list[Message]:
        if self.dialect.between is None:
            return _one_call_each(messages)
        adapted: list[Message] = []
        for are_results, group in groupby(messages, lambda message: message.role == "tool"):
            if are_results and not self._shown.results:
                results = "\n".join(f"The function returned: {result.text}" for result in group)
                adapted.append(Message("user", _RESULTS.format(results=results)))
            else:
                adapted += group
        return adapted

    def _entry(self, message: Message) -> dict[str, Any]:
        escape = self.vocabulary.escape
        entry: dict[str, Any] = {"role": message.role, "content": escape(message.text)}
        if message.role == "assistant" and self.thinking is THINK_TAGS:
            thought, closer, answer = message.text.partition("</think>")
            if closer and thought.startswith("<think>"):  # Given history, with its thinking inline.
                entry["content"] = f"<think>{escape(thought[7:])}</think>{escape(answer)}"
        if message.reasoning and not (self.thinking is CHANNELS and message.content):
            entry["reasoning_content"] = entry["thinking"] = escape(message.reasoning)
        if message.role == "tool":
            entry["tool_call_id"] = message.call_id
        calls = [self._escaped_call(call) for call in message.tool_calls]
        if calls and self._shown.calls:
            entry["tool_calls"] = list(map(_call_entry, calls))
        elif calls:
            entry["content"] += self.dialect.write(calls)
        if message.images:
            entry["content"] = self._illustrated(entry["content"], len(message.images))
        return entry

    def _illustrated(self, text: str, count: int) -> str | list[dict[str, str]]:
        marker = self.seeing().marker
        parts = [*[{"type": "image"}] * count, {"type": "text", "text": text}]
        shown = marker in self._try([{"role": "user", "content": parts}])
        return parts if shown else f"{marker}\n" * count + text  # Phi's template takes only text.

    def _escaped_call(self, call: ToolCall) -> ToolCall:
        return ToolCall(*self._escaped([call.name, call.arguments, call.id]))

    def _escaped(self, value: Any) -> Any:
        if isinstance(value, dict):
            return {self._escaped(key): self._escaped(item) for key, item in value.items()}
        if isinstance(value, list):
            return [self._escaped(item) for item in value]
        return self.vocabulary.escape(value) if isinstance(value, str) else value

    def _offer(self, entries: list[dict[str, Any]], tools: Sequence[ToolSpec]) -> dict[str, Any]:
        """Put the tools wherever a template may look for them, and return its variables."""
        specs = self._escaped([tool.as_openai() for tool in tools])
        if self.dialect.name == "phi":
            if entries[0]["role"] != "system":
                entries.insert(0, {"role": "system", "content": ""})
            functions = [spec["function"] for spec in specs]
            entries[0]["tools"] = json.dumps(functions, ensure_ascii=False)
        return {"tools": specs, "xml_tools": specs}

    def _describe(self, tools: Sequence[ToolSpec]) -> str:
        specs = json.dumps([tool.as_openai() for tool in tools], ensure_ascii=False)
        example = self.dialect.write([ToolCall("function_name", {"parameter": "value"})])
        return _TOOL_GUIDE.format(tools=specs, example=example)

    @cached_property
    def _shown(self) -> _Shown:
        question = Message("user", "q")
        system = "SYSTEM" in self._probe([Message("system", "SYSTEM"), question])
        if not self.dialect.signs:  # Whatever format it has for tools is not one that kvchat reads.
            return _Shown(system, tools=False, calls=False, results=False)
        entries = [self._entry(question)]
        offered = self._try(entries, **self._offer(entries, [ToolSpec("OFFERED", "d")]))
        call = ToolCall("CALLED", {}, "a" * 9)
        asking = {"role": "assistant", "content": "", "tool_calls": [_call_entry(call)]}
        result = self._entry(Message("tool", "RESULT", call_id=call.id))
        used = self._try([self._entry(question), asking, result])
        return _Shown(system, "OFFERED" in offered, "CALLED" in used, "RESULT" in used)

    def _probe(self, messages: Sequence[Message], **variables: Any) -> str:
        return self._try([self._entry(message) for message in messages], **variables)

    def _try(self, entries: list[dict[str, Any]], **variables: Any) -> str:
        try:
            return self._jinja.render(date.today(), messages=entries, **variables)
        except KvchatError:
            return ""


def with_system_text(messages: Sequence[Message], text: str) -> list[Message]:
    if messages and messages[0].role == "system":
        return [Message("system", f"{messages[0].text}\n\n{text}"), *messages[1:]]
    return [Message("system", text), *messages]


def _call_entry(call: ToolCall) -> dict[str, Any]:
    function = {"name": call.name, "arguments": call.arguments}
    return {"id": call.id, "type": "function", "function": function}


def _one_call_each(messages: list[Message]) -> list[Message]:
    """Spread a message of several calls over several, each followed by its own result."""
    spread: list[Message] = []
    waiting: list[ToolCall] = []
    for message in messages:
        if message.role != "tool":
            waiting = list(message.tool_calls[1:])
            message = replace(message, tool_calls=message.tool_calls[:1])
        elif waiting and spread[-1].role == "tool":
            spread.append(Message("assistant", tool_calls=(waiting.pop(0),)))
        spread.append(message)
    return spread

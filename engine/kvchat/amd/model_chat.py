"""The conventions of AMD's model_chat.py: its files, its guidance, its cuts and its timings."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kvchat.chat.chat import Chat
from kvchat.constraints import Constraint, Grammar, JsonSchema, Regex
from kvchat.constraints.json_grammar import JsonGrammar
from kvchat.core.errors import InputError, WindowError, suggest
from kvchat.core.events import Reply
from kvchat.core.files import parse_json, read_content
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.core.validation import at
from kvchat.engine import Engine
from kvchat.runtime.loading import choose_window
from kvchat.scenario.formats.documents import read_entries
from kvchat.scenario.formats.importers import read_amd

_GUIDANCE = ("none", "json_schema", "regex", "lark_grammar")
_MAX_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Limits:
    prompt_length: int | None
    output_reserve: int


@dataclass(frozen=True)
class Fitted:
    text: str
    cut_to: int | None
    """How many of the text's tokens were kept, unless all were."""
    prompt_tokens: int
    """With the template and the chat so far."""


def read_prompts(prompt_file: Path | None, turns_file: Path | None) -> list[str]:
    """With neither file, there are none."""
    if prompt_file and turns_file:
        raise InputError("Give only one of --prompt_file and --json_file.")
    if turns_file is None:
        return [read_content(prompt_file).strip()] if prompt_file else []
    if not (entries := [entry for _, entry in read_entries(turns_file)]):
        raise InputError(f'{turns_file} must hold a list of turns: [{{"id": 1, "prompt": "..."}}].')
    with at(turns_file):
        return [turn.user for turn in read_amd(entries, turns_file, "").turns]


def read_guidance(kind: str, info: str) -> tuple[Constraint | None, str]:
    """The constraint for every answer, and what the system text should say of any tools."""
    if kind not in _GUIDANCE:
        raise InputError(f"There is no guidance type '{kind}'. {suggest(kind, _GUIDANCE)}")
    if (kind == "none") != (not info):
        raise InputError("--guidance_type and --guidance_info go together. Give both or neither.")
    if kind in ("none", "regex"):
        return Regex(info) if info else None, ""
    if info.lower().endswith((".json", ".lark")):
        info = read_content(Path(info))
    if kind == "lark_grammar" and not info.lstrip().startswith(("[", "{")):
        return Grammar(info), ""
    value = parse_json(info, "--guidance_info")
    items = value if isinstance(value, list) else [value]
    if not items or not all(isinstance(item, dict) for item in items):
        raise InputError("--guidance_info must be a schema, or a list of schemas or tools.")
    items = [item["function"] if isinstance(item.get("function"), dict) else item for item in items]
    schema = JsonSchema(_any_of(items))
    tools = json.dumps([item for item in items if _is_tool(item)], ensure_ascii=False)
    told = f'To call one of these tools, reply with {{"name": ..., "parameters": ...}}: {tools}'
    return schema if kind == "json_schema" else _text_or(schema), "" if tools == "[]" else told


def fit(engine: Engine, chat: Chat, text: str, output: Constraint | None, limits: Limits) -> Fitted:
    """Cut a prompt that wouldn't fit even alone. Earlier turns are the engine's to drop."""
    vocabulary = engine.template.vocabulary
    window = choose_window(engine.runtime.profile, chat.settings.window)
    system = [Message("system", chat.system)] if chat.system else []
    hint = output.hint() if output and chat.settings.hint else ""

    def size(past: list[Message], question: str) -> int:
        messages = (*system, *past, Message("user", question, hint=hint))
        request = Request(messages, chat.settings, today=chat.today)
        return len(vocabulary.encode(engine.template.render(request, messages)))

    # A reserve meant for a larger window must not leave a small one no room for the prompt.
    room = window - max(min(limits.output_reserve, window // 2), 1)
    room = min(room, engine.runtime.profile.prompt_limit or room)
    ids = vocabulary.encode(vocabulary.escape(text[: window * _MAX_CHARACTERS_PER_TOKEN]))
    kept = min(len(ids), limits.prompt_length or window)
    while kept > 0:
        cut = text if kept == len(ids) else vocabulary.decode(ids[:kept]).rstrip("\ufffd")
        if (excess := size([], cut) - room) <= 0:
            return Fitted(cut, None if kept == len(ids) else kept, size(chat.messages, cut))
        kept -= excess
    raise WindowError(
        f"The system text leaves no room for a prompt in {room:,} tokens. "
        "Raise --max_prompt_tokens, or lower --output_reserve."
    )


def timing_line(reply: Reply) -> str:
    """In the script's own words, which people parse."""
    seconds = reply.ttft_ms / 1000
    return (
        f"Prompt length: {reply.prompt_tokens}, New tokens: {reply.completion_tokens}, "
        f"Time to first: {seconds:.2f}s, "
        f"Prompt tokens per second: {(reply.prefilled_tokens or 0) / seconds:.2f} tps, "
        f"New tokens per second: {reply.tokens_per_second or 0:.2f} tps"
    )


def _is_tool(item: dict[str, Any]) -> bool:
    return isinstance(item.get("name"), str) and "properties" not in item


def _any_of(items: list[dict[str, Any]]) -> dict[str, Any]:
    """References start at the root, so every item's definitions move there."""
    options = []
    definitions: dict[str, Any] = {}
    for item in items:
        schema = _parameters(item) if _is_tool(item) else dict(item)
        if not isinstance(own := schema.pop("$defs", {}), dict):
            raise InputError("In --guidance_info, $defs must be a JSON object.")
        for name, definition in own.items():
            if definitions.setdefault(name, definition) != definition:
                raise InputError(f"--guidance_info defines '{name}' in two ways. Rename one.")
        if _is_tool(item):
            parts = {"name": {"const": item["name"]}, "parameters": schema}
            schema = {"type": "object", "properties": parts, "required": list(parts)}
        options.append(schema)
    whole = options[0] if len(options) == 1 else {"anyOf": options}
    return whole | ({"$defs": definitions} if definitions else {})


def _parameters(tool: dict[str, Any]) -> dict[str, Any]:
    """OGA's examples give a map of parameters, where OpenAI's give a schema."""
    given = tool.get("parameters") or {}
    if not isinstance(given, dict):
        raise InputError(f"The parameters of tool '{tool['name']}' must be a JSON object.")
    if isinstance(given.get("type"), str) or "properties" in given:
        return {"type": "object"} | given
    return {"properties": given, "required": list(given), "additionalProperties": False}


def _text_or(schema: JsonSchema) -> Grammar:
    """Under lark_grammar the model may answer in words, but JSON must fit the schema."""
    grammar = JsonGrammar.around(
        f"TEXT | {schema.grammar.start}", [schema.grammar], [r"TEXT: /[^{\s](.|\n)*/"]
    )
    return Grammar(grammar.lark())

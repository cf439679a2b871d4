"""OpenAI's chat format, to and from kvchat's values. Each fault is reported with its place."""

import base64
import json
from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from kvchat.constraints import JsonSchema
from kvchat.errors import InputError, reads_only_text, suggest
from kvchat.files import parse_json
from kvchat.images import Image
from kvchat.messages import Message, Role, ToolCall, ToolSpec

Json = dict[str, Any]
T = TypeVar("T")

SETTINGS = ("max_tokens", "temperature", "top_p", "seed", "stop")
"""Those that OpenAI's API has too, under the same names."""
SETTINGS_BEYOND_OPENAI = ("min_tokens", "top_k", "min_p", "repetition_penalty")

MAX_TOOLS = 1000
MAX_IMAGES = 100
"""In one conversation. A few bytes of PNG can take seconds to decode."""

_ROLES: dict[str, Role] = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
}
_MODES = ("auto", "none", "required")
_KINDS = {str: "text", dict: "an object", list: "a list", bool: "true or false", int: "a number"}
_KINDS |= {float: "a number", type(None): "missing"}


def messages_from_openai(entries: list[Json], *, images: bool = True) -> list[Message]:
    """Without `images`, any image is refused before it is decoded."""
    placed = list(_objects(entries, "messages"))
    lists = (entry["content"] for entry, _ in placed if isinstance(entry.get("content"), list))
    parts = (part for content in lists for part in content if isinstance(part, dict))
    count = sum(part.get("type") == "image_url" for part in parts)
    if count and not images:
        raise reads_only_text()
    if count > MAX_IMAGES:
        raise InputError(f"The messages hold more than the limit of {MAX_IMAGES} images.")
    return [_message(entry, place) for entry, place in placed]


def messages_to_openai(messages: Iterable[Message]) -> list[Json]:
    """A message's hint becomes part of its text, which is how the model reads it."""
    return [_entry(message) for message in messages]


def tools_from_openai(entries: list[Json]) -> list[ToolSpec]:
    """Takes both the wrapped form and a bare function. ToolSpec.as_openai is the way back."""
    if len(_typed(entries, list, "tools")) > MAX_TOOLS:
        raise InputError(f"There are {len(entries):,} tools, more than the limit of {MAX_TOOLS:,}.")
    return [_tool(entry, place) for entry, place in _objects(entries, "tools")]


def calls_from_openai(entries: list[Json], place: str = "tool_calls") -> tuple[ToolCall, ...]:
    return tuple(_call(entry, where) for entry, where in _objects(entries, place))


def calls_to_openai(calls: Iterable[ToolCall]) -> list[Json]:
    return [
        {
            "id": call.id,
            "type": "function",
            "function": {
                "name": call.name,
                "arguments": json.dumps(call.arguments, ensure_ascii=False),
            },
        }
        for call in calls
    ]


def tool_choice_from_openai(choice: Any) -> str:
    if choice is None or isinstance(choice, str):
        return choice or "auto"
    function, place = _function(_typed(choice, dict, "tool_choice"), "tool_choice")
    return field_of(function, "name", str, place)


def tool_choice_to_openai(choice: str) -> str | Json:
    return choice if choice in _MODES else {"type": "function", "function": {"name": choice}}


def output_from_openai(response_format: Any) -> JsonSchema | None:
    place = "response_format"
    if response_format is None:
        return None
    kind = field_of(_typed(response_format, dict, place), "type", str, place)
    if kind == "text":
        return None
    if kind == "json_object":
        return JsonSchema(field_of(response_format, "schema", dict, place, {"type": "object"}))
    if kind == "json_schema":
        named = field_of(response_format, "json_schema", dict, place)
        return JsonSchema(field_of(named, "schema", dict, f"{place}.json_schema"))
    advice = suggest(kind, ("text", "json_object", "json_schema"))
    raise InputError(f"{place}.type can't be {kind!r}. {advice}")


def output_to_openai(output: JsonSchema) -> Json:
    schema = {} if output.schema is True else output.schema
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


def reasoning_of(entry: Json, place: str) -> str:
    """Servers are split between two names for it."""
    name = "reasoning_content" if entry.get("reasoning_content") else "reasoning"
    return field_of(entry, name, str, place, "")


def field_of(entry: Json, name: str, kind: type[T], place: str = "", default: T | None = None) -> T:
    """A field of the given type. Null counts as left out, which only a default allows."""
    value = entry.get(name)
    return _typed(default if value is None else value, kind, f"{place}.{name}".lstrip("."))


def check_key(key: str) -> None:
    """Refuse what can't travel as a bearer token, without repeating it."""
    if not (key.isascii() and key.isprintable() and " " not in key):
        raise InputError("An API key is made of ASCII characters, with no spaces.")


def _message(entry: Json, place: str) -> Message:
    name = field_of(entry, "role", str, place)
    if (role := _ROLES.get(name.lower())) is None:
        raise InputError(f"{place}.role can't be {name!r}. {suggest(name, _ROLES)}")
    content = entry.get("content")
    if content is None and role == "assistant":
        content = field_of(entry, "refusal", str, place, "")
    text, images = _content(content, f"{place}.content")
    calls = calls_from_openai(entry.get("tool_calls") or [], f"{place}.tool_calls")
    if older := field_of(entry, "function_call", dict, place, {}):
        calls += (_call(older, f"{place}.function_call"),)
    if calls and role != "assistant":
        raise InputError(f"{place} has tool calls, but only the assistant makes them.")
    call_id = field_of(entry, "tool_call_id", str, place, "")
    return Message(role, text, reasoning_of(entry, place), calls, call_id, images)


def _content(content: Any, place: str) -> tuple[str, tuple[Image, ...]]:
    if not isinstance(content, list):
        return _typed(content, str, place), ()
    texts, images = [], []
    for part, where in _objects(content, place):
        kind = field_of(part, "type", str, where)
        if kind in ("text", "refusal"):
            texts.append(field_of(part, kind, str, where))
        elif kind == "image_url":
            images.append(_image(part.get(kind), f"{where}.{kind}"))
        else:
            raise InputError(f"{where} is of type {kind!r}. Only text and image_url can be read.")
    return "\n".join(texts), tuple(images)


def _image(source: Any, place: str) -> Image:
    url = (
        source
        if isinstance(source, str)
        else field_of(_typed(source, dict, place), "url", str, place)
    )
    header, _, payload = url.partition(",")
    if not (header.lower().startswith("data:") and header.lower().endswith(";base64")):
        raise InputError(
            f"{place} must be a data URL, such as data:image/png;base64,... "
            "No address is ever fetched, and no path read."
        )
    try:
        data = base64.b64decode("".join(payload.split()), validate=True)
    except ValueError:
        raise InputError(f"{place} is not valid base64.") from None
    return Image.open(data, name=place)


def _call(entry: Json, place: str) -> ToolCall:
    function, where = _function(entry, place)
    arguments = function.get("arguments") or {}
    if isinstance(arguments, str):
        arguments = parse_json(arguments, f"{where}.arguments")
    return ToolCall(
        field_of(function, "name", str, where),
        _typed(arguments, dict, f"{where}.arguments"),
        field_of(entry, "id", str, place, ""),
    )


def _tool(entry: Json, place: str) -> ToolSpec:
    function, place = _function(entry, place)
    if not (name := field_of(function, "name", str, place)):
        raise InputError(f"{place}.name is empty.")
    parameters = field_of(function, "parameters", dict, place, {}) or ToolSpec(name).parameters
    try:
        JsonSchema(parameters)
    except InputError as error:
        raise InputError(f"{place}.parameters: {error}") from None
    return ToolSpec(name, field_of(function, "description", str, place, ""), parameters)


def _function(entry: Json, place: str) -> tuple[Json, str]:
    """The function that a tool, a call or a choice wraps, and its place."""
    if (kind := field_of(entry, "type", str, place, "function")) != "function":
        raise InputError(f"{place} is of type {kind!r}. Only 'function' is supported.")
    if "function" not in entry:
        return entry, place
    return field_of(entry, "function", dict, place), f"{place}.function"


def _entry(message: Message) -> Json:
    entry: Json = {"role": message.role, "content": message.text}
    if message.images:
        pictures = [_image_part(image) for image in message.images]
        entry["content"] = [*pictures, {"type": "text", "text": message.text}]
    if message.reasoning:
        entry["reasoning_content"] = message.reasoning
    if message.tool_calls:
        entry["tool_calls"] = calls_to_openai(message.tool_calls)
    if message.role == "tool":
        entry["tool_call_id"] = message.call_id
    return entry


def _image_part(image: Image) -> Json:
    url = f"data:image/png;base64,{base64.b64encode(image.png).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def _objects(items: Any, place: str) -> Iterator[tuple[Json, str]]:
    for index, item in enumerate(_typed(items, list, place)):
        where = f"{place}[{index}]"
        yield _typed(item, dict, where), where


def _typed(value: Any, kind: type[T], place: str) -> T:
    if not isinstance(value, kind):
        found = _KINDS.get(type(value), type(value).__name__)
        raise InputError(f"{place} must be {_KINDS[kind]}, but is {found}.")
    return value

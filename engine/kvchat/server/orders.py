"""Reads the body of a chat completion. A parameter is honoured, harmless or refused."""

import json
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any

from kvchat import openai_format
from kvchat.backend import ModelInfo
from kvchat.constraints import Constraint
from kvchat.errors import InputError, suggest
from kvchat.files import parse_json
from kvchat.messages import Message
from kvchat.openai_format import Json, field_of
from kvchat.remote import extension
from kvchat.request import Request
from kvchat.server.faults import RefusalError
from kvchat.server.policy import Policy
from kvchat.settings import Settings

_SETTINGS = openai_format.SETTINGS + openai_format.SETTINGS_BEYOND_OPENAI
_HONOURED = (
    *_SETTINGS,
    "model",
    "messages",
    "stream",
    "stream_options",
    "max_completion_tokens",
    "tools",
    "tool_choice",
    "parallel_tool_calls",
    "response_format",
    "prompt_cache_key",
    "reasoning_effort",
    "chat_template_kwargs",
    extension.NAME,
)
_HARMLESS = ("user", "metadata", "safety_identifier", "prediction")
_ONLY_VALUE: dict[str, Any] = {
    "n": 1,
    "frequency_penalty": 0,
    "presence_penalty": 0,
    "logprobs": False,
    "top_logprobs": 0,
    "logit_bias": {},
    "store": False,
    "modalities": ["text"],
    "service_tier": "auto",
}
_THINKING = {"none": False, "minimal": 64, "low": 256, "medium": 1024, "high": True, "xhigh": True}


@dataclass(frozen=True)
class Order:
    """A request, and how its client wants the answer."""

    request: Request
    stream: bool
    with_usage: bool
    with_extras: bool
    one_call: bool


def read_order(data: bytes, api_key: str, policy: Policy, model: ModelInfo) -> Order:
    body = _parameters(data)
    check_model(field_of(body, "model", str, default=""), policy, model)
    extras = extension.Extras.read(body.get(extension.NAME, {}))
    settings = _settings(body, extras, policy, model)
    messages = openai_format.messages_from_openai(
        body.get("messages", []), images=model.reads_images is not False
    )
    output = _output(body, extras)
    request = Request(
        messages=_hinted(messages, output.hint() if output and settings.hint else ""),
        settings=settings,
        output=output,
        tools=tuple(openai_format.tools_from_openai(body.get("tools", []))),
        tool_choice=openai_format.tool_choice_from_openai(body.get("tool_choice")),
        raw=extras.raw,
        today=extras.today,
        chat_id=extras.chat_id,
        scope=_scope(api_key, field_of(body, "prompt_cache_key", str, default="")),
        faults=extras.faults,
    )
    options = field_of(body, "stream_options", dict, default={})
    return Order(
        request,
        stream=field_of(body, "stream", bool, default=False),
        with_usage=field_of(options, "include_usage", bool, "stream_options", False),
        with_extras=extension.NAME in body,
        one_call=not field_of(body, "parallel_tool_calls", bool, default=True),
    )


def check_model(name: str, policy: Policy, model: ModelInfo) -> None:
    names = ("", "default", model.name, model.name.rpartition("/")[2], *policy.aliases)
    if name.lower() not in map(str.lower, names):
        message = (
            f"This server has '{model.name}', not '{name[:200]}'. "
            "Ask for that or for 'default', or start it with --alias."
        )
        raise RefusalError(404, "model_not_found", message, "model")


def _scope(api_key: str, cache_key: str) -> str:
    """Never the empty one, which private chats have."""
    return sha256(json.dumps([api_key, cache_key]).encode()).hexdigest()


def _parameters(data: bytes) -> Json:
    try:
        body = parse_json(data.decode("utf-8-sig"), "The body")
    except UnicodeDecodeError:
        raise InputError("The body is not UTF-8.") from None
    if not isinstance(body, dict):
        raise InputError("The body must be a JSON object.")
    body = {name: value for name, value in body.items() if value is not None}
    for name, value in body.items():
        if name in _HONOURED or name in _HARMLESS or value == _ONLY_VALUE.get(name):
            continue
        if name in _ONLY_VALUE:
            message = f"This server can't honour '{name}', other than as {_ONLY_VALUE[name]}."
        else:
            message = f"This server can't honour '{name[:100]}'. {suggest(name[:100], _HONOURED)}"
        raise RefusalError(400, "unsupported_parameter", message, name[:100])
    return body


def _settings(body: Json, extras: extension.Extras, policy: Policy, model: ModelInfo) -> Settings:
    window = policy.settings.window or model.window
    # An OpenAI client can't see that turns were dropped, so by default none are.
    changes: Json = {"overflow": "error"} | policy.settings.given()
    changes |= {name: body[name] for name in _SETTINGS if name in body}
    if "max_completion_tokens" in body:
        changes["max_tokens"] = body["max_completion_tokens"]
    settings = Settings().updated(**changes | _thinking(body) | extras.settings)
    if window and (settings.window or 0) > window:  # The window is what bounds the live KV.
        raise InputError(
            f"This server's window is {window:,} tokens, not {settings.window:,}. "
            "Start it with --set window=N for more."
        )
    return settings if settings.window else settings.updated(window=window)


def _thinking(body: Json) -> Json:
    place = "chat_template_kwargs"
    variables = field_of(body, place, dict, default={})
    if variables.keys() - {"enable_thinking"}:
        raise InputError(f"{place} may hold only enable_thinking.")
    if variables:
        return {"thinking": field_of(variables, "enable_thinking", bool, place)}
    if not (effort := field_of(body, "reasoning_effort", str, default="")):
        return {}
    if effort not in _THINKING:
        raise InputError(f"reasoning_effort can't be {effort!r}. {suggest(effort, _THINKING)}")
    return {"thinking": _THINKING[effort]}


def _output(body: Json, extras: extension.Extras) -> Constraint | None:
    schema = openai_format.output_from_openai(body.get("response_format"))
    outputs = [*filter(None, [schema]), *extras.outputs()]
    if len(outputs) > 1:
        raise InputError("Give only one of response_format, regex, choice and grammar.")
    return outputs[0] if outputs else None


def _hinted(messages: list[Message], hint: str) -> tuple[Message, ...]:
    """The hint goes on the last question, where Chat puts it."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    if hint and questions:
        messages[questions[-1]] = replace(messages[questions[-1]], hint=hint)
    return tuple(messages)

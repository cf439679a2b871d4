"""Reads the body of a chat completion. A parameter is honoured, harmless or refused."""

import json
from dataclasses import dataclass, replace
from hashlib import sha256
from typing import Any, Literal

from kvchat.constraints import Constraint
from kvchat.core.backend import ModelInfo
from kvchat.core.errors import InputError, suggest
from kvchat.core.files import parse_json
from kvchat.core.messages import Message
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.core.validation import Lenient, Strict
from kvchat.protocol import extension
from kvchat.protocol.openai import SETTINGS, SETTINGS_BEYOND_OPENAI, ChatBody, Json, settings_in
from kvchat.server.errors import RefusalError
from kvchat.server.policy import Policy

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


class _StreamOptions(Lenient):
    include_usage: bool = False


class _TemplateVariables(Strict):
    enable_thinking: bool | None = None


class _Body(ChatBody):
    model: str = ""
    stream: bool = False
    stream_options: _StreamOptions = _StreamOptions()
    parallel_tool_calls: bool = True
    prompt_cache_key: str = ""
    reasoning_effort: Literal["", "none", "minimal", "low", "medium", "high", "xhigh"] = ""
    chat_template_kwargs: _TemplateVariables = _TemplateVariables()

    def thinking(self) -> Json:
        if (enabled := self.chat_template_kwargs.enable_thinking) is not None:
            return {"thinking": enabled}
        return {"thinking": _THINKING[self.reasoning_effort]} if self.reasoning_effort else {}


_SETTINGS = SETTINGS + SETTINGS_BEYOND_OPENAI
_HONOURED = (*_SETTINGS, "max_completion_tokens", *_Body.model_fields, extension.NAME)


@dataclass(frozen=True)
class CompletionRequest:
    """A request, and how its client wants the answer."""

    request: Request
    stream: bool
    with_usage: bool
    with_extras: bool
    one_call: bool


def read_request(data: bytes, api_key: str, policy: Policy, model: ModelInfo) -> CompletionRequest:
    parameters = _parameters(data)
    body = _Body.read(parameters)
    check_model(body.model, policy, model)
    extras = extension.Extras.read(parameters.get(extension.NAME, {}), extension.NAME)
    asked = settings_in(parameters, _SETTINGS) | body.thinking() | extras.settings
    settings = _settings(asked, policy, model)
    messages = body.conversation(images=model.reads_images is not False)
    output = _output(body, extras)
    request = Request(
        messages=_hinted(messages, output.hint() if output and settings.hint else ""),
        settings=settings,
        output=output,
        tools=tuple(body.tool_specs()),
        tool_choice=body.chosen_tool(),
        raw=extras.raw,
        today=extras.today,
        chat_id=extras.chat_id,
        scope=_scope(api_key, body.prompt_cache_key),
        faults=extras.faults,
    )
    return CompletionRequest(
        request,
        stream=body.stream,
        with_usage=body.stream_options.include_usage,
        with_extras=extension.NAME in parameters,
        one_call=not body.parallel_tool_calls,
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


def _settings(asked: Json, policy: Policy, model: ModelInfo) -> Settings:
    window = policy.settings.window or model.window
    # An OpenAI client can't see that turns were dropped, so by default none are.
    settings = Settings.merged({"overflow": "error"}, policy.settings.given(), asked)
    if window and (settings.window or 0) > window:  # The window is what bounds the live KV.
        raise InputError(
            f"This server's window is {window:,} tokens, not {settings.window:,}. "
            "Start it with --set window=N for more."
        )
    return settings if settings.window else settings.updated(window=window)


def _output(body: _Body, extras: extension.Extras) -> Constraint | None:
    outputs = [spec.constraint() for spec in extras.outputs()]
    if schema := body.output():
        outputs.append(schema)
    if len(outputs) > 1:
        raise InputError("Give only one of response_format, regex, choice and grammar.")
    return outputs[0] if outputs else None


def _hinted(messages: list[Message], hint: str) -> tuple[Message, ...]:
    """The hint goes on the last question, where Chat puts it."""
    questions = [index for index, message in enumerate(messages) if message.role == "user"]
    if hint and questions:
        messages[questions[-1]] = replace(messages[questions[-1]], hint=hint)
    return tuple(messages)

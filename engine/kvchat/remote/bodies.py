"""A request in the words of one kind of server. What it has no words for is refused."""

import re
from typing import Any

from kvchat.constraints import Choice, Constraint, JsonSchema, Regex
from kvchat.constraints.text import literal
from kvchat.core.errors import InputError, OutputError
from kvchat.core.request import Request
from kvchat.core.settings import Settings
from kvchat.protocol import extension
from kvchat.protocol.openai import (
    SETTINGS,
    SETTINGS_BEYOND_OPENAI,
    Json,
)
from kvchat.protocol.to_openai import messages_to_openai, output_to_openai, tool_choice_to_openai

_SAME_NAMES = {name: name for name in SETTINGS_BEYOND_OPENAI}
_LLAMA_NAMES = {"top_k": "top_k", "repetition_penalty": "repeat_penalty"}
_FURTHER = {
    "llamacpp": _LLAMA_NAMES | {"min_p": "min_p", "cache": "cache_prompt"},
    "lemonade": _LLAMA_NAMES,
    "vllm": _SAME_NAMES,
    "sglang": _SAME_NAMES,
}
"""By the `owned_by` of a server's models: its names for settings beyond the standard ones."""

_SCOPE_FIELDS = {extension.NAME: "prompt_cache_key", "vllm": "cache_salt", "sglang": "cache_salt"}
"""The servers that can keep one request's cache from another's, and what they call that."""

_NOT_SENT = ("exact", "draft", "chunk_size", "guide_calls", "window", "hint", "max_rounds")
"""Settings that say only how the work is done, or that are seen to on this side."""

_NEUTRAL: dict[str, tuple[Any, ...]] = {
    "top_k": (0,),
    "min_p": (0,),
    "repetition_penalty": (1,),
    "min_tokens": (0,),
    "overflow": ("drop", "error"),
    "cache": (True,),
    "verify": (False,),
    "close": (False,),
}
"""Values that ask nothing of a server."""


def body_for(request: Request, server: str) -> tuple[str, Json]:
    """The path to post to, and the body."""
    body = _tools(request, server)
    if request.scope and server in _SCOPE_FIELDS:
        body[_SCOPE_FIELDS[server]] = request.scope
    if isinstance(request.output, JsonSchema):
        body["response_format"] = output_to_openai(request.output)
    elif request.output and server != extension.NAME:
        body |= _text_output(request.output, server)
    if server == extension.NAME:
        body[extension.NAME] = extension.Extras.of(request).model_dump(mode="json")
    else:
        body |= _settings(request.settings, server)
        if attempts := len(request.faults):  # Other servers can only draw the whole value anew.
            body |= {"seed": (request.settings.seed or 0) + attempts, "temperature": 0.8}
        if request.raw is not None:
            return "/completions", body | {"prompt": request.raw}
    return "/chat/completions", body | {"messages": messages_to_openai(request.messages)}


def _tools(request: Request, server: str) -> Json:
    tools, choice = request.tools, request.tool_choice
    if not tools:
        return {}
    if server == "llamacpp" and request.must_call:
        tools, choice = request.callable_tools, "required"  # It takes a tool's name for "auto".
    specs = [tool.as_openai() for tool in tools]
    return {"tools": specs, "tool_choice": tool_choice_to_openai(choice)}


def _settings(settings: Settings, server: str) -> Json:
    names = {name: name for name in SETTINGS} | _FURTHER.get(server, {})
    given = {name: value for name, value in settings.given().items() if value not in (None, ())}
    body = {names[name]: given.pop(name) for name in names if name in given}
    if server == "sglang" and body.get("top_k") == 0:
        body["top_k"] = -1
    if server in ("llamacpp", "vllm", "sglang") and isinstance(settings.thinking, bool):
        body["chat_template_kwargs"] = {"enable_thinking": given.pop("thinking")}
    if server == "llamacpp" and settings.max_tokens and settings.min_tokens >= settings.max_tokens:
        body["ignore_eos"] = bool(given.pop("min_tokens"))
    for name, value in given.items():
        if name not in _NOT_SENT and value not in _NEUTRAL.get(name, ()):
            raise InputError(f"This endpoint has no way to honour {name}={value}. Leave it unset.")
    return body


def _text_output(output: Constraint, server: str) -> Json:
    match server, output:
        case "llamacpp", Choice(options):
            return {"grammar": f"root ::= {' | '.join(map(literal, options))}"}
        case "vllm", Choice(options):
            return {"structured_outputs": {"choice": options}}
        case "vllm", Regex(pattern):
            return {"structured_outputs": {"regex": pattern}}
        case "sglang", Choice(options):
            return {"regex": "|".join(map(re.escape, options))}
        case "sglang", Regex(pattern):
            return {"regex": pattern}
    kind = type(output).__name__.lower()
    raise OutputError(f"This endpoint can't hold a reply to a {kind}. Give a JSON Schema instead.")

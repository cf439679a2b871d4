"""Reads OpenAI's chat format into kvchat's values. Each fault is reported with its place."""

import base64
from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, Field, field_validator, model_validator
from pydantic_core import PydanticUseDefault

from kvchat.constraints import JsonSchema
from kvchat.core.errors import InputError, reads_only_text, suggest
from kvchat.core.files import parse_json
from kvchat.core.images import Image
from kvchat.core.messages import Message, Role, ToolCall, ToolSpec
from kvchat.core.validation import Lenient, at

Json = dict[str, Any]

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


def _read_arguments(arguments: Any) -> Any:
    arguments = arguments or {}  # Clients write an empty object as "" or [] too.
    try:
        return parse_json(arguments, "The text") if isinstance(arguments, str) else arguments
    except InputError as error:
        raise ValueError(str(error)) from None


class _Function(Lenient):
    name: str = Field(min_length=1)
    description: str = ""
    parameters: Json = Field(default={})
    arguments: Annotated[Json, BeforeValidator(_read_arguments)] = Field(default={})


class FunctionEntry(Lenient):
    """A tool, a call or a choice of tool. Its function may be wrapped, or stand bare."""

    type: Literal["function"] = "function"
    id: str = ""
    function: _Function

    @model_validator(mode="before")
    @classmethod
    def _wrap(cls, entry: Any) -> Any:
        return {"function": entry} | entry if isinstance(entry, dict) else entry

    def call(self) -> ToolCall:
        return ToolCall(self.function.name, self.function.arguments, self.id)

    def tool(self) -> ToolSpec:
        name, description = self.function.name, self.function.description
        parameters = self.function.parameters or ToolSpec(name).parameters
        JsonSchema(parameters)
        return ToolSpec(name, description, parameters)


class _ImageUrl(Lenient):
    url: str


class _Part(Lenient):
    type: Literal["text", "refusal", "image_url"]
    text: str = ""
    refusal: str = ""
    image_url: _ImageUrl | str = ""

    @model_validator(mode="after")
    def _has_what_its_type_names(self) -> Self:
        if self.type not in self.model_fields_set:
            raise ValueError(f"The key '{self.type}' is missing.")
        return self

    def image(self, place: str) -> Image:
        url = self.image_url if isinstance(self.image_url, str) else self.image_url.url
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


class Delta(Lenient):
    """A piece of a streamed message. Servers are split between two names for the reasoning."""

    content: str = ""
    reasoning_content: str = ""
    reasoning: str = ""


class _Message(Lenient):
    role: Role
    content: str | Annotated[list[_Part], Field(fail_fast=True)] = ""
    refusal: str = ""
    reasoning_content: str = ""
    reasoning: str = ""
    tool_calls: list[FunctionEntry] = Field(default=[], fail_fast=True)
    function_call: FunctionEntry | None = None
    tool_call_id: str = ""

    @field_validator("role", mode="before")
    @classmethod
    def _read_role(cls, name: Any) -> Role:
        name = f"{name!s:.60}"
        if name.lower() not in _ROLES:
            raise ValueError(f"There is no role {name!r}. {suggest(name, _ROLES)}")
        return _ROLES[name.lower()]

    @field_validator("tool_calls", "function_call", mode="before")
    @classmethod
    def _leave_out_if_empty(cls, value: Any) -> Any:
        if not value:
            raise PydanticUseDefault
        return value

    @model_validator(mode="after")
    def _suits_its_role(self) -> Self:
        if self.role != "assistant" and (self.tool_calls or self.function_call):
            raise ValueError("It has tool calls, but only the assistant makes them.")
        if self.role != "assistant" and "content" not in self.model_fields_set:
            raise ValueError("The key 'content' is missing.")
        return self

    @property
    def parts(self) -> list[_Part]:
        if isinstance(self.content, list):
            return self.content
        return [_Part(type="text", text=self.content or self.refusal)]

    def message(self, place: str) -> Message:
        texts, images = [], []
        for index, part in enumerate(self.parts):
            if part.type == "image_url":
                images.append(part.image(f"{place}.content[{index}].image_url"))
            else:
                texts.append(part.text or part.refusal)
        calls = tuple(entry.call() for entry in (*self.tool_calls, self.function_call) if entry)
        reasoning = self.reasoning_content or self.reasoning
        text = "\n".join(texts)
        return Message(self.role, text, reasoning, calls, self.tool_call_id, tuple(images))


class _NamedSchema(Lenient):
    json_schema: Json = Field(alias="schema")


class _ResponseFormat(Lenient):
    type: Literal["text", "json_object", "json_schema"]
    object_schema: Json = Field(default={"type": "object"}, alias="schema")
    json_schema: _NamedSchema | None = None


class ChatBody(Lenient):
    """What a request's body and a line of a fine-tuning file have in common."""

    messages: list[_Message] = Field(default=[], fail_fast=True)
    tools: list[FunctionEntry] = Field(default=[], fail_fast=True)
    tool_choice: str | FunctionEntry = "auto"
    response_format: _ResponseFormat = _ResponseFormat(type="text")

    @field_validator("tools", mode="before")
    @classmethod
    def _limit_tools(cls, tools: Any) -> Any:
        if isinstance(tools, list) and len(tools) > MAX_TOOLS:
            raise ValueError(
                f"There are {len(tools):,} tools, more than the limit of {MAX_TOOLS:,}."
            )
        return tools

    def conversation(self, *, images: bool = True) -> list[Message]:
        """Without `images`, any image is refused before it is decoded."""
        count = sum(part.type == "image_url" for entry in self.messages for part in entry.parts)
        if count and not images:
            raise reads_only_text()
        if count > MAX_IMAGES:
            raise InputError(f"The messages hold more than the limit of {MAX_IMAGES} images.")
        return [entry.message(f"messages[{index}]") for index, entry in enumerate(self.messages)]

    def tool_specs(self) -> list[ToolSpec]:
        specs = []
        for index, entry in enumerate(self.tools):
            with at(f"tools[{index}].parameters"):
                specs.append(entry.tool())
        return specs

    def chosen_tool(self) -> str:
        if isinstance(self.tool_choice, FunctionEntry):
            return self.tool_choice.function.name
        return self.tool_choice or "auto"

    def output(self) -> JsonSchema | None:
        wanted = self.response_format
        if wanted.type == "text":
            return None
        if wanted.type == "json_object":
            return JsonSchema(wanted.object_schema)
        if wanted.json_schema is None:
            raise InputError("response_format: The key 'json_schema' is missing.")
        return JsonSchema(wanted.json_schema.json_schema)


def settings_in(body: Json, names: tuple[str, ...] = SETTINGS) -> Json:
    """The settings among a body's parameters, under kvchat's names."""
    pairs = [*((name, name) for name in names), ("max_completion_tokens", "max_tokens")]
    return {ours: body[theirs] for theirs, ours in pairs if body.get(theirs) is not None}


def check_key(key: str) -> None:
    """Refuse what can't travel as a bearer token, without repeating it."""
    if not (key.isascii() and key.isprintable() and " " not in key):
        raise InputError("An API key is made of ASCII characters, with no spaces.")

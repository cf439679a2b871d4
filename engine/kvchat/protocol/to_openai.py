"""Writes kvchat's values in OpenAI's chat format."""

import base64
import json
from collections.abc import Iterable

from kvchat.constraints import JsonSchema
from kvchat.core.images import Image
from kvchat.core.messages import Message, ToolCall
from kvchat.protocol.openai import Json


def messages_to_openai(messages: Iterable[Message]) -> list[Json]:
    """A message's hint becomes part of its text, which is how the model reads it."""
    return [_entry(message) for message in messages]


def calls_to_openai(calls: Iterable[ToolCall]) -> list[Json]:
    entries = []
    for call in calls:
        function = {"name": call.name, "arguments": json.dumps(call.arguments, ensure_ascii=False)}
        entries.append({"id": call.id, "type": "function", "function": function})
    return entries


def tool_choice_to_openai(choice: str) -> str | Json:
    if choice in ("auto", "none", "required"):
        return choice
    return {"type": "function", "function": {"name": choice}}


def output_to_openai(output: JsonSchema) -> Json:
    schema = {} if output.schema is True else output.schema
    return {"type": "json_schema", "json_schema": {"name": "output", "schema": schema}}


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

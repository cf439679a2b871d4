"""A conversation as a file: Markdown to read, or a scenario that `kvchat run` replays."""

import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any
from urllib.parse import quote

from kvchat.chat.conversation import Conversation
from kvchat.chat.turn import Turn
from kvchat.core.errors import InputError
from kvchat.core.images import Image
from kvchat.core.messages import ToolSpec

Json = dict[str, Any]


def export(conversation: Conversation, path: Path, tools: Sequence[ToolSpec] = ()) -> None:
    """The suffix chooses the form. Images go in a folder beside it. No file is overwritten."""
    if not conversation.turns:
        raise InputError("There is nothing to export yet.")
    if path.suffix.lower() == ".md":
        text = "\n\n".join(_markdown(conversation, path))
    elif path.suffix.lower() == ".json":
        text = json.dumps(_scenario(conversation, path, tools), indent=2, ensure_ascii=False)
    else:
        raise InputError(f"End the name in .md for Markdown or .json for a scenario: {path}")
    if path.exists():
        raise InputError(f"{path} exists already. Choose another name.")
    try:
        for image in (image for turn in conversation.turns for image in turn.question.images):
            picture = path.parent / _beside(path, image)
            picture.parent.mkdir(exist_ok=True)
            picture.write_bytes(image.png)
        path.write_text(text + "\n", encoding="utf-8", errors="replace")
    except OSError as error:
        if path.is_file():
            path.unlink()
        raise InputError(f"Can't write {path}: {error.strerror}.") from None


def _beside(path: Path, image: Image) -> str:
    return f"{path.stem}-images/{quote(image.digest[:16], safe='')}.png"


def _markdown(conversation: Conversation, path: Path) -> Iterator[str]:
    yield f"# {conversation.title}"
    yield ", ".join(filter(None, [conversation.setup.model, conversation.today.isoformat()]))
    if conversation.setup.system:
        yield from ("## System", conversation.setup.system)
    for turn in conversation.turns:
        yield from ("## You", turn.question.content)
        yield from (f"![]({quote(_beside(path, image))})" for image in turn.question.images)
        yield "## Assistant"
        for message in turn.messages[1:]:
            if message.reasoning:
                yield re.sub(r"(?m)^", "> ", message.reasoning.strip())
            if message.content:
                verbatim = message.role == "tool" or turn.output
                yield _fenced(message.content) if verbatim else message.content
            for call in message.tool_calls:
                yield _fenced(f"{call.name}({json.dumps(call.arguments, ensure_ascii=False)})")


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text}\n{fence}"


def _scenario(conversation: Conversation, path: Path, tools: Sequence[ToolSpec]) -> Json:
    turns = [_turn(turn, path) for turn in conversation.turns]
    calls = (call for turn in turns for one in turn.get("rounds", ()) for call in one["tool_calls"])
    results = {call["name"]: call["result"] for call in calls}
    scripted = [
        tool.as_openai()["function"] | {"returns": results.get(tool.name, "")} for tool in tools
    ]
    setup = conversation.setup
    about = {"name": conversation.title, "model": setup.model, "system": setup.system}
    return _given({"version": 1, **about, "tools": scripted, "turns": turns})


def _turn(turn: Turn, path: Path) -> Json:
    """The question is asked again. Tool rounds, and a reply that was stopped, are given."""
    images = [_beside(path, image) for image in turn.question.images]
    rounds = [
        {
            "text": message.content,
            "reasoning": message.reasoning,
            "tool_calls": [
                vars(call) | {"result": turn.result_of(position, index) or ""}
                for index, call in enumerate(message.tool_calls)
            ],
        }
        for position, message in enumerate(turn.messages)
        if message.tool_calls
    ]
    entry = _given({"images": images, "rounds": rounds})
    if turn.stopped:
        last = turn.messages[-1]
        said = {"reasoning": last.reasoning, "assistant": last.content}
        return {"user": turn.question.text} | entry | said
    output = turn.output and {turn.output.kind: turn.output.source}
    asked = _given({"output": output, "settings": turn.settings})
    return {"user": turn.question.content} | entry | asked


def _given(entry: Json) -> Json:
    return {key: value for key, value in entry.items() if value}

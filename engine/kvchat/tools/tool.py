"""Tools that a chat can run, and the bounds that every call is held to."""

import asyncio
import inspect
import json
import re
import threading
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, wait
from dataclasses import dataclass
from threading import Thread
from time import monotonic
from typing import Any, Self, cast

from pydantic import PydanticUserError, TypeAdapter
from pydantic_core import to_jsonable_python

from kvchat.constraints import JsonSchema
from kvchat.constraints.type_schema import TypeSchema
from kvchat.core.errors import InputError
from kvchat.core.messages import ToolSpec, clipped

MAX_RESULT_CHARACTERS = 20_000
_POLL_SECONDS = 0.05
_UNKNOWN = "It had begun, so whether it took effect is unknown."


@dataclass(frozen=True)
class Tool:
    spec: ToolSpec
    run: Callable[[dict[str, Any]], Any]
    """Takes the arguments. What it returns reaches the model as text or JSON."""
    needs_approval: bool = False
    timeout: float | None = 60.0
    """None runs it in the caller's own thread, as a sqlite3 connection needs, with no limit."""

    def __post_init__(self) -> None:
        try:
            JsonSchema(self.spec.parameters)
        except InputError as error:
            raise InputError(f"Tool '{self.spec.name}': {error}") from None

    @classmethod
    def of(
        cls,
        function: Callable[..., Any],
        *,
        needs_approval: bool = False,
        timeout: float | None = 60.0,
    ) -> Self:
        """A function as a tool: its signature is the schema, and its docstring the description."""
        if not callable(function):
            raise InputError(f"A tool is a function itself, or a Tool, not {function!r:.60}.")
        if not (name := getattr(function, "__name__", "")):
            raise InputError(f"A {type(function).__name__} has no name. Wrap it in a function.")
        try:
            adapter: TypeAdapter[Any] = TypeAdapter(cast(Any, function))
            parameters = adapter.json_schema(schema_generator=_Untitled)
        except PydanticUserError as error:
            raise InputError(f"{name} can't be a tool: {error.message.splitlines()[0]}") from None
        if "properties" not in parameters:
            raise InputError(f"{name} can't be a tool: it must take its arguments by name.")
        description, notes = _read_docstring(function)
        for key in notes.keys() & parameters["properties"].keys():
            parameters["properties"][key].setdefault("description", notes[key])
        parameters = {"type": "object"} | parameters
        spec = ToolSpec(name, description, parameters)
        return cls(spec, adapter.validate_python, needs_approval, timeout)

    def call(self, arguments: dict[str, Any], cancel: threading.Event) -> str:
        """The result for the model. A failure is a result too, so that the model can react."""
        if cancel.is_set():
            return "Error: the call was cancelled before it began."
        if self.timeout is None:
            return self._work(arguments, cancel)
        outcome: Future[str] = Future()
        given_up = threading.Event()
        # A daemon, since Python can't stop a thread and a hung tool must not block the exit.
        Thread(
            target=lambda: outcome.set_result(self._work(arguments, given_up)), daemon=True
        ).start()
        deadline = monotonic() + self.timeout
        try:
            while not wait([outcome], timeout=_POLL_SECONDS).done:
                if cancel.is_set():
                    return f"Error: the call was cancelled. {_UNKNOWN}"
                if monotonic() > deadline:
                    late = f"the tool gave no answer within {self.timeout:g} seconds"
                    return f"Error: {late}. {_UNKNOWN}"
            return outcome.result()
        finally:
            given_up.set()

    def _work(self, arguments: dict[str, Any], given_up: threading.Event) -> str:
        try:
            value = self.run(JsonSchema(self.spec.parameters).check(arguments))
            if inspect.iscoroutine(value):
                value = asyncio.run(_until(given_up, value))
            if not isinstance(value, str):
                value = json.dumps(to_jsonable_python(value, fallback=str), ensure_ascii=False)
        except (Exception, SystemExit) as error:
            value = f"Error: {type(error).__name__}: {error}"
        return clipped(value, value[:MAX_RESULT_CHARACTERS])


async def _until(given_up: threading.Event, work: Coroutine[Any, Any, Any]) -> Any:
    """Unlike a function, a coroutine can be stopped. That is how an MCP server gets to know."""
    task = asyncio.ensure_future(work)
    while not task.done():
        await asyncio.wait([task], timeout=_POLL_SECONDS)
        if given_up.is_set() and task.cancel():
            return f"Error: the call was cancelled. {_UNKNOWN}"
    return task.result()


class _Untitled(TypeSchema):
    """Titles only repeat the names, and every token of a schema is prefilled."""

    def field_title_should_be_set(self, schema: Any) -> bool:
        return False


def _read_docstring(function: Callable[..., Any]) -> tuple[str, dict[str, str]]:
    """The description, and what a Google-style `Args:` section says of each parameter."""
    description, _, section = (inspect.getdoc(function) or "").partition("\nArgs:\n")
    entries = re.findall(r"^( +)(\w+)(?: \(.*\))?: *(.*(?:\n\1 +.*)*)", section, re.MULTILINE)
    return description.strip(), {name: " ".join(note.split()) for _, name, note in entries}

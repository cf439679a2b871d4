"""What a turn's result should be, and the words for where it isn't."""

import json
import re
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Self

import regex
from pydantic import (
    AfterValidator,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    create_model,
    model_validator,
)

from kvchat.core.events import CacheKind
from kvchat.core.validation import Strict
from kvchat.scenario.record import Ending, Record

_SHOWN_CHARACTERS = 300
_MATCH_SECONDS = 2


def _check_pattern(pattern: str) -> str:
    try:
        re.compile(pattern)
    except (re.error, RecursionError, OverflowError) as error:
        raise ValueError(f"This is not a regular expression: {error}.") from None
    return pattern


Label = str | int
Phrase = Annotated[str, Field(min_length=1)]
Phrases = Phrase | Annotated[list[Phrase], Field(min_length=1)]


class Range(Strict):
    """Both ends count as inside."""

    min: float | None = None
    max: float | None = None

    @model_validator(mode="after")
    def _can_hold_and_fail(self) -> Self:
        if self.min is None and self.max is None:
            raise ValueError("Give min, max or both.")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("min is above max.")
        return self

    def __contains__(self, figure: float) -> bool:
        return (self.min is None or figure >= self.min) and (self.max is None or figure <= self.max)

    def __str__(self) -> str:
        ends = {"at least": self.min, "at most": self.max}
        return " and ".join(f"{word} {end:.10g}" for word, end in ends.items() if end is not None)


class Containing(Strict):
    contains: Phrase

    def __contains__(self, text: str) -> bool:
        return self.contains in text

    def __str__(self) -> str:
        return f"text with {show(self.contains)}"


class ExpectedCall(Strict):
    name: str
    arguments: dict[str, Any] | None = Field(default=None, description="A subset of the arguments.")
    result: str | None = None


Figure = float | Range | None
Words = str | Containing | None


# Each number of a record can be expected, under its own name.
_NUMBERS: dict[str, Any] = {
    name: (Figure, None)
    for name, field in Record.model_fields.items()
    if field.annotation in (NonNegativeInt | None, NonNegativeFloat | None)
}


class Expect(create_model("Numbers", __base__=Strict, **_NUMBERS)):  # type: ignore[misc]
    """Every expectation that is given has to hold."""

    contains: Phrases | None = Field(default=None, description="The reply has each of these.")
    not_contains: Phrases | None = Field(default=None, description="The reply has none of these.")
    equals: str | None = Field(default=None, description="The reply, less any space around it.")
    matches: Annotated[str, AfterValidator(_check_pattern)] | None = Field(
        default=None, description="A Python regular expression that is found in the reply."
    )
    value: Any = Field(default=None, description="A subset of the parsed output.")
    tool_calls: list[str | ExpectedCall] | None = Field(
        default=None, description="Each call, in order."
    )
    same_as: Label | None = Field(
        default=None, description="An earlier turn that gave the same reply."
    )
    error: bool | Phrase | None = Field(
        default=None, description="The turn fails, with these words."
    )

    scenario: Words = None
    turn: Label | None = None
    chat: Words = None
    model: Words = None
    text: Words = None
    reasoning: Words = None
    finish: Ending | list[Ending] | None = None
    cache: CacheKind | list[CacheKind] | None = None
    cache_reason: Words = None
    exact: bool | None = None
    prompt_ids: list[int] | None = None
    completion_ids: list[int] | None = None

    @property
    def wants_error(self) -> bool:
        return bool(self.error) or "error" in _listed(self.finish)

    def failures(self, record: Record, earlier: Mapping[str, Record]) -> list[str]:
        """Each expectation that didn't hold, with what was seen."""
        if record.error and not self.wants_error:
            return []  # The error says it all: there is no reply to judge.
        return [
            *self._of_error(record),
            *self._of_text(record.text),
            *self._of_structure(record),
            *self._of_twin(record, earlier),
            *self._of_fields(record),
        ]

    def _of_error(self, record: Record) -> Iterator[str]:
        if self.error and not record.error:
            yield f"error: expected the turn to fail, but it replied {show(record.text)}"
        elif isinstance(self.error, str) and self.error not in (record.error or ""):
            yield _miss("error", f"one with {show(self.error)}", record.error)

    def _of_text(self, text: str) -> Iterator[str]:
        for phrase in _listed(self.contains):
            if phrase not in text:
                yield _miss("contains", show(phrase), text)
        for phrase in _listed(self.not_contains):
            if (found := text.find(phrase)) >= 0:
                start = max(found - _SHOWN_CHARACTERS // 2, 0)
                yield _miss("not_contains", f"no {show(phrase)}", text[start:])
        if self.equals is not None and text.strip() != self.equals.strip():
            yield _miss("equals", show(self.equals), text)
        try:
            if self.matches and not regex.search(self.matches, text, timeout=_MATCH_SECONDS):
                yield _miss("matches", f"/{self.matches}/", text)
        except TimeoutError:
            yield f"matches: /{self.matches}/ took more than {_MATCH_SECONDS} s on this reply"

    def _of_structure(self, record: Record) -> Iterator[str]:
        if "value" in self.model_fields_set and not _is_subset(self.value, record.value):
            yield _miss("value", show(self.value), record.value)
        if self.tool_calls is not None:
            wanted = [
                {"name": call} if isinstance(call, str) else call.model_dump(exclude_none=True)
                for call in self.tool_calls
            ]
            seen = [call.model_dump() for call in record.tool_calls]
            if not _is_subset(wanted, seen):
                yield _miss("tool_calls", show(wanted), seen)

    def _of_twin(self, record: Record, earlier: Mapping[str, Record]) -> Iterator[str]:
        if self.same_as is None:
            return
        twin = earlier[str(self.same_as)]
        if twin.error:
            yield f"same_as: turn {self.same_as} failed, so there is nothing to compare with"
        elif twin.text != record.text:
            yield _miss("same_as", f"turn {self.same_as}'s {show(twin.text)}", record.text)
        elif twin.tool_calls != record.tool_calls:
            yield f"same_as: the text is that of turn {self.same_as}, but the tool calls differ"

    def _of_fields(self, record: Record) -> Iterator[str]:
        for name, wanted in self:
            if wanted is None or name in ("value", "tool_calls", "error"):
                continue
            if name not in Record.model_fields:
                continue
            if (seen := getattr(record, name)) is None:
                why = "the turn failed" if record.error else "the server doesn't report it"
                yield f"{name}: can't be checked, because {why}"
            elif not _agrees(wanted, seen):
                bounds = isinstance(wanted, Range | Containing)
                yield _miss(name, str(wanted) if bounds else show(wanted), seen)


def show(value: Any) -> str:
    """A value on one line, and of a length that can be read."""
    text = f"{value:.7g}" if isinstance(value, float) else json.dumps(value, ensure_ascii=False)
    return text if len(text) <= _SHOWN_CHARACTERS else f"{text[:_SHOWN_CHARACTERS]}…"


def _miss(name: str, wanted: str, seen: Any) -> str:
    return f"{name}: expected {wanted}, saw {show(seen)}"


def _listed(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _agrees(wanted: Any, seen: Any) -> bool:
    if isinstance(seen, tuple):
        return bool(list(seen) == wanted)
    return seen in wanted if isinstance(wanted, Range | Containing | list) else wanted == seen


def _is_subset(wanted: Any, seen: Any) -> bool:
    """An object may have more keys, at any depth. A list has exactly the items given."""
    if isinstance(wanted, dict):
        return isinstance(seen, dict) and all(
            key in seen and _is_subset(item, seen[key]) for key, item in wanted.items()
        )
    if isinstance(wanted, list):
        same_length = isinstance(seen, list) and len(seen) == len(wanted)
        return same_length and all(map(_is_subset, wanted, seen))
    return wanted == seen and isinstance(wanted, bool) == isinstance(seen, bool)

"""Checks JSON against pydantic models, and puts the first fault into words, with its place."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, ValidationError, model_validator
from pydantic_core import ErrorDetails

from kvchat.core.errors import InputError, suggest

_WANTED = {
    "string_type": "text",
    "int_type": "a whole number",
    "float_type": "a number",
    "bool_type": "true or false",
    "list_type": "a list",
    "dict_type": "an object",
    "model_type": "an object",
}


class Checked(BaseModel):
    """A model that is read from what a user or a client wrote."""

    model_config = ConfigDict(frozen=True)

    @classmethod
    def read(cls, value: Any, place: str = "") -> Self:
        """Raises InputError. `place` is where the value stands in a larger document."""
        try:
            return cls.model_validate(value)
        except ValidationError as error:
            raise InputError(_describe(error, value, place)) from None


class Strict(Checked):
    """Converts nothing and ignores nothing, since a misspelt expectation would always hold."""

    model_config = ConfigDict(extra="forbid", strict=True)

    @model_validator(mode="before")
    @classmethod
    def _refuse_unknown_keys(cls, value: Any) -> Any:
        keys = [field.alias or name for name, field in cls.model_fields.items()]
        for key in value if isinstance(value, dict) else ():
            if key not in keys:
                raise ValueError(f"There is no key {key[:60]!r}. {suggest(key[:60], keys)}")
        return value


class Lenient(Checked):
    """For other programs' formats. Unknown keys are ignored, and null counts as left out."""

    model_config = ConfigDict(strict=True)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, value: Any) -> Any:
        if not isinstance(value, dict):
            return value
        return {key: item for key, item in value.items() if item is not None}


@contextmanager
def at(place: object) -> Iterator[None]:
    """Put a place in front of any fault in the input."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{place}: {error}") from None


def _describe(error: ValidationError, value: Any, within: str = "") -> str:
    """The first fault. Of the forms that a value may take, the one that got furthest speaks."""
    faults = [(within + _place(fault, value), fault) for fault in error.errors()]
    nearby = [(place, fault) for place, fault in faults if place.startswith(faults[0][0])]
    place, fault = max(nearby, key=lambda found: (len(found[0]), found[1]["type"] not in _WANTED))
    if fault["type"] == "value_error":
        cause = str(fault["ctx"]["error"])
    elif fault["type"] == "missing":
        cause = f"The key '{fault['loc'][-1]}' is missing."
    elif fault["type"] in _WANTED:
        forms = dict.fromkeys(_WANTED[other["type"]] for where, other in nearby if where == place)
        cause = f"This should be {' or '.join(forms)}, not {fault['input']!r:.60}."
    else:
        cause = f"{fault['msg']}; it is {fault['input']!r:.60}."
    return f"{place.removeprefix('.')}: {cause}" if place else cause


def _place(fault: ErrorDetails, value: Any) -> str:
    """The path in the file, without the names that pydantic gives to the members of a union."""
    place = ""
    for step in fault["loc"]:
        if isinstance(value, dict) and step in value:
            place, value = f"{place}.{step}", value[step]
        elif isinstance(value, list) and isinstance(step, int):
            place, value = f"{place}[{step}]", value[step]
    return place

"""How one reply is generated. The same names work in Python, scenarios and `--set`."""

import json
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError, field_validator
from pydantic_core import PydanticCustomError

from kvchat.core.errors import InputError, suggest
from kvchat.core.options import OPTION_NAMES

StopStrings = Annotated[
    tuple[Annotated[str, Field(min_length=1, max_length=1000)], ...],
    BeforeValidator(
        lambda value: (value,) if isinstance(value, str) else value,
        json_schema_input_type=str | list[str],
    ),
    Field(max_length=100),
]


class Settings(BaseModel):
    """A setting left at None is chosen for the model and the machine."""

    model_config = ConfigDict(frozen=True, extra="forbid", allow_inf_nan=False)

    max_tokens: int | None = Field(default=None, ge=1, description="The most tokens in a reply.")
    min_tokens: int = Field(default=0, ge=0, description="The model may not stop before this many.")
    temperature: float | None = Field(default=None, ge=0, le=100, description="0 is greedy.")
    top_k: int | None = Field(
        default=None, ge=0, description="Sample among the k likeliest; 0 is all."
    )
    top_p: float | None = Field(default=None, gt=0, le=1, description="Sample within this share.")
    min_p: float | None = Field(
        default=None, ge=0, le=1, description="Skip tokens this far below the top."
    )
    repetition_penalty: float | None = Field(
        default=None, ge=0.01, le=100, description="1 is none."
    )
    seed: int | None = Field(default=None, description="Makes sampling repeatable.")
    stop: StopStrings = Field(default=(), description="Strings that end a free-text reply.")
    window: int | None = Field(default=None, ge=16, description="Tokens of prompt plus reply.")
    chunk_size: int | None = Field(default=None, ge=1, description="Tokens in one prefill pass.")
    overflow: Literal["drop", "summarize", "error"] = Field(
        default="drop", description="What happens to old turns when the window is full."
    )
    cache: bool = Field(default=True, description="Reuse the KV of earlier turns.")
    draft: bool = Field(
        default=True, description="Guess tokens ahead and check them in the same pass."
    )
    exact: bool | None = Field(
        default=None, description="The cache and drafts change no bit. On if greedy or seeded."
    )
    thinking: bool | Annotated[int, Field(ge=0)] | None = Field(
        default=None, description="Whether a thinking model thinks, or for how many tokens."
    )
    hint: bool = Field(default=True, description="Tell the model which output is wanted.")
    close: bool = Field(
        default=False, description="End a guided value early, with fillers, to fit max_tokens."
    )
    guide_calls: bool = Field(
        default=True, description="Hold tool calls to their schemas with a grammar."
    )
    max_rounds: int = Field(
        default=8, ge=0, le=100, description="Rounds of tool calls in one turn."
    )
    adapter: str | None = Field(
        default=None, description="The LoRA adapter to use, by its file's name without the ending."
    )
    verify: bool = Field(default=False, description="Check the cache against a cold run.")

    @field_validator("*", mode="wrap")
    @classmethod
    def _is_no_switch_for_a_number(cls, given: Any, convert: Callable[[Any], Any]) -> Any:
        """To Python true is 1, so max_tokens=true would cut each reply to one token."""
        value = convert(given)
        if isinstance(given, bool) and not isinstance(value, bool):
            raise PydanticCustomError("number_type", "Input should be a number")
        return value

    @classmethod
    def merged(cls, *layers: Mapping[str, Any]) -> Self:
        """Each layer overrides those before it. Raises InputError for a bad name or value.

        The order is always: a command's defaults, a file, a turn or request, the command line.
        On a server, the request comes last.
        """
        return cls().updated(**ChainMap(*map(dict, reversed(layers))))

    def updated(self, /, **changes: Any) -> Self:
        """A copy with some settings changed. Raises InputError for a bad name or value."""
        if not changes:
            return self
        try:
            return self.model_validate(self.given() | changes)
        except ValidationError as error:
            fault = error.errors()[0]
            name = str(fault["loc"][0]) if fault["loc"] else "name"
            if name in OPTION_NAMES:
                raise InputError(
                    f"{name} is an engine option, not a reply's setting. "
                    f"Give it when the model is loaded, as with: --set {name}=VALUE"
                ) from None
            if fault["type"] == "extra_forbidden":
                advice = suggest(name, type(self).model_fields)
                raise InputError(f"There is no setting '{name}'. {advice}") from None
            raise InputError(f"Setting {name}={fault['input']!r:.60}: {fault['msg']}.") from None

    def given(self) -> dict[str, Any]:
        """Only the settings that somebody set."""
        return self.model_dump(exclude_unset=True)


def parse_setting(pair: str) -> tuple[str, Any]:
    """KEY=VALUE as people type it. A value is JSON where it can be, and else text."""
    name, equals, text = pair.partition("=")
    if not equals:
        raise InputError(f"A setting is KEY=VALUE, such as max_tokens=64, not '{pair}'.")
    name = name.strip().lower().replace("-", "_")
    try:
        value = json.loads(text.lower() if text in ("True", "False") else text)
    except (ValueError, RecursionError):
        return name, text
    textual = name in ("stop", "adapter") and isinstance(value, int | float | dict)
    return name, text if textual else value

"""A constraint as plain data, as scenarios, saved chats and the server's clients write it."""

from dataclasses import dataclass
from typing import Any, Literal, Self

from kvchat.constraints.json_schema import JsonSchema
from kvchat.constraints.text import Choice, Grammar, Regex
from kvchat.core.constraint import Constraint

Kind = Literal["json_schema", "regex", "choice", "grammar"]
_CLASSES: dict[Kind, Any] = {
    "json_schema": JsonSchema,
    "regex": Regex,
    "choice": Choice,
    "grammar": Grammar,
}


@dataclass(frozen=True)
class OutputSpec:
    """Unlike a constraint, it isn't checked when it is made."""

    kind: Kind
    source: Any

    @classmethod
    def of(cls, constraint: Constraint) -> Self:
        match constraint:
            case JsonSchema(schema):
                return cls("json_schema", schema)
            case Regex(pattern):
                return cls("regex", pattern)
            case Choice(options):
                return cls("choice", list(options))
        return cls("grammar", constraint.lark)

    @classmethod
    def among(cls, **sources: Any) -> list[Self]:
        """One for each kind whose source is given, where a file or a command has a key for each."""
        return [cls(kind, sources[kind]) for kind in _CLASSES if sources.get(kind) is not None]

    @property
    def label(self) -> str:
        return self.kind.replace("json_", "JSON ")

    def constraint(self) -> Constraint:
        made: Constraint = _CLASSES[self.kind](self.source)
        return made

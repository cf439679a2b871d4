"""The shapes that a reply can be held to. None of this needs a model."""

from kvchat.constraints.json_schema import JsonSchema
from kvchat.constraints.spec import OutputSpec
from kvchat.constraints.text import Choice, Grammar, Regex
from kvchat.core.constraint import Constraint

__all__ = ["Choice", "Constraint", "Grammar", "JsonSchema", "OutputSpec", "Regex"]

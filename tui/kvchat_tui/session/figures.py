"""Figures in words. One that a server doesn't report is left out."""

import json
from collections.abc import Mapping, Sequence

from kvchat import CacheState, ToolCall, Turn


def notes(turn: Turn) -> list[str]:
    """What was cut short or left out."""
    return turn.figures.notes if turn.figures else ["broken off"]


def timing(turn: Turn) -> list[str]:
    if not (reply := turn.figures):
        return []
    first = f"{reply.ttft_ms:.0f} ms" if reply.ttft_ms < 1000 else f"{reply.ttft_ms / 1000:.1f} s"
    parts = [f"first token {first}"]
    # A turn's total time includes its tools', and then says nothing of the model's speed.
    if reply.tokens_per_second and len(turn.messages) == 2:
        parts.append(f"{reply.tokens_per_second:.0f} tok/s")
    return parts


def reuse(turn: Turn) -> str:
    if not (reply := turn.figures) or reply.prompt_tokens is None:
        return ""
    if reply.reused_tokens is None:
        return f"{reply.prompt_tokens:,} prompt tokens"
    kind = f" ({reply.cache})" if reply.cache else ""
    return f"reused {reply.reused_tokens:,} of {reply.prompt_tokens:,}{kind}"


def left_out(turn: Turn) -> str:
    return next((note for note in notes(turn) if "earlier turn" in note), "")


def last_miss(turns: Sequence[Turn]) -> str:
    """The latest turn that had to compute more than its own new tokens, and why."""
    for index in reversed(range(len(turns))):
        reply = turns[index].figures
        if reply and reply.explanation and reply.explanation.missed:
            return f"Turn {index + 1}: {reply.explanation}."
    return ""


def call(call: ToolCall) -> str:
    pairs = (f"{k}={json.dumps(value, ensure_ascii=False)}" for k, value in call.arguments.items())
    return f"{call.name}({', '.join(pairs)})"


def settings(values: Mapping[str, object]) -> str:
    return " ".join(f"{name}={json.dumps(value)}" for name, value in values.items())


def memory(state: CacheState) -> str:
    return f"{size(state.memory_bytes)} of {size(state.memory_budget)}"


def size(count: int) -> str:
    return f"{count / 2**30:.1f} GB" if count >= 2**30 else f"{count / 2**20:.0f} MB"


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"

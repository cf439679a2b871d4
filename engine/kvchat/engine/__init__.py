"""Serves requests in this process."""

from kvchat.engine.engine import Engine

__all__ = ["Engine"]

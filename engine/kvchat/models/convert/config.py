"""A checkpoint's config, read so that no key goes unnoticed."""

from collections.abc import Mapping
from typing import Any


class UnsupportedError(Exception):
    """The checkpoint uses a feature that the converter doesn't implement."""


class Config:
    """A config.json that remembers which of its keys have been accounted for."""

    def __init__(self, values: Mapping[str, Any], defaults: Mapping[str, Any]) -> None:
        self._values = {**defaults, **values}
        self.unread = dict(values)

    def __getitem__(self, key: str) -> Any:
        if self.get(key) is None:
            raise UnsupportedError(f"a config without '{key}'")
        return self._values[key]

    def get(self, key: str) -> Any:
        self.unread.pop(key, None)
        return self._values.get(key)

    def ignore(self, *prefixes: str) -> None:
        """The keys that begin with these have no effect here."""
        self.unread = {k: value for k, value in self.unread.items() if not k.startswith(prefixes)}

    def drop(self, key: str) -> None:
        self._values.pop(key, None)

    def require(self, key: str, *allowed: Any) -> None:
        if self.get(key) not in allowed:
            raise UnsupportedError(f"{key} {self.get(key)}")

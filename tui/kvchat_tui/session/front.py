"""What a session asks of whatever shows it."""

import logging
from collections.abc import Callable
from typing import Protocol

from kvchat import Event


class Front(Protocol):
    """Any thread may call these. Their text is never markup."""

    def show(self, event: Event) -> None: ...

    def say(self, text: str) -> None:
        """A command's answer."""

    def warn(self, text: str) -> None: ...

    def confirm(self, question: str, detail: str) -> bool:
        """Blocks until the user has answered."""

    def give_back(self, draft: str) -> None:
        """A question that is no longer in the chat, to send again or to change."""

    def copy(self, text: str) -> None: ...

    def leave(self) -> None: ...


class FrontHandler(logging.Handler):
    """Passes on what the library has to say, such as the encoding in which it read a file."""

    def __init__(self, warn: Callable[[str], None]) -> None:
        super().__init__()
        self._warn = warn

    def emit(self, record: logging.LogRecord) -> None:
        self._warn(record.getMessage())

"""What the command line and the config file decide before a session begins."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from kvchat import Backend, builtin_tools
from kvchat.chat.conversation import Setup
from kvchat.chat.saved import ChatStore
from kvchat.core.events import OnProgress


@dataclass(frozen=True)
class Launch:
    open_backend: Callable[[str | None, OnProgress], Backend]
    store: ChatStore = field(default_factory=ChatStore)
    defaults: Setup = field(default_factory=Setup)
    """How a new chat begins."""
    flags: Setup = field(default_factory=Setup)
    """What the command line said, which also overrides the chat that it resumes."""
    resume: str | None = None
    """A saved chat's id."""
    remote: bool = False
    """A server's model is no part of a saved chat: its name means nothing elsewhere."""
    mcp_servers: dict[str, dict[str, Any]] = field(default_factory=dict)
    approve_tools: bool = False

    @property
    def new_setup(self) -> Setup:
        return self.overriding(self.defaults)

    def overriding(self, setup: Setup) -> Setup:
        flags = self.flags
        # /tools off switches each tool off by name, which the flag has to undo.
        builtin = set()
        if flags.builtin_tools and setup.switched:
            builtin = {tool.spec.name for tool in builtin_tools(Path.cwd())}
        return replace(
            setup,
            model=flags.model or setup.model,
            system=setup.system if flags.system is None else flags.system,
            settings=setup.settings | flags.settings,
            builtin_tools=setup.builtin_tools or flags.builtin_tools,
            switched={name: on for name, on in setup.switched.items() if name not in builtin},
        )

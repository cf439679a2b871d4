"""Multi-turn chat over ONNX Runtime GenAI, with KV-cache reuse and guided generation.

Names load on first use, so that a command which needs no model starts at once.
"""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from kvchat.backend import Backend as Backend
    from kvchat.backend import CacheState as CacheState
    from kvchat.backend import ModelInfo as ModelInfo
    from kvchat.chat.chat import Chat as Chat
    from kvchat.chat.chat import user_message as user_message
    from kvchat.chat.conversation import Conversation as Conversation
    from kvchat.chat.conversation import Setup as Setup
    from kvchat.chat.export import export as export
    from kvchat.chat.saved import ChatStore as ChatStore
    from kvchat.chat.saved import Listed as Listed
    from kvchat.chat.turn import Pending as Pending
    from kvchat.chat.turn import Turn as Turn
    from kvchat.constraints import Choice as Choice
    from kvchat.constraints import Constraint as Constraint
    from kvchat.constraints import Grammar as Grammar
    from kvchat.constraints import JsonSchema as JsonSchema
    from kvchat.constraints import OutputSpec as OutputSpec
    from kvchat.constraints import Regex as Regex
    from kvchat.engine import Engine as Engine
    from kvchat.errors import InputError as InputError
    from kvchat.errors import KvchatError as KvchatError
    from kvchat.errors import LengthError as LengthError
    from kvchat.errors import OutputError as OutputError
    from kvchat.errors import SetupError as SetupError
    from kvchat.errors import TurnError as TurnError
    from kvchat.errors import WindowError as WindowError
    from kvchat.errors import suggest as suggest
    from kvchat.events import Done as Done
    from kvchat.events import Event as Event
    from kvchat.events import Explanation as Explanation
    from kvchat.events import OnProgress as OnProgress
    from kvchat.events import Progress as Progress
    from kvchat.events import Reasoning as Reasoning
    from kvchat.events import Reply as Reply
    from kvchat.events import Started as Started
    from kvchat.events import Text as Text
    from kvchat.events import ToolFinished as ToolFinished
    from kvchat.events import ToolStarted as ToolStarted
    from kvchat.files import decode_text as decode_text
    from kvchat.files import parse_json as parse_json
    from kvchat.files import read_json as read_json
    from kvchat.files import read_text as read_text
    from kvchat.images import IMAGE_SUFFIXES as IMAGE_SUFFIXES
    from kvchat.images import Image as Image
    from kvchat.messages import Message as Message
    from kvchat.messages import ToolCall as ToolCall
    from kvchat.messages import ToolSpec as ToolSpec
    from kvchat.recipes import from_pretrained as from_pretrained
    from kvchat.remote import Remote as Remote
    from kvchat.request import Request as Request
    from kvchat.settings import Settings as Settings
    from kvchat.settings import parse_setting as parse_setting
    from kvchat.terminal import printable as printable
    from kvchat.terminal import unambiguous as unambiguous
    from kvchat.tools.builtin import builtin_tools as builtin_tools
    from kvchat.tools.mcp import McpServers as McpServers
    from kvchat.tools.tool import Tool as Tool
    from kvchat.worker import Worker as Worker
    from kvchat.worker import WorkerError as WorkerError

_NAMES_BY_MODULE = {
    "tools.builtin": "builtin_tools",
    "chat.chat": "Chat user_message",
    "chat.conversation": "Conversation Setup",
    "chat.turn": "Pending Turn",
    "chat.export": "export",
    "tools.mcp": "McpServers",
    "chat.saved": "ChatStore Listed",
    "tools.tool": "Tool",
    "backend": "Backend CacheState ModelInfo",
    "constraints": "Choice Constraint Grammar JsonSchema OutputSpec Regex",
    "engine": "Engine",
    "errors": (
        "InputError KvchatError LengthError OutputError SetupError TurnError WindowError suggest"
    ),
    "events": (
        "Done Event Explanation OnProgress Progress Reasoning Reply Started Text "
        "ToolFinished ToolStarted"
    ),
    "files": "decode_text parse_json read_json read_text",
    "images": "IMAGE_SUFFIXES Image",
    "messages": "Message ToolCall ToolSpec",
    "recipes": "from_pretrained",
    "remote": "Remote",
    "request": "Request",
    "settings": "Settings parse_setting",
    "terminal": "printable unambiguous",
    "worker": "Worker WorkerError",
}
_MODULES = {name: module for module, names in _NAMES_BY_MODULE.items() for name in names.split()}

if not TYPE_CHECKING:
    __all__ = sorted(_MODULES)

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module 'kvchat' has no attribute '{name}'")
        return getattr(import_module(f"kvchat.{_MODULES[name]}"), name)

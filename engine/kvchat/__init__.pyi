# The public API. docs/python.md describes each of these names.
from .chat.chat import Chat as Chat
from .chat.turn import Turn as Turn
from .constraints import (
    Choice as Choice,
    Constraint as Constraint,
    Grammar as Grammar,
    JsonSchema as JsonSchema,
    Regex as Regex,
)
from .core.backend import Backend as Backend, CacheState as CacheState, ModelInfo as ModelInfo
from .core.errors import (
    InputError as InputError,
    KvchatError as KvchatError,
    LengthError as LengthError,
    OutputError as OutputError,
    SetupError as SetupError,
    TurnError as TurnError,
    WindowError as WindowError,
)
from .core.events import (
    Done as Done,
    Event as Event,
    Progress as Progress,
    Reasoning as Reasoning,
    Reply as Reply,
    Started as Started,
    Text as Text,
    ToolFinished as ToolFinished,
    ToolStarted as ToolStarted,
)
from .core.images import Image as Image
from .core.messages import Message as Message, ToolCall as ToolCall, ToolSpec as ToolSpec
from .core.request import Request as Request
from .core.settings import Settings as Settings
from .engine import Engine as Engine
from .recipes import from_pretrained as from_pretrained
from .remote import Remote as Remote
from .tools.builtin import builtin_tools as builtin_tools
from .tools.mcp.servers import McpServers as McpServers
from .tools.tool import Tool as Tool
from .worker import Worker as Worker, WorkerError as WorkerError

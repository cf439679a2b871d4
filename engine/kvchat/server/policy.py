"""What the person who starts a server decides, and the limits that hold for every client."""

from dataclasses import dataclass, field

from kvchat.core.settings import Settings

MAX_BODY_BYTES = 32 * 2**20
MAX_UNREAD_BYTES = 8 * MAX_BODY_BYTES
"""Of all the bodies that are arriving, or waiting to be read."""
SMALL_BYTES = 2**18
"""A body this small is taken even then, so that large ones can't keep it out."""
BODY_SECONDS = 60
SILENCE_SECONDS = 10
"""How long a client may pause in the middle of its request."""


@dataclass(frozen=True)
class Policy:
    api_keys: tuple[str, ...] = field(default=(), repr=False)
    """Each has a cache scope of its own. With none, anyone may call."""
    hosts: tuple[str, ...] = ()
    """Names that clients may reach the server by, beyond localhost."""
    origins: tuple[str, ...] = ()
    """The web pages that may call it."""
    public: bool = False
    """Whether it listens beyond loopback, so that any IP address may be its own."""
    aliases: tuple[str, ...] = ()
    """Other names for the model."""
    queue: int = 64
    """How many requests the server holds besides the first."""
    settings: Settings = field(default_factory=Settings)
    """For whatever a request leaves unset."""

"""What a Worker and its child send each other: numbered frames of pickle.

Each call has a ticket, and several may be open at once. The child answers with any number of Item,
then one Result or Failure. From the parent, an empty frame cancels the call with that ticket. From
the child, an empty frame with ticket 0 says that it isn't stuck.
"""

import struct
from typing import IO, Any, NamedTuple

GREETING = b"kvchat worker 2\n"
"""The child's first words, which set the frames apart from whatever Python printed at start."""
HEARTBEAT_SECONDS = 1.0
LONGEST_STEP_SECONDS = 300
"""A pass that is still computing after this long is taken to be stuck."""

_HEADER = struct.Struct("<QQ")


class Item(NamedTuple):
    value: Any


class Result(NamedTuple):
    value: Any


class Failure(NamedTuple):
    error: Exception


def send(pipe: IO[bytes], ticket: int, payload: bytes) -> None:
    pipe.write(_HEADER.pack(ticket, len(payload)) + payload)
    pipe.flush()


def receive(pipe: IO[bytes]) -> tuple[int, bytes]:
    """Raises EOFError once the other side has gone."""
    ticket, length = _HEADER.unpack(_exactly(pipe, _HEADER.size))
    return ticket, _exactly(pipe, length)


def _exactly(pipe: IO[bytes], length: int) -> bytes:
    data = pipe.read(length)
    if len(data) < length:
        raise EOFError
    return data

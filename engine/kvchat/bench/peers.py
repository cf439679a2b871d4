"""The programs that are timed against each other, each started fresh behind the one interface."""

import socket
import subprocess
import threading
import time
from collections.abc import Generator, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from http.client import HTTPConnection
from pathlib import Path
from tempfile import TemporaryDirectory, TemporaryFile
from typing import Any

import psutil

from kvchat.constraints import JsonSchema
from kvchat.core.backend import Backend, ModelInfo
from kvchat.core.errors import KvchatError, SetupError
from kvchat.core.events import Done, Event, Reply, Text
from kvchat.core.request import Request
from kvchat.prompt.template import Template
from kvchat.remote import Remote

Running = Iterator[tuple[Backend, psutil.Process]]
_START_SECONDS = 300


@dataclass(frozen=True)
class Server:
    """A program that takes --host and --port, and answers at /health and /v1."""

    name: str
    command: tuple[str, ...]
    """In it, {slots} stands for the number of clients, and {folder} for an empty folder."""
    settings: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def start(self, clients: int) -> Running:
        with socket.create_server(("127.0.0.1", 0)) as placeholder:
            port = placeholder.getsockname()[1]
        with ExitStack() as stack:
            folder = stack.enter_context(TemporaryDirectory(ignore_cleanup_errors=True))
            words = [word.replace("{slots}", str(clients)) for word in self.command]
            command = [word.replace("{folder}", folder) for word in words]
            command += ["--host", "127.0.0.1", "--port", str(port)]
            log = stack.enter_context(TemporaryFile())
            server = stack.enter_context(subprocess.Popen(command, stdout=log, stderr=log))
            stack.callback(_kill, psutil.Process(server.pid))
            deadline = time.monotonic() + _START_SECONDS
            while (remote := _connect(port)) is None:
                if server.poll() is not None or time.monotonic() > deadline:
                    log.seek(0)
                    said = log.read().decode(errors="replace").strip()[-500:]
                    raise SetupError(f"{self.name} didn't start. Its last words:\n{said}")
                time.sleep(0.1)
            yield stack.enter_context(remote), psutil.Process(server.pid)


@dataclass(frozen=True)
class PlainLoop:
    name: str
    folder: Path
    settings: dict[str, Any] = field(default_factory=dict)

    @contextmanager
    def start(self, clients: int) -> Running:
        yield _PlainBackend(self.folder), psutil.Process()


Peer = Server | PlainLoop


def _kill(server: psutil.Process) -> None:
    with suppress(psutil.Error):
        for process in (*server.children(recursive=True), server):
            process.kill()


def _connect(port: int) -> Remote | None:
    """The server, once it has loaded its model."""
    connection = HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", "/health")
        ready = connection.getresponse().status == 200
    except OSError:
        return None
    finally:
        connection.close()
    return Remote(f"http://127.0.0.1:{port}/v1") if ready else None


class _PlainBackend:
    """Keeps a generator for each chat, and appends only the new turn to it."""

    def __init__(self, folder: Path) -> None:
        from kvchat.runtime.oga.plain import PlainOga

        self.info = ModelInfo(str(folder), "CPU")
        self._template = Template(folder)
        self._oga = PlainOga(folder)

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        template, output = self._template, request.output
        ids = template.vocabulary.encode(template.render(request, request.messages))
        answered = any(message.role == "assistant" for message in request.messages)
        if output is not None and (answered or not isinstance(output, JsonSchema)):
            raise KvchatError("The plain loop takes a JSON Schema, in a chat's first turn only.")
        ends = [index for index, token in enumerate(ids) if token in template.stop_tokens]
        start = ends[-2] if answered else 0  # From the end of the last answer.
        schema = output.schema if isinstance(output, JsonSchema) else None
        most = request.settings.max_tokens or 512
        written = self._oga.reply(request.chat_id, ids[start:], most, schema)
        text = template.vocabulary.decode(t for t in written if t not in template.stop_tokens)
        yield Text(text)
        yield Done(
            Reply(text, prompt_tokens=len(ids), reused_tokens=start, completion_tokens=len(written))
        )

    def close(self) -> None:
        pass

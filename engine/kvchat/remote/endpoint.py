"""The connection to a server, through the official client: its address, its key, its errors."""

import os
import threading
from collections.abc import Generator
from contextlib import ExitStack
from queue import Empty, SimpleQueue
from typing import Any
from urllib.parse import urlsplit

import openai
from anyio.from_thread import start_blocking_portal

from kvchat.core.errors import InputError, KvchatError, SetupError, TurnError, WindowError
from kvchat.protocol.extension import ERRORS
from kvchat.protocol.openai import Json, check_key

KEYS_VARIABLE = "KVCHAT_ENDPOINT_KEYS"
_KEPT_HEADERS = ("host", "accept", "content-type", "content-length", "user-agent")
_LISTING_SECONDS = 30


class Endpoint:
    """The client runs on a loop of its own, since a blocking read couldn't be cancelled."""

    def __init__(self, url: str, api_key: str | None) -> None:
        self.url = base_url(url)
        self.reuses_connections = True
        self._key = _key_for(self.url) if api_key is None else api_key
        check_key(self._key)
        http = openai.DefaultAsyncHttpxClient(
            follow_redirects=False,
            trust_env=self.url.startswith("https:"),  # A proxy could read all of plain HTTP.
            event_hooks={"request": [self._set_headers]},
        )
        self._client = openai.AsyncOpenAI(
            base_url=self.url, api_key="unused", max_retries=0, http_client=http
        )
        self._closing = ExitStack()
        self._portal = self._closing.enter_context(start_blocking_portal())
        self._closing.callback(self._portal.call, self._client.close)

    def models(self) -> list[Json]:
        """What the server lists, which is nothing if it has no such route."""

        async def fetch() -> Any:
            options: Any = {"timeout": _LISTING_SECONDS}
            return await self._client.get("/models", cast_to=object, options=options)

        try:
            listed = self._portal.call(fetch)["data"]
            return [entry for entry in listed if isinstance(entry["id"], str)]
        except openai.NotFoundError:
            return []
        except openai.APIError as error:
            raise SetupError(str(self._explained(error))) from None
        except (TypeError, KeyError, ValueError):
            raise SetupError(f"{self.url}/models is not an OpenAI list of models.") from None

    def stream(self, path: str, body: Json, cancel: threading.Event) -> Generator[Json, None, None]:
        """Each chunk of the answer. Cancelling or closing this hangs up on the server."""
        chunks: SimpleQueue[Any] = SimpleQueue()

        async def pump() -> None:
            kind = openai.AsyncStream[object]
            async with await self._client.post(
                path, body=body, cast_to=object, stream=True, stream_cls=kind
            ) as stream:
                async for chunk in stream:
                    chunks.put(chunk)

        task = self._portal.start_task_soon(pump)
        task.add_done_callback(chunks.put)
        try:
            while not cancel.is_set():
                try:
                    chunk = chunks.get(timeout=0.05)
                except Empty:
                    continue
                if chunk is task:
                    task.result()  # Raises whatever ended it early.
                    return
                yield chunk
        except openai.APIError as error:
            raise self._explained(error) from None
        finally:
            task.cancel()

    def close(self) -> None:
        self._closing.close()

    async def _set_headers(self, request: Any) -> None:
        """The client adds whatever OPENAI_ variables hold, which was meant for another server."""
        for name in [name for name in request.headers if name not in _KEPT_HEADERS]:
            del request.headers[name]
        if not self.reuses_connections:
            request.headers["connection"] = "close"
        if self._key:
            request.headers["authorization"] = f"Bearer {self._key}"

    def _explained(self, error: openai.APIError) -> KvchatError:
        if isinstance(error, openai.APITimeoutError):
            return TurnError(f"{self.url} gave no answer in time.")
        if isinstance(error, openai.APIConnectionError):
            cause = str(error.__cause__ or "") or "no cause was given"
            return TurnError(f"The connection to {self.url} failed: {cause}. Is the server up?")
        status = getattr(error, "status_code", 200)
        body = error.body.get("message", error.body) if isinstance(error.body, dict) else error.body
        said = str(body or error.message)[:1000]
        if status == 401:
            fault = "refused the key" if self._key else "needs a key"
            return SetupError(f"{self.url} {fault}. Set {KEYS_VARIABLE} to {self.url}=KEY.")
        if 300 <= status < 400:
            return SetupError(f"{self.url} redirects, which is never followed. Give the final URL.")
        if known := ERRORS.get(str(error.code)):
            return known[0](said)
        if error.type == "exceed_context_size_error":
            return WindowError(said)
        return TurnError(f"{self.url} answered with an error: {said}")


def base_url(url: str) -> str:
    """One spelling for each endpoint. A bare host gets the usual /v1."""
    try:
        parts = urlsplit(url.strip())
        usable = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        usable = False
    if not usable or "@" in parts.netloc or parts.query or not url.strip().isprintable():
        raise InputError(
            "An endpoint is a URL such as http://localhost:8000/v1, with no password or query."
        )
    path = parts.path.rstrip("/").removesuffix("/chat/completions")
    return f"{parts.scheme}://{parts.netloc.lower()}{path or '/v1'}"


def _key_for(url: str) -> str:
    """Each key is stored with its endpoint, so that a mistyped URL is never sent one."""
    for pair in os.environ.get(KEYS_VARIABLE, "").split():
        endpoint, _, key = pair.partition("=")
        if not (key and "://" in endpoint):
            raise InputError(f"{KEYS_VARIABLE} holds URL=KEY pairs, with spaces between pairs.")
        if base_url(endpoint) == url:
            return key
    return ""

"""Serves requests from an OpenAI-compatible endpoint."""

import threading
from collections.abc import Generator
from contextlib import closing

from kvchat.core.backend import Closing, ModelInfo
from kvchat.core.errors import InputError, SetupError, TurnError, missing_extra
from kvchat.core.events import Done, Event
from kvchat.core.request import Request
from kvchat.protocol import extension
from kvchat.protocol.openai import Json
from kvchat.remote.bodies import body_for
from kvchat.remote.stream_reader import StreamReader

_STREAMED = {"stream": True, "stream_options": {"include_usage": True}}


class Remote(Closing):
    """A model on a server. Threads may share it, and their requests run side by side."""

    def __init__(self, url: str, model: str | None = None, api_key: str | None = None) -> None:
        """`model` may be left out if the server has only one.

        Without `api_key`, the key is the one that KVCHAT_ENDPOINT_KEYS gives for this URL.
        """
        try:
            from kvchat.remote.endpoint import Endpoint
        except ImportError:
            raise missing_extra("remote", "An endpoint") from None
        self._endpoint = Endpoint(url, api_key)
        self._closed = False
        try:
            listing = _choose(self._endpoint.models(), model, self._endpoint.url)
        except BaseException:
            self.close()
            raise
        self._model = model or listing["id"]
        self._server = str(listing.get("owned_by"))
        window = listing.get("max_model_len") or (listing.get("meta") or {}).get("n_ctx")
        slots = listing.get("max_requests") if self._server == extension.NAME else None
        url = self._endpoint.url
        self.info = ModelInfo(listing["id"], url, window=window, max_window=window, slots=slots)
        # Some of these hang up just after a stream, which fails a request that is sent meanwhile.
        self._endpoint.reuses_connections = self._server != "llamacpp"

    def generate(
        self, request: Request, cancel: threading.Event | None = None
    ) -> Generator[Event, None, None]:
        """Stream one reply. See Backend for the contract."""
        if self._closed:
            raise InputError("This endpoint has been closed.")
        cancel = cancel or threading.Event()
        reader = StreamReader(request)
        path, body = body_for(request, self._server)
        body |= {"model": self._model} | _STREAMED
        try:
            with closing(self._endpoint.stream(path, body, cancel)) as chunks:
                for chunk in chunks:
                    yield from reader.read(chunk)
            reply = reader.reply(cancelled=cancel.is_set())
        except UnicodeEncodeError:
            raise InputError("The prompt holds half of a surrogate pair.") from None
        except (AttributeError, TypeError, ValueError) as error:
            raise TurnError(f"{self.info.device} didn't answer in OpenAI's format.") from error
        yield Done(reply)

    def close(self) -> None:
        self._closed = True
        self._endpoint.close()


def _choose(models: list[Json], wanted: str | None, url: str) -> Json:
    """The listing of the model that will answer."""
    for listing in models:
        if listing["id"] == wanted:
            return listing
    owner = models[0].get("owned_by") if models else None
    # These two have one model, under any name that they accept.
    if len(models) == 1 and (not wanted or owner in ("kvchat", "llamacpp")):
        return models[0]
    if wanted:
        return {"id": wanted, "owned_by": owner}
    if not models:
        raise SetupError(f"{url} lists no models. Check the URL, or name a model.")
    names = ", ".join(listing["id"] for listing in models[:20])
    raise InputError(f"{url} has {len(models)} models. Name one, such as: {names}.")

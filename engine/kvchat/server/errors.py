"""Errors in OpenAI's shape."""

import json
import logging

from fastapi import Response

from kvchat.core.errors import KvchatError
from kvchat.protocol.extension import ERRORS
from kvchat.protocol.openai import Json


class RefusalError(KvchatError):
    """A failure with its own HTTP status."""

    def __init__(self, status: int, code: str, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.status, self.code, self.param = status, code, param

    @classmethod
    def of(cls, error: Exception) -> "RefusalError":
        if isinstance(error, RefusalError):
            return error
        for code, (kind, status) in ERRORS.items():
            if isinstance(error, kind):
                return cls(status, code, str(error))
        logging.getLogger(__name__).error("A request failed unexpectedly.", exc_info=error)
        return cls(500, "internal_error", "The server failed. Its log has the cause.")

    def body(self) -> Json:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        kind = "rate_limit_error" if self.status == 429 else kind
        fault = {"message": str(self), "type": kind, "param": self.param, "code": self.code}
        return {"error": fault}

    def response(self) -> Response:
        headers = {401: {"WWW-Authenticate": "Bearer"}, 429: {"Retry-After": "1"}}
        return json_response(self.body(), self.status, headers.get(self.status))


def json_response(body: Json, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    """In ASCII, since a client's text may hold half a surrogate pair, which UTF-8 can't."""
    return Response(json.dumps(body), status, headers, "application/json")

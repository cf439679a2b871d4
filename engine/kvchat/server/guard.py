"""Turns a request away on its headers alone, before any of its body is read."""

from hmac import compare_digest
from ipaddress import ip_address

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from kvchat.server.errors import RefusalError
from kvchat.server.policy import Policy


class Guard:
    """A web page can reach loopback too: directly, or by pointing its own name at it."""

    def __init__(self, app: ASGIApp, policy: Policy) -> None:
        self._app, self._policy = app, policy
        self._hosts = {"localhost", *(host.lower() for host in policy.hosts)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        refusal = self._refusal(Headers(scope=scope), scope["path"])
        await (refusal.response() if refusal else self._app)(scope, receive, send)

    def _refusal(self, headers: Headers, path: str) -> RefusalError | None:
        host, origin = _without_port(headers.get("host", "")), headers.get("origin")
        if not self._is_own(host):
            message = f"This server isn't known as '{host}'. Start it with --allow-host to be."
            return RefusalError(403, "foreign_host", message)
        if origin is not None and origin not in self._policy.origins:
            message = f"Pages from '{origin}' may call only a server started with --allow-origin."
            return RefusalError(403, "foreign_origin", message)
        if path != "/health" and self._policy.api_keys and not key_of(headers, self._policy):
            message = "Send this server's key in the header 'Authorization: Bearer KEY'."
            return RefusalError(401, "invalid_api_key", message)
        return None

    def _is_own(self, host: str) -> bool:
        try:
            return ip_address(host).is_loopback or self._policy.public or host in self._hosts
        except ValueError:
            return host in self._hosts


def key_of(headers: Headers, policy: Policy) -> str:
    """Which of the server's keys a request has, if any."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    same = [key for key in policy.api_keys if compare_digest(given.strip().encode(), key.encode())]
    return same[0] if same and scheme.lower() == "bearer" else ""


def _without_port(host: str) -> str:
    name, colon, port = host.rpartition(":")
    return (name if colon and port.isdigit() else host).strip("[]").lower()

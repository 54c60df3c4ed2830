"""Who may ask: the checks on `Host`, `Origin` and the API key.

Any web page can make its visitor's browser call a loopback port. `Origin` gives such a call away,
and `Host` gives away a page whose own name has been pointed at this machine.
"""

import hmac
import ipaddress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from tilework.errors import ArgumentError
from tilework.server.options import ServerOptions
from tilework.server.refusals import Refusal, route_path

# The chat page holds nothing secret, and asks for the key itself.
_KEYLESS = "/", "/health", "/ready"


class Guard(CORSMiddleware):
    """Refuses strangers, and lets a browser show the answers to the pages of allowed hosts."""

    def __init__(self, app: ASGIApp, options: ServerOptions) -> None:
        super().__init__(self._ask_for_key, allow_methods=("GET", "POST"), allow_headers=("*",))
        self._app, self._options = app, options
        self._allowed = allowed_names(options)

    def is_allowed_origin(self, origin: str) -> bool:
        return _host_name(origin) in self._allowed

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif header := self._foreign_header(Headers(scope=scope)):
            message = f"This {header} is not allowed. Name it with the server's --allow-host."
            await Refusal(403, message).response(scope)(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def _foreign_header(self, headers: Headers) -> str | None:
        host, origin = _host_name(headers.get("host", "")), headers.get("origin")
        if self._options.checks_host and not self._is_known(host):
            return "Host"
        if origin is None or self._is_known(name := _host_name(origin)) or (host and name == host):
            return None
        return "Origin"

    def _is_known(self, name: str) -> bool:
        return name in self._allowed or is_loopback(name)

    async def _ask_for_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        key, app = self._options.api_key, self._app
        if key is not None and route_path(scope) not in _KEYLESS and not _has_key(scope, key):
            message = "The API key is missing or wrong. Send it as a bearer token, or in x-api-key."
            app = Refusal(401, message).response(scope)
        await app(scope, receive, send)


def _has_key(scope: Scope, key: str) -> bool:
    headers = Headers(scope=scope)
    scheme, _, token = headers.get("authorization", "").partition(" ")
    given = headers.get("x-api-key", ""), token.strip() if scheme.lower() == "bearer" else ""
    return any(hmac.compare_digest(each.encode("latin-1"), key.encode()) for each in given)


def allowed_names(options: ServerOptions) -> set[str]:
    for host in options.allowed_hosts:
        if not _host_name(host) or "*" in host:
            raise ArgumentError(f"Cannot allow {host!r}. Give one name, such as chat.example.com.")
    return set(map(_host_name, options.allowed_hosts))


def _host_name(text: str) -> str:
    """That of a URL or of a `Host` header, in lower case. It is empty if there is none."""
    try:
        parts = urlsplit(text if "://" in text else f"//{text}")
    except ValueError:
        return ""
    return "" if "@" in text or text == "null" else parts.hostname or ""


def is_loopback(name: str) -> bool:
    try:
        return ipaddress.ip_address(name).is_loopback
    except ValueError:
        return name == "localhost"

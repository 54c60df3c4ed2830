"""Errors as HTTP statuses, in the shape of the API that the client speaks."""

import logging
import traceback
from typing import Any

import msgspec
from starlette.responses import Response
from starlette.types import Scope

from tilework.errors import NumericalError, TileworkError
from tilework.llm.model import PromptTooLongError

# What the engine raises for a prompt, a schema or a setting that it cannot take.
_CLIENTS_FAULT = ValueError, IndexError, NotImplementedError, FileNotFoundError

_ANTHROPIC_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}
_OPENAI_TYPES = {429: "rate_limit_error", 500: "server_error", 503: "server_error"}
_OPENAI_CODES = {401: "invalid_api_key", 429: "rate_limit_exceeded"}
_HEADERS = {
    401: {"WWW-Authenticate": "Bearer"},
    408: {"Connection": "close"},
    429: {"Retry-After": "1"},
    503: {"Retry-After": "1"},
}


class Refusal(TileworkError):
    """A request gets this instead of an answer. `param` and `code` are as OpenAI has them."""

    def __init__(
        self, status: int, message: str, *, param: str | None = None, code: str | None = None
    ) -> None:
        super().__init__(message)
        self.status, self.param, self.code = status, param, code or _OPENAI_CODES.get(status)

    def body(self, scope: Scope) -> dict[str, Any]:
        message = str(self).encode(errors="replace").decode()
        kinds = _ANTHROPIC_TYPES if speaks_anthropic(scope) else _OPENAI_TYPES
        error = {"type": kinds.get(self.status, "invalid_request_error"), "message": message}
        if speaks_anthropic(scope):
            return {"type": "error", "error": error}
        return {"error": error | {"param": self.param, "code": self.code}}

    def response(self, scope: Scope) -> Response:
        return json_response(self.body(scope), self.status)

    def event(self, scope: Scope) -> bytes:
        """What ends a stream whose status has already been sent."""
        return server_event(self.body(scope), "error" if speaks_anthropic(scope) else None)


def stopping() -> Refusal:
    return Refusal(503, "The server is shutting down. Try another, or try again later.")


def as_refusal(error: Exception) -> Refusal:
    match error:
        case Refusal():
            return error
        case RecursionError():
            return Refusal(400, "The request is nested too deeply. Flatten it.")
        case MemoryError():
            return Refusal(429, "The server is out of memory. Try again, or send less.")
        case PromptTooLongError():
            return Refusal(400, str(error), code="context_length_exceeded")
        case NumericalError():
            return Refusal(500, str(error))
        case TileworkError() if isinstance(error, _CLIENTS_FAULT):
            return Refusal(400, str(error))
    # An error's own message may quote a prompt.
    frames = "".join(traceback.format_tb(error.__traceback__))
    logging.getLogger(__package__).error("A request failed: %s\n%s", type(error).__name__, frames)
    return Refusal(500, f"The request failed with {type(error).__name__}. See the server's log.")


def route_path(scope: Scope) -> str:
    """The path below the place where the app is mounted."""
    return str(scope["path"]).removeprefix(scope.get("root_path", "")) or "/"


def speaks_anthropic(scope: Scope) -> bool:
    path = route_path(scope)
    if path.startswith("/v1/models"):
        return any(name == b"anthropic-version" for name, _ in scope["headers"])
    return path.startswith("/v1/messages")


def json_response(body: object, status: int = 200) -> Response:
    return Response(msgspec.json.encode(body), status, _HEADERS.get(status), "application/json")


def server_event(data: object, name: str | None = None) -> bytes:
    heading = b"" if name is None else b"event: %s\n" % name.encode()
    return b"%sdata: %s\n\n" % (heading, msgspec.json.encode(data))

"""OpenAI's and Anthropic's HTTP APIs over the one engine: `serve` a model, or `create_app`."""

import importlib.util

from tilework.errors import MissingPackageError

if not all(map(importlib.util.find_spec, ("fastapi", "prometheus_client", "uvicorn"))):
    raise MissingPackageError(
        "The server takes FastAPI, uvicorn and prometheus_client. "
        + MissingPackageError.remedy("serve")
    )

from tilework.server.app import create_app
from tilework.server.options import ServerOptions
from tilework.server.running import serve

__all__ = ["ServerOptions", "create_app", "serve"]

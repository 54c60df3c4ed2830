"""The only reader of environment variables. Each is read when asked for; empty means unset."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path

from tilework.errors import ArgumentError

_DEFAULT_CACHE_BYTES = 20 * 10**9
_SIZE = re.compile(r"(\d+(?:\.\d+)?) *(?:([kmgt])(i?))?b?", re.IGNORECASE)
_thread_limit = ContextVar[int | None]("thread_limit", default=None)


def cache_folder() -> Path:
    """`TILEWORK_CACHE`, or else Tilework's folder in the user's cache."""
    if text := os.environ.get("TILEWORK_CACHE"):
        return Path(text).expanduser().absolute()
    import platformdirs

    return platformdirs.user_cache_path("tilework")


def cache_bytes() -> int:
    """`TILEWORK_CACHE_SIZE`: the bound on the cache's total size, such as `500MB` or `8GiB`."""
    text = os.environ.get("TILEWORK_CACHE_SIZE", "").strip()
    return parse_size("TILEWORK_CACHE_SIZE", text) if text else _DEFAULT_CACHE_BYTES


def is_cache_sealed() -> bool:
    """`TILEWORK_CACHE_SEALED`: whether the cache is only read, and a miss in it is an error."""
    text = os.environ.get("TILEWORK_CACHE_SEALED", "").strip()
    if text not in ("", "0", "1"):
        raise ArgumentError(f"TILEWORK_CACHE_SEALED is {text!r}. Set it to 1 or 0.")
    return text == "1"


def parse_size(name: str, text: str) -> int:
    size = _SIZE.fullmatch(text)
    if size is None:
        raise ArgumentError(
            f"{name} is {text!r}, which is not a size. "
            "Set it to a number of bytes, or to a size such as 500MB or 8GiB."
        )
    number, prefix, binary = size.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def api_key() -> str | None:
    """`TILEWORK_API_KEY`: what the server's clients must send."""
    return os.environ.get("TILEWORK_API_KEY", "").strip() or None


def device() -> str | None:
    """`TILEWORK_DEVICE`: the device for tensors and models that are not given one."""
    return os.environ.get("TILEWORK_DEVICE", "").strip() or None


def instruction_sets() -> list[str]:
    """`TILEWORK_ISA`: CPU code is held to the first of these that the host has, if any is named."""
    return os.environ.get("TILEWORK_ISA", "").lower().replace(",", " ").split()


def ray_address() -> str | None:
    """`RAY_ADDRESS`: the cluster to join. None if one is to be started, as Ray's `local` says."""
    address = os.environ.get("RAY_ADDRESS", "").strip()
    return None if address in ("", "local") else address


def rocm_folder() -> Path:
    """`ROCM_PATH`, or else where ROCm installs itself."""
    return Path(os.environ.get("ROCM_PATH") or "/opt/rocm")


@contextmanager
def thread_limit(count: int | None) -> Iterator[None]:
    """Programs that this thread loads within this use `count` threads, if it is given."""
    token = _thread_limit.set(count)
    try:
        yield
    finally:
        _thread_limit.reset(token)


def threads() -> int:
    """`TILEWORK_THREADS`, or else the physical cores that affinity and container quota allow."""
    if limit := _thread_limit.get():
        return limit
    text = os.environ.get("TILEWORK_THREADS", "").strip()
    if not text:
        import loky

        return int(loky.cpu_count(only_physical_cores=True))
    if not text.isdecimal() or int(text) < 1:
        raise ArgumentError(
            f"TILEWORK_THREADS is {text!r}, which is not a number of threads. "
            "Set it to a whole number from 1 up, or unset it to use every core."
        )
    return int(text)

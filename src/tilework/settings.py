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
    if not text:
        return _DEFAULT_CACHE_BYTES
    size = _SIZE.fullmatch(text)
    if size is None:
        raise ArgumentError(
            f"TILEWORK_CACHE_SIZE is {text!r}, which is not a size. "
            "Set it to a number of bytes, or to a size such as 500MB or 8GiB."
        )
    number, prefix, binary = size.groups()
    power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def device() -> str | None:
    """`TILEWORK_DEVICE`: the device for tensors and models that are not given one."""
    return os.environ.get("TILEWORK_DEVICE", "").strip() or None


def instruction_set() -> str | None:
    """`TILEWORK_ISA`: the instruction set that CPU code is held to. By default, the host's own."""
    return os.environ.get("TILEWORK_ISA", "").strip().lower() or None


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

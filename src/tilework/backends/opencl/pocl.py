"""Steers around three ways in which PoCL 3.1, which Debian ships, miscompiles correct kernels."""

import os
from dataclasses import replace

from tilework.lower.c_family import Dialect
from tilework.lower.loops import Effect, For, Function, If, Statement, walk

PLATFORM = "Portable Computing Language"
_BARRIER = Effect("barrier", None, (), None)


def forbid_vectorizing() -> None:
    """By default it vectorizes across a group's threads, and gets attention wrong."""
    os.environ.setdefault("POCL_WORK_GROUP_METHOD", "loops")


def with_fresh_ids(dialect: Dialect) -> Dialect:
    """It can lose what was computed from a thread's id before a barrier, so each is read anew."""
    return replace(dialect, thread_index="(volatile i64){{get_local_id(0)}}")


def with_closing_barriers(function: Function) -> Function:
    """Where a body with barriers ends in a branch, it would take thread 0's way for all."""
    return replace(function, body=_closed(function.body))


def _closed(body: list[Statement]) -> list[Statement]:
    if _BARRIER not in walk(body):
        return body
    body = [replace(x, body=_closed(x.body)) if isinstance(x, For | If) else x for x in body]
    return body if body[-1] == _BARRIER else [*body, _BARRIER]

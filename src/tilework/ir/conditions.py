"""What the rules ask of sizes. For a symbolic size, the answer has to wait for a run."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar

from tilework.ir.dims import Dim, is_nonnegative

_open = ContextVar[set[Dim] | None]("open_conditions", default=None)


def falls_short(size: Dim, least: Dim) -> bool:
    """Whether `size < least` for certain. If it merely may be, that is an open condition."""
    if (conditions := _open.get()) is not None and not is_nonnegative(size - least):
        conditions.add(size - least)
    return is_nonnegative(least - 1 - size)


@contextmanager
def open_conditions() -> Iterator[set[Dim]]:
    """Gathers what must not turn out negative, for the rules that are applied inside to hold."""
    token = _open.set(conditions := set[Dim]())
    try:
        yield conditions
    finally:
        _open.reset(token)

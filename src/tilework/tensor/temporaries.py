"""Noticing a write that is lost because nothing refers to the tensor, as in `x[i][j] = v`."""

import sys
import warnings

from tilework.errors import LostWriteWarning


class _Probe:
    def __setitem__(self, index: int, counts: list[int]) -> None:
        counts.append(sys.getrefcount(self))


def _count_references() -> int:
    counts: list[int] = []
    _Probe()[0] = counts
    return counts[0]


# What this interpreter counts for a temporary, inside its `__setitem__`.
REFERENCES = _count_references()


def warn_unless_named(x: object) -> None:
    """To be called by `__setitem__`. From Python 3.14 on, a local variable counts no higher."""
    if not any(each is x for each in sys._getframe(2).f_locals.values()):
        message = (
            "This writes to a temporary, so it has no effect: a slice is a tensor of its own. "
            "Write `x[i, j] = v` for `x[i][j] = v`."
        )
        warnings.warn(message, LostWriteWarning, stacklevel=3)

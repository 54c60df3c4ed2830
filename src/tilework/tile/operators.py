"""Python's operators, for any traced value that can apply an operation by name."""

from collections.abc import Callable
from typing import Any, Self, TypeVar

from tilework.errors import TraceError

T = TypeVar("T", bound="Operators")


def _binary(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: self.apply(name, self, other)


def _reflected(name: str) -> Callable[[T, Any], T]:
    return lambda self, other: self.apply(name, other, self)


class Operators:
    """Division and remainder round down, as Python's do."""

    def apply(self, name: str, *operands: Any) -> Self:
        raise NotImplementedError

    __add__, __radd__ = _binary("add"), _reflected("add")
    __sub__, __rsub__ = _binary("subtract"), _reflected("subtract")
    __mul__, __rmul__ = _binary("multiply"), _reflected("multiply")
    __truediv__, __rtruediv__ = _binary("divide"), _reflected("divide")
    __floordiv__, __rfloordiv__ = _binary("floor_divide"), _reflected("floor_divide")
    __mod__, __rmod__ = _binary("remainder"), _reflected("remainder")
    __and__, __rand__ = _binary("and"), _reflected("and")
    __or__, __ror__ = _binary("or"), _reflected("or")
    __xor__, __rxor__ = _binary("xor"), _reflected("xor")
    __lshift__, __rlshift__ = _binary("shift_left"), _reflected("shift_left")
    __rshift__, __rrshift__ = _binary("shift_right"), _reflected("shift_right")
    __lt__, __gt__ = _binary("less"), _reflected("less")
    __le__, __ge__ = _binary("less_equal"), _reflected("less_equal")

    def __neg__(self) -> Self:
        return self.apply("negative", self)

    def __invert__(self) -> Self:
        return self.apply("not", self)

    def __abs__(self) -> Self:
        return self.apply("abs", self)

    def __bool__(self) -> bool:
        raise TraceError(
            "A traced value is not known while tracing, so Python cannot branch on it. "
            "Use `tile.where` to choose a value, or `tile.when` to guard statements."
        )

"""The methods that NumPy's users reach for, over the namespace's functions."""

import functools
import importlib
import operator
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, Self

from tilework.errors import DTypeError, ShapeError
from tilework.ir import Traced, as_shape, normalize_axis


@functools.cache
def sibling(name: str = "") -> Any:
    """The namespace, or one of its modules. They build on `Tensor`, so they are imported late."""
    return importlib.import_module(f".{name}", __package__)


def _method(name: str, positional: Sequence[str] = ("axis",)) -> Callable[..., Any]:
    """A method that calls the function `name`, and takes these keywords by position too."""

    def method(self: Any, *arguments: Any, **options: Any) -> Any:
        if len(arguments) > len(positional):
            raise DTypeError(f"`{name}` takes only {list(positional)} by position. Name the rest.")
        # NumPy's own functions pass `out=None` when they defer to a method.
        if options.get("out", self) is None:
            del options["out"]
        if options.get("dtype", self) is None:
            del options["dtype"]
        if "ddof" in options:
            options["correction"] = options.pop("ddof")
        options.update(zip(positional, arguments, strict=False))
        return getattr(sibling(), name)(self, **options)

    method.__name__, method.__doc__ = name, f"`tw.{name}` of this tensor."
    return method


def _in_place(function: Callable[[Any, Any], Any]) -> Callable[[Any, Any], Any]:
    def method(self: Any, other: Any) -> Any:
        result = function(self, other)
        if result.type != self.type:
            error = DTypeError if result.shape == self.shape else ShapeError
            raise error(
                f"An in-place operator cannot turn {self.type} into {result.type}. "
                "Convert the right operand, or assign the result, as in `x = x + y`."
            )
        self.rebind(result)
        return self

    return method


class Methods(Traced):
    __slots__ = ()

    @abstractmethod
    def rebind(self, other: Self) -> None:
        """Stand for `other`'s value from now on. Every write comes down to this."""

    __iadd__ = _in_place(operator.add)
    __isub__ = _in_place(operator.sub)
    __imul__ = _in_place(operator.mul)
    __itruediv__ = _in_place(operator.truediv)
    __ifloordiv__ = _in_place(operator.floordiv)
    __imod__ = _in_place(operator.mod)
    __ipow__ = _in_place(operator.pow)
    __imatmul__ = _in_place(operator.matmul)
    __iand__ = _in_place(operator.and_)
    __ior__ = _in_place(operator.or_)
    __ixor__ = _in_place(operator.xor)
    __ilshift__ = _in_place(operator.lshift)
    __irshift__ = _in_place(operator.rshift)

    all = _method("all")
    any = _method("any")
    argmax = _method("argmax")
    argmin = _method("argmin")
    argsort = _method("argsort")
    clip = _method("clip", ("min", "max"))
    max = _method("max")
    mean = _method("mean")
    min = _method("min")
    nonzero = _method("nonzero", ())
    prod = _method("prod")
    round = _method("round", ("decimals",))
    std = _method("std")
    sum = _method("sum")
    var = _method("var")

    def cumsum(self, axis: int | None = None, **options: Any) -> Any:
        """`tw.cumulative_sum`, over all elements if there is no `axis`."""
        return _method("cumulative_sum")(self.flatten() if axis is None else self, axis, **options)

    def cumprod(self, axis: int | None = None, **options: Any) -> Any:
        """`tw.cumulative_prod`, over all elements if there is no `axis`."""
        return _method("cumulative_prod")(self.flatten() if axis is None else self, axis, **options)

    def flatten(self) -> Self:
        """The elements in row-major order, along one axis."""
        return self.reshape(self.size)

    ravel = flatten

    def squeeze(self, axis: int | Sequence[int] | None = None) -> Any:
        """Without an `axis`, drops every axis of size 1."""
        if axis is None:
            return self.reshape([size for size in self.shape if size != 1])
        return sibling().squeeze(self, axis)

    def transpose(self, *axes: Any) -> Self:
        """Takes a permutation as one sequence or one by one. Without one, reverses the axes."""
        order: Any = axes[0] if len(axes) == 1 else axes
        return self.T if not axes or order is None else self.permute_dims(as_shape(order))  # type: ignore[arg-type]

    def swapaxes(self, first: int, second: int) -> Self:
        """The same elements, with these two axes exchanged."""
        axes = list(range(self.ndim))
        first, second = normalize_axis(first, self.ndim), normalize_axis(second, self.ndim)
        axes[first], axes[second] = second, first
        return self.permute_dims(axes)

    def __contains__(self, item: Any) -> bool:
        return bool((self == item).any())

    def __divmod__(self, other: Any) -> tuple[Self, Self]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Self, Self]:
        return self.__rfloordiv__(other), self.__rmod__(other)

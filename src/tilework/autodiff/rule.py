"""The forms in which an operation's gradient can be given, and what rules have in common."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from tilework.dtypes import DType, ElementType
from tilework.ir import Dim, Node, OperationIr, Shape, plain_dtype
from tilework.ir.rules import replace_axis


class Use(NamedTuple):
    """One use of an operation, as the backward sweep finds it."""

    op: OperationIr
    results: Sequence[Node]
    # For each result. `None` if nothing that is differentiated follows from it.
    gradients: Sequence[Node | None]
    # For each operand, whether its gradient is needed.
    wanted: Sequence[bool]

    @property
    def result(self) -> Node:
        return self.results[0]


class Piece(NamedTuple):
    """A gradient that is zero outside a slice."""

    values: Node
    starts: Shape
    steps: tuple[int, ...]


class Update(NamedTuple):
    """A gradient that is zero in most places, and so adds itself to the total of the others."""

    add_to: Callable[[Node], Node]


# It may have the shape that the operand was broadcast to, and any type of float.
Gradient: TypeAlias = Node | Piece | Update
Gradients: TypeAlias = Sequence[Gradient | None]
# `rule(use, gradient of the first result, *operands, **attributes)` gives each operand's gradient.
# Leaving out one that is wanted is an error, and never means zero.
Rule: TypeAlias = Callable[..., Gradients]


@dataclass(frozen=True)
class Formula:
    """The operation runs as it is, and has the gradient of `build(*operands, **attributes)`."""

    build: Callable[..., Any]


@dataclass(frozen=True)
class Substitute:
    """Where it is differentiated, `build(*operands, **attributes)` runs in the operation's place.

    That may keep more of its work for the backward sweep than the operation would.
    """

    build: Callable[..., Any]


@dataclass(frozen=True)
class Constant:
    """Its results are not floats, or are flat wherever they are smooth."""


@dataclass(frozen=True)
class Refusal:
    """Its results do vary with its operands, but it has no gradient."""

    remedy: str = "Write it in other operations"


Entry: TypeAlias = Rule | Formula | Substitute | Constant | Refusal


def entries(names: str, entry: Entry) -> dict[str, Entry]:
    return dict.fromkeys(names.split(), entry)


def gradient_dtype(dtype: ElementType) -> DType:
    """Floats of 8 bits or fewer would round most gradients to zero."""
    plain = plain_dtype(dtype)
    return plain if plain.bits >= 16 else DType.FP32


def widened(x: Node) -> Node:
    return x.astype(plain_dtype(x.dtype).compute)


def zeros(like: Node, shape: Shape | None = None) -> Node:
    shape = like.shape if shape is None else shape
    return like.apply("zeros", shape=shape, dtype=gradient_dtype(like.dtype))


def where(condition: Node, a: Node | float, b: Node | float) -> Node:
    return condition.apply("where", condition, a, b)


def summed(x: Node, *axes: int) -> Node:
    """The axes stay, at size 1."""
    return x.apply("sum", x, axes=axes, keepdims=True)


def broadcast(x: Node, shape: Shape) -> Node:
    return x if x.shape == shape else x.apply("broadcast_to", x, shape=shape)


def unbroadcast(x: Node, shape: Shape) -> Node:
    """The sums over the axes along which a tensor of `shape` was broadcast to that of `x`."""
    padded = (1,) * (x.ndim - len(shape)) + shape
    axes = [axis for axis, size in enumerate(x.shape) if size != padded[axis]]
    return (summed(x, *axes) if axes else x).reshape(shape)


def along(x: Node, axis: int, start: Dim, size: Dim) -> Node:
    """So many places along one axis."""
    if size == x.shape[axis]:
        return x
    starts, shape = replace_axis((0,) * x.ndim, axis, start), replace_axis(x.shape, axis, size)
    return x.apply("slice", x, starts=starts, steps=(1,) * x.ndim, shape=shape)


def positions(like: Node, axis: int) -> Node:
    """Each element's index along an axis, in a shape that broadcasts against `like`."""
    size = like.shape[axis]
    indices = like.apply("arange", shape=(size,), dtype=DType.INT64)
    return indices.reshape(replace_axis((1,) * like.ndim, axis, size))


def after(x: Node, signal: Node) -> Node:
    """`x`, which the compiler takes for a new value, and reads only once `signal` is made."""
    return x.apply("barrier", x, x.apply("stop_gradient", signal))

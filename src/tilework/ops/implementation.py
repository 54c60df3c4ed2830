"""The three forms in which an operation can be implemented."""

import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any, TypeAlias, TypeVar

from tilework.ir import Node, OperationIr, TensorType
from tilework.tile import Position, Ref, Source, Tile, widen

T = TypeVar("T")


class Reads(enum.Enum):
    """Which elements of its inputs an element of the result comes from."""

    SAME_PLACE = "the one at its own position, after broadcasting"
    SAME_ORDER = "the one with its own row-major number"
    ANYWHERE = "any"


@dataclass(frozen=True)
class Element:
    """A formula for one element of the result, which the compiler fuses into other kernels.

    `compute(at, result, *inputs, **attributes)` gets the position, the result's type, and a `Ref`
    for each input.
    """

    compute: Callable[..., Tile]
    reads: Reads = Reads.ANYWHERE
    # A view or a constant: it costs nothing to compute again wherever it is used.
    is_free: bool = False


@dataclass(frozen=True)
class Kernel:
    """A tile kernel: `source(out, *inputs, **attributes)`."""

    source: Source
    # The inputs whose elements it reads about once, so that their formulas can run inside it.
    streams: tuple[int, ...] = ()
    # Whether it writes each element once and reads none, so that what follows can run inside it.
    takes_epilogue: bool = True
    # Whether it writes in tiles along the last axis, so that an epilogue can encode blocks.
    writes_rows: bool = False
    # Whether it costs about as little as a copy, so that its result need not be kept for long.
    is_one_pass: bool = False
    # The input whose buffer it updates. It is passed as `out`, and not again.
    updates: int | None = None
    # Whether it gets a copy of that input if the buffer is still needed. If not, that is an error.
    may_copy: bool = False
    # For each input that is a weight[N, K] of a dot, the input that multiplies it.
    weights: Mapping[int, int] = field(default_factory=dict)
    # Gives the inputs as the kernel would like them, such as rounded to a narrower type.
    # It may be given its own results, and must then leave them as they are.
    prepare: Callable[..., Sequence[Node]] | None = None
    # Whether its dots go to a matrix unit, where the target has one for their types.
    uses_matrix_unit: bool = False
    # Further keyword arguments for the source.
    options: Mapping[str, Any] = field(default_factory=dict)


@dataclass(frozen=True)
class Decomposition:
    """Other operations that give the same result: `build(*inputs, **attributes)`."""

    build: Callable[..., Node | Sequence[Node]]


@dataclass(frozen=True)
class PerOperation:
    """One of the three forms, chosen for each use, whose shapes and attributes it can see."""

    choose: Callable[[OperationIr], Element | Kernel | Decomposition]


Implementation: TypeAlias = Element | Kernel | Decomposition | PerOperation


def pointwise(formula: Callable[..., Tile]) -> Element:
    """An elementwise operation. `formula` gets its inputs in the type that they compute in."""

    def compute(at: Position, result: TensorType, *inputs: Ref, **attributes: Any) -> Tile:
        return call(formula, attributes, *(widen(x.broadcast(at)) for x in inputs))

    return Element(compute, Reads.SAME_PLACE)


def call(function: Callable[..., T], attributes: Mapping[str, Any], *arguments: Any) -> T:
    """Call an implementation's function, with those of the attributes that it asks for."""
    names = _keywords(function) if attributes else ()
    wanted = {name: value for name, value in attributes.items() if names is None or name in names}
    return function(*arguments, **wanted)


@lru_cache(maxsize=1024)
def _keywords(function: Callable[..., Any]) -> frozenset[str] | None:
    """Its keyword-only parameters, or `None` if it takes any."""
    parameters = inspect.signature(function).parameters.values()
    if any(p.kind is p.VAR_KEYWORD for p in parameters):
        return None
    return frozenset(p.name for p in parameters if p.kind is p.KEYWORD_ONLY)

"""The table of rows, and what every row can count on.

A row takes a `Call`, then the operator's own arguments. PyTorch has already inferred the types of
the results, so `translate` gives a row's results their dtype, and adds or removes axes of one.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import fx
from torch._decomp import _core_aten_decompositions_post_autograd, get_decompositions

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import Dim, Shape, TensorType, element_count, plain_dtype
from tilework.tensor.tensor import Tensor, apply
from tilework.torch.sizes import Sizes

Row: TypeAlias = Callable[..., Any]
Operand: TypeAlias = Tensor | int | float
Function = TypeVar("Function", bound=Row)

# By an operator's name, with or without that of one overload.
ROWS: dict[str, Row] = {}

# PyTorch's decompositions that serve here, beyond those that lead to its core operators.
_DECOMPOSED = """
    _batch_norm_no_update _batch_norm_with_update_functional _native_batch_norm_legit
    _native_batch_norm_legit_functional adaptive_max_pool2d addmv dist linalg_vector_norm
"""


class Call(NamedTuple):
    """One use of an operator."""

    node: fx.Node
    sizes: Sizes

    @property
    def result(self) -> TensorType:
        """The type of its first result."""
        traced = self.node.meta["val"]
        return self.sizes.spec(traced if isinstance(traced, torch.Tensor) else traced[0])

    @property
    def shape(self) -> Shape:
        return self.result.shape

    @property
    def dtype(self) -> DType:
        return plain_dtype(self.result.dtype)

    @property
    def wide(self) -> DType:
        """The type that PyTorch computes in, so that a narrow float is rounded once."""
        return self.dtype.compute if self.dtype.is_float else self.dtype

    def traced(self, position: int) -> Any:
        """An argument as PyTorch traced it."""
        return fx.node.map_arg(self.node.args[position], lambda node: node.meta["val"])


def row(names: str) -> Callable[[Function], Function]:
    def register(function: Function) -> Function:
        ROWS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def find_row(target: Any) -> Row | None:
    if not isinstance(target, torch._ops.OpOverload) or target.namespace not in ("aten", "prims"):
        return None
    name = target.__name__ if target.namespace == "aten" else f"prims::{target.__name__}"
    return ROWS.get(name) or ROWS.get(name.partition(".")[0])


@functools.cache
def decompositions() -> dict[Any, Callable[..., Any]]:
    """For operators without a row. Random ones stay whole, to draw what PyTorch would."""
    more = get_decompositions([getattr(torch.ops.aten, name) for name in _DECOMPOSED.split()])
    table: dict[Any, Any] = {**_core_aten_decompositions_post_autograd(), **more}
    return {
        target: rule
        for target, rule in table.items()
        if find_row(target) is None and torch.Tag.nondeterministic_seeded not in target.tags
    }


def translate(call: Call, tensor_of: Callable[[fx.Node], Any]) -> Any:
    """The node's result or results. A symbolic number is a size or a 0-d tensor, by its role."""
    node: Any = call.node
    traced = node.meta["val"]
    if isinstance(traced, torch.Tensor) and 0 in call.shape:
        return tw.zeros(call.shape, dtype=call.dtype)

    def size_of(size: fx.Node) -> Any:
        return call.sizes.dim(size.meta["val"])

    def argument(given: Any, parameter: torch.Argument) -> Any:
        is_size = "int" in str(parameter.type).lower()
        return fx.node.map_arg(given, size_of if is_size else tensor_of)

    parameters = {parameter.name: parameter for parameter in node.target._schema.arguments}
    arguments = map(argument, node.args, parameters.values())
    keywords = {name: argument(given, parameters[name]) for name, given in node.kwargs.items()}
    function: Any = find_row(node.target)
    results = function(call, *arguments, **keywords)
    if isinstance(traced, torch.Tensor):
        return _conform(results, call.result)
    pairs = zip(results, traced, strict=True)
    return [None if y is None else _conform(x, call.sizes.spec(y)) for x, y in pairs]


def _conform(x: Tensor, spec: Any) -> Tensor:
    if 0 in spec.shape:
        return tw.zeros(spec.shape, dtype=spec.dtype)
    return reshaped(x.astype(spec.dtype), spec.shape)


def reshaped(x: Tensor, shape: Shape) -> Tensor:
    """`reshape`, also where only PyTorch's guards show that the counts of elements are equal."""
    if x.shape == shape:
        return x
    x, count = unreshaped(x), element_count(shape)
    if x.size == count:
        return x.reshape(shape)
    if isinstance(x.size, int) and isinstance(count, int):
        raise UnsupportedError(f"it gives {list(x.shape)} in place of {list(shape)}")
    return cropped(x.reshape(-1), (count,)).reshape(shape)


def unreshaped(x: Tensor) -> Tensor:
    """What `x` is a reshape of, or else `x`."""
    step = x.value.step
    return Tensor(step.inputs[0]) if step and step.form.operation.name == "reshape" else x


def fitted(x: Tensor, shape: Shape) -> Tensor:
    """For `x` that broadcasts to `shape`: the same, with each size written as it is there."""
    sizes: list[Dim] = [*x.shape]
    for axis in range(-x.ndim, 0):
        sizes[axis] = 1 if sizes[axis] == 1 else shape[axis]
    return cropped(x, tuple(sizes))


def cropped(x: Tensor, shape: Shape, axis: int = 0, start: Dim = 0, step: int = 1) -> Tensor:
    """The part of this shape that begins at `start` along `axis`, and at 0 along the others."""
    if shape == x.shape:
        return x
    starts = tuple(start if each == axis else 0 for each in range(x.ndim))
    steps = tuple(step if each == axis else 1 for each in range(x.ndim))
    return apply("slice", x, starts=starts, steps=steps, shape=shape)


def converted(x: Operand, dtype: DType) -> Operand:
    """An operand in the type that it is promoted to. An integer wraps around, as in PyTorch."""
    if isinstance(x, Tensor):
        return x.astype(dtype)
    if dtype.is_integer:
        return (int(x) - int(dtype.min)) % (1 << dtype.bits) + int(dtype.min)
    return float(x) if dtype.is_float else bool(x)


def filled(shape: Shape, value: Operand, dtype: DType) -> Tensor:
    return tw.full(shape, converted(value, dtype), dtype=dtype)


def with_axis(x: Tensor) -> Tensor:
    """PyTorch lets a 0-d tensor pass for a vector."""
    return x if x.ndim else x.reshape(1)

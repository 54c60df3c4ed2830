"""A user's operation, and how far it may fuse, which is read off its traced body."""

import os
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from msgspec.structs import replace

from tilework import tile
from tilework.dtypes import DType
from tilework.errors import DTypeError, RegistryError, ShapeError
from tilework.ir import Attributes, Node, OperationIr, TensorType, plain_dtype, tensor_type
from tilework.ir.rules import broadcast_shapes
from tilework.ops.implementation import (
    Decomposition,
    Element,
    Kernel,
    PerOperation,
    call,
    pointwise,
)
from tilework.ops.registry import OperationRegistry
from tilework.tile import Ref, ir
from tilework.tile.bounds import Bounds

PREFIX = "custom."
# Attributes of our own, which are no identifiers and so cannot clash with a user's.
_TOKEN = "defined as"
# On a use whose first input is the zeros that its result starts as.
_STARTS_AS_ZEROS = "starts as zeros"


@dataclass(frozen=True, eq=False)
class Definition:
    name: str
    function: Callable[..., Any]
    is_kernel: bool
    result: Callable[..., TensorType] | None
    # For cache keys. Nothing on disk identifies a user's function, so no other process has this.
    token: str = field(default_factory=lambda: os.urandom(16).hex())

    def check(self, types: tuple[TensorType, ...], attributes: Attributes) -> TensorType:
        """The result's type. The body is traced, so that its errors come at the line of the use."""
        return _analyse(self, types, attributes).result

    def implement(self, op: OperationIr) -> Element | Kernel | Decomposition:
        attributes = Attributes({k: v for k, v in op.attributes.items() if k.isidentifier()})
        starts_as_zeros = _STARTS_AS_ZEROS in op.attributes
        types = tuple(TensorType(getattr(x, "shape", ()), x.dtype) for x in op.operands)
        found = _analyse(self, types[starts_as_zeros:], attributes)
        if [x.type for x in op.results] != [found.result]:
            raise ShapeError(f"`{op}` gives {found.result} as it is now defined. Trace it again.")
        if not self.is_kernel:
            return pointwise(lambda *tiles: self.function(*tiles, **attributes))

        def body(*refs: Ref) -> None:
            self.function(*(ref.checked() for ref in refs), **attributes)

        if found.writes_each_once:
            return Kernel(tile.kernel(body), found.streams)
        if starts_as_zeros:
            return Kernel(tile.kernel(body), takes_epilogue=False, updates=0)
        return Decomposition(partial(_start_as_zeros, op))


def _start_as_zeros(op: OperationIr, *inputs: Node) -> Sequence[Node]:
    builder, result = inputs[0].builder, op.results[0].type
    zeros = builder.apply("full", 0, shape=result.shape, dtype=result.dtype)
    attributes = {**op.attributes, _STARTS_AS_ZEROS: True}
    return builder.custom(op.name, [zeros, *inputs], [result], attributes)


definitions: dict[str, Definition] = {}


def define(definition: Definition) -> None:
    """A new name changes no cached Program, since only graphs that carry its token can use it."""
    is_new = definition.name not in definitions
    OperationRegistry.instance().register(
        definition.name,
        lambda context, precision: PerOperation(definition.implement),
        replace=True,
        in_graph_key=is_new,
    )
    definitions[definition.name] = definition


def stamp(op: OperationIr) -> OperationIr:
    """A user's operation gains its definition's token as an attribute. Any other stays as it is."""
    if not op.name.startswith(PREFIX):
        return op
    if op.name not in definitions:
        raise RegistryError(
            f"The graph uses the custom operation {op.name.removeprefix(PREFIX)!r}, which this "
            "process has not defined. Import the module that defines it with `custom_op`."
        )
    return replace(op, attributes=Attributes({**op.attributes, _TOKEN: definitions[op.name].token}))


@dataclass(frozen=True)
class _Analysis:
    result: TensorType
    # Whether it writes every element of its result once and reads none.
    writes_each_once: bool = True
    streams: tuple[int, ...] = ()


@lru_cache(maxsize=1024)
def _analyse(
    definition: Definition, types: tuple[TensorType, ...], attributes: Attributes
) -> _Analysis:
    result = _result_type(definition, types, attributes)
    source = definition.function if definition.is_kernel else _looped(definition.function)
    buffers = [tile.Buffer(*result, writable=True), *(tile.Buffer(*x) for x in types)]
    kernel = tile.kernel(lambda *refs: source(*refs, **attributes)).trace(*buffers)

    accesses = defaultdict[ir.Parameter, list[_Access]](list)
    for access in _accesses(kernel.body, kernel.grid, is_certain=True):
        accesses[access.view.buffer].append(access)
    out, *inputs = (accesses[parameter] for parameter in kernel.parameters)
    streams = (i for i, reads in enumerate(inputs) if all(x.varies_with_loops for x in reads))
    fills = len(out) == 1 and out[0].view.shape == result.shape and out[0].fills(Bounds(kernel))
    return _Analysis(result, fills, tuple(streams))


def _result_type(
    definition: Definition, types: Sequence[TensorType], attributes: Mapping[str, Any]
) -> TensorType:
    if definition.is_kernel:
        usual = types[0]
    else:
        usual = TensorType(broadcast_shapes(*(x.shape for x in types)), types[0].dtype)
    given = call(definition.result, attributes, *types) if definition.result else None
    if definition.result and not (isinstance(given, tuple) and len(given) == 2):
        raise DTypeError(f"The `result` of {definition.name} gave {given!r}. Give a `TensorSpec`.")
    result = tensor_type(*given) if given else TensorType(usual.shape, plain_dtype(usual.dtype))
    if not isinstance(result.dtype, DType) or result.dtype.is_packed:
        raise DTypeError(
            f"{definition.name} cannot give {result.dtype}, whose elements share bytes. "
            "Give a wider type, and convert or quantize that."
        )
    if not definition.is_kernel and result.shape != usual.shape:
        raise ShapeError(f"A formula gives the shape {usual.shape}. Write a kernel for another.")
    return result


def _looped(formula: Callable[..., tile.Tile]) -> Callable[..., None]:
    def source(out: Ref, *inputs: Ref, **attributes: Any) -> None:
        for at in tile.grid(*out.shape):
            out[at] = formula(*(tile.widen(x.broadcast(at)) for x in inputs), **attributes)

    return source


@dataclass(frozen=True)
class _Access:
    view: ir.View
    index: tuple[ir.Value, ...]
    loops: ir.Axes
    # Whether it is a write that no condition governs.
    always_writes: bool

    @property
    def _axes(self) -> list[ir.Axis | None]:
        return [x.axis if isinstance(x, ir.Index) else None for x in self.index]

    @property
    def varies_with_loops(self) -> bool:
        return set(self.loops) <= set(self._axes)

    def fills(self, bounds: Bounds) -> bool:
        """Whether each dimension has an axis of its own, which runs over exactly its length."""
        axes = self._axes
        if not (self.always_writes and self.varies_with_loops and len(set(axes)) == len(axes)):
            return False
        return all(
            axis and bounds.of(axis.start) == (0, 0) and bounds.of(axis.stop) == (size, size)
            for axis, size in zip(axes, self.view.shape, strict=True)
        )


def _accesses(body: Sequence[ir.Statement], loops: ir.Axes, is_certain: bool) -> Iterator[_Access]:
    for statement in body:
        match statement:
            case ir.Loop(axis=axis, body=inner):
                yield from _accesses(inner, (*loops, axis), is_certain)
            case ir.When(body=inner):
                yield from _accesses(inner, loops, is_certain=False)
            case ir.Load(view=view, operands=index):
                yield _Access(view, index, loops, always_writes=False)
            case ir.Store(writes=writes):
                yield from (_Access(x.view, x.index, loops, is_certain) for x in writes)

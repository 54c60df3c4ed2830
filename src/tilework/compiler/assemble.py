"""Traces a group into one tile kernel."""

from collections.abc import Mapping
from functools import partial

from tilework import tile
from tilework.compiler.groups import Group, Step
from tilework.compiler.simplify import operand_dtype
from tilework.dtypes import DType, ElementType, Quantized
from tilework.ir import OperationIr, Scalar, Shape, TensorIr, TensorType, element_count, plain_dtype
from tilework.ops import Element, Reads
from tilework.ops.implementation import call
from tilework.tile import Packing, Position, Ref, Tile, ir
from tilework.tile.memory import memory_ref
from tilework.tile.refs import ComputedRef, EpilogueRef, reshape_position
from tilework.tile.source import trace
from tilework.tile.tracer import emit

Memo = dict[object, Tile]


def assemble(
    group: Group, packings: Mapping[int, Packing], scalars: Mapping[int, DType]
) -> ir.Kernel:
    """The kernel's parameters are the group's result, and then its inputs.

    By a tensor's id, `packings` has its layout, and `scalars` the type in which it is passed.
    """
    out = ir.Parameter("out", writable=True)
    inputs = {x.id: ir.Parameter(f"in{i}", scalars.get(x.id)) for i, x in enumerate(group.inputs)}
    working = [step for step in group.steps if not _is_free(step)] or group.steps[-1:]
    name = "_".join(list(dict.fromkeys(step.op.name for step in working))[-4:])
    return trace(name, [out, *inputs.values()], _Assembly(group, out, inputs, packings).run)


def _is_free(step: Step) -> bool:
    return isinstance(step.implementation, Element) and step.implementation.is_free


class _Assembly:
    def __init__(
        self,
        group: Group,
        out: ir.Parameter,
        inputs: Mapping[int, ir.Parameter],
        packings: Mapping[int, Packing],
    ) -> None:
        self._group, self._out, self._inputs, self._packings = group, out, inputs, packings
        self._steps = {step.result.id: step for step in group.steps}
        self._is_flat = _is_flat(group) and packings.keys().isdisjoint(inputs)
        # In an epilogue, the element that the kernel has just made.
        self._in_flight: dict[int, Tile] = {}

    def run(self) -> None:
        result = self._group.result
        out = memory_ref(
            self._out, self._shape(result), result.dtype, self._packings.get(result.id)
        )
        if self._group.anchor is None:
            self._elementwise(out)
            return
        step, kernel = self._group.anchor
        if step is not self._group.steps[-1]:
            epilogue = partial(self._epilogue, step.result, out)
            out = EpilogueRef(step.result.shape, plain_dtype(step.result.dtype), epilogue)
        inputs = [x for i, x in enumerate(self._operands(step.op, None)) if i != kernel.updates]
        call(kernel.source.function, {**step.op.attributes, **kernel.options}, out, *inputs)

    def _elementwise(self, out: Ref) -> None:
        value = self._computed(self._group.steps[-1], None)
        if isinstance(out.dtype, DType) and out.dtype.is_packed:
            # Rows of odd length share bytes, which only one task may write.
            out, value = (ref.reshape((element_count(out.shape),)) for ref in (out, value))
        elif isinstance(out.dtype, Quantized):
            # Blocks run along the innermost loop.
            axis, rank = out.dtype.axis % len(out.shape), len(out.shape)
            order = (*range(axis), *range(axis + 1, rank), axis)
            out, value = out.permute(order), value.permute(order)
        for at in tile.grid(*out.shape):
            out[at] = value[at]

    def _epilogue(self, made: TensorIr, out: Ref, at: Position, value: Tile) -> None:
        self._in_flight[made.id] = value
        at = at if made.shape == out.shape else reshape_position(at, made.shape, out.shape)
        out[at] = self._computed(self._group.steps[-1], None)[at]

    def _shape(self, x: TensorIr) -> Shape:
        return (element_count(x.shape),) if self._is_flat and x.shape else x.shape

    def _operands(self, op: OperationIr, memo: Memo | None) -> list[Ref]:
        return [
            _literal(x, operand_dtype(op, position))
            if isinstance(x, Scalar)
            else self._ref(x, memo)
            for position, x in enumerate(op.operands)
        ]

    def _ref(self, x: TensorIr, memo: Memo | None) -> Ref:
        if x.id in self._in_flight:
            return ComputedRef(x.shape, x.dtype, lambda _: self._in_flight[x.id])
        if x.id in self._steps:
            return self._computed(self._steps[x.id], memo)
        parameter = self._inputs[x.id]
        if parameter.dtype is None:
            return memory_ref(parameter, self._shape(x), x.dtype, self._packings.get(x.id))
        argument = partial(emit, ir.Argument, parameter.dtype, [], parameter)
        return ComputedRef((), x.dtype, lambda _: tile.astype(argument(), plain_dtype(x.dtype)))

    def _computed(self, step: Step, memo: Memo | None) -> Ref:
        """A step's result. `memo` holds the elements that one read from outside has computed."""
        assert isinstance(step.implementation, Element)
        compute, op = step.implementation.compute, step.op
        result = TensorType(self._shape(step.result), step.result.dtype)

        def element(at: Position) -> Tile:
            known = {} if memo is None else memo
            # Broadcasting makes a new zero at each read, so constants go by their values.
            key = step, *(i.node.value if isinstance(i.node, ir.Constant) else i.node for i in at)
            if key not in known:
                value = call(compute, op.attributes, at, result, *self._operands(op, known))
                known[key] = tile.astype(value, plain_dtype(result.dtype))
            return known[key]

        return ComputedRef(result.shape, result.dtype, element)


def _literal(scalar: Scalar, dtype: ElementType) -> Ref:
    """A number that a decomposition wrote, which is compiled in."""
    return ComputedRef((), dtype, lambda _: tile.astype(scalar.value, plain_dtype(dtype)))


def _is_flat(group: Group) -> bool:
    """Whether shapes do not matter, so that one long loop can take every element."""
    tensors = [group.result, *group.inputs]
    return (
        all(isinstance(s.implementation, Element) for s in group.steps)
        and all(getattr(s.implementation, "reads", None) is not Reads.ANYWHERE for s in group.steps)
        and all(x.id in group.aligned or not x.shape for x in group.inputs)
        and all(isinstance(x.dtype, DType) or x.dtype.axis == -1 for x in tensors)
        and all(
            element_count(s.result.shape) == element_count(group.result.shape) or not s.result.shape
            for s in group.steps
        )
    )

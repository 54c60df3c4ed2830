"""Runs tile IR with NumPy, slowly and plainly. It defines what every back end must compute."""

import itertools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, cast, from_bits, to_bits, to_numpy_dtype
from tilework.errors import IndexOutOfRangeError
from tilework.ir import Dim, evaluate
from tilework.tile import ir

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "erf": np.vectorize(math.erf, otypes=[float]),
    "gelu": np.vectorize(lambda x: x * math.erfc(-x / math.sqrt(2)) / 2, otypes=[float]),
    "silu": lambda x: x / (1 + np.exp(-x, dtype=float)),
    "rough_exp": np.exp,
    "rough_gelu": lambda x: _FUNCTIONS["gelu"](x),
    # NumPy refuses negative powers of integers, which truncate.
    "pow": lambda x, y: (
        x**y
        if x.dtype.kind == "f"
        else np.where(y < 0, (abs(x) == 1) * x ** (y & 1), x ** (y * (y >= 0)))
    ),
}


def interpret(
    kernel: ir.Kernel,
    arguments: Sequence[Any],
    sizes: Mapping[str, int] | None = None,
    tile_size: int = 64,
) -> None:
    """Run `kernel` on its parameters: a flat `uint8` array for each buffer, or a number."""
    # Tiles hold whole blocks.
    tile_size = math.lcm(tile_size, *kernel.block_groups())
    machine = _Machine(dict(zip(kernel.parameters, arguments, strict=True)), sizes or {}, tile_size)
    with np.errstate(all="ignore"):
        machine.run(kernel.prologue)
        for tiles in itertools.product(*map(machine.tiles, kernel.grid)):
            machine.positions.update(zip(kernel.grid, tiles, strict=True))
            machine.run(kernel.body)
    if machine.strayed:
        raise IndexOutOfRangeError(f"An index in the kernel {kernel.name} is out of range.")


class _Machine:
    """Holds each value as an array with one dimension for each of its axes."""

    def __init__(
        self, arguments: Mapping[ir.Parameter, Any], sizes: Mapping[str, int], tile_size: int
    ) -> None:
        self._arguments = arguments
        self._sizes = sizes
        self._tile_size = tile_size
        self._arrays: dict[ir.Value | ir.Variable, Array] = {}
        self.positions: dict[ir.Axis, Array] = {}
        self.strayed = False

    def tiles(self, axis: ir.Axis) -> list[Array]:
        positions = self._range(axis)
        size = axis.size or self._tile_size
        return [positions[i : i + size] for i in range(0, len(positions), size)]

    def _range(self, axis: ir.Axis) -> Array:
        return np.arange(
            int(self._arrays[axis.start]), int(self._arrays[axis.stop]), dtype=np.int64
        )

    def run(self, body: list[ir.Statement]) -> None:
        for statement in body:
            match statement:
                case ir.Loop(axis, inner):
                    for positions in self.tiles(axis):
                        self.positions[axis] = positions
                        self.run(inner)
                case ir.When(condition, inner):
                    if self._arrays[condition]:
                        self.run(inner)
                case ir.Assign(variable, value):
                    self._arrays[variable] = self._spread(value, variable.axes)
                case ir.Store(writes, condition):
                    wanted = condition is None or self._spread(condition, statement.axes)
                    for write in writes:
                        self._write(write, statement.axes, wanted)
                case _:
                    self._arrays[statement] = cast(self._compute(statement), statement.dtype)

    def _spread(self, value: ir.Value, axes: ir.Axes) -> Array:
        """Broadcast `value` to `axes`, which include its own."""
        lengths = [len(self.positions[axis]) for axis in axes]
        kept = [n if axis in value.axes else 1 for axis, n in zip(axes, lengths, strict=True)]
        return np.broadcast_to(self._arrays[value].reshape(kept), lengths)

    def _compute(self, value: ir.Value) -> Any:
        match value:
            case ir.Constant(value=number):
                return np.array(number, to_numpy_dtype(value.dtype))
            case ir.Argument(parameter=parameter):
                return np.array(self._arguments[parameter])
            case ir.Size(symbol=symbol):
                return np.array(self._sizes[symbol])
            case ir.Index(axis=axis):
                if axis.whole:
                    self.positions[axis] = self._range(axis)
                return self.positions[axis] if value.axes else self.positions[axis][0]
            case ir.Read(variable=variable):
                return self._arrays[variable]
            case ir.Load(view=view):
                positions, inside = self._locate(view, value.operands, value.axes)
                codes = np.zeros(inside.shape, f"u{view.dtype.alignment}")
                codes[inside] = self._codes(view, positions[inside])
                return from_bits(codes, view.dtype)
            case ir.Reduce(name=name, axis=axis, operands=(x,)):
                axes = ir.merge_axes([x.axes, (axis,)])
                initial = ir.identity(name, x.dtype)
                return getattr(np, name).reduce(
                    self._spread(x, axes), axes.index(axis), initial=initial
                )
            case ir.Edge(axis=axis, is_last=is_last, operands=(x,)):
                axes = ir.merge_axes([x.axes, (axis,)])
                return np.take(self._spread(x, axes), -is_last, axes.index(axis))
            case ir.Scan(name=name, axis=axis, operands=(x,)):
                array = self._spread(x, value.axes)
                return getattr(np, name).accumulate(array, value.axes.index(axis), array.dtype)
            case ir.BlockReduce(name=name, axis=axis, group=group, operands=(x,)):
                array, along = self._spread(x, value.axes), value.axes.index(axis)
                starts = np.arange(0, array.shape[along], group)
                return np.repeat(getattr(np, name).reduceat(array, starts, along), group, along)
            case ir.Dot(axis=axis, operands=(lhs, rhs, start)):
                a, b = (
                    np.moveaxis(cast(self._arrays[x], value.dtype), x.axes.index(axis), -1)
                    for x in (lhs, rhs)
                )
                return self._spread(start, value.axes) + a @ b.T
        operands = [self._spread(operand, value.axes) for operand in value.operands]
        match value:
            case ir.Checked(size=size):
                self.strayed |= not self._is_inside(operands[1], size).all()
            case ir.Lookup(table=table):
                codes = np.where((operands[0] >= 0) & (operands[0] < len(table)), operands[0], 0)
                return np.array(table, np.float32)[codes]
            case ir.Apply(name="bitcast", operands=(x,)):
                return from_bits(to_bits(operands[0], x.dtype), value.dtype)
            case ir.Apply(name=name) if name != "cast":
                return (_FUNCTIONS.get(name) or getattr(np, name))(*operands)
        return operands[0]

    def _is_inside(self, index: Array, size: Dim) -> Array:
        return np.asarray((index >= 0) & (index < evaluate(size, self._sizes)))

    def _locate(
        self, view: ir.View, index: tuple[ir.Value, ...], axes: ir.Axes, wanted: Array | bool = True
    ) -> tuple[Array, Array]:
        """Each element's position in the buffer, and whether it lies inside the tensor."""
        arrays = [self._spread(i, axes) for i in index]
        inside = np.ones([len(self.positions[axis]) for axis in axes], bool)
        for array, size in zip(arrays, view.shape, strict=True):
            inside &= self._is_inside(array, size)
        self.strayed |= bool((wanted & ~inside).any())
        inside &= wanted
        positions = view.layout.locate(arrays, lambda size: evaluate(size, self._sizes))
        return np.broadcast_to(positions, inside.shape), inside

    def _items(self, view: ir.View) -> Array:
        buffer: Array = self._arguments[view.buffer]
        width = view.dtype.alignment
        return buffer[: len(buffer) // width * width].view(f"u{width}")

    def _codes(self, view: ir.View, positions: Array) -> Any:
        if view.dtype.is_packed:
            return self._items(view)[positions // 2] >> (positions % 2 * 4) & 15
        return self._items(view)[positions]

    def _write(self, write: ir.Write, axes: ir.Axes, wanted: Array | bool) -> None:
        positions, inside = self._locate(write.view, write.index, axes, wanted)
        dtype: DType = write.view.dtype
        positions, codes = (
            positions[inside],
            to_bits(self._spread(write.value, axes), dtype)[inside],
        )
        items = self._items(write.view)
        if dtype.is_packed:
            # A byte is written whole, from its even element on.
            odd = positions % 2 == 1
            items[positions[~odd] // 2] = codes[~odd]
            items[positions[odd] // 2] |= codes[odd] << 4
        else:
            items[positions] = codes

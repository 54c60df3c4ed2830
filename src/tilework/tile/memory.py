"""Tensors that lie in buffers: plain or quantized, row-major or packed."""

from dataclasses import dataclass, replace
from typing import Any

from tilework.dtypes import Affine, Block, BlockFormat, DType, ElementType, Quantized, storage_bytes
from tilework.errors import TraceError
from tilework.ir import Dim, Shape, exact_div, round_up
from tilework.tile import ir, language
from tilework.tile.layout import Layout, Packing, Stride
from tilework.tile.panels import panel_format
from tilework.tile.refs import ComputedRef, Position, Ref, join_digits
from tilework.tile.tracer import Operand, Tile, astype, current, emit


class _MemoryRef(Ref):
    def __init__(self, view: ir.View, shape: Shape, dtype: ElementType) -> None:
        super().__init__(shape, dtype)
        self._buffer, self.is_packed = view.buffer, view.packing is not None

    def checked(self) -> Ref:
        return self

    def as_bytes(self) -> Ref:
        if self.is_packed:
            raise TraceError("This weight is packed for a dot. Read its elements, not its bytes.")
        return memory_ref(self._buffer, (storage_bytes(self.dtype, self.shape),), DType.UINT8)


class PlainRef(_MemoryRef):
    def __init__(self, view: ir.View) -> None:
        super().__init__(view, view.shape, view.dtype)
        self.view = view
        # Addresses and bounds checks need every symbol of the shape.
        current().require(*view.shape)

    def reshape(self, shape: Shape) -> Ref:
        if self.is_packed:
            return super().reshape(shape)
        return memory_ref(self._buffer, shape, self.dtype)

    def load(self, position: Position) -> Tile:
        view, position = self._simplest(position)
        return emit(ir.Load, view.dtype, position, view)

    def _simplest(self, position: Position) -> tuple[ir.View, Position]:
        if self.view.layout != Layout.row_major(self.shape):
            return self.view, position
        position, shape = join_digits(position, self.shape)
        return replace(self.view, shape=shape, layout=Layout.row_major(shape)), position

    def store(self, position: Position, value: Operand) -> None:
        current().record(ir.Store((self.write(position, value),)))

    def write(self, position: Position, value: Operand) -> ir.Write:
        view, position = self._simplest(position)
        index = tuple(i.node for i in position)
        return ir.Write(view, index, astype(value, self.view.dtype).node)


@dataclass(frozen=True)
class _Namespace:
    """The tile language, as a block format's functions expect it."""

    group: int
    along: Tile

    astype = staticmethod(astype)
    bitcast = staticmethod(language.bitcast)
    where = staticmethod(language.where)
    abs = staticmethod(language.abs)
    round = staticmethod(language.round)
    minimum = staticmethod(language.minimum)
    maximum = staticmethod(language.maximum)
    lookup = staticmethod(language.lookup)

    def block_max(self, x: Tile) -> Tile:
        return self._reduce("maximum", x, self.group)

    def block_sum(self, x: Tile) -> Tile:
        return self._reduce("add", x, self.group)

    def run_sums(self, x: Tile, run: int) -> Tile:
        return self._reduce("add", x, run)

    def pack(self, codes: Tile, bits: int) -> Tile:
        run = 8 // bits
        return self._reduce("add", codes << astype(self.along % run * bits, codes.dtype), run)

    def _reduce(self, name: str, x: Tile, group: int) -> Tile:
        if not self.along.node.axes:
            raise TraceError("Write a quantized tensor in tiles, which hold whole blocks.")
        axis = self.along.node.axes[-1]
        axes = ir.merge_axes([x.node.axes, (axis,)])
        node = ir.BlockReduce(x.dtype, axes, (x.node,), name, axis, group)
        return Tile(current().record(node))


class BlockRef(_MemoryRef):
    """A quantized tensor's blocks. Reading decodes to FP32, and writing encodes."""

    def __init__(
        self,
        buffer: ir.Parameter,
        shape: Shape,
        dtype: Quantized,
        packing: Packing | None,
        start: Dim,
    ) -> None:
        """The blocks begin `start` bytes into `buffer`."""
        format, blocks = dtype.format, dtype.block_grid(shape)
        # Each is indexed by block, and then by item.
        self.fields = {
            field.name: PlainRef(
                ir.View(
                    buffer,
                    field.dtype,
                    (*blocks, field.count),
                    _field_layout(format, field.name, blocks, packing, start),
                    packing,
                )
            )
            for field in format.fields
        }
        super().__init__(next(iter(self.fields.values())).view, shape, dtype)
        self.format, self._axis, self._start = format, len(shape) + dtype.axis, start

    def reshape(self, shape: Shape) -> Ref:
        group = self.format.group
        is_last = self._axis == len(self.shape) - 1
        keeps_blocks = group == 1 or (is_last and shape and exact_div(shape[-1], group) is not None)
        if self.is_packed or not keeps_blocks:
            return super().reshape(shape)
        return BlockRef(self._buffer, shape, Quantized(self.format), None, self._start)

    def affine(self, position: Position) -> Affine:
        return self.format.decode(*self._decoding(position))

    def _joined(self, position: Position) -> tuple[Ref, Position]:
        """The same element, with each index that a reshape split made whole."""
        if self.is_packed or self._axis != len(self.shape) - 1 or self.format.outer:
            return self, position
        position, shape = join_digits(position, self.shape)
        return (self if shape == self.shape else self.reshape(shape)), position

    def load(self, position: Position) -> Tile:
        joined, position = self._joined(position)
        if joined is not self:
            return joined.load(position)
        value = self.format.value(*self._decoding(position))
        if self._axis != len(self.shape) - 1 or self.format.outer:
            return Tile(value.node)
        views = {name: field.view for name, field in self.fields.items()}
        index = tuple(i.node for i in position)
        return emit(ir.Decoded, DType.FP32, [value], self.format, views, index)

    def store(self, position: Position, value: Operand) -> None:
        joined, position = self._joined(position)
        if joined is not self:
            joined.store(position, value)
            return
        if self.format.encode is None:
            raise TraceError(f"The format {self.format.name} can be read, but has no encoder.")
        xp, block, item = self._split(position)
        writes = []
        for name, items in self.format.encode(xp, astype(value, DType.FP32)).items():
            # An item of a field stands for a run of the block's elements.
            run = self.format.group // self.format.field(name).count
            index = item if run == 1 else item // run
            writes.append(self.fields[name].write((*block, index), items))
        current().record(ir.Store(tuple(writes)))

    def _split(self, position: Position) -> tuple[_Namespace, Position, Tile]:
        group = self.format.group
        if group == 1:
            item = astype(0, ir.INDEX)
            return _Namespace(group, item), position, item
        along = position[self._axis]
        block = (*position[: self._axis], along // group, *position[self._axis + 1 :])
        return _Namespace(group, along), block, along % group

    def _decoding(self, position: Position) -> tuple[_Namespace, Block, Tile]:
        xp, block, item = self._split(position)
        return xp, lambda name, index=0: self.fields[name][(*block, index)], item


class ScaledRef(_MemoryRef):
    """A quantized tensor with outer scales. Reading decodes to FP32."""

    def __init__(
        self, buffer: ir.Parameter, shape: Shape, dtype: Quantized, packing: Packing | None
    ) -> None:
        count, stored = (
            (dtype.scale_count(shape),),
            packed_type(shape, dtype, packing)[1] if packing else shape,
        )
        self.scales = PlainRef(ir.View(buffer, DType.FP32, count, Layout.row_major(count), None))
        self.blocks = BlockRef(buffer, shape, dtype, packing, dtype.scale_bytes(stored))
        super().__init__(replace(self.scales.view, packing=packing), shape, dtype)
        self.format, self.axis = dtype.format, len(shape) + dtype.axis
        self._span = dtype.scale_span(len(shape))

    def load(self, position: Position) -> Tile:
        return self.blocks[position] * self.scales[self._channel(position)]

    def store(self, position: Position, value: Operand) -> None:
        raise TraceError(
            f"The scales of {self.format.name} depend on many tiles, so a kernel cannot write it. "
            "Write floats, and quantize them afterwards."
        )

    def divided(self, x: Ref, scales: Ref) -> Ref:
        """What the blocks must hold for this tensor to be `x` under `scales`."""

        def element(position: Position) -> Tile:
            return astype(x[position], DType.FP32) / scales[self._channel(position)]

        return ComputedRef(self.shape, DType.FP32, element)

    def _channel(self, position: Position) -> Operand:
        return 0 if len(self._span) == len(position) else position[self.axis]


def memory_ref(
    buffer: ir.Parameter, shape: Shape, dtype: ElementType, packing: Packing | None = None
) -> Ref:
    """The tensor that `buffer` holds, in row-major order or packed."""
    if isinstance(dtype, DType):
        layout = Layout.row_major(shape) if packing is None else _panel_layout(shape, packing)
        return PlainRef(ir.View(buffer, dtype, shape, layout, packing))
    if dtype.format.outer:
        return ScaledRef(buffer, shape, dtype, packing)
    if packing is not None:
        dtype = Quantized(panel_format(dtype.format, packing))
    return BlockRef(buffer, shape, dtype, packing, 0)


def packed_type(shape: Shape, dtype: ElementType, packing: Packing) -> tuple[ElementType, Shape]:
    """A type and a shape that take as many bytes as the packed tensor."""
    if isinstance(dtype, Quantized):
        dtype = Quantized(panel_format(dtype.format, packing), dtype.axis)
    return dtype, (round_up(shape[0], packing.panel), shape[1])


def _panel_layout(shape: Shape, packing: Packing) -> Layout:
    panel, depth = packing.panel, packing.depth
    return Layout((Stride(panel * shape[1], panel, depth), Stride(panel * depth, depth, 1)))


def _field_layout(
    format: BlockFormat, name: str, blocks: Shape, packing: Packing | None, start: Dim
) -> Layout:
    panel = 1 if packing is None else packing.panel
    bits = format.field(name).dtype.bits
    offset, block = 8 * panel * format.offset(name), panel * format.block_bits
    if offset % bits or block % bits:
        raise TraceError(
            f"The field {name} of the format {format.name} is not aligned to its type. "
            "Reorder the fields, or declare it as bytes."
        )
    first: Any = (8 * start + offset) // bits
    block //= bits
    if packing is None:
        return Layout((*Layout.row_major(blocks, block).strides, Stride(1)), first)
    return Layout((Stride(block * blocks[1], panel, 1), Stride(block), Stride(panel)), first)

"""Tensors that lie in buffers: plain or quantized, row-major or packed."""

from collections.abc import Mapping
from dataclasses import dataclass

from tilework.dtypes import Affine, Block, BlockFormat, DType, ElementType, Quantized, storage_bytes
from tilework.errors import TraceError
from tilework.ir import Shape, exact_div, round_up, symbols
from tilework.tile import ir, language
from tilework.tile.layout import Layout, Packing, Stride
from tilework.tile.panels import panel_format
from tilework.tile.refs import Position, Ref
from tilework.tile.tracer import Operand, Tile, astype, current, emit


class _MemoryRef(Ref):
    def __init__(self, view: ir.View, shape: Shape, dtype: ElementType) -> None:
        super().__init__(shape, dtype)
        self._buffer, self._is_packed = view.buffer, view.packing is not None

    def reshape(self, shape: Shape) -> Ref:
        dtype = self.dtype
        keeps_blocks = isinstance(dtype, DType) or (
            dtype.axis == -1 and shape and exact_div(shape[-1], dtype.format.group) is not None
        )
        if self._is_packed or not keeps_blocks:
            return super().reshape(shape)
        return memory_ref(self._buffer, shape, dtype)

    def as_bytes(self) -> Ref:
        if self._is_packed:
            raise TraceError("This weight is packed for a dot. Read its elements, not its bytes.")
        return memory_ref(self._buffer, (storage_bytes(self.dtype, self.shape),), DType.UINT8)


class PlainRef(_MemoryRef):
    def __init__(self, view: ir.View) -> None:
        super().__init__(view, view.shape, view.dtype)
        self.view = view
        # Addresses and bounds checks need every symbol of the shape.
        for symbol in sorted({symbol for size in view.shape for symbol in symbols(size)}):
            current().size(symbol)

    def load(self, position: Position) -> Tile:
        return emit(ir.Load, self.view.dtype, position, self.view)

    def store(self, position: Position, value: Operand) -> None:
        current().record(ir.Store((self.write(position, value),)))

    def write(self, position: Position, value: Operand) -> ir.Write:
        index = tuple(i.node for i in position)
        return ir.Write(self.view, index, astype(value, self.view.dtype).node)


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
    """A quantized tensor. Reading decodes to FP32, and writing encodes."""

    def __init__(self, shape: Shape, dtype: Quantized, fields: Mapping[str, PlainRef]) -> None:
        super().__init__(next(iter(fields.values())).view, shape, dtype)
        self.format, self._axis = dtype.format, dtype.axis % len(shape)
        # Each is indexed by block, and then by item.
        self.fields = fields

    def affine(self, position: Position) -> Affine:
        return self.format.decode(*self._decoding(position))

    def load(self, position: Position) -> Tile:
        value = self.format.value(*self._decoding(position))
        if self._axis != len(self.shape) - 1:
            return Tile(value.node)
        views = {name: field.view for name, field in self.fields.items()}
        index = tuple(i.node for i in position)
        return emit(ir.Decoded, DType.FP32, [value], self.format, views, index)

    def store(self, position: Position, value: Operand) -> None:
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
        along, group = position[self._axis], self.format.group
        block = (*position[: self._axis], along // group, *position[self._axis + 1 :])
        return _Namespace(group, along), block, along % group

    def _decoding(self, position: Position) -> tuple[_Namespace, Block, Tile]:
        xp, block, item = self._split(position)
        return xp, lambda name, index=0: self.fields[name][(*block, index)], item


def memory_ref(
    buffer: ir.Parameter, shape: Shape, dtype: ElementType, packing: Packing | None = None
) -> Ref:
    """The tensor that `buffer` holds, in row-major order or packed."""
    if isinstance(dtype, DType):
        layout = Layout.row_major(shape) if packing is None else _panel_layout(shape, packing)
        return PlainRef(ir.View(buffer, dtype, shape, layout, packing))
    if packing is not None:
        dtype = Quantized(panel_format(dtype.format, packing))
    format, axis = dtype.format, dtype.axis % len(shape)
    blocks = (*shape[:axis], shape[axis] // format.group, *shape[axis + 1 :])
    fields = {
        field.name: PlainRef(
            ir.View(
                buffer,
                field.dtype,
                (*blocks, field.count),
                _field_layout(format, field.name, blocks, packing),
                packing,
            )
        )
        for field in format.fields
    }
    return BlockRef(shape, dtype, fields)


def packed_type(shape: Shape, dtype: ElementType, packing: Packing) -> tuple[ElementType, Shape]:
    """A type and a shape that take as many bytes as the packed tensor."""
    if isinstance(dtype, Quantized):
        dtype = Quantized(panel_format(dtype.format, packing))
    return dtype, (round_up(shape[0], packing.panel), shape[1])


def _panel_layout(shape: Shape, packing: Packing) -> Layout:
    panel, depth = packing.panel, packing.depth
    return Layout((Stride(panel * shape[1], panel, depth), Stride(panel * depth, depth, 1)))


def _field_layout(format: BlockFormat, name: str, blocks: Shape, packing: Packing | None) -> Layout:
    panel = 1 if packing is None else packing.panel
    bits = format.field(name).dtype.bits
    offset, block = (8 * panel * nbytes for nbytes in (format.offset(name), format.block_bytes))
    if offset % bits or block % bits:
        raise TraceError(
            f"The field {name} of the format {format.name} is not aligned to its type. "
            "Reorder the fields, or declare it as bytes."
        )
    offset, block = offset // bits, block // bits
    if packing is None:
        return Layout((*Layout.row_major(blocks, block).strides, Stride(1)), offset)
    return Layout((Stride(block * blocks[1], panel, 1), Stride(block), Stride(panel)), offset)

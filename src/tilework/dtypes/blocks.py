"""Block quantization: a format is a record whose decoding and encoding are written once.

Both are handed the namespace that they compute in, so the same few lines are the NumPy reference,
the weight packer and a part of every target's kernels.
"""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Final, Protocol, TypeAlias

import msgspec

from tilework.dtypes.dtype import DType, Size
from tilework.errors import ArgumentError, RegistryError

# An array or a tile. Its operators take operands of one dtype, or a Python scalar.
Value: TypeAlias = Any


class Namespace(Protocol):
    """What a format may compute with, besides operators. Nothing promotes implicitly."""

    def astype(self, x: Value, dtype: DType, /) -> Value:
        """The value, converted to `dtype`."""

    def bitcast(self, x: Value, dtype: DType, /) -> Value:
        """The same bits, as another type of equal width."""

    def where(self, condition: Value, a: Value, b: Value, /) -> Value:
        """Either choice may be a Python scalar. Two Python floats give FP32."""

    def abs(self, x: Value, /) -> Value:
        """The magnitude."""

    def round(self, x: Value, /) -> Value:
        """To nearest, ties to even."""

    def minimum(self, a: Value, b: Value, /) -> Value:
        """The lesser of the two."""

    def maximum(self, a: Value, b: Value, /) -> Value:
        """The greater of the two."""

    def lookup(self, table: tuple[float, ...], codes: Value, /) -> Value:
        """`table[codes]`, in FP32."""

    def block_max(self, x: Value, /) -> Value:
        """The block's largest element, in a form that broadcasts against the block."""

    def block_sum(self, x: Value, /) -> Value:
        """The block's sum, in a form that broadcasts against the block."""

    def run_sums(self, x: Value, run: int, /) -> Value:
        """The sum of each run of the block, as the items of a field."""

    def pack(self, codes: Value, bits: int, /) -> Value:
        """UINT8 codes of `bits` bits, in bytes: one for each run of them, the first lowest."""


class Block(Protocol):
    """How a format's decoder reads the block that it is decoding."""

    def __call__(self, field: str, index: Value = 0, /) -> Value:
        """Load one item of a field of the current block, in the field's own dtype."""


@dataclass(frozen=True)
class Field:
    """One part of a block: `count` items of one type."""

    name: str
    dtype: DType
    count: int = 1
    # For an integer field that holds a scale, the code that stands for NaN.
    nan: int | None = None

    @property
    def nbytes(self) -> int:
        """The bytes that it takes in each block."""
        return self.dtype.nbytes(self.count)


@dataclass(frozen=True)
class Affine:
    """An element as `level * scale + offset`, kept apart so that `dot` can use the codes.

    Both hold for a whole block. Either may be times a small integer that holds for one run of it.
    """

    codes: Value
    scale: Value
    offset: Value | None = None
    scale_factor: Value | None = None
    offset_factor: Value | None = None


@dataclass(frozen=True)
class OuterScale:
    """An FP32 factor over many blocks: over all of a tensor's, or all of one channel's."""

    # The magnitude at which the blocks are given the largest element.
    largest: float
    per_channel: bool = False

    def scale(self, xp: Any, peak: Value) -> Value:
        """For elements whose largest magnitude is `peak`. It is finite if they all are."""
        # The scale may round up, and its product with `largest` must not overflow.
        top = DType.FP32.max
        scale = xp.where(peak == top, top - 2.0**104, peak) / self.largest
        return xp.where(scale == 0.0, 1.0, scale)


# Given the namespace, the block, and the element's index in the block.
Decoder: TypeAlias = Callable[[Namespace, Block, Value], Affine]
# From FP32 elements to each field's items, in the field's dtype.
Encoder: TypeAlias = Callable[[Namespace, Value], Mapping[str, Value]]

_FORMATS: dict[str, "BlockFormat"] = {}


class BlockFormat:
    """`group` elements stored together as `fields`, one after the other.

    A code's level is `levels[code]`, or the code less `zero` if there is no table. Only the top
    `code_bits` of an INT8 code are in use, and only that many low bits of a UINT8 one, which lets a
    packer leave the others out. A factor holds for a `run` of 16 or 32 elements. Files and cache
    entries refer to a format by its name, so no two formats may share one.

    Under an `outer` scale, `decode` and `encode` deal in elements that were divided by it. A block
    may then be one code alone.
    """

    def __init__(
        self,
        name: str,
        group: int,
        fields: tuple[Field, ...],
        *,
        levels: tuple[float, ...] | None = None,
        code_bits: int = 8,
        zero: int = 0,
        run: int = 32,
        outer: OuterScale | None = None,
        decode: Decoder,
        encode: Encoder | None = None,
    ) -> None:
        self.name: Final = name
        self.group: Final = group
        self.fields: Final = fields
        self.levels: Final = levels
        self.code_bits: Final = code_bits if levels is None else 4
        self.zero: Final = zero
        self.run: Final = run
        self.outer: Final = outer
        self.decode: Final = decode
        self.encode: Final = encode
        self.block_bytes: Final = sum(field.nbytes for field in fields)
        # Blocks of a single 4-bit code share bytes.
        self.block_bits: Final = fields[0].dtype.bits if group == 1 else 8 * self.block_bytes
        if _FORMATS.setdefault(name, self) is not self:
            raise RegistryError(f"There is already a block format {name!r}. Choose another name.")

    @staticmethod
    def named(name: str) -> "BlockFormat":
        """The format that was defined with this name."""
        if name not in _FORMATS:
            raise RegistryError(f"Unknown block format {name!r}. Use one of {', '.join(_FORMATS)}.")
        return _FORMATS[name]

    def __repr__(self) -> str:
        return f"BlockFormat({self.name!r})"

    def __reduce__(self) -> tuple[Any, ...]:
        return BlockFormat.named, (self.name,)

    @property
    def granularity(self) -> str:
        """What its finest scale covers."""
        if self.group > 1 or self.outer is None:
            return "block"
        return "channel" if self.outer.per_channel else "tensor"

    def field(self, name: str) -> Field:
        """The field with this name."""
        for field in self.fields:
            if field.name == name:
                return field
        names = ", ".join(field.name for field in self.fields)
        raise ArgumentError(f"The format {self.name} has no field {name!r}. It has {names}.")

    def offset(self, name: str) -> int:
        """Where a field starts in its block, in bytes."""
        return sum(field.nbytes for field in self.fields[: self.fields.index(self.field(name))])

    def value(self, xp: Namespace, block: Block, index: Value) -> Value:
        """The block's element at `index`, in FP32."""

        def times(whole: Value, factor: Value | None) -> Value:
            whole = xp.astype(whole, DType.FP32)
            return whole if factor is None else whole * xp.astype(factor, DType.FP32)

        affine = self.decode(xp, block, index)
        if self.levels is None:
            level = xp.astype(affine.codes, DType.FP32)
            level = level - float(self.zero) if self.zero else level
        else:
            level = xp.lookup(self.levels, affine.codes)
        value = level * times(affine.scale, affine.scale_factor)
        return (
            value if affine.offset is None else value + times(affine.offset, affine.offset_factor)
        )


class Quantized(msgspec.Struct, frozen=True):
    """The element type of a tensor whose blocks, or channels, run along `axis`, from the end.

    The tensor is stored as its outer scales, if it has any, and then a row-major array of blocks:
    its own shape, with that axis divided by the format's group.
    """

    format: BlockFormat
    axis: int = -1

    def __post_init__(self) -> None:
        if self.axis >= 0:
            raise ArgumentError(
                f"A quantized type counts its axis from the end, but got {self.axis}. "
                "Subtract the tensor's rank."
            )

    def __str__(self) -> str:
        kind = "blocks" if self.format.group > 1 else "scaled"
        return f"{kind}({self.format.name}{'' if self.axis == -1 else f', axis={self.axis}'})"

    def block_grid(self, shape: Sequence[Size]) -> tuple[Size, ...]:
        """The shape of the array of blocks."""
        sizes: list[Any] = list(shape)
        if self.format.group > 1:
            sizes[self.axis] //= self.format.group
        return tuple(sizes)

    def scale_span(self, rank: int) -> tuple[int, ...]:
        """The axes that one outer scale covers."""
        per_channel = self.format.outer and self.format.outer.per_channel
        return tuple(axis for axis in range(rank) if not (per_channel and axis == rank + self.axis))

    def scale_count(self, shape: Sequence[Size]) -> Size | int:
        """How many outer scales there are."""
        outer = self.format.outer
        return 0 if outer is None else shape[self.axis] if outer.per_channel else 1

    def scale_bytes(self, shape: Sequence[Size]) -> Size | int:
        """The bytes of the FP32 scales that come before the blocks."""
        return DType.FP32.nbytes(self.scale_count(shape))


ElementType: TypeAlias = DType | Quantized


def storage_bytes(element_type: ElementType, shape: Sequence[Size]) -> Size:
    """The bytes that a tensor takes. Its sizes may be symbolic."""
    sizes: Sequence[Any] = shape
    count: Any = math.prod(sizes)
    nbytes: Size
    if isinstance(element_type, Quantized):
        format = element_type.format
        blocks = count // format.group
        nbytes = (blocks + 1) // 2 if format.block_bits == 4 else blocks * format.block_bytes
        nbytes += element_type.scale_bytes(sizes)
    else:
        nbytes = element_type.nbytes(count)
    return nbytes

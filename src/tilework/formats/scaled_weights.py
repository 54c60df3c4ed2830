"""Weights that a checkpoint holds as several tensors: codes, scales, and perhaps zero points."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from tilework.dtypes import (
    MXFP4,
    MXFP8,
    NVFP4,
    PLAIN_FORMATS,
    Array,
    BlockFormat,
    DType,
    Quantized,
    cast,
    from_storage,
    grouped,
)
from tilework.errors import FormatError
from tilework.formats.schemes import Scheme, refusal
from tilework.formats.stored import StoredTensor

_SCALES = ("weight_scale", "weight_scale_inv")
_FP8 = (DType.FP8_E4M3, DType.FP8_E5M2)
_MICROSCALED = {DType.FP4_E2M1: MXFP4, DType.FP8_E4M3: MXFP8}


def join_scales(tensors: Mapping[str, StoredTensor], scheme: Scheme) -> dict[str, StoredTensor]:
    """Each layer's `weight` as one quantized tensor. A layer without scales stays as it is."""
    layers: dict[str, dict[str, StoredTensor]] = {}
    for key, tensor in tensors.items():
        layer, _, part = key.rpartition(".")
        layers.setdefault(layer, {})[part] = tensor
    joined = dict(tensors)
    for layer, parts in layers.items():
        if "weight_packed" in parts or any(name in parts for name in _SCALES):
            for part in parts:
                if part.startswith("weight_"):
                    del joined[f"{layer}.{part}"]
            joined[f"{layer}.weight"] = _describe(layer, parts, scheme).joined()
    return joined


@dataclass(frozen=True)
class _Weight:
    """A matrix whose elements are `(code - zero) * scale / divisor`."""

    codes: StoredTensor
    dtype: DType
    shape: tuple[int, int]
    scale: StoredTensor
    # The rows and columns under one scale. The last span along each axis may be cut short.
    span: tuple[int, int]
    zero: StoredTensor | None
    divisor: StoredTensor | None

    def joined(self) -> StoredTensor:
        columns, width = self.shape[1], self.span[1]
        if self.dtype in _FP8 and width >= columns:
            by_row = Quantized(PLAIN_FORMATS[self.dtype, "channel"], axis=-2)
            return self.codes.relaid(self._scaled_rows, by_row)
        if (format := self._format()) is None:
            return self.codes.relaid(self._values, DType.FP32, self.shape)
        return self.codes.relaid(lambda: self._blocks(format), Quantized(format), self.shape)

    def _format(self) -> BlockFormat | None:
        """The smallest that holds every value. A scale is repeated if it spans several blocks."""
        columns, width = self.shape[1], min(self.shape[1], self.span[1])
        group = next((g for g in grouped.GROUPS if columns % g == width % g == 0), None)
        if group is None:
            return None
        if self.divisor is None and (self.scale.dtype, group) == (DType.UINT8, 32):
            return _MICROSCALED.get(self.dtype)
        is_nvfp4 = (self.dtype, self.scale.dtype, group) == (DType.FP4_E2M1, DType.FP8_E4M3, 16)
        # Experts are stacked into one tensor, which cannot have an outer scale for each.
        if is_nvfp4 and self.divisor and ".experts." not in self.codes.key:
            return NVFP4
        return grouped.FORMATS[self.dtype, group, self.zero is not None]

    def _scaled_rows(self) -> Array:
        scales = self._spread(self._scales(), self.shape[1])
        return np.concatenate([scales.view(np.uint8), self._code_bytes()], axis=None)

    def _blocks(self, format: BlockFormat) -> Array:
        is_widened = format.field("scale").dtype is DType.FP32
        scales = self._scales() if is_widened else self.scale.values()
        fields = [self._code_bytes(), self._spread(scales, format.group)]
        if self.zero:
            fields.append(self._spread(self._zeros(self.zero), format.group))
        count = self.shape[0] * self.shape[1] // format.group
        blocks = np.hstack([field.view(np.uint8).reshape(count, -1) for field in fields])
        if self.divisor and format.outer:
            outer = 1 / _floats(self.divisor).ravel()
            return np.concatenate([outer.view(np.uint8), blocks], axis=None)
        return blocks

    def _values(self) -> Array:
        """For rows that divide into no format's blocks."""
        data = self._code_bytes() ^ (0x88 if self.dtype is DType.INT4 else 0)
        codes = from_storage(data, self.dtype, (len(data), data.shape[1] * 8 // self.dtype.bits))
        levels = cast(codes[:, : self.shape[1]], DType.FP32)
        if self.zero:
            levels -= self._spread(self._zeros(self.zero), 1)
        return levels * self._spread(self._scales(), 1)

    def _code_bytes(self) -> Array:
        """Packed integers are raised by half their range, and their rows end on a whole word."""
        rows = self.codes.rows()[:, : self.dtype.nbytes(self.shape[1])]
        is_raised = self.dtype is DType.INT8 and self.codes.dtype is DType.INT32
        return rows ^ 0x80 if is_raised else np.ascontiguousarray(rows)

    def _scales(self) -> Array:
        if self.scale.dtype is DType.UINT8:
            scales = np.ldexp(np.float32(1), self.scale.values().astype(np.int32) - 127)
        else:
            scales = _floats(self.scale)
        return scales / _floats(self.divisor).ravel() if self.divisor else scales

    def _zeros(self, zero: StoredTensor) -> Array:
        """They may be packed as the codes are, but down the columns."""
        values = zero.values().astype(np.int32)
        if _is_packed(zero):
            bits = self.dtype.bits
            shifts = np.arange(0, 32, bits, dtype=np.int32)[:, None]
            raised = values[:, None] >> shifts & (1 << bits) - 1
            values = raised.reshape(-1, values.shape[1])[: self.shape[0]] - (1 << bits - 1)
        return values

    def _spread(self, grid: Array, group: int) -> Array:
        """From one item for each span, to one for each `group` columns of each row."""
        (rows, columns), (height, width) = self.shape, self.span
        grid = grid.reshape(_grid(self.shape, self.span))
        spread: Array = grid[
            np.ix_(np.arange(rows) // height, np.arange(0, columns, group) // width)
        ]
        return np.ascontiguousarray(spread)


def _describe(layer: str, parts: Mapping[str, StoredTensor], scheme: Scheme) -> _Weight:
    """Tell a layer's scheme from its tensors, and check that they fit together."""
    codes = parts.get("weight_packed") or parts.get("weight")
    scale = next((parts[name] for name in _SCALES if name in parts), None)
    zero = parts.get("weight_zero_point") if scheme.is_asymmetric else None
    divisor = parts.get("weight_global_scale")
    if "weight_g_idx" in parts:
        raise refusal(f"activation ordering ({layer}.weight_g_idx)")
    if not codes or not scale or not (zero or scheme.is_symmetric):
        raise _misfit(next(iter(parts.values())), "its layer lacks codes, scales or zero points")
    if len(codes.shape) != 2 or 0 in codes.shape:
        raise _misfit(codes, "it is not a matrix")
    dtype, shape = _code_type(codes, parts.get("weight_shape"), scheme)

    grid = (*scale.shape, 1, 1)[: max(2, len(scale.shape))]
    spans = (span for span in (*scheme.spans, (1, shape[1]), shape) if _grid(shape, span) == grid)
    if (span := next(spans, None)) is None:
        raise _misfit(scale, f"it has shape {list(scale.shape)}, for a matrix of {list(shape)}")
    if not isinstance(scale.dtype, DType) or not (
        scale.dtype.is_float or scale.dtype is DType.UINT8
    ):
        raise _misfit(scale, f"it is {scale.dtype}")
    if zero:
        packed = _grid(grid, (32 // dtype.bits, 1))
        if dtype.is_float or zero.shape != (packed if _is_packed(zero) else scale.shape):
            raise _misfit(zero, f"it has shape {list(zero.shape)}, for {list(grid)} {dtype} scales")
    if divisor and divisor.shape not in ((), (1,)):
        raise _misfit(divisor, "it is not one number")
    return _Weight(codes, dtype, shape, scale, span, zero, divisor)


def _code_type(
    codes: StoredTensor, true_shape: StoredTensor | None, scheme: Scheme
) -> tuple[DType, tuple[int, int]]:
    rows, stored = codes.shape
    match codes.dtype:
        case DType.INT8 | DType.FP8_E4M3 | DType.FP8_E5M2:
            return codes.dtype, (rows, stored)
        case DType.UINT8 if codes.key.endswith("_packed"):
            return DType.FP4_E2M1, (rows, 2 * stored)
        case DType.INT32 if true_shape and true_shape.shape == (2,):
            columns = int(true_shape.values()[1])
            for dtype in (DType.INT4, DType.INT8):
                if dtype.bits in scheme.integer_bits and -(-columns * dtype.bits // 32) == stored:
                    return dtype, (rows, columns)
            raise _misfit(codes, f"it has {stored} words for {columns} columns")
        case DType.INT32:
            raise _misfit(codes, "its layer lacks weight_shape")
    raise refusal(f"scales on {codes.dtype} weights ({codes.key})")


def _is_packed(zero: StoredTensor) -> bool:
    return zero.dtype is DType.INT32 and len(zero.shape) == 2


def _grid(shape: tuple[int, ...], span: tuple[int, int]) -> tuple[int, ...]:
    return tuple(-(-size // step) for size, step in zip(shape, span, strict=True))


def _floats(tensor: StoredTensor) -> Array:
    return cast(tensor.values(), DType.FP32)


def _misfit(tensor: StoredTensor, reason: str) -> FormatError:
    return FormatError(
        f"{tensor.key} in {tensor.path} does not fit the config's quantization: {reason}. "
        "Use the config.json that came with these weights."
    )

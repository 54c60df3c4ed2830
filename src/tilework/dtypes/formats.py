"""Tilework's own block formats."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import pairwise
from typing import TypeAlias

from tilework.dtypes.blocks import Affine, Block, BlockFormat, Field, Namespace, Value
from tilework.dtypes.dtype import DType

# Lloyd's iteration on blocks of Gaussian and Student's t weights, each with its own searched scale,
# and one level pinned at zero. They fit in INT8, so one byte shuffle feeds an integer dot product.
# The scale's sign turns the long end towards the block's peak.
_LEVELS = (-127, -97, -76, -59, -45, -33, -21, -10, 0, 10, 21, 33, 47, 62, 80, 104)

# Where the search tries putting a block's peak: around each end of the levels.
_INT4_PEAKS = (-127, -143, -137, -131, -123, -118, -104, -97, 97, 103, 108, 113)
_INT6_PEAKS = (-128, -129.5, -126.5, -125, -123.5, -122, -120.5, -119, -117, -115, 124, 122)
_INT8_PEAKS = (127, 126, 125, 124, 123, 122, 121, 120)

# A shift is an FP32's exponent field, and stands for the scale 2**(field - SHIFT_BIAS).
SHIFT_BIAS, NAN_SHIFT = 100, 0xFFFF0000
# A scale above 2**112 could overflow in a product with an FP16, so its block is NaN.
_MOST_EXPONENT = 127 + 112


Rounding: TypeAlias = Callable[[Namespace, Value], Value]


@dataclass(frozen=True)
class Grid:
    """A format's encoder in parts, for a search that knows which errors matter. All is in FP32."""

    # The two ranges of levels at which a block's signed peak is worth putting.
    peaks: tuple[tuple[float, float], tuple[float, float]]
    # To a scale that the format can store.
    round_scale: Rounding
    # From an element over its scale to the nearest level.
    nearest: Rounding
    # From elements and their scale to the block's fields.
    fields: Callable[[Namespace, Value, Value], Mapping[str, Value]]


def _decode_scaled(xp: Namespace, block: Block, index: Value) -> Affine:
    return Affine(block("codes", index), block("scale"))


def _encode_int4(xp: Namespace, x: Value) -> dict[str, Value]:
    peak = _signed_peak(xp, x)
    # With the peak at 1, no square below can overflow or vanish.
    unit = divide(xp, x, peak)

    best_ratio, best_gain = _fit_levels(xp, unit, _INT4_PEAKS[0])
    for target in _INT4_PEAKS[1:]:
        ratio, gain = _fit_levels(xp, unit, target)
        best_ratio = xp.where(gain > best_gain, ratio, best_ratio)
        best_gain = xp.maximum(gain, best_gain)

    return _int4_fields(xp, x, _to_half(xp, best_ratio * peak))


def _int4_fields(xp: Namespace, x: Value, scale: Value) -> dict[str, Value]:
    codes = _nearest_level(xp, divide(xp, x, scale), range(len(_LEVELS)))
    return {"codes": xp.astype(codes, DType.UINT4), "scale": xp.astype(scale, DType.FP16)}


def _to_half(xp: Namespace, scale: Value) -> Value:
    return xp.astype(xp.astype(scale, DType.FP16), DType.FP32)


def _fit_levels(xp: Namespace, unit: Value, target: int) -> tuple[Value, Value]:
    """The least-squares scale with the peak at `target`, and the squared error that it removes."""
    levels = _nearest_level(xp, unit * float(target), _LEVELS)
    overlap = xp.block_sum(levels * unit)
    ratio = divide(xp, overlap, xp.block_sum(levels * levels))
    return ratio, ratio * overlap


def _nearest_level(xp: Namespace, x: Value, results: Sequence[int]) -> Value:
    """`results[i]` in FP32, where level `i` is the nearest to `x`."""
    nearest = float(results[0])
    for (below, above), result in zip(pairwise(_LEVELS), results[1:], strict=True):
        nearest = xp.where(x > (below + above) / 2, float(result), nearest)
    return nearest


def _nearest_int6(xp: Namespace, x: Value) -> Value:
    return xp.minimum(xp.maximum(xp.round(x * 0.25), -32.0), 31.0) * 4.0


def _nearest_int8(xp: Namespace, x: Value) -> Value:
    # A subnormal FP16 scale can be rounded far down, which pushes codes out of range.
    return xp.minimum(xp.maximum(xp.round(x), -127.0), 127.0)


def _encode_int8(xp: Namespace, x: Value) -> dict[str, Value]:
    scale = _search_scale(xp, x, _peak_magnitude(xp, x), _INT8_PEAKS, _nearest_int8)
    codes = _nearest_int8(xp, divide(xp, x, scale))
    return {"codes": xp.astype(codes, DType.INT8), "scale": xp.astype(scale, DType.FP16)}


def _encode_int6(xp: Namespace, x: Value) -> dict[str, Value]:
    return _int6_fields(
        xp, x, _search_scale(xp, x, _signed_peak(xp, x), _INT6_PEAKS, _nearest_int6)
    )


def _int6_fields(xp: Namespace, x: Value, scale: Value) -> dict[str, Value]:
    codes = xp.astype(_nearest_int6(xp, divide(xp, x, scale)), DType.INT8)
    bits = xp.bitcast(codes, DType.UINT8)
    high, low = xp.astype(bits >> 4, DType.UINT4), xp.pack(bits >> 2 & 3, 2)
    return {"high": high, "low": low, "scale": xp.astype(scale, DType.FP16)}


def _decode_int6(xp: Namespace, block: Block, index: Value) -> Affine:
    low = block("low", index // 4) >> xp.astype(index % 4 * 2, DType.UINT8) & 3
    bits = xp.astype(block("high", index), DType.UINT8) << 4 | low << 2
    return Affine(xp.bitcast(bits, DType.INT8), block("scale"))


def _search_scale(
    xp: Namespace, x: Value, peak: Value, targets: Sequence[float], nearest: Rounding
) -> Value:
    """The best FP16 scale that puts `peak` at one of the targets."""

    def attempt(target: float) -> tuple[Value, Value]:
        scale = _to_half(xp, peak / float(target))
        error = x - nearest(xp, divide(xp, x, scale)) * scale
        return scale, xp.block_sum(error * error)

    best_scale, best_error = attempt(targets[0])
    for target in targets[1:]:
        scale, error = attempt(target)
        best_scale = xp.where(error < best_error, scale, best_scale)
        best_error = xp.where(error < best_error, error, best_error)
    return best_scale


def _encode_activations(
    xp: Namespace, x: Value, run: int = 32, top: float = 127.0
) -> dict[str, Value]:
    magnitude = xp.block_max(xp.abs(x))
    # The floor keeps the quotient finite for a block of zeros.
    codes = x * (top / xp.maximum(magnitude, 2.0**-120))
    return {**_activation_codes(xp, codes, run), "scale": magnitude * (1 / top)}


def _encode_shifted(xp: Namespace, x: Value) -> dict[str, Value]:
    least_scale = xp.bitcast(xp.block_max(xp.abs(x)) * (1 / 127), DType.UINT32)
    exponent = xp.maximum(least_scale + 0x7FFFFF >> 23, 127 - SHIFT_BIAS)
    codes = x * xp.bitcast(254 - exponent << 23, DType.FP32)
    shift = xp.where(exponent > _MOST_EXPONENT, NAN_SHIFT, exponent - (127 - SHIFT_BIAS) << 23)
    return {**_activation_codes(xp, codes), "shift": shift}


def _decode_shifted(xp: Namespace, block: Block, index: Value) -> Affine:
    shift = block("shift")
    bits = xp.where(shift == NAN_SHIFT, shift, shift + (127 - SHIFT_BIAS << 23))
    return Affine(block("codes", index), xp.bitcast(bits, DType.FP32))


def _activation_codes(xp: Namespace, x: Value, run: int = 32) -> dict[str, Value]:
    # A sum with 1.5 * 2**23 holds the nearest integer in its low bits. No code is out of range,
    # except in a block whose scale is NaN, so this needs none of a cast's checks.
    codes = xp.bitcast(x + 12582912.0, DType.INT32) - 0x4B400000
    return {"codes": xp.astype(codes, DType.INT8), "correction": xp.run_sums(codes, run) * -128}


def _peak_magnitude(xp: Namespace, x: Value) -> Value:
    """The block's largest magnitude, or NaN if it holds NaN or infinity."""
    return xp.block_max(xp.abs(x)) + xp.block_sum(x * 0.0)


def _signed_peak(xp: Namespace, x: Value) -> Value:
    magnitude = _peak_magnitude(xp, x)
    return xp.where(xp.block_max(x) == magnitude, magnitude, -magnitude)


def divide(xp: Namespace, x: Value, divisor: Value) -> Value:
    """A zero divisor comes from a block that is all but zero, which may stay as it is."""
    return x / xp.where(divisor == 0.0, 1.0, divisor)


# Weights. A block that cannot be represented gets a scale that is not finite.
INT4_BLOCKS = BlockFormat(
    "int4",
    group=32,
    fields=(Field("codes", DType.UINT4, 32), Field("scale", DType.FP16)),
    levels=_LEVELS,
    decode=_decode_scaled,
    encode=_encode_int4,
)
INT6_BLOCKS = BlockFormat(
    "int6",
    group=32,
    fields=(
        Field("high", DType.UINT4, 32),
        Field("low", DType.UINT8, 8),
        Field("scale", DType.FP16),
    ),
    code_bits=6,
    decode=_decode_int6,
    encode=_encode_int6,
)
INT8_BLOCKS = BlockFormat(
    "int8",
    group=32,
    fields=(Field("codes", DType.INT8, 32), Field("scale", DType.FP16)),
    decode=_decode_scaled,
    encode=_encode_int8,
)
INT4_GRID = Grid(
    ((-112, -146), (90, 118)), _to_half, lambda xp, x: _nearest_level(xp, x, _LEVELS), _int4_fields
)
INT6_GRID = Grid(((-116, -131), (113, 127)), _to_half, _nearest_int6, _int6_fields)

# The other operand of a quantized matmul. A dot instruction that wants unsigned weights gets them
# raised by 128, and starts its accumulator at `correction` to cancel that.
INT8_ACTIVATIONS = BlockFormat(
    "int8_activations",
    group=32,
    fields=(
        Field("codes", DType.INT8, 32),
        Field("scale", DType.FP32),
        Field("correction", DType.INT32),
    ),
    decode=_decode_scaled,
    encode=_encode_activations,
)
# The same for an instruction whose sums have too little room for the last bit.
INT7_ACTIVATIONS = BlockFormat(
    "int7_activations",
    group=32,
    fields=INT8_ACTIVATIONS.fields,
    decode=_decode_scaled,
    encode=partial(_encode_activations, top=63.0),
)
# The same for weights whose scales change in the middle of a block.
INT8_HALVES = BlockFormat(
    "int8_halves",
    group=32,
    fields=(*INT8_ACTIVATIONS.fields[:2], Field("correction", DType.INT32, 2)),
    decode=_decode_scaled,
    encode=partial(_encode_activations, run=16),
)
# The same with scales that are powers of two, which costs half a bit. A dot then multiplies two
# scales by an integer addition, and leaves the multipliers to the dot instructions.
INT8_SHIFTED = BlockFormat(
    "int8_shifted",
    group=32,
    fields=(
        Field("codes", DType.INT8, 32),
        Field("shift", DType.UINT32),
        Field("correction", DType.INT32),
    ),
    decode=_decode_shifted,
    encode=_encode_shifted,
)

"""A checkpoint's tensors in the types that a model is to run in, by Tilework's own kernels."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import accumulate

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import INT4_BLOCKS, INT6_BLOCKS, DType, ElementType, Quantized, is_finite
from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.llm.calibration.forward import matrix_inputs
from tilework.llm.calibration.rounding import GRIDS, round_rows
from tilework.llm.calibration.source import Source
from tilework.llm.calibration.statistics import Feedback, measure
from tilework.llm.calibration.text import sample_documents
from tilework.tensor import Tensor

# A matrix is rounded this many weights at a time, which bounds its copies in FP32.
_PIECE = 1 << 23


@dataclass(frozen=True)
class Effort:
    """How hard calibration works."""

    tokens: int
    # The most inputs over which rounding errors are fed forward.
    window: int
    # How many scales are tried for each block.
    attempts: int


QUICK = Effort(tokens=4096, window=1024, attempts=8)
THOROUGH = Effort(tokens=16384, window=2560, attempts=24)


def calibrated_types(source: Source, types: Mapping[str, ElementType]) -> dict[str, Quantized]:
    """The parameters whose conversion gains from a text."""
    return {
        name: dtype
        for name, dtype in types.items()
        if isinstance(dtype, Quantized)
        and dtype.format in GRIDS
        and dtype != source.stored[name].dtype
    }


def widen_narrowest(source: Source, types: Mapping[str, ElementType]) -> dict[str, ElementType]:
    """6 bits for the smallest `int4` matrices, while the model takes no more bytes than as Q4_0.

    These are the keys and values of grouped heads, where a byte removes the most error.
    """
    shapes = {name: stored.shape for name, stored in source.stored.items()}
    vocabulary, width = shapes[source.model.output_key]
    # Q4_0's output layer has 6.5 bits, like ours, only if its rows divide into blocks of 256.
    spare = vocabulary * width if width % 256 else 0
    narrow = [
        name
        for name, dtype in calibrated_types(source, types).items()
        if dtype.format is INT4_BLOCKS and math.prod(shapes[name]) < width * width
    ]
    # Values matter more than keys.
    narrow.sort(key=lambda name: not name.endswith("v_proj.weight"))
    totals = accumulate(math.prod(shapes[name]) for name in narrow)
    chosen = (name for name, total in zip(narrow, totals, strict=True) if total <= spare)
    return {**types, **dict.fromkeys(chosen, Quantized(INT6_BLOCKS))}


def convert(
    source: Source,
    types: Mapping[str, ElementType],
    sequences: Sequence[Sequence[int]] | None = None,
    effort: Effort | None = None,
) -> Iterator[tuple[str, Tensor]]:
    """Each parameter in its type, one at a time. `sequences` calibrate, by default the sample."""
    effort, left = effort or QUICK, dict(types)
    calibrated = calibrated_types(source, types)
    if calibrated and sequences is None:
        with suppress(NotFoundError):
            sequences = source.sequences(sample_documents(), effort.tokens)
    if calibrated and sequences:
        *firsts, tokens = accumulate(map(len, sequences), initial=0)
        last = None
        for name, x in matrix_inputs(source.model, source.read_base, sequences, DType.BF16):
            if name in calibrated:
                # Matrices that share their inputs come one after another.
                if last is not x:
                    last, feedback = (
                        x,
                        measure(x, effort.window, firsts if len(x) == tokens else ()),
                    )
                del left[name]
                yield name, _round(source, name, calibrated.pop(name), feedback, effort)
    for name, dtype in left.items():
        yield name, _cast(source, name, dtype)


def _round(
    source: Source, name: str, dtype: Quantized, feedback: Feedback, effort: Effort
) -> Tensor:
    x = _values(source.read(name))
    rows, inputs = len(x), len(x.T)
    step = max(_PIECE // inputs // 16, 1) * 16
    pieces = (x[first : first + step] for first in range(0, rows, step))
    data = np.concatenate([round_rows(x, dtype.format, feedback, effort.attempts) for x in pieces])
    if not is_finite(data, dtype.format):
        raise _unfit(source, name, dtype)
    return Tensor.from_storage(data, x.shape, dtype)


def _cast(source: Source, name: str, dtype: ElementType) -> Tensor:
    x = source.read(name)
    if x.dtype == dtype:
        return x
    if isinstance(dtype, Quantized):
        try:
            return tw.quantize(_values(x), dtype.format, axis=dtype.axis)
        except ArgumentError as error:
            raise _unfit(source, name, dtype) from error
    result = _values(x).astype(dtype)
    if dtype is DType.FP16 and not tw.all(tw.isfinite(result)):
        raise _unfit(source, name, dtype)
    return result


def _unfit(source: Source, name: str, dtype: ElementType) -> FormatError:
    stored = source.stored[name]
    return FormatError(
        f"{stored.key} in {stored.path} holds NaN, infinity, or a value too large for {dtype}. "
        'Repair the checkpoint, or load it with weights="auto".'
    )


def _values(x: Tensor) -> Tensor:
    return tw.dequantize(x) if isinstance(x.dtype, Quantized) else x

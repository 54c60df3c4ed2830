"""A checkpoint's tensors in the types that a model is to run in, by Tilework's own kernels."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import numpy as np

import tilework.tensor as tw
from tilework.dtypes import DType, ElementType, Quantized, is_finite
from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.formats.checkpoint import Checkpoint
from tilework.llm.calibration.forward import matrix_inputs
from tilework.llm.calibration.rounding import GRIDS, round_rows
from tilework.llm.calibration.statistics import Feedback, measure
from tilework.llm.calibration.text import Document, sample_documents, token_sequences
from tilework.llm.chat import read_chat_template
from tilework.llm.tokenizer import Tokenizer
from tilework.models import read_model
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


class Source:
    """A checkpoint's model and its parameters. Call it with the CPU as the default device."""

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint
        self.model, self.stored = read_model(checkpoint)

    def read(self, name: str) -> Tensor:
        stored = self.stored[name]
        # Copied, because a file need not align its tensors.
        x = Tensor.from_storage(np.frombuffer(stored.read(), np.uint8), stored.shape, stored.dtype)
        return x.T if self.is_transposed(name, x.dtype) else x

    def is_transposed(self, name: str, dtype: ElementType) -> bool:
        return name.endswith(self.model.transposed_keys) and isinstance(dtype, DType)

    def sequences(self, documents: Sequence[Document], most: int) -> list[list[int]]:
        checkpoint, model = self.checkpoint, self.model
        tokenizer, template = Tokenizer(checkpoint), read_chat_template(checkpoint)
        sequences = token_sequences(documents, tokenizer, template, model.geometry.context, most)
        # A tokenizer may have special tokens that the model has no row for.
        vocabulary = self.stored[model.embedding_key].shape[0]
        known = ([token for token in tokens if token < vocabulary] for tokens in sequences)
        return [tokens for tokens in known if tokens]

    def convert(
        self,
        types: Mapping[str, ElementType],
        sequences: Sequence[Sequence[int]] | None = None,
        effort: Effort | None = None,
    ) -> Iterator[tuple[str, Tensor]]:
        """Each parameter in its type, one at a time. `sequences` calibrate, by default the sample."""
        effort, left = effort or QUICK, dict(types)
        calibrated = {
            name: dtype
            for name, dtype in types.items()
            if isinstance(dtype, Quantized)
            and dtype.format in GRIDS
            and dtype != self.stored[name].dtype
        }
        if calibrated and sequences is None:
            with suppress(NotFoundError):
                sequences = self.sequences(sample_documents(), effort.tokens)
        if calibrated and sequences:
            last = None
            for name, x in matrix_inputs(self.model, self.read, sequences, DType.BF16):
                if name in calibrated:
                    # Matrices that share their inputs come one after another.
                    if last is not x:
                        last, feedback = x, measure(x, effort.window)
                    del left[name]
                    yield name, self._round(name, calibrated.pop(name), feedback, effort)
        for name, dtype in left.items():
            yield name, self._cast(name, dtype)

    def _round(self, name: str, dtype: Quantized, feedback: Feedback, effort: Effort) -> Tensor:
        x = _values(self.read(name))
        rows, inputs = x.shape
        step = max(_PIECE // inputs // 16, 1) * 16
        pieces = (x[first : first + step] for first in range(0, rows, step))
        data = np.concatenate(
            [round_rows(x, dtype.format, feedback, effort.attempts) for x in pieces]
        )
        if not is_finite(data, dtype.format):
            raise self._unfit(name, dtype)
        return Tensor.from_storage(data, x.shape, dtype)

    def _cast(self, name: str, dtype: ElementType) -> Tensor:
        x = self.read(name)
        if x.dtype == dtype:
            return x
        if isinstance(dtype, Quantized):
            try:
                return tw.quantize(_values(x), dtype.format, axis=dtype.axis)
            except ArgumentError as error:
                raise self._unfit(name, dtype) from error
        result = _values(x).astype(dtype)
        if dtype is DType.FP16 and not tw.all(tw.isfinite(result)):
            raise self._unfit(name, dtype)
        return result

    def _unfit(self, name: str, dtype: ElementType) -> FormatError:
        stored = self.stored[name]
        return FormatError(
            f"{stored.key} in {stored.path} holds NaN, infinity, or a value too large for {dtype}. "
            'Repair the checkpoint, or load it with weights="auto".'
        )


def _values(x: Tensor) -> Tensor:
    return tw.dequantize(x) if isinstance(x.dtype, Quantized) else x

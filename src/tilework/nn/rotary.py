"""The angles of rotary position embeddings."""

import math
from array import array
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

import tilework.tensor as tw
from tilework.tensor import Tensor


@dataclass(frozen=True)
class Rotary:
    """In radians for each position, how fast each pair of a head's elements turns."""

    frequencies: Sequence[float]

    @classmethod
    def geometric(cls, width: int, base: float) -> Self:
        # A position multiplies the error in a frequency's last bit by thousands, so each step
        # rounds to FP32 as it did when the model was trained.
        exponents = array("f", (index / width for index in range(0, width, 2)))
        periods = array("f", (base**exponent for exponent in exponents))
        return cls(tuple(array("f", (1 / period for period in periods))))

    def stretched(self, factor: float) -> Self:
        """Linear scaling: every pair turns `factor` times more slowly."""
        return type(self)(tuple(frequency / factor for frequency in self.frequencies))

    def stretched_by_band(self, factor: float, context: int, low: float, high: float) -> Self:
        """Llama 3's scaling, which goes by how often a pair turns within the original context.

        It is stretched below `low` turns, left alone above `high`, and blended in between.
        """

        def scale(frequency: float) -> float:
            turns = context * frequency / math.tau
            kept = min(max((turns - low) / (high - low), 0), 1)
            return frequency * (kept + (1 - kept) / factor)

        return type(self)(tuple(map(scale, self.frequencies)))

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines [T, D/2] for `rope`, in FP32 whatever the model's type."""
        frequencies = tw.asarray(self.frequencies, dtype=tw.float32, device=positions.device)
        angles = tw.expand_dims(positions.astype(tw.float32), 1) * frequencies
        return tw.cos(angles), tw.sin(angles)

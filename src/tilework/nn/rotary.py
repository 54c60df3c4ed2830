"""The angles of rotary position embeddings."""

import math
from array import array
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Self

import tilework.tensor as tw
from tilework.tensor import Tensor


@dataclass(frozen=True)
class Rotary:
    """In radians for each position, how fast each pair of a head's elements turns."""

    frequencies: tuple[float, ...]
    # A factor on the cosines and sines, and so on both queries and keys.
    amplitude: float = 1.0

    @classmethod
    def geometric(cls, width: int, base: float) -> Self:
        # A position multiplies the error in a frequency's last bit by thousands, so each step
        # rounds to FP32 as it did when the model was trained.
        exponents = array("f", (index / width for index in range(0, width, 2)))
        periods = array("f", (base**exponent for exponent in exponents))
        return cls(tuple(array("f", (1 / period for period in periods))))

    def stretched(self, factors: Iterable[float]) -> Self:
        """Each pair turns more slowly by its own factor."""
        pairs = zip(self.frequencies, factors, strict=True)
        return replace(self, frequencies=tuple(frequency / factor for frequency, factor in pairs))

    def stretched_by_band(self, factor: float, context: int, low: float, high: float) -> Self:
        """Llama 3's scaling, which goes by how often a pair turns within the original context.

        It is stretched below `low` turns, left alone above `high`, and blended in between.
        """
        turns = (context * frequency / math.tau for frequency in self.frequencies)
        return self._blended(factor, ((high - each) / (high - low) for each in turns))

    def stretched_by_ramp(self, factor: float, first: float, last: float) -> Self:
        """YaRN's scaling: pairs up to `first` are left alone, and those from `last` stretched."""
        pairs = range(len(self.frequencies))
        return self._blended(factor, ((pair - first) / (last - first or 1e-3) for pair in pairs))

    def _blended(self, factor: float, shares: Iterable[float]) -> Self:
        clipped = (min(max(share, 0), 1) for share in shares)
        return self.stretched(1 / (1 - share + share / factor) for share in clipped)

    def amplified(self, amplitude: float) -> Self:
        return replace(self, amplitude=amplitude)

    def __call__(self, positions: Tensor) -> tuple[Tensor, Tensor]:
        """The cosines and sines [T, D/2] for `rope`, in FP32 whatever the model's type."""
        frequencies = tw.asarray(self.frequencies, dtype=tw.float32, device=positions.device)
        angles = tw.expand_dims(positions.astype(tw.float32), 1) * frequencies
        return tw.cos(angles) * self.amplitude, tw.sin(angles) * self.amplitude

"""Where in a buffer each element of a tensor lies."""

import math
from dataclasses import dataclass
from typing import Any, Self

import msgspec

from tilework.dtypes import DType
from tilework.ir import Dim, Shape


@dataclass(frozen=True)
class Stride:
    """How one index moves through memory. It is split into panels if `panel` is above 1."""

    step: Dim
    panel: int = 1
    step_in_panel: int = 0


@dataclass(frozen=True)
class Layout:
    """Strides and an offset, all counted in elements."""

    strides: tuple[Stride, ...]
    offset: Dim = 0

    @classmethod
    def row_major(cls, shape: Shape, step: int = 1) -> Self:
        sizes: tuple[Any, ...] = shape
        return cls(tuple(Stride(step * math.prod(sizes[i + 1 :])) for i in range(len(shape))))

    def locate(self, index: Any, size: Any) -> Any:
        """The position of `index`, in any arithmetic into which `size` brings a `Dim`."""
        position = size(self.offset)
        for i, stride in zip(index, self.strides, strict=True):
            if stride.panel == 1:
                position = position + i * size(stride.step)
            else:
                position = position + i // stride.panel * size(stride.step)
                position = position + i % stride.panel * stride.step_in_panel
        return position


class Packing(msgspec.Struct, frozen=True):
    """The order in which a dot instruction wants a weight[N, K].

    Rows are interleaved in panels, `depth` elements at a time, so that a vector load fetches one
    word of each of several output channels and a whole product reads memory strictly in order.
    """

    panel: int
    depth: int
    # For quantized weights, the byte type in which the instruction takes their levels.
    levels: DType | None = None

"""Attention over keys and values that are kept in pages, for a flat batch of tokens."""

from dataclasses import dataclass
from typing import Protocol

from tilework.dtypes import DType
from tilework.ir import Dim
from tilework.nn.functions import paged_attention, write_pages
from tilework.runtime import Device
from tilework.tensor import Tensor, TensorSpec


def narrow_dtype(device: Device | None, width: int) -> DType:
    """The 16-bit type of pages that the device attends to fastest. Both are about as accurate."""
    instructions = device.target.dot_instructions if device and width % 2 == 0 else ()
    return DType.INT16 if any(each.lhs is DType.INT16 for each in instructions) else DType.FP16


class Attender(Protocol):
    """What a model's layer attends through: a `LayerCache`, or in training all keys at once."""

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor: ...


@dataclass(frozen=True)
class Placement:
    """Where a batch's T tokens, cut into B spans, lie in their requests and in the pages."""

    positions: Tensor  # [T]
    slots: Tensor  # [T]
    starts: Tensor  # [B + 1]
    page_table: Tensor  # [B, W]


@dataclass
class LayerCache:
    """One layer's pages. After `attend`, `keys` and `values` are the updated ones."""

    keys: Tensor
    values: Tensor
    placement: Placement

    @staticmethod
    def specs(
        pages: Dim, page_tokens: int, heads: int, width: int, dtype: DType
    ) -> tuple[TensorSpec, TensorSpec]:
        """Keys are transposed, so that both of attention's products read along rows."""
        if dtype.is_integer:
            return (TensorSpec((pages, heads, width + 1, page_tokens), dtype),) * 2
        return (
            TensorSpec((pages, heads, width, page_tokens), dtype),
            TensorSpec((pages, heads, page_tokens, width), dtype),
        )

    def attend(
        self,
        q: Tensor,
        k: Tensor,
        v: Tensor,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        """Store k and v [T, H, D], then let each of q[T, Hq, D] see its request up to itself.

        The options are those of `paged_attention`.
        """
        at = self.placement
        self.keys = write_pages(self.keys, k, at.slots, transposed=True)
        self.values = write_pages(self.values, v, at.slots)
        operands = q, self.keys, self.values, at.positions, at.starts, at.page_table
        return paged_attention(*operands, scale=scale, window=window, softcap=softcap)

"""Operators that rearrange elements."""

import tilework as tw
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor


@operator("Transpose")
def transpose(x: Tensor, *, perm: list[int] | None = None) -> Tensor:
    return x.T if perm is None else tw.permute_dims(x, perm)


@operator("Squeeze")
def squeeze(node: Node, x: Tensor, axes: list[int] | None = None) -> Tensor:
    ones = [axis for axis, size in enumerate(x.shape) if node.sizes.equal(size, 1)]
    return tw.squeeze(x, ones if axes is None else axes)

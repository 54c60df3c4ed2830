"""What many rows do to their inputs and attributes."""

from collections.abc import Container

from tilework.onnx.operators.table import Node
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of

MICROSOFT = "com.microsoft"


def expect_supported(node: Node, name: str, value: object, supported: Container[object]) -> None:
    if value not in supported:
        node.refuse(f"{name}={value!r}")


def expect_at_most(node: Node, most: int, **counts: int) -> None:
    """For the counts that decide how much the host must do to trace a row."""
    for name, count in counts.items():
        if count > most:
            node.refuse(f"{count:,} {name}, which is more than {most:,}")


def expect_absent(node: Node, **inputs: Tensor | None) -> None:
    for name, x in inputs.items():
        if x is not None:
            node.refuse(f"the input {name}")


def is_wanted(node: Node, *outputs: int) -> bool:
    """Whether the model uses any of these outputs."""
    return any(name for number, name in enumerate(node.outputs) if number in outputs)


def widened(x: Tensor) -> Tensor:
    """`x` in the type that it is computed in, so that a chain of operations rounds once."""
    return x.astype(dtype_of(x).compute)


def plus(x: Tensor, bias: Tensor | None) -> Tensor:
    return x if bias is None else x + bias


def on_axis(vector: Tensor, axis: int, rank: int) -> Tensor:
    """A vector, shaped to broadcast along one axis of a tensor of this rank."""
    return vector.reshape(vector.size, *[1] * (rank - 1 - axis % rank))

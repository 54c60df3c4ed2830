"""The loss of an output layer whose logits would be too many to hold."""

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import plain_dtype
from tilework.ir.rules import expect_choice, expect_integers
from tilework.tensor.tensor import Tensor, apply, expect_tensor


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    target: Tensor,
    bias: Tensor | None = None,
    *,
    softcap: float | None = None,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """The cross-entropy of `linear(x[..., K], weight, bias)` with the classes target[...].

    With `softcap`, the logits z become softcap * tanh(z / softcap). The loss is at least FP32.
    """
    expect_choice("reduction", reduction, ("mean", "sum", "none"))
    expect_integers("The target", expect_tensor(target).type)
    if softcap is not None and not softcap > 0:
        raise ArgumentError(f"softcap cannot be {softcap}. Give a positive number, or None.")
    dtype = plain_dtype(expect_tensor(x).dtype).compute
    counts = target.astype(DType.INT64) != ignore_index
    if bias is None:
        bias = apply("zeros", shape=expect_tensor(weight).shape[:1], dtype=dtype, device=x.device)
    operands = x.astype(dtype), weight, bias, apply("where", counts, target, 0)
    losses = apply("where", counts, apply("linear_cross_entropy", *operands, softcap=softcap), 0)
    if reduction == "none":
        return losses
    total, count = (
        apply("sum", y.astype(dtype), axes=tuple(range(y.ndim))) for y in (losses, counts)
    )
    return total / count if reduction == "mean" else total

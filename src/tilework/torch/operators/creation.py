"""Operators that make, copy or convert a tensor. Its place and layout are the caller's concern."""

from typing import Any

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import as_dtype
from tilework.tensor import Tensor
from tilework.torch.operators.table import Call, converted, filled, fitted, row

row("clone _to_copy lift_fresh_copy prims::convert_element_type")(lambda call, x, *_, **__: x)


@row("empty empty_like empty_permuted empty_strided new_empty new_empty_strided")
@row("zeros zeros_like new_zeros zero")
def _zeros(call: Call, *_: Any, **__: Any) -> Tensor:
    return tw.zeros(call.shape, dtype=call.dtype)


@row("ones ones_like new_ones")
def _ones(call: Call, *_: Any, **__: Any) -> Tensor:
    return tw.ones(call.shape, dtype=call.dtype)


@row("full full_like new_full fill scalar_tensor")
def _full(call: Call, *arguments: Any, **_: Any) -> Tensor:
    return filled(call.shape, arguments[-1], call.dtype)


@row("copy")
def _copy(call: Call, target: Tensor, source: Tensor, non_blocking: bool = False) -> Tensor:
    source = source.reshape(source.shape[max(source.ndim - target.ndim, 0) :])
    return tw.broadcast_to(fitted(source, call.shape), call.shape)


@row("view.dtype")
def _reinterpret(call: Call, x: Tensor, dtype: Any) -> Tensor:
    if as_dtype(x.dtype).bits != call.dtype.bits:
        raise UnsupportedError("the two types differ in width")
    return tw.bitcast(x, call.dtype)


@row("arange")
def _arange(call: Call, *bounds: Any, **_: Any) -> Tensor:
    start, step = (0, 1) if len(bounds) == 1 else (bounds[0], (*bounds, 1)[2])
    return _iota(call, start=start, step=step)


@row("prims::iota")
def _iota(call: Call, *_: Any, start: Any, step: Any, **__: Any) -> Tensor:
    is_whole = all(
        not as_dtype(x.dtype).is_float if isinstance(x, Tensor) else isinstance(x, int)
        for x in (start, step)
    )
    dtype = DType.INT64 if is_whole else call.wide
    numbers = tw.arange(call.shape[0], dtype=dtype)
    if isinstance(step, Tensor) or step != 1:
        numbers = numbers * converted(step, dtype)
    return numbers + converted(start, dtype) if isinstance(start, Tensor) or start else numbers

"""Several results from one kernel, which has one buffer to write: they lie in it end to end."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, TensorType, element_count
from tilework.tile import Ref
from tilework.tile.layout import Layout
from tilework.tile.memory import PlainRef


def bundled(
    name: str,
    operands: Sequence[Node],
    shapes: Sequence[Shape],
    dtype: DType,
    attributes: Mapping[str, Any],
) -> list[Node]:
    """The results of a kernel that takes no epilogue, as views. It gets `shapes` too."""
    *starts, total = _starts(shapes)
    result, attributes = TensorType((total,), dtype), {**attributes, "shapes": tuple(shapes)}
    (whole,) = operands[0].builder.custom(name, operands, [result], attributes)
    return [
        whole.apply("slice", whole, starts=(at,), steps=(1,), shape=(element_count(x),)).reshape(x)
        for at, x in zip(starts, shapes, strict=True)
    ]


def unbundled(out: Ref, shapes: Sequence[Shape]) -> list[Ref]:
    """Those results, inside the kernel."""
    assert isinstance(out, PlainRef)
    return [
        PlainRef(replace(out.view, shape=x, layout=replace(Layout.row_major(x), offset=at)))
        for at, x in zip(_starts(shapes), shapes, strict=False)
    ]


def _starts(shapes: Sequence[Shape]) -> list[Dim]:
    return [*accumulate(map(element_count, shapes), initial=0)]

"""What recording has to work out about an operation, worked out once for all its uses."""

import math
import operator
from collections.abc import Hashable, Iterator, Sequence
from functools import cached_property, lru_cache
from typing import Any, TypeAlias

from msgspec.structs import replace

from tilework.dtypes import DType
from tilework.ir import (
    OPERATIONS,
    Attributes,
    Custom,
    GraphBuilder,
    Node,
    OperationIr,
    Scalar,
    TensorIr,
    outline_of,
    plain_dtype,
    sizes_of,
)

MOST_REMEMBERED = 4096
_VIEWS = frozenset(
    {"reshape", "slice", "permute_dims", "swap_dims", "flip", "broadcast_to", "unfold"}
)
_WRITES = frozenset({"slice_assign", "put", "put_along_axis"})


class Form:
    """An operation, apart from which tensors and numbers it is given. Compared by identity."""

    parts: "Parts" = ()

    def __init__(self, operation: OperationIr) -> None:
        self.operation, self.name = operation, operation.name
        self.results = tuple(x.type for x in operation.results)
        self.scalar_count = len(operation.operands) - len(operation.inputs())
        self._row = None if isinstance(operation, Custom) else OPERATIONS[operation.name]
        self.is_elementwise = self._row is not None and self._row.elementwise
        self.is_view = self._row is not None and self.name in _VIEWS
        self.is_write = self._row is not None and self.name in _WRITES
        self.mark = hash(self.name) & 0xFFFF

    def build(
        self, builder: GraphBuilder, inputs: Sequence[Node], scalars: Iterator[Scalar]
    ) -> Sequence[Node]:
        """Add it to a graph, and give its results. It takes as many `scalars` as it needs."""
        operation, tensors = self.operation, iter(inputs)
        operands = [
            next(scalars) if isinstance(x, Scalar) else next(tensors) for x in operation.operands
        ]
        return builder.copy(operation, operands)

    @cached_property
    def outline(self) -> Hashable:
        # A custom operation is known by more than its name and attributes.
        return self.operation if self._row is None else outline_of(self.operation)

    @cached_property
    def sizes(self) -> list[Any]:
        return sizes_of(self.operation)

    @cached_property
    def checks_indices(self) -> bool:
        """Whether running it may raise."""
        if self._row is None:
            return True
        inputs = self.operation.inputs()
        promoted = range(len(inputs))[self._row.shared]
        return not self.is_elementwise and any(
            place > 0 and place not in promoted and plain_dtype(x.dtype).is_integer
            for place, x in enumerate(inputs)
        )

    @cached_property
    def offset(self) -> int | None:
        """Where its result starts, if that is one run of its operand's bytes."""
        if self.strides is None:
            return None
        starts = self.operation.attributes.get("starts", ())
        offset: int = sum(map(operator.mul, starts, self.strides))
        return offset

    @cached_property
    def strides(self) -> list[int] | None:
        """The operand's, in bytes. None unless the result is one run of them."""
        if not self.is_view or self.name not in ("reshape", "slice"):
            return None
        whole: Any = self.operation.inputs()[0]
        part: Any = self.results[0]
        if whole.dtype is not part.dtype or not isinstance(whole.dtype, DType):
            return None
        if self.name == "reshape":
            return []
        steps = self.operation.attributes["steps"]
        for axis, size in enumerate(part.shape):
            if size > 1 and (steps[axis] != 1 or part.shape[axis + 1 :] != whole.shape[axis + 1 :]):
                return None
        counts = [math.prod(whole.shape[axis + 1 :]) for axis in range(len(steps))]
        return None if whole.dtype.is_packed else [whole.dtype.nbytes(count) for count in counts]

    def moved(self, starts: Any) -> "Form | None":
        """This slice from other starts, or None if it takes inference to judge those."""
        rooms = self._rooms
        if rooms is None or len(starts) != len(rooms):
            return None
        for start, room in zip(starts, rooms, strict=True):
            if type(start) is not int or start not in room:
                return None
        return _Moved(self, starts)

    @cached_property
    def _rooms(self) -> list[range] | None:
        """For each axis of a slice, the starts at which it lies inside."""
        if not all(isinstance(size, int) for size in self.sizes):
            return None
        shapes: list[Any] = [x.shape for x in self.operation.nodes()]
        spans = [
            (n - 1) * step
            for n, step in zip(shapes[1], self.operation.attributes["steps"], strict=True)
        ]
        return [
            range(max(0, -span), n - max(0, span)) for n, span in zip(shapes[0], spans, strict=True)
        ]

    @cached_property
    def is_join(self) -> bool:
        """Whether its result is its operands' bytes, one after another."""
        result: Any = self.results[0]
        return (
            self._row is not None
            and self.name == "concat"
            and math.prod(result.shape[: self.operation.attributes["axis"]]) == 1
            and not result.dtype.is_packed
        )


class _Moved(Form):
    """A slice that is another but for its starts. Most never need an operation of their own."""

    def __init__(self, like: Form, starts: tuple[int, ...]) -> None:
        self._like, self._starts = like, starts
        self.name, self.results, self.mark = like.name, like.results, like.mark
        self.is_view, self.is_write = like.is_view, like.is_write
        self.scalar_count, self.is_elementwise, self.checks_indices = 0, False, False
        self.outline = like.outline
        # The starts are the last sites.
        self.sizes = [*like.sizes[: len(like.sizes) - len(starts)], *starts]
        strides = like.strides
        self.offset = None if strides is None else sum(map(operator.mul, starts, strides))

    @cached_property
    def operation(self) -> OperationIr:  # type: ignore[override]
        attributes = Attributes({**self._like.operation.attributes, "starts": self._starts})
        return replace(self._like.operation, attributes=attributes)


# Each with the places of its inputs, among the call's tensors and then the results so far.
Parts: TypeAlias = tuple[tuple[Form, tuple[int, ...]], ...]


class Compound(Form):
    """Operations that a stream holds as one step, whose results are those of the last.

    Recording and running both cost by the step. It has no `operation` of its own, so traces and
    tapes get the parts instead.
    """

    def __init__(self, parts: Parts) -> None:
        forms = [form for form, _ in parts]
        self.parts, self.results, self.is_write = parts, forms[-1].results, forms[-1].is_write
        self.name = " ".join(form.name for form in forms)
        self.mark = hash(self.name) & 0xFFFF
        self.scalar_count = sum(form.scalar_count for form in forms)
        self.is_elementwise = all(form.is_elementwise for form in forms)
        self.checks_indices = any(form.checks_indices for form in forms)
        self.outline = tuple((form.outline, places) for form, places in parts)
        self.sizes = [size for form in forms for size in form.sizes]
        self.is_view = self.is_join = False
        # It is no run of its operand's bytes, and cannot be `moved`.
        self.offset = self._rooms = None

    def build(
        self, builder: GraphBuilder, inputs: Sequence[Node], scalars: Iterator[Scalar]
    ) -> Sequence[Node]:
        nodes = [*inputs]
        for form, places in self.parts:
            nodes += form.build(builder, [nodes[place] for place in places], scalars)
        return nodes[-len(self.results) :]


def form_of(op: OperationIr) -> Form:
    operands = [
        Scalar(type(x.value)()) if isinstance(x, Scalar) else TensorIr(0, x.shape, x.dtype)
        for x in op.operands
    ]
    results = [TensorIr(0, x.shape, x.dtype, x.status) for x in op.results]
    return _intern(op.replace(operands, results))


_intern = lru_cache(MOST_REMEMBERED)(Form)

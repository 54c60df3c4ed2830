"""What recording has to work out about an operation, worked out once for all its uses."""

import math
import operator
from collections.abc import Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from msgspec.structs import replace

from tilework.dtypes import DType
from tilework.ir import (
    OPERATIONS,
    Attributes,
    Custom,
    GraphBuilder,
    Number,
    OperationIr,
    Scalar,
    TensorIr,
    TensorType,
    outline_of,
    plain_dtype,
    sizes_of,
)

_MOST_REMEMBERED = 4096
_VIEWS = frozenset(
    {"reshape", "slice", "permute_dims", "swap_dims", "flip", "broadcast_to", "unfold"}
)
_WRITES = frozenset({"slice_assign", "put", "put_along_axis"})


class Form:
    """An operation, apart from which tensors and numbers it is given. Compared by identity."""

    def __init__(self, operation: OperationIr) -> None:
        self.operation, self.name = operation, operation.name
        self.results = tuple(x.type for x in operation.results)
        self.takes_scalars = len(operation.inputs()) < len(operation.operands)
        self._row = None if isinstance(operation, Custom) else OPERATIONS[operation.name]
        self.is_elementwise = self._row is not None and self._row.elementwise
        self.is_view = self._row is not None and self.name in _VIEWS
        self.is_write = self._row is not None and self.name in _WRITES
        self.mark = hash(self.name) & 0xFFFF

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
        self.takes_scalars = self.is_elementwise = self.checks_indices = False
        self.outline = like.outline
        # The starts are the last sites.
        self.sizes = [*like.sizes[: len(like.sizes) - len(starts)], *starts]
        strides = like.strides
        self.offset = None if strides is None else sum(map(operator.mul, starts, strides))

    @cached_property
    def operation(self) -> OperationIr:  # type: ignore[override]
        attributes = Attributes({**self._like.operation.attributes, "starts": self._starts})
        return replace(self._like.operation, attributes=attributes)


def form_of(op: OperationIr) -> Form:
    operands = [
        Scalar(type(x.value)()) if isinstance(x, Scalar) else TensorIr(0, x.shape, x.dtype)
        for x in op.operands
    ]
    results = [TensorIr(0, x.shape, x.dtype, x.status) for x in op.results]
    return _intern(op.replace(operands, results))


_intern = lru_cache(_MOST_REMEMBERED)(Form)


class Recipe(NamedTuple):
    """The operations that one call comes to. The results of the last are the call's."""

    # Each with the places of its inputs, among the call's tensors and then the results so far.
    steps: tuple[tuple[Form, tuple[int, ...]], ...]
    # The Python type that each of the call's numbers is converted to.
    kinds: tuple[type[Number], ...]
    # The only step, if that takes the call's tensors as they are.
    form: Form | None


# By all that a call's recipe depends on.
recipes: dict[Hashable, Recipe] = {}


def remember(key: Hashable, recipe: Recipe) -> Recipe:
    if len(recipes) >= _MOST_REMEMBERED:
        recipes.clear()
    recipes[key] = recipe
    return recipe


def find_recipe(
    name: str, operands: Sequence[TensorType | Number], attributes: Mapping[str, Any]
) -> Recipe:
    """Raises whatever the call should."""
    if name not in ("slice", "slice_assign") or "starts" not in attributes:
        return _rehearse(name, operands, attributes)
    # A loop over an index makes slices that differ only in where they start.
    key = (*operands, name, *{**attributes, "starts": None}.items())
    if (like := recipes.get(key)) and like.form and (form := like.form.moved(attributes["starts"])):
        return Recipe(((form, like.steps[0][1]),), (), form)
    return remember(key, _rehearse(name, operands, attributes))


def _rehearse(
    name: str, operands: Sequence[TensorType | Number], attributes: Mapping[str, Any]
) -> Recipe:
    builder = GraphBuilder()
    given = [builder.input(*x) if isinstance(x, TensorType) else x for x in operands]
    count = len(builder.operations)
    builder.apply_many(name, *given, **attributes)
    # A builder numbers its tensors in order, so their ids are their places.
    operations = builder.operations[count:]
    steps = tuple((form_of(op), tuple(x.id for x in op.inputs())) for op in operations)
    kinds = tuple(type(x.value) for op in operations for x in op.operands if isinstance(x, Scalar))
    is_direct = len(steps) == 1 and steps[0][1] == tuple(range(count))
    return Recipe(steps, kinds, steps[0][0] if is_direct else None)


def index_key(index: Any) -> Hashable | None:
    """A hashable stand-in for an index of plain integers and slices, and None for any other."""
    key: list[Hashable] = []
    for item in index if type(index) is tuple else (index,):
        if type(item) is slice:
            bounds = item.start, item.stop, item.step
            for bound in bounds:
                if bound is not None and type(bound) is not int:
                    return None
            key.append(bounds)
        elif type(item) is int or item is None or item is Ellipsis:
            key.append(item)
        else:
            return None
    return tuple(key)

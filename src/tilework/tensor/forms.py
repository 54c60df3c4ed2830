"""What recording has to work out about an operation, worked out once for all its uses."""

import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from tilework.dtypes import DType
from tilework.ir import (
    OPERATIONS,
    Custom,
    GraphBuilder,
    Node,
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
        if not self.is_view:
            return None
        whole: Any = self.operation.inputs()[0]
        part: Any = self.results[0]
        if whole.dtype is not part.dtype or not isinstance(whole.dtype, DType):
            return None
        if self.name == "reshape":
            return 0
        if self.name != "slice" or whole.dtype.is_packed:
            return None
        starts, steps = self.operation.attributes["starts"], self.operation.attributes["steps"]
        first, stride, is_whole = 0, 1, True
        for axis in reversed(range(len(starts))):
            if part.shape[axis] > 1 and not (is_whole and steps[axis] == 1):
                return None
            first += starts[axis] * stride
            stride *= whole.shape[axis]
            is_whole &= part.shape[axis] == whole.shape[axis]
        offset: int = whole.dtype.nbytes(first)
        return offset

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


def rehearse(
    call: Callable[[GraphBuilder, list[Node]], object], types: Sequence[TensorType]
) -> Recipe:
    """What `call` records for tensors of these types. It raises whatever the real call should."""
    builder = GraphBuilder()
    call(builder, [builder.input(*each) for each in types])
    # A builder numbers its tensors in order, so their ids are their places.
    operations = builder.operations[len(types) :]
    steps = tuple((form_of(op), tuple(x.id for x in op.inputs())) for op in operations)
    kinds = tuple(type(x.value) for op in operations for x in op.operands if isinstance(x, Scalar))
    is_direct = len(steps) == 1 and steps[0][1] == tuple(range(len(types)))
    return Recipe(steps, kinds, steps[0][0] if is_direct else None)


def rehearse_operation(
    name: str, operands: Sequence[TensorType | Number], attributes: Mapping[str, Any]
) -> Recipe:
    def call(builder: GraphBuilder, nodes: list[Node]) -> None:
        given = [nodes.pop(0) if isinstance(x, TensorType) else x for x in operands]
        builder.apply_many(name, *given, **attributes)

    return rehearse(call, [x for x in operands if isinstance(x, TensorType)])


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

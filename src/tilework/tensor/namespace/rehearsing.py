"""Functions whose checks and operations are worked out once for each kind of call."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from tilework.dtypes import DType
from tilework.ir import TensorType
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.recipes import Recipe, one_step, recipes, remember
from tilework.tensor.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])

# Floats are left out: they vary from call to call, and 0.0 equals -0.0.
_PLAIN = frozenset({int, bool, str, type(None), DType})


def rehearsed(function: Function) -> Function:
    """For a function that takes a tensor first, and looks at no more of it than its type."""

    @wraps(function)
    def record(*arguments: Any, **options: Any) -> Tensor:
        x, rest = arguments[0] if arguments else None, arguments[1:]
        if type(x) is not Tensor or not _are_plain(given := (*rest, *options.values())):
            return function(*arguments, **options)
        value = x.value
        key = function, value.type, given, *options, *map(type, given)
        if (recipe := recipes.get(key)) is None:
            recipe = remember(key, _rehearse(lambda x: function(x, *rest, **options), value.type))
        if recipe.form is None:
            return function(*arguments, **options)
        return Tensor(stream.record(recipe.form, (value,), recipe.scalars, None)[0])

    return cast(Function, record)


def _are_plain(values: Iterable[Any]) -> bool:
    for x in values:
        if type(x) not in _PLAIN and not (type(x) is tuple and _are_plain(x)):
            return False
    return True


def _rehearse(function: Callable[[Tensor], Tensor], type: TensorType) -> Recipe:
    x, token = stream.leaf(type, None), stream.tracing.set(True)
    try:
        result = function(Tensor(x)).value
    finally:
        stream.tracing.reset(token)
    steps, _, leaves = stream.gather([result], None)
    if leaves != [x] or any(step.results for step in steps):
        return Recipe(())
    places = {x.id: 0} | {step.id: place for place, step in enumerate(steps, 1)}
    parts = tuple((step.form, tuple(places[y.id] for y in step.inputs)) for step in steps)
    scalars = tuple(scalar for step in steps for scalar in step.scalars)
    return Recipe(parts, one_step(parts, 1), scalars=scalars)

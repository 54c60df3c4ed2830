"""Functions whose checks and operations are worked out once for each kind of call."""

from collections.abc import Callable, Iterable
from functools import wraps
from typing import Any, TypeVar, cast

from tilework.dtypes import DType
from tilework.errors import TileworkError
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.recipes import Recipe, one_step, recipes, remember
from tilework.tensor.tensor import Tensor

Function = TypeVar("Function", bound=Callable[..., Tensor])

# Floats are left out: they vary from call to call, and 0.0 equals -0.0.
_PLAIN = frozenset({int, bool, str, type(None), DType})


def rehearsed(function: Function) -> Function:
    """For a function that skips no check in a trace, and asks nothing of a tensor's device."""

    @wraps(function)
    def record(*arguments: Any, **options: Any) -> Tensor:
        inputs, given = [], [*options.values()]
        for x in arguments:
            if type(x) is Tensor:
                inputs.append(x.value)
            else:
                given.append(x)
        if inputs and _are_plain(given):
            key = function, *options, *given, *map(type, arguments), *map(type, options.values())
            key += tuple([x.type for x in inputs])
            recipe = recipes.get(key) or remember(key, _recipe_of(function, arguments, options))
            if recipe.parts:
                return Tensor(recipe.record(tuple(inputs), recipe.scalars, inputs[0].device)[0])
        return function(*arguments, **options)

    return cast(Function, record)


def _are_plain(values: Iterable[Any]) -> bool:
    for x in values:
        if type(x) not in _PLAIN and not (type(x) is tuple and _are_plain(x)):
            return False
    return True


def _recipe_of(function: Callable[..., Tensor], arguments: Any, options: Any) -> Recipe:
    """A recipe without parts stands for a call that has to be made each time."""
    given = [Tensor(stream.leaf(x.type, None)) if type(x) is Tensor else x for x in arguments]
    inputs = [x.value for x in given if type(x) is Tensor]
    token = stream.tracing.set(True)
    try:
        result = function(*given, **options).value
    except TileworkError:
        # The call itself will say what is wrong, unless it was to read a tensor as a number.
        return Recipe(())
    finally:
        stream.tracing.reset(token)
    steps, _, leaves = stream.gather([result], None)
    if {*leaves} != {*inputs} or any(step.results for step in steps):
        return Recipe(())
    ids = [x.id for x in inputs] + [step.id for step in steps]
    parts = tuple((step.form, tuple(ids.index(x.id) for x in step.inputs)) for step in steps)
    scalars = tuple(scalar for step in steps for scalar in step.scalars)
    return Recipe(parts, one_step(parts, len(inputs)), scalars=scalars)

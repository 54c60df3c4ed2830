"""The operations that a call comes to, remembered by the types of its arguments."""

from collections.abc import Hashable, Mapping, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

from tilework.ir import GraphBuilder, Number, Scalar, TensorType
from tilework.runtime import Device
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.forms import MOST_REMEMBERED, Compound, Form, Parts, form_of
from tilework.tensor.lazy.values import Value


class Recipe(NamedTuple):
    """The results of the last part are the call's. With no part, its tensors are."""

    parts: Parts
    # One step for all the parts, unless they are better recorded one by one.
    form: Form | None = None
    # The Python type that each of the call's numbers is converted to.
    kinds: tuple[type[Number], ...] = ()
    # The numbers of a call that always has the same ones.
    scalars: tuple[Scalar, ...] = ()

    def record(
        self, inputs: tuple[Value, ...], scalars: tuple[Scalar, ...], device: Device | None
    ) -> list[Value]:
        if self.form is None:
            return stream.follow(self.parts, inputs, scalars, device)
        return stream.record(self.form, inputs, scalars, device)


# By all that a call's recipe depends on.
recipes: dict[Hashable, Recipe] = {}


def remember(key: Hashable, recipe: Recipe) -> Recipe:
    if len(recipes) >= MOST_REMEMBERED:
        recipes.clear()
    recipes[key] = recipe
    return recipe


def one_step(parts: Parts, input_count: int) -> Form | None:
    if len(parts) == 1 and parts[0][1] == tuple(range(input_count)):
        return parts[0][0]
    # A view or a join may need no kernel, which shows only if it is a step of its own.
    if all(form.is_view for form, _ in parts) or parts[-1][0].is_join:
        return None
    return _intern(parts)


# Plans are found by the identity of their forms.
_intern = lru_cache(MOST_REMEMBERED)(Compound)


def find_recipe(
    name: str, operands: Sequence[TensorType | Number], attributes: Mapping[str, Any]
) -> Recipe:
    """Raises whatever the call should."""
    if name not in ("slice", "slice_assign") or "starts" not in attributes:
        return _rehearse(name, operands, attributes)
    # A loop over an index makes slices that differ only in where they start.
    key = (*operands, name, *{**attributes, "starts": None}.items())
    if (like := recipes.get(key)) and like.form and (form := like.form.moved(attributes["starts"])):
        return Recipe(((form, like.parts[0][1]),), form)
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
    parts = tuple((form_of(op), tuple(x.id for x in op.inputs())) for op in operations)
    kinds = tuple(type(x.value) for op in operations for x in op.operands if isinstance(x, Scalar))
    return Recipe(parts, one_step(parts, count), kinds)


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

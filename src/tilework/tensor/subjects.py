"""The arguments that a gradient is taken with respect to: tensors, containers and modules."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import is_dataclass
from inspect import isroutine
from typing import Any, NamedTuple, Protocol, runtime_checkable
from weakref import WeakValueDictionary

import numpy as np

from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError
from tilework.tensor import trees
from tilework.tensor.compiling.captures import ATOMS
from tilework.tensor.lazy.stream import Value
from tilework.tensor.lazy.tape import Tape
from tilework.tensor.namespace.creation import asarray
from tilework.tensor.tensor import Tensor, apply

# What stands for a tensor where a gradient is wanted.
LEAVES = Tensor, float, np.floating, np.ndarray

_named = WeakValueDictionary[tuple[int, str], Tensor]()


def has_gradient_named(x: Tensor, name: str) -> bool:
    """Whether the gradient of some module has had that name for this parameter."""
    return (id(x), name) in _named


@runtime_checkable
class Trainable(Protocol):
    """A module, which this layer cannot name."""

    def trainable_parameters(self) -> dict[str, Tensor]: ...


class Arrangement(NamedTuple):
    """Where each gradient goes."""

    structure: trees.Structure
    # For each leaf, its number among the subjects, or for a module those of its parameters.
    places: list[int | dict[str, int]]

    def of(self, gradients: Sequence[Tensor]) -> tuple[Any, ...]:
        leaves = (
            gradients[x]
            if isinstance(x, int)
            else {name: gradients[i].copy() for name, i in x.items()}
            for x in self.places
        )
        return tuple(trees.unflatten(self.structure, leaves))


class Subjects:
    def __init__(self, arguments: Sequence[Any], positions: Sequence[int]) -> None:
        self._arguments, self._positions = arguments, _checked(positions, len(arguments))
        chosen = [arguments[position] for position in self._positions]
        self._leaves, structure = trees.flatten(chosen, (*LEAVES, Trainable))
        _expect_subjects(chosen, structure)
        device = next((x.device for x in trees.flatten(arguments, Tensor)[0]), None)

        self._tensors: list[Tensor] = []
        # A parameter that is tied, even to another module's, is one subject.
        self._parameters: dict[Tensor, int] = {}
        places: list[int | dict[str, int]] = []
        for leaf in self._leaves:
            if isinstance(leaf, LEAVES):
                x = leaf if isinstance(leaf, Tensor) else asarray(leaf, device=device)
                places.append(self._add(x))
                continue
            named = leaf.trainable_parameters()
            for name, x in named.items():
                _named[id(x), name] = x
                if x not in self._parameters:
                    self._parameters[x] = self._add(x)
            places.append({name: self._parameters[x] for name, x in named.items()})
        self.arrangement = Arrangement(structure, places)
        self.values = [x.value for x in self._tensors]

    def _add(self, x: Tensor) -> int:
        if not (isinstance(x.dtype, DType) and x.dtype.is_float):
            raise DTypeError(
                f"There is no gradient with respect to {x.type}. Convert it to floats, or pass it "
                "as an argument that `argnums` leaves out."
            )
        self._tensors.append(x)
        return len(self._tensors) - 1

    @contextmanager
    def marked(self, tape: Tape) -> Iterator[tuple[list[Any], list[Value]]]:
        """All the arguments, with a new value on the tape for each subject, and those values.

        A module is passed as itself, so its parameters stand for their marks meanwhile.
        """
        marks = [apply("reshape", x, shape=x.shape).value for x in self._tensors]
        for mark in marks:
            tape.mark(mark)
        stand_ins = [Tensor(mark) for mark in marks]
        for x, place in self._parameters.items():
            x.restore(marks[place])
            stand_ins[place] = x
        structure, places = self.arrangement
        leaves = (
            stand_ins[place] if isinstance(place, int) else leaf
            for leaf, place in zip(self._leaves, places, strict=True)
        )
        chosen = dict(zip(self._positions, trees.unflatten(structure, leaves), strict=True))
        try:
            yield [chosen.get(i, x) for i, x in enumerate(self._arguments)], marks
        finally:
            for x, stand_in, mark, value in zip(
                self._tensors, stand_ins, marks, self.values, strict=True
            ):
                if stand_in.value is not mark:
                    # The function has written to it.
                    x.restore(stand_in.value)
                elif x is stand_in:
                    x.restore(value)


def _expect_subjects(chosen: Sequence[Any], structure: trees.Structure) -> None:
    """Settings may lie beside tensors. Any other object could hide tensors of its own."""
    refused = [x for x in chosen if isinstance(x, int | str)] + [
        x
        for x in trees.statics(structure)
        if not (isinstance(x, ATOMS) or isroutine(x) or is_dataclass(x))
    ]
    if refused:
        raise DTypeError(
            f"There is no gradient with respect to {type(refused[0]).__name__} objects. With "
            "`argnums`, choose tensors of floats, modules, or tuples, lists, dicts or dataclasses."
        )


def _checked(positions: Sequence[int], count: int) -> list[int]:
    if outside := [position for position in positions if not -count <= position < count]:
        raise ArgumentError(
            f"`argnums` names argument {outside[0]} of {count}. Pass that argument by position."
        )
    resolved = [position % count for position in positions]
    if len(set(resolved)) < len(resolved):
        raise ArgumentError(f"`argnums` repeats an argument in {positions}. List each once.")
    return resolved

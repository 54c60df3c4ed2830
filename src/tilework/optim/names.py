"""Names for the tensors of modules and containers, by which parameters meet their gradients."""

from collections.abc import Iterator, Mapping, ValuesView
from typing import Any

from tilework.errors import ArgumentError, ShapeError
from tilework.nn.module import Module, is_plain_float
from tilework.tensor import Tensor, trees
from tilework.tensor.subjects import has_gradient_named


def listed(tree: Any) -> Any:
    """An iterator, or a dict's values, as a list."""
    return [*tree] if isinstance(tree, Iterator | ValuesView) else tree


def named(tree: Any) -> dict[str, Tensor]:
    """The tensors that can be trained. A module has the same names as its gradient."""
    leaves, structure = trees.flatten(tree, (Tensor, Module))
    tensors: dict[str, Tensor] = {}
    for path, leaf in zip(_paths(structure), leaves, strict=True):
        if isinstance(leaf, Module):
            tensors |= {".".join([*path, k]): x for k, x in leaf.trainable_parameters().items()}
        elif is_plain_float(leaf):
            tensors[".".join(path)] = leaf
    return tensors


def trainable(tree: Any) -> dict[str, Tensor]:
    """As `named`, if there are any and each is there once."""
    if not (tensors := named(tree)):
        raise ArgumentError(
            f"The {type(tree).__name__} has nothing to train. Give a module with parameters that "
            "are not frozen, or a container of floating-point tensors."
        )
    if len(set(map(id, tensors.values()))) < len(tensors):
        raise ArgumentError("A tensor is listed twice. List it once, or tie it within one module.")
    return tensors


def matched(gradients: Any, parameters: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients, under the names of the tensors that they belong to. Some may be absent."""
    given = named(gradients)
    if not given or isinstance(gradients, Module):
        raise ArgumentError(f"The {type(gradients).__name__} holds no gradients. Use `tw.grad`.")
    given = {_owner(name, parameters): x for name, x in given.items()}
    for name, gradient in given.items():
        if gradient.shape != parameters[name].shape:
            raise ShapeError(
                f"The gradient of {name!r} is {gradient.type}, but the parameter is "
                f"{parameters[name].type}. Give the gradients in the parameters' structure."
            )
    return given


def _owner(name: str, parameters: Mapping[str, Tensor]) -> str:
    """A list, such as `module.parameters()`, has no names, but `grad` knows whose each one is."""
    if name in parameters:
        return name
    owners = [key for key, x in parameters.items() if has_gradient_named(x, name)]
    if len(owners) != 1:
        raise ArgumentError(
            f"There is a gradient for {name!r}, but no one parameter that it belongs to. Make the "
            "optimizer from what you differentiate, after any `unfreeze`. What is not to be "
            "trained must be frozen, or a buffer, or have a name that starts with an underscore."
        )
    return owners[0]


def _paths(structure: trees.Structure) -> Iterator[tuple[str, ...]]:
    if structure is None:
        yield ()
    elif isinstance(structure, trees.Branch):
        keys = structure.keys or range(len(structure.children))
        for key, child in zip(keys, structure.children, strict=True):
            yield from ((str(key), *path) for path in _paths(child))

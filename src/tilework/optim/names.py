"""Names for the tensors of modules and containers, by which parameters meet their gradients."""

from collections.abc import Iterator, Mapping
from typing import Any

from tilework.errors import ArgumentError, ShapeError
from tilework.nn.module import Module, is_plain_float
from tilework.tensor import Tensor, trees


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


def matched(gradients: Any, shapes: Mapping[str, Tensor]) -> dict[str, Tensor]:
    """The gradients, under the names of the tensors that they belong to. Some may be absent."""
    given = named(gradients)
    if not given or isinstance(gradients, Module):
        raise ArgumentError(f"The {type(gradients).__name__} holds no gradients. Use `tw.grad`.")
    # `module.parameters()` has no names, but is in the order of the module's gradient.
    if isinstance(gradients, dict) and [*shapes] == [*map(str, range(len(given)))]:
        given = (
            given
            if given.keys() == shapes.keys()
            else dict(zip(shapes, given.values(), strict=True))
        )
    for name, gradient in given.items():
        if name not in shapes:
            raise ArgumentError(
                f"There is a gradient for {name!r}, but no such parameter. Make the optimizer "
                "from what you differentiate, after any `unfreeze`."
            )
        if gradient.shape != shapes[name].shape:
            raise ShapeError(
                f"The gradient of {name!r} is {gradient.type}, but the parameter is "
                f"{shapes[name].type}. Give the gradients in the parameters' structure."
            )
    return given


def _paths(structure: trees.Structure) -> Iterator[tuple[str, ...]]:
    if structure is None:
        yield ()
    elif isinstance(structure, trees.Branch):
        keys = structure.keys or range(len(structure.children))
        for key, child in zip(keys, structure.children, strict=True):
            yield from ((str(key), *path) for path in _paths(child))

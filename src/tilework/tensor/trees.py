"""Nested containers, taken apart into their leaves and put together again around other leaves.

The containers are tuples, lists, dicts, named tuples and dataclasses. Anything else is static.
"""

import dataclasses
from collections import OrderedDict, defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple, TypeAlias

import numpy as np


class Static(NamedTuple):
    """Neither a leaf nor a container. With `identity`, 1, 1.0 and True differ, and 0.0 and -0.0."""

    value: Any
    identity: object


class Branch(NamedTuple):
    kind: type
    # The keys of a dict, or the attributes of a dataclass.
    keys: tuple[Any, ...]
    children: tuple["Structure", ...]
    # The `default_factory` of a defaultdict.
    factory: Any = None


# `None` stands for a leaf. It is hashable if its static values are.
Structure: TypeAlias = Branch | Static | None


def flatten(tree: Any, leaf_types: type | tuple[type, ...]) -> tuple[list[Any], Structure]:
    leaves: list[Any] = []
    return leaves, _describe(tree, leaf_types, leaves)


def _describe(tree: Any, leaf_types: type | tuple[type, ...], leaves: list[Any]) -> Structure:
    if isinstance(tree, leaf_types):
        leaves.append(tree)
        return None
    kind, factory, count = type(tree), None, len(leaves)
    keys: tuple[Any, ...]
    if kind in (tuple, list) or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        keys, items = (), tree
    elif kind in (dict, OrderedDict, defaultdict):
        keys, items, factory = tuple(tree), tree.values(), getattr(tree, "default_factory", None)
    elif hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(tree) if hasattr(tree, field.name)]
        keys = tuple(dict.fromkeys([*names, *getattr(tree, "__dict__", ())]))
        items = [getattr(tree, name) for name in keys]
    else:
        return Static(tree, repr(tree) if isinstance(tree, float | np.floating) else kind)
    children = tuple([_describe(item, leaf_types, leaves) for item in items])
    if keys and len(leaves) == count and _is_hashable(tree):
        # A dataclass such as a block format must arrive as itself, not as a copy.
        return Static(tree, (kind, children) if _is_hashable(children) else kind)
    return Branch(kind, keys, children, factory)


def _is_hashable(value: object) -> bool:
    try:
        hash(value)
    except TypeError:
        return False
    return True


def unflatten(structure: Structure, leaves: Iterator[Any]) -> Any:
    if structure is None:
        return next(leaves)
    if isinstance(structure, Static):
        return structure.value
    kind: Any = structure.kind
    items = [unflatten(child, leaves) for child in structure.children]
    if kind is tuple or kind is list:
        return kind(items)
    if issubclass(kind, tuple):
        return kind._make(items)
    pairs = zip(structure.keys, items, strict=True)
    if issubclass(kind, dict):
        return kind(structure.factory, pairs) if kind is defaultdict else kind(pairs)
    # Its `__post_init__` has had its say already, and must not have it twice.
    instance = object.__new__(kind)
    for name, item in pairs:
        object.__setattr__(instance, name, item)
    return instance


def tips(structure: Structure) -> Iterator[Static | None]:
    """Its leaves and static values, in order."""
    if isinstance(structure, Branch):
        for child in structure.children:
            yield from tips(child)
    else:
        yield structure


def statics(structure: Structure) -> list[Any]:
    return [tip.value for tip in tips(structure) if tip is not None]


def spans(structure: Structure) -> list[range]:
    """For each item of the outermost container, the positions of its leaves."""
    ranges, first = [], 0
    for child in structure.children if isinstance(structure, Branch) else [structure]:
        ranges.append(range(first, first + sum(tip is None for tip in tips(child))))
        first = ranges[-1].stop
    return ranges

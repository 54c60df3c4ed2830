"""`einsum`: sums of products, written as subscripts, and done as a chain of matrix products."""

import math
import re
from collections.abc import Sequence
from functools import lru_cache
from itertools import combinations
from typing import NamedTuple

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import arange
from tilework.tensor.namespace.data_types import result_type
from tilework.tensor.namespace.indexing import take_along_axis
from tilework.tensor.namespace.manipulation import along, expand_dims
from tilework.tensor.namespace.products import contract, sum_of_products
from tilework.tensor.namespace.reductions import sum as sum_axes
from tilework.tensor.namespace.rehearsing import rehearsed
from tilework.tensor.tensor import Tensor, expect_tensor

__all__ = ["einsum"]

_TERM = re.compile(r"([a-zA-Z]*)(\.\.\.)?([a-zA-Z]*)")
# The axes that an ellipsis stands for are labelled from here on, last axis first.
_FIRST_UNNAMED = 0x100
# Every order of this many operands is tried. With more, the most promising pair goes first.
_MOST_SEARCHED = 5
# What a symbolic size counts as when orders are compared.
_TYPICAL_SIZE = 512

Labels = frozenset[str]
Order = tuple[tuple[int, int], ...]


class _Term(NamedTuple):
    """A tensor, and a label for each of its axes."""

    tensor: Tensor
    labels: str

    def arranged(self, labels: Sequence[str]) -> Tensor:
        return self.tensor.permute_dims([self.labels.index(label) for label in labels])

    def without(self, axis: int) -> "_Term":
        return _Term(along(self.tensor, axis, 0), self.labels[:axis] + self.labels[axis + 1 :])


@rehearsed
def einsum(subscripts: str, /, *operands: Tensor) -> Tensor:
    """NumPy's `einsum`, such as `einsum("...ij,...jk->...ik", a, b)`.

    Labels that the output lacks are summed over. Without `->`, the output has the labels that occur
    once, in alphabetical order. A label repeated in one operand takes a diagonal.
    """
    terms, output = _parse(subscripts, operands)
    sizes, dtype = _sizes(terms), result_type(*operands)
    terms = [_distinct(_Term(x.astype(dtype), labels), sizes) for x, labels in terms]
    guesses = tuple((k, n if isinstance(n, int) else _TYPICAL_SIZE) for k, n in sizes.items())
    _, order = _cheapest(tuple(Labels(term.labels) for term in terms), Labels(output), guesses)
    for first, second in order:
        b, a = terms.pop(second), terms.pop(first)
        terms.append(_product(a, b, Labels(output).union(*(term.labels for term in terms))))
    return _keep(terms[0], Labels(output)).arranged(output)


def _parse(subscripts: str, operands: Sequence[Tensor]) -> tuple[list[_Term], str]:
    if not isinstance(subscripts, str):
        raise ArgumentError("`einsum` takes its subscripts first, as a string such as 'ij,jk->ik'.")
    inputs, arrow, output = subscripts.replace(" ", "").partition("->")
    texts = inputs.split(",")
    if len(texts) != len(operands):
        raise ArgumentError(f"{subscripts!r} needs {len(texts)} operands, not {len(operands)}.")

    terms = []
    for text, x in zip(texts, operands, strict=True):
        labels = _labels(text, expect_tensor(x).ndim - len(text.replace("...", "")))
        if len(labels) != x.ndim:
            raise ShapeError(f"{text!r} does not fit {x.type}. Give each axis one label.")
        terms.append(_Term(x, labels))
    used = "".join(term.labels for term in terms)
    unnamed = {label for label in used if ord(label) >= _FIRST_UNNAMED}
    if not arrow:
        output = "..." + "".join(sorted(k for k in set(used) - unnamed if used.count(k) == 1))
    labels = _labels(output, len(unnamed))
    if len(set(labels)) < len(labels) or not unnamed <= set(labels) <= set(used):
        raise ArgumentError(
            f"{output!r} cannot be the output of {inputs!r}. "
            "Use only the inputs' labels, each once, and keep their ellipsis."
        )
    return terms, labels


def _labels(text: str, unnamed: int) -> str:
    if (parts := _TERM.fullmatch(text)) is None:
        raise ArgumentError(f"Cannot read the subscripts {text!r}. Use letters and one ellipsis.")
    middle = [chr(_FIRST_UNNAMED + place) for place in reversed(range(unnamed)) if parts[2]]
    return "".join([parts[1], *middle, parts[3]])


def _sizes(terms: Sequence[_Term]) -> dict[str, Dim]:
    """Each label's size. An axis of one element broadcasts against other operands."""
    sizes: dict[str, Dim] = {}
    for x, labels in terms:
        for label, size in zip(labels, x.shape, strict=True):
            known, own = sizes.get(label, 1), x.shape[labels.index(label)]
            if size != own or (size != known and 1 not in (size, known)):
                name = label if ord(label) < _FIRST_UNNAMED else "..."
                other = own if size != own else known
                raise ShapeError(f"{name!r} labels sizes {other} and {size}. Make them equal.")
            sizes[label] = size if known == 1 else known
    return sizes


def _distinct(term: _Term, sizes: dict[str, Dim]) -> _Term:
    """The term with its diagonals taken, and without the axes along which it broadcasts."""
    for axis in reversed(range(len(term.labels))):
        x, label = term.tensor, term.labels[axis]
        if x.shape[axis] != sizes[label]:
            term = term.without(axis)
        elif (first := term.labels.index(label)) < axis:
            others = [each for each in range(x.ndim) if each != first]
            steps = expand_dims(arange(sizes[label], device=x.device), others)
            term = _Term(take_along_axis(x, steps, axis=axis), term.labels).without(axis)
    return term


def _keep(term: _Term, needed: Labels) -> _Term:
    """Sum over the other labels."""
    if not (axes := [axis for axis, label in enumerate(term.labels) if label not in needed]):
        return term
    total = sum_axes(term.tensor, axis=axes, dtype=dtype_of(term.tensor))
    return _Term(total, "".join(label for label in term.labels if label in needed))


def _product(a: _Term, b: _Term, needed: Labels) -> _Term:
    a, b = _keep(a, needed.union(b.labels)), _keep(b, needed.union(a.labels))
    batch = [label for label in a.labels if label in b.labels and label in needed]
    summed = [label for label in a.labels if label not in needed]
    rows = [label for label in a.labels if label not in b.labels]
    columns = [label for label in b.labels if label not in a.labels]
    if summed and not rows and not columns:
        # As they lie, the sum can run along memory.
        axes = [a.labels.index(label) for label in summed]
        return _Term(sum_of_products(a.tensor, b.arranged(a.labels), axes), "".join(batch))
    left, right = a.arranged(batch + rows + summed), b.arranged(batch + summed + columns)
    return _Term(contract(left, right, len(batch), len(summed)), "".join(batch + rows + columns))


@lru_cache(maxsize=1024)
def _cheapest(
    terms: tuple[Labels, ...], output: Labels, sizes: tuple[tuple[str, int], ...]
) -> tuple[int, Order]:
    """The multiplications that a good order takes, and its pairs. Each product goes to the end."""

    def size(labels: Labels) -> int:
        return math.prod(n for label, n in sizes if label in labels)

    def after(pair: tuple[int, int]) -> tuple[Labels, ...]:
        rest = [term for place, term in enumerate(terms) if place not in pair]
        return (*rest, (terms[pair[0]] | terms[pair[1]]) & output.union(*rest))

    def growth(pair: tuple[int, int]) -> tuple[bool, int]:
        a, b = terms[pair[0]], terms[pair[1]]
        return a.isdisjoint(b), size(after(pair)[-1]) - size(a) - size(b)

    def starting_with(pair: tuple[int, int]) -> tuple[int, Order]:
        cost, order = _cheapest(after(pair), output, sizes)
        return cost + size(terms[pair[0]] | terms[pair[1]]), (pair, *order)

    pairs = list(combinations(range(len(terms)), 2))
    if len(terms) > _MOST_SEARCHED:
        pairs = [min(pairs, key=growth)]
    return min(map(starting_with, pairs), default=(0, ()))

"""The table of ONNX operators. A row is a function whose signature says how to call it.

The node's inputs come by position, with `None` for one that is left out, and its attributes by
name. An attribute that the signature lacks is refused. A first parameter called `node` gets a
`Node`. The annotation of an input says in what form it is wanted:

    Tensor, or none        a traced tensor
    Dim, list[Dim]         sizes, which may be symbolic
    int, float, list[int]  numbers: each new value takes a compilation
    Array                  the same, as a NumPy array
    TensorSpec             only its type

So one parameter serves for an attribute that a later opset made an input. A row gives tensors, or
arrays for constants. It may be called more than once, so it must have no other effect.
"""

import enum
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import lru_cache
from typing import Any, NoReturn, Protocol, TypeVar

from tilework.dtypes import Array, DType
from tilework.ir import Dim
from tilework.onnx.sizes import Sizes
from tilework.tensor import Tensor, TensorSpec

Row = TypeVar("Row", bound=Callable[..., Any])
# From a scan's states and an item of each sequence, to the next states and an item of each result.
Step = Callable[[list[Tensor], list[Tensor]], tuple[Sequence[Tensor], Sequence[Tensor]]]

# By domain and name, each row under the first opset that it serves.
OPERATORS: dict[tuple[str, str], dict[int, Callable[..., Any]]] = {}
# The rows that are tried first, on NumPy arrays, if every input is small and known. The arrays may
# hold symbolic sizes, as objects. Such a row gives `None` if it cannot do the work.
FOLDS: dict[tuple[str, str], Callable[..., Any]] = {}


class Node(Protocol):
    """The node that a row is translating."""

    @property
    def operator(self) -> str: ...

    @property
    def opset(self) -> int:
        """The version of the operator's domain that the model imports."""

    @property
    def outputs(self) -> tuple[str, ...]:
        """The names of its outputs. One that is not wanted is empty, or left off the end."""

    @property
    def dtype(self) -> DType:
        """The type of its first input, which an array of symbolic sizes cannot tell a fold."""

    @property
    def sizes(self) -> Sizes:
        """Use this to compare sizes: `==` only tells whether they are written alike."""

    def refuse(self, case: str) -> NoReturn:
        """Say that Tilework cannot run this operator "with `case`"."""

    def tensor(self, array: Array) -> Tensor:
        """A constant as a tensor."""

    def known(self, x: Tensor) -> Array | None:
        """The value of an input, if it is a constant of the model."""

    def read(self, x: Tensor) -> list[Dim]:
        """The integers in `x`, as sizes. The Program ends here, and the next has their symbols."""

    def seed(self) -> Tensor:
        """An INT64 scalar that differs for each node and each run."""

    def scan(
        self, step: Step, states: Sequence[Tensor], sequences: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        """The last states and the stacked results of `step` along the sequences' first axis."""


def operator(*names: str, domain: str = "", since: int = 1) -> Callable[[Row], Row]:
    """Register a row for these operators, from opset `since` until that of their next row."""

    def register(row: Row) -> Row:
        for name in names:
            OPERATORS.setdefault((domain, name), {})[since] = row
        return row

    return register


def fold(*names: str) -> Callable[[Row], Row]:
    def register(row: Row) -> Row:
        FOLDS.update({("", name): row for name in names})
        return row

    return register


def find_row(domain: str, name: str, opset: int) -> Callable[..., Any] | None:
    rows = OPERATORS.get((domain, name), {})
    return rows.get(max((since for since in rows if since <= opset), default=0))


class Form(enum.Enum):
    """The form in which a row wants an input. Each value lists the annotations that ask for it."""

    TENSOR = (Tensor,)
    TYPE = (TensorSpec,)
    SIZE = (Dim,)
    SIZES = (list[Dim],)
    NUMBER = (int, float, bool)
    NUMBERS = (list[int], list[float])
    ARRAY = (Array,)


_FORMS = {hint: form for form in Form for each in form.value for hint in (each, each | None)}


class Parameters:
    """What a row's signature says."""

    def __init__(self, row: Callable[..., Any]) -> None:
        self._signature = inspect.signature(row)
        parameters = dict(self._signature.parameters)
        self.takes_node = parameters.pop("node", None) is not None
        every = parameters.values()
        inputs = [x for x in every if x.kind <= x.VAR_POSITIONAL]
        self._forms = [_FORMS.get(x.annotation, Form.TENSOR) for x in inputs]
        self._rest = self._forms[-1] if inputs else Form.TENSOR
        self._required = sum(x.default is x.empty and x.kind < x.VAR_POSITIONAL for x in inputs)
        self._names = {x.name for x in every if x.kind in (x.POSITIONAL_OR_KEYWORD, x.KEYWORD_ONLY)}
        self._takes_any = any(x.kind is x.VAR_KEYWORD for x in every)

    def forms(self) -> Iterator[Form]:
        return itertools.chain(self._forms, itertools.repeat(self._rest))

    def given(self, inputs: Sequence[str]) -> Sequence[str]:
        """The names to pass. Those that are left out at the end give way to attributes."""
        while len(inputs) > self._required and not inputs[-1]:
            inputs = inputs[:-1]
        return inputs

    def check(self, inputs: Sequence[str], attributes: Mapping[str, Any]) -> None:
        """Raises `TypeError` if there are too many, or if one is missing."""
        self._signature.bind(*[None] * self.takes_node, *self.given(inputs), **attributes)

    def unknown(self, attributes: Iterable[str]) -> list[str]:
        return [] if self._takes_any else sorted(set(attributes) - self._names)


parameters_of = lru_cache(maxsize=1024)(Parameters)

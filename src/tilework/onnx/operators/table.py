"""The table of ONNX operators. A row is a function whose signature says how to call it.

The node's inputs come by position, with `None` for one that is left out, and its attributes by
name. An attribute that the signature lacks is refused. A first parameter called `node` gets a
`Node`. The annotation of an input says in what form it is wanted:

    Tensor, or none        a traced tensor
    Dim, list[Dim]         sizes, which may be symbolic
    int, float, list[int]  numbers: each new value takes a compilation
    Array                  the same, as a NumPy array

So one parameter serves for an attribute that a later opset made an input.
"""

from collections.abc import Callable
from typing import Any, NoReturn, Protocol, TypeVar

from tilework.dtypes import Array
from tilework.ir import Dim
from tilework.onnx.sizes import Sizes
from tilework.tensor import Tensor

Row = TypeVar("Row", bound=Callable[..., Any])

# By domain and name, each row under the first opset that it serves.
OPERATORS: dict[tuple[str, str], dict[int, Callable[..., Any]]] = {}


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
    def sizes(self) -> Sizes:
        """Use this to compare sizes: `==` only tells whether they are written alike."""

    def refuse(self, case: str) -> NoReturn:
        """Say that Tilework cannot run this operator "with `case`"."""

    def tensor(self, array: Array) -> Tensor:
        """A constant as a tensor."""

    def known(self, x: Tensor) -> Array | None:
        """The value of an input, if it is a constant of the model."""

    def read(self, x: Tensor) -> list[Dim]:
        """The integers in `x`, as sizes. The Program ends here, and the next has them as symbols."""


def operator(*names: str, domain: str = "", since: int = 1) -> Callable[[Row], Row]:
    """Register a row for these operators, from opset `since` until that of their next row."""

    def register(row: Row) -> Row:
        for name in names:
            OPERATORS.setdefault((domain, name), {})[since] = row
        return row

    return register


def find_row(domain: str, name: str, opset: int) -> Callable[..., Any] | None:
    rows = OPERATORS.get((domain, name), {})
    return rows.get(max((since for since in rows if since <= opset), default=0))

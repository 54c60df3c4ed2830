"""A computation as a list of operations in the order in which they run."""

import os
import textwrap
from collections.abc import Sequence
from functools import cached_property
from itertools import chain, repeat
from pathlib import Path
from typing import TYPE_CHECKING, Any, Union

import msgspec

from tilework.dtypes import storage_bytes
from tilework.errors import ArgumentError, FormatError, NotFoundError, ShapeError, TileworkError
from tilework.ir.operation import Drop, Init, OperationIr, make_operation
from tilework.ir.rules import check_blocks
from tilework.ir.table import OPERATIONS
from tilework.ir.validation import check_attributes, check_sizes
from tilework.ir.values import (
    Attributes,
    Operand,
    Scalar,
    TensorIr,
    TensorStatus,
    TensorType,
    decode_hook,
    encode_hook,
)
from tilework.writing import replacing

FORMAT_VERSION = 1
_MAGIC = b"tilework graph\n"
# The ways in which damage can upset the decoder or an operation's rule.
_DAMAGE = (
    TileworkError,
    ArithmeticError,
    AttributeError,
    LookupError,
    MemoryError,
    RecursionError,
    TypeError,
    ValueError,
)


class Custom(OperationIr):
    """An operation outside the table: a user's, a fused pattern, a branch or a loop."""

    subgraphs: tuple["Graph", ...] = ()

    def __str__(self) -> str:
        bodies = (textwrap.indent(str(graph), "  ") for graph in self.subgraphs)
        return "\n".join([super().__str__(), *bodies])


VARIANTS = tuple(OperationIr.__subclasses__())

if TYPE_CHECKING:
    _Variant = OperationIr
else:
    # msgspec tells the variants apart only if it is given their union.
    _Variant = Union[VARIANTS]  # noqa: UP007


class Graph(msgspec.Struct, frozen=True, dict=True):
    """Each tensor is an input or the result of one operation, and is defined before its uses."""

    inputs: tuple[TensorIr, ...]
    outputs: tuple[TensorIr, ...]
    operations: tuple[_Variant, ...]
    # State that is updated in place: (position of an input, position of the output that it becomes)
    donations: tuple[tuple[int, int], ...] = ()
    # The stored bytes of the last inputs, which a trace captured and a caller does not pass.
    constants: tuple[bytes, ...] = ()

    @property
    def scalars(self) -> tuple[Scalar, ...]:
        """The operands that are bound at run time. Those inside subgraphs are compiled in."""
        return tuple(x for op in self.operations for x in op.operands if isinstance(x, Scalar))

    @cached_property
    def residents(self) -> dict[Any, Any]:
        """By device, what calls have left there for the next. It is never saved or compared."""
        return {}

    def relative(self) -> "Graph":
        """The form that Programs are cached on: ids by position, and no scalar values or data."""
        ids: dict[int, int] = {}

        def renumber(x: TensorIr) -> TensorIr:
            return TensorIr(ids.setdefault(x.id, len(ids)), x.shape, x.dtype, x.status)

        def blank(x: Operand) -> Operand:
            return Scalar(type(x.value)()) if isinstance(x, Scalar) else renumber(x)

        inputs = tuple(map(renumber, self.inputs))
        operations = tuple(
            op.replace([*map(blank, op.operands)], [*map(renumber, op.results)])
            for op in self.operations
        )
        return Graph(inputs, tuple(map(renumber, self.outputs)), operations, self.donations)

    def __call__(self, *arguments: Any) -> Any:
        """Apply the graph to tensors, or to a builder's nodes. Several outputs come as a tuple."""
        if not arguments or not hasattr(arguments[0], "call_graph"):
            raise ArgumentError("A graph is called with tensors. Convert arrays with `asarray`.")
        outputs = arguments[0].call_graph(self, arguments)
        return outputs[0] if len(outputs) == 1 else outputs

    def save(self, path: str | os.PathLike[str]) -> None:
        """Readers of `path` see the whole of the old file or the whole of the new."""
        with replacing(Path(path)) as file:
            file.write(self.to_bytes())

    @staticmethod
    def load(path: str | os.PathLike[str]) -> "Graph":
        """Read and validate what `save` wrote. No code from the file runs."""
        if not os.path.isfile(path):
            raise NotFoundError(f"There is no file {path}. Give one that `Graph.save` wrote.")
        try:
            return Graph.from_bytes(Path(path).read_bytes())
        except OSError as error:
            raise NotFoundError(f"Cannot read {path}: {error.strerror}. Check its mode.") from error
        except FormatError as error:
            raise FormatError(f"{path}: {error}") from error

    def to_bytes(self) -> bytes:
        """The bytes of a graph file, which `from_bytes` reads."""
        body = msgspec.msgpack.encode(self, enc_hook=encode_hook)
        return _MAGIC + bytes([FORMAT_VERSION]) + body

    @staticmethod
    def from_bytes(data: bytes) -> "Graph":
        """Load and validate a graph. No code from `data` runs."""
        if not data.startswith(_MAGIC) or len(data) == len(_MAGIC):
            raise FormatError("This is not a Tilework graph. Make one with `save` or `to_bytes`.")
        if (version := data[len(_MAGIC)]) != FORMAT_VERSION:
            raise FormatError(
                f"The graph has format version {version}, but this Tilework reads version "
                f"{FORMAT_VERSION}. Trace and save it again."
            )
        try:
            body = memoryview(data)[len(_MAGIC) + 1 :]
            graph = msgspec.msgpack.decode(body, type=Graph, dec_hook=decode_hook)
            graph.validate()
        except _DAMAGE as error:
            raise FormatError(f"The graph is damaged; save it again. {error}") from error
        return graph

    def validate(self) -> None:
        """Raise unless every tensor is defined before its uses and has the type that it should."""
        for x in chain(self.inputs, *(op.nodes() for op in self.operations)):
            check_sizes(x.type)
        live = {x.id: check_type(x.type) for x in self.inputs}
        defined = set(live)
        if len(live) < len(self.inputs):
            raise FormatError("Two inputs have one id.")

        def check_uses(tensors: Sequence[TensorIr]) -> None:
            for x in tensors:
                if live.get(x.id) != x.type or x.status is TensorStatus.NOT_INIT:
                    raise FormatError(f"%{x.id} is used as {x.type} where it is no such tensor.")

        for op in self.operations:
            _check_operation(op)
            check_uses(op.inputs())
            for x in op.inputs():
                if x.status is TensorStatus.READ_WRITE:
                    live.pop(x.id, None)
            for x in op.results:
                if x.id in defined:
                    raise FormatError(f"%{x.id} is defined twice.")
                defined.add(x.id)
                live[x.id] = check_type(x.type)
        check_uses(self.outputs)
        check_donations(self)

        sizes = [storage_bytes(x.dtype, x.shape) for x in self.inputs]
        if sizes[len(sizes) - len(self.constants) :] != [len(data) for data in self.constants]:
            raise FormatError("The constants do not have the sizes of their inputs.")

    def __str__(self) -> str:
        donated = {source: f" -> output {target}" for source, target in self.donations}
        inputs = (f"%{x.id}: {x.type}{donated.get(i, '')}" for i, x in enumerate(self.inputs))
        body = [*map(str, self.operations), f"return {', '.join(map(str, self.outputs))}"]
        return f"graph({', '.join(inputs)}):\n" + textwrap.indent("\n".join(body), "  ")


def check_type(tensor: TensorType) -> TensorType:
    if any(isinstance(size, int) and size < 0 for size in tensor.shape):
        raise ShapeError(f"There can be no tensor {tensor}. No size may be negative.")
    return check_blocks(tensor)


def check_donations(graph: Graph) -> None:
    for side, tensors in enumerate((graph.inputs, graph.outputs)):
        positions = [donation[side] for donation in graph.donations]
        if len(set(positions) & set(range(len(tensors)))) < len(positions):
            raise ArgumentError(
                f"Cannot donate {list(graph.donations)} with {len(graph.inputs)} inputs and "
                f"{len(graph.outputs)} outputs. Pair each input with an output of its own."
            )
    for source, target in graph.donations:
        before, after = graph.inputs[source].type, graph.outputs[target].type
        if before != after:
            raise ShapeError(
                f"Input {source} is {before}, so it cannot become output {target}, which is "
                f"{after}. Donate it to an output of the same shape and dtype."
            )


def _check_operation(op: OperationIr) -> None:
    match op:
        case Custom():
            if op.name in OPERATIONS:
                raise FormatError(f"`{op.name}` is an operation of the table, not a custom one.")
            for graph in op.subgraphs:
                graph.validate()
            return
        case Init():
            raise FormatError("A graph has inputs in place of Init operations.")
        case Drop():
            expected: OperationIr = Drop.of(op.inputs()[0])
        case _:
            check_attributes(op)
            ids = chain([x.id for x in op.results], repeat(-1))
            expected = make_operation(op.name, op.operands, op.attributes, ids)
            # A file may be older than an attribute that has a default.
            op.attributes = Attributes({**expected.attributes, **op.attributes})
    if op != expected:
        raise FormatError(f"`{op}` should be `{expected}`.")

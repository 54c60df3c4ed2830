"""A compiled graph: kernels, the buffers that they work on, and the order of their launches."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import msgspec

from tilework.dtypes import DType, ElementType
from tilework.ir import Dim, Scalar, Shape, decode_hook, encode_hook, evaluate
from tilework.runtime.memory import Buffer
from tilework.tile.layout import Packing


class BufferSpec(msgspec.Struct, frozen=True):
    """What the caller binds at one position."""

    dtype: ElementType
    shape: Shape
    nbytes: Dim
    # Set for a constant that the kernels read in their own layout: see `compiler.pack`.
    packing: Packing | None = None


class Binary(msgspec.Struct, frozen=True):
    """One kernel, as its back end emitted it."""

    name: str
    code: bytes
    # What each thread of a CPU needs, or each group of a GPU.
    scratch_bytes: int
    # For a host that sizes the launch: as in `lower.Function`.
    threads: int = 1
    tasks: Dim = 0
    guard: Dim = 0


class Launch(msgspec.Struct, frozen=True):
    """One run of a kernel, on the buffers in these slots."""

    kernel: int
    slots: tuple[int, ...]
    # False if it may overlap with every launch back to the last one that waits.
    waits: bool


class Cost(msgspec.Struct, frozen=True):
    """The work of one kernel, which is a run of launches whose guards let one through."""

    name: str
    launches: int
    operations: Dim
    # For each tensor, its size in bytes and the bytes accessed. The smaller is what has to move.
    traffic: tuple[tuple[Dim, Dim], ...]
    # False if a loop's length comes from data. Such a loop is counted as one turn.
    is_complete: bool
    # What its dots multiply, which decides the rate that the device could reach.
    factors: DType = DType.FP32

    def nbytes(self, sizes: Mapping[str, int]) -> int:
        return sum(min(evaluate(a, sizes), evaluate(b, sizes)) for a, b in self.traffic)


class Program(msgspec.Struct, frozen=True):
    """Launches name their arguments by slot: buffers, temporaries, symbols, then scalars."""

    # The graph's inputs in order, then each output that is not an input updated in place.
    buffers: tuple[BufferSpec, ...]
    # For each of the graph's outputs, its position in `buffers`.
    outputs: tuple[int, ...]
    # For each temporary, the sizes in bytes of the values that take turns in it.
    temporaries: tuple[tuple[Dim, ...], ...]
    symbols: tuple[str, ...]
    # The type of the operand that each scalar is.
    scalars: tuple[DType, ...]
    kernels: tuple[Binary, ...]
    launches: tuple[Launch, ...]
    # The values of the last scalars, which the compiler chose and a caller does not bind.
    literals: tuple[Scalar, ...] = ()
    # In the order of the launches, if the compiler counted them.
    costs: tuple[Cost, ...] = ()
    # For a `GraphDevice`, whose kernels have no code: the graph, and how to compile it.
    source: bytes = b""

    def to_bytes(self) -> bytes:
        """The Program as MessagePack, with its machine code."""
        return msgspec.msgpack.encode(self, enc_hook=encode_hook)

    @classmethod
    def from_bytes(cls, data: bytes) -> "Program":
        """The Program that `to_bytes` wrote."""
        return msgspec.msgpack.decode(data, type=cls, dec_hook=decode_hook)


def passed_as(operand: DType) -> DType:
    """The type in which a kernel gets a scalar operand."""
    return operand.compute if operand.is_float else DType.INT64


class Executable(Protocol):
    """A Program loaded on a device. What is bound stays bound; one thread uses it at a time."""

    program: Program

    def bind(self, position: int, buffer: Buffer | None) -> None:
        """Use `buffer` for `program.buffers[position]`; `None` lets go of it."""

    def bind_scalars(self, scalars: Sequence[Scalar]) -> None:
        """Use these values for the graph's scalar operands, in the order of `Graph.scalars`."""

    def run(self, sizes: Mapping[str, int]) -> None:
        """Run to completion with these values for the symbols.

        Raises `IndexOutOfRangeError` if a kernel met an index outside its tensor.
        """

    def call(
        self, buffers: Sequence[Buffer], scalars: Sequence[Scalar], sizes: Mapping[str, int]
    ) -> None:
        """Bind everything, run, and let go of the buffers. The caller vouches for their sizes."""

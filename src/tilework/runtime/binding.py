"""What every device's Executable does alike: it keeps a Program's slots filled."""

from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence

import numpy as np

from tilework.dtypes import DType, cast, to_bits
from tilework.errors import ArgumentError, IndexOutOfRangeError
from tilework.ir import Scalar, evaluate
from tilework.runtime.memory import Buffer, MemoryResource
from tilework.runtime.program import Program, passed_as


class BoundProgram(ABC):
    """Each slot is a word: a buffer's address, a symbol's value, or a scalar's bits."""

    def __init__(self, program: Program, memory: MemoryResource) -> None:
        self.program = program
        self._memory = memory
        self._first_symbol = len(program.buffers) + len(program.temporaries)
        self._first_scalar = self._first_symbol + len(program.symbols)
        self.slots = np.zeros(self._first_scalar + len(program.scalars), np.uint64)
        self.buffers: list[Buffer | None] = [None] * self._first_symbol
        self._checked_sizes: list[int] | None = None
        self._first_literal = len(self.slots) - len(program.literals)
        dtypes = program.scalars[self._first_literal - self._first_scalar :]
        self.slots[self._first_literal :] = list(map(_word, program.literals, dtypes))

    @abstractmethod
    def launch(self, sizes: Mapping[str, int]) -> bool:
        """Run to completion on what the slots hold. Gives whether an index was out of range."""

    def bind(self, position: int, buffer: Buffer | None) -> None:
        self.buffers[position] = buffer
        self.slots[position] = 0 if buffer is None else buffer.address
        self._checked_sizes = None

    def bind_scalars(self, scalars: Sequence[Scalar]) -> None:
        words = map(_word, scalars, self.program.scalars)
        self.slots[self._first_scalar : self._first_literal] = np.fromiter(words, np.uint64)

    def run(self, sizes: Mapping[str, int]) -> None:
        values = [sizes[name] for name in self.program.symbols]
        if values != self._checked_sizes:
            self._fit_buffers(sizes)
            self.slots[self._first_symbol : self._first_scalar] = values
            self._checked_sizes = values
        if self.launch(sizes):
            raise IndexOutOfRangeError(
                "An index is out of range. Check those given to `take`, `embedding` and the like."
            )

    def _fit_buffers(self, sizes: Mapping[str, int]) -> None:
        """Check that the caller's buffers are large enough, and grow the temporaries."""
        for position, spec in enumerate(self.program.buffers):
            if not self._holds(position, nbytes := evaluate(spec.nbytes, sizes)):
                raise ArgumentError(f"Bind a buffer of {nbytes} bytes at position {position}.")
        for slot, tenants in enumerate(self.program.temporaries, len(self.program.buffers)):
            nbytes = max(evaluate(n, sizes) for n in tenants)
            if not self._holds(slot, nbytes):
                # Let go first, so that the old temporary and the new never both take memory.
                self.bind(slot, None)
                self.bind(slot, self._memory.allocate(nbytes))

    def _holds(self, slot: int, nbytes: int) -> bool:
        buffer = self.buffers[slot]
        return buffer is not None and buffer.nbytes >= nbytes


def _word(scalar: Scalar, dtype: DType) -> int:
    """A scalar is rounded to its operand's type here, so that no device needs FP64 for it."""
    value = scalar.value
    if dtype.is_integer and not isinstance(value, float):
        return value % 2**64
    if dtype is DType.FP32 and isinstance(value, float) and abs(value) <= dtype.max:
        return int(np.float32(value).view(np.uint32))
    return int(to_bits(cast(np.array(value), dtype), passed_as(dtype)))

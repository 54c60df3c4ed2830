"""What every device's Executable does alike: it keeps a Program's slots filled."""

import struct
import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from typing import NamedTuple

import numpy as np

from tilework.dtypes import DType, cast, to_bits
from tilework.errors import ArgumentError, IndexOutOfRangeError, UnsupportedError
from tilework.ir import Scalar, evaluate
from tilework.runtime.device import Device
from tilework.runtime.memory import Buffer
from tilework.runtime.program import Cost, Program, passed_as

# A model's steps alternate among a few sets of sizes.
REMEMBERED_SIZES = 64
_FP32, _FP32_LARGEST = struct.Struct("<f"), DType.FP32.max


class KernelRun(NamedTuple):
    """One run of a kernel. Times are in seconds, on the clock of `time.perf_counter`."""

    device: Device
    cost: Cost
    sizes: Mapping[str, int]
    thread: int
    start: float
    end: float

    @property
    def seconds(self) -> float:
        return self.end - self.start


# While there are any, kernels run one at a time and each is told of every run.
observers: list[Callable[[KernelRun], None]] = []


class BoundProgram(ABC):
    """Each slot is a word: a buffer's address, a symbol's value, or a scalar's bits."""

    def __init__(self, program: Program, device: Device) -> None:
        self.program, self.device = program, device
        self._first_symbol = len(program.buffers) + len(program.temporaries)
        self._first_scalar = self._first_symbol + len(program.symbols)
        self.slots = np.zeros(self._first_scalar + len(program.scalars), np.uint64)
        # The same memory, which is several times quicker to write this way.
        self._words = self.slots.data
        self.buffers: list[Buffer | None] = [None] * self._first_symbol
        self._unbound = [None] * len(program.buffers)
        self._scalars: Sequence[Scalar] = ()
        self._sizes: dict[str, int] | None = None
        self._is_checked = False
        self._needs = lru_cache(REMEMBERED_SIZES)(partial(_needs, program))
        first_literal = len(self.slots) - len(program.literals)
        dtypes = program.scalars[first_literal - self._first_scalar :]
        self.slots[first_literal:] = list(map(_word, program.literals, dtypes))

    @abstractmethod
    def launch(self, sizes: Mapping[str, int]) -> bool:
        """Run to completion on what the slots hold. Gives whether an index was out of range."""

    def part(self, launches: range, sizes: Mapping[str, int]) -> Callable[[], bool]:
        """As `launch`, for only these launches, and made ready so that it can be timed."""
        raise UnsupportedError(f"{self.device} cannot time its kernels. Profile another device.")

    def bind(self, position: int, buffer: Buffer | None) -> None:
        self.buffers[position] = buffer
        self._words[position] = 0 if buffer is None else buffer.address
        self._is_checked = False

    def bind_scalars(self, scalars: Sequence[Scalar]) -> None:
        self._scalars = ()
        for slot, word in enumerate(map(_word, scalars, self.program.scalars), self._first_scalar):
            self._words[slot] = word
        self._scalars = tuple(scalars)

    def run(self, sizes: Mapping[str, int]) -> None:
        if sizes != self._sizes or not self._is_checked:
            for position, nbytes in enumerate(self._needs(*sizes.items())[0]):
                if (buffer := self.buffers[position]) is None or buffer.nbytes < nbytes:
                    raise ArgumentError(f"Bind a buffer of {nbytes} bytes at position {position}.")
            self.resize(sizes)
            self._is_checked = True
        if self._observe(sizes) if observers else self.launch(sizes):
            raise _out_of_range()

    def call(
        self, buffers: Sequence[Buffer], scalars: Sequence[Scalar], sizes: Mapping[str, int]
    ) -> None:
        if sizes != self._sizes:
            self.resize(sizes)
        if scalars is not self._scalars:
            self.bind_scalars(scalars)
        words, count = self._words, 0
        for buffer in buffers:
            words[count] = buffer.address
            count += 1
        self.buffers[:count], self._is_checked = buffers, False
        try:
            if self._observe(sizes) if observers else self.launch(sizes):
                raise _out_of_range()
        finally:
            self.buffers[:count] = self._unbound

    def resize(self, sizes: Mapping[str, int]) -> None:
        """Give the symbols these values, and grow the temporaries to suit."""
        self._sizes = None
        for slot, nbytes in enumerate(self._needs(*sizes.items())[1], len(self.program.buffers)):
            if not self._holds(slot, nbytes):
                # Let go first, so that the old temporary and the new never both take memory.
                self.bind(slot, None)
                self.bind(slot, self.device.device_memory.allocate(nbytes))
        for slot, name in enumerate(self.program.symbols, self._first_symbol):
            self._words[slot] = sizes[name]
        self._sizes = dict(sizes)

    def _observe(self, sizes: Mapping[str, int]) -> bool:
        if not self.program.costs:
            return self.launch(sizes)
        first, is_out_of_range, sizes = 0, False, dict(sizes)
        for cost in self.program.costs:
            launch = self.part(range(first, first + cost.launches), sizes)
            first += cost.launches
            start = time.perf_counter()
            is_out_of_range |= launch()
            end = time.perf_counter()
            for observe in tuple(observers):
                observe(KernelRun(self.device, cost, sizes, threading.get_ident(), start, end))
        return is_out_of_range

    def _holds(self, slot: int, nbytes: int) -> bool:
        buffer = self.buffers[slot]
        return buffer is not None and buffer.nbytes >= nbytes


def _needs(program: Program, *items: tuple[str, int]) -> tuple[list[int], list[int]]:
    """The bytes of each buffer and of each temporary, at these sizes."""
    measure = cache(partial(evaluate, values=dict(items)))
    temporaries = [max(map(measure, tenants)) for tenants in program.temporaries]
    return [measure(spec.nbytes) for spec in program.buffers], temporaries


def _out_of_range() -> IndexOutOfRangeError:
    return IndexOutOfRangeError(
        "An index is out of range. Check those given to `take`, `embedding` and the like."
    )


def _word(scalar: Scalar, dtype: DType) -> int:
    """A scalar is rounded to its operand's type here, so that no device needs FP64 for it."""
    value = scalar.value
    if not isinstance(value, float):
        if dtype.is_integer:
            return value % 2**64
    elif dtype is DType.FP32 and abs(value) <= _FP32_LARGEST:
        return int.from_bytes(_FP32.pack(value), "little")
    return int(to_bits(cast(np.array(value), dtype), passed_as(dtype)))

"""A Program loaded into this process."""

from collections.abc import Mapping, Sequence

import numpy as np
from numpy.typing import NDArray

from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Library
from tilework.backends.cpu.team import team_of
from tilework.errors import ArgumentError, IndexOutOfRangeError
from tilework.ir import Scalar, evaluate
from tilework.runtime import Buffer, MemoryResource, Program


class CpuExecutable:
    def __init__(self, program: Program, memory: MemoryResource, threads: int) -> None:
        self.program = program
        self._memory = memory
        self._threads = threads
        self._library = Library(kernel.code for kernel in program.kernels)
        self._first_symbol = len(program.buffers) + len(program.temporaries)
        self._first_scalar = self._first_symbol + len(program.symbols)
        self._slots = np.zeros(self._first_scalar + program.scalar_count, np.int64)
        self._buffers: list[Buffer | None] = [None] * self._first_symbol
        self._checked_sizes: list[int] | None = None

        per_thread = max((kernel.scratch_bytes for kernel in program.kernels), default=0)
        self._scratch = memory.allocate(per_thread * threads)
        self._job = np.zeros(Job.SIZE // WORD, np.int64)
        self._job_address = _address(self._job)
        self._arguments = [np.array(launch.slots, np.int64) * WORD for launch in program.launches]
        self._launches = self._list_launches()
        self._job[Job.LAUNCHES // WORD] = _address(self._launches)
        self._job[Job.SLOTS // WORD] = _address(self._slots)
        self._job[Job.SCRATCH // WORD] = self._scratch.address
        self._job[Job.SCRATCH_PER_THREAD // WORD] = per_thread

    def _list_launches(self) -> NDArray[np.int64]:
        kernels = [self._library.address(kernel.name) for kernel in self.program.kernels]
        table = np.zeros((len(self._arguments), Launch.SIZE // WORD), np.int64)
        phase_end = table.nbytes
        for index, launch in reversed(list(enumerate(self.program.launches))):
            table[index, Launch.KERNEL // WORD] = kernels[launch.kernel]
            table[index, Launch.JOB // WORD] = self._job_address
            table[index, Launch.ARGUMENTS // WORD] = _address(self._arguments[index])
            table[index, Launch.PHASE_END // WORD] = phase_end
            if launch.waits:
                phase_end = index * Launch.SIZE
        return table

    def bind(self, position: int, buffer: Buffer | None) -> None:
        self._buffers[position] = buffer
        self._slots[position] = 0 if buffer is None else buffer.address
        self._checked_sizes = None

    def bind_scalars(self, scalars: Sequence[Scalar]) -> None:
        for slot, scalar in enumerate(scalars, self._first_scalar):
            if isinstance(scalar.value, float):
                self._slots.view(np.float64)[slot] = scalar.value
            else:
                self._slots.view(np.uint64)[slot] = scalar.value % 2**64

    def run(self, sizes: Mapping[str, int]) -> None:
        values = [sizes[name] for name in self.program.symbols]
        if values != self._checked_sizes:
            self._fit_buffers(sizes)
            self._slots[self._first_symbol : self._first_scalar] = values
            self._checked_sizes = values
        self._job[Job.OUT_OF_RANGE // WORD] = 0
        team_of(self._threads).run(self, self._job_address, self._launches.nbytes)
        if self._job[Job.OUT_OF_RANGE // WORD]:
            raise IndexOutOfRangeError(
                "An index is out of range. Check those given to `take`, `embedding` and the like."
            )

    def _fit_buffers(self, sizes: Mapping[str, int]) -> None:
        """Check that the caller's buffers are large enough, and grow the temporaries."""
        for position, spec in enumerate(self.program.buffers):
            buffer, nbytes = self._buffers[position], evaluate(spec.nbytes, sizes)
            if buffer is None or buffer.nbytes < nbytes:
                raise ArgumentError(f"Bind a buffer of {nbytes} bytes at position {position}.")
        for slot, tenants in enumerate(self.program.temporaries, len(self.program.buffers)):
            buffer, nbytes = self._buffers[slot], max(evaluate(n, sizes) for n in tenants)
            if buffer is None or buffer.nbytes < nbytes:
                self.bind(slot, self._memory.allocate(nbytes))


def _address(array: NDArray[np.int64]) -> int:
    return array.ctypes.data

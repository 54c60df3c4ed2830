"""A Program loaded into this process."""

from collections.abc import Mapping

import numpy as np
from numpy.typing import NDArray

from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Library
from tilework.backends.cpu.team import team_of
from tilework.runtime import MemoryResource, Program
from tilework.runtime.binding import BoundProgram


class CpuExecutable(BoundProgram):
    def __init__(self, program: Program, memory: MemoryResource, threads: int) -> None:
        super().__init__(program, memory)
        self._threads = threads
        self._library = Library(kernel.code for kernel in program.kernels)

        per_thread = max((kernel.scratch_bytes for kernel in program.kernels), default=0)
        self._scratch = memory.allocate(per_thread * threads)
        self._job = np.zeros(Job.SIZE // WORD, np.int64)
        self._job_address = _address(self._job)
        self._arguments = [np.array(launch.slots, np.int64) * WORD for launch in program.launches]
        self._launches = self._list_launches()
        self._job[Job.LAUNCHES // WORD] = _address(self._launches)
        self._job[Job.SLOTS // WORD] = _address(self.slots)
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

    def launch(self, sizes: Mapping[str, int]) -> bool:
        self._job[Job.OUT_OF_RANGE // WORD] = 0
        team_of(self._threads).run(self, self._job_address, self._launches.nbytes)
        return bool(self._job[Job.OUT_OF_RANGE // WORD])


def _address(array: NDArray[np.integer]) -> int:
    return array.ctypes.data

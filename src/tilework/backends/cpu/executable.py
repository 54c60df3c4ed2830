"""A Program loaded into this process."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial

import numpy as np

from tilework import settings
from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Library
from tilework.backends.cpu.team import lone_walker, team_of
from tilework.ir import evaluate
from tilework.runtime import Device, Program
from tilework.runtime.binding import REMEMBERED_SIZES, BoundProgram
from tilework.runtime.program import Cost

# In bytes and operations, a few microseconds of work: about what sharing it out would cost.
_SHARED_FROM = 1 << 17
# In operations, a kernel that takes long enough for someone to press Ctrl-C.
_LONG_FROM = 1 << 35
_SCRATCH, _OUT_OF_RANGE = Job.SCRATCH // WORD, Job.OUT_OF_RANGE // WORD


class CpuExecutable(BoundProgram):
    def __init__(self, program: Program, device: Device, threads: int | None) -> None:
        super().__init__(program, device)
        self._threads = threads or 0
        self._is_small = self._is_long = False
        self._weigh = lru_cache(REMEMBERED_SIZES)(partial(_weigh, program.costs))
        library = self._library = Library(kernel.code for kernel in program.kernels)
        self.entries = [library.address(kernel.name) for kernel in program.kernels]
        self.scratch_per_thread = max((x.scratch_bytes for x in program.kernels), default=0)
        # For running alone. A team has its own.
        self._scratch = device.device_memory.allocate(0)
        self._jobs: dict[range, _Job] = {}
        self._whole = self._job(range(len(program.launches)))

    def resize(self, sizes: Mapping[str, int]) -> None:
        self._is_small, self._is_long = self._weigh(*sizes.items())
        if self._is_small and self._scratch.nbytes < self.scratch_per_thread:
            self._scratch = self.device.device_memory.allocate(self.scratch_per_thread)
        if not self._is_small:
            # Counting the cores is slow, and a process that runs only small Programs never has to.
            self._threads = self._threads or settings.threads()
        super().resize(sizes)

    def launch(self, sizes: Mapping[str, int]) -> bool:
        return self._run(self._whole)

    def part(self, launches: range, sizes: Mapping[str, int]) -> Callable[[], bool]:
        job = self._job(launches)
        # Whatever runs it is set up before the clock starts.
        lone_walker() if self._is_small else team_of(self._threads)
        return partial(self._run, job)

    def _job(self, launches: range) -> "_Job":
        if launches not in self._jobs:
            self._jobs[launches] = _Job(self, launches)
        return self._jobs[launches]

    def _run(self, job: "_Job") -> bool:
        if self._is_small:
            job.words[_SCRATCH] = self._scratch.address
            return lone_walker()(job.address, job.list_end) != 0
        job.words[_OUT_OF_RANGE] = 0
        team = team_of(self._threads)
        scratch = team.scratch(self.scratch_per_thread)
        job.words[_SCRATCH] = scratch.address
        team.run((self, scratch), job.address, job.list_end, self._is_long)
        return job.words[_OUT_OF_RANGE] != 0


class _Job:
    """Some launches in the form that `job` describes: the header, the list, then the arguments."""

    def __init__(self, executable: CpuExecutable, indices: range) -> None:
        launches = [executable.program.launches[index] for index in indices]
        self.list_end = len(launches) * Launch.SIZE
        first_argument = (Job.SIZE + self.list_end) // WORD
        arguments = [slot * WORD for launch in launches for slot in launch.slots]
        memory = np.array([0] * first_argument + arguments, np.int64)
        self.address, self.words = memory.ctypes.data, memory.data
        memory[Job.LAUNCHES // WORD] = self.address + Job.SIZE
        memory[Job.SLOTS // WORD] = executable.slots.ctypes.data
        memory[Job.SCRATCH_PER_THREAD // WORD] = executable.scratch_per_thread

        table = memory[Job.SIZE // WORD : first_argument].reshape(-1, Launch.SIZE // WORD)
        phase_end, next_arguments = self.list_end, self.address + memory.nbytes
        for index, launch in reversed(list(enumerate(launches))):
            next_arguments -= len(launch.slots) * WORD
            table[index, Launch.KERNEL // WORD] = executable.entries[launch.kernel]
            table[index, Launch.JOB // WORD] = self.address
            table[index, Launch.ARGUMENTS // WORD] = next_arguments
            table[index, Launch.PHASE_END // WORD] = phase_end
            if launch.waits:
                phase_end = index * Launch.SIZE


def _weigh(costs: Sequence[Cost], *items: tuple[str, int]) -> tuple[bool, bool]:
    """Whether a run is too small to share among threads, and whether it has a long kernel."""
    sizes, operations = dict(items), {cost.operations for cost in costs}
    return _is_small(costs, sizes), any(evaluate(n, sizes) >= _LONG_FROM for n in operations)


def _is_small(costs: Sequence[Cost], sizes: Mapping[str, int]) -> bool:
    if not costs or not all(cost.is_complete for cost in costs):
        return False
    work = 0
    for cost in costs:
        work += cost.nbytes(sizes) + evaluate(cost.operations, sizes)
        if work >= _SHARED_FROM:
            return False
    return True

"""Runs Arm Programs under qemu, with the back end's own walker on two threads."""

import copy
import os
import shutil
import subprocess
import tempfile
from functools import cache
from pathlib import Path

import msgspec
import numpy as np

from conformance import missing
from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import compile_object
from tilework.backends.cpu.walker import Queue, State, emit_walker
from tilework.ir import evaluate
from tilework.runtime import get_device
from tilework.runtime.binding import BoundProgram
from tilework.runtime.memory import ALIGNMENT

_QEMU, _COMPILER, _LINKER = "qemu-aarch64", "aarch64-linux-gnu-gcc", "aarch64-linux-gnu-ld"
# Where the harness maps the image, so that the image can hold pointers.
_BASE = 1 << 37
_THREADS = 2


def require_emulator():
    if not all(map(shutil.which, (_QEMU, _COMPILER, _LINKER))):
        missing("Install qemu-user, gcc-aarch64-linux-gnu and libc6-dev-arm64-cross.")


def _call(*command):
    return subprocess.run(
        command, check=True, stdout=subprocess.PIPE, text=True, timeout=120
    ).stdout


@cache
def _harness(processor):
    """The command that starts the harness, and the folder that holds it."""
    folder = tempfile.TemporaryDirectory()
    walker, harness = Path(folder.name, "walker.o"), Path(folder.name, "harness")
    walker.write_bytes(compile_object(emit_walker(processor), processor))
    source = Path(__file__).with_name("harness.c")
    _call(_COMPILER, f"-DBASE={_BASE}", "-pthread", source, walker, "-ldl", "-o", harness)
    loader = Path(_call(_COMPILER, "-print-file-name=ld-linux-aarch64.so.1").strip())
    root = os.path.normpath(loader.parent.parent)
    return (_QEMU, "-cpu", processor.name, "-L", root, harness), folder


class _Image(bytearray):
    """All the memory of a run."""

    def add(self, data):
        self.extend(bytes(-len(self) % ALIGNMENT))
        address = _BASE + len(self)
        self.extend(bytes(data))
        return address

    def add_dirty(self, nbytes):
        """These bytes are NaN as any float, which shows up a kernel that relies on them."""
        return self.add(b"\xff" * nbytes)

    def fill(self, address, words):
        for offset, word in words.items():
            start = address - _BASE + offset
            self[start : start + WORD] = word.to_bytes(WORD, "little")


class EmulatedExecutable(BoundProgram):
    def __init__(self, program, processor):
        super().__init__(program, get_device("cpu"))
        self._command, _ = _harness(processor)
        self._folder = tempfile.TemporaryDirectory()
        self._library = Path(self._folder.name, "kernels.so")
        objects = {Path(self._folder.name, f"{k.name}.o"): k.code for k in program.kernels}
        for path, code in objects.items():
            path.write_bytes(code)
        if objects:
            _call(_LINKER, "-shared", "--no-undefined", *objects, "-o", self._library)

    def part(self, launches, sizes):
        part, listed = copy.copy(self), self.program.launches[launches.start : launches.stop]
        part.program = msgspec.structs.replace(self.program, launches=listed)
        return lambda: part.launch(sizes)

    def launch(self, sizes):
        program, image, path = self.program, _Image(), Path(self._folder.name, "image")
        if not program.launches:
            return False
        state = image.add(State.SIZE + _THREADS * Queue.SIZE)
        lengths = [evaluate(spec.nbytes, sizes) for spec in program.buffers]
        slots = [image.add(self.buffers[i].read(n).tobytes()) for i, n in enumerate(lengths)]
        for tenants in program.temporaries:
            slots.append(image.add_dirty(max(evaluate(n, sizes) for n in tenants)))
        job = self._add_job(image, [*slots, *self.slots[len(slots) :].tolist()])
        end = len(program.launches) * Launch.SIZE
        image.fill(state, {State.JOB: job, State.LIST_END: end, State.THREADS: _THREADS})

        path.write_bytes(image)
        kernels = [program.kernels[launch.kernel].name for launch in program.launches]
        _call(*self._command, self._library, path, *kernels)
        after = np.fromfile(path, np.uint8)
        for position in program.outputs:
            self.buffers[position].write(after[slots[position] - _BASE :][: lengths[position]])
        return bool(after[job - _BASE + Job.OUT_OF_RANGE])

    def _add_job(self, image, slots):
        program = self.program
        job, launches = image.add(Job.SIZE), image.add(len(program.launches) * Launch.SIZE)
        scratch = max(kernel.scratch_bytes for kernel in program.kernels)
        header = {
            Job.LAUNCHES: launches,
            Job.SLOTS: image.add(np.array(slots, np.uint64).tobytes()),
            Job.SCRATCH: image.add_dirty(scratch * _THREADS),
            Job.SCRATCH_PER_THREAD: scratch,
        }
        image.fill(job, header)
        phase_end = len(program.launches)
        for index, launch in reversed(list(enumerate(program.launches))):
            entry = {
                Launch.JOB: job,
                Launch.ARGUMENTS: image.add((np.array(launch.slots, np.int64) * WORD).tobytes()),
                Launch.PHASE_END: phase_end * Launch.SIZE,
            }
            image.fill(launches + index * Launch.SIZE, entry)
            phase_end = index if launch.waits else phase_end
        return job

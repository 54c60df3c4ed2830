"""Gives a lowered kernel the entry point that `job` describes."""

from tilework.backends.cpu.emitter import Emitter
from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Processor
from tilework.lower import Function, loops
from tilework.lower import expressions as ex
from tilework.runtime.memory import ALIGNMENT
from tilework.tile import Storage
from tilework.tile.ir import INDEX


def emit_kernel(function: Function, symbol: str, processor: Processor) -> str:
    launch = loops.Memory("launch")
    thread, first, last = (ex.Variable(INDEX, 1, ()) for _ in range(3))
    emitter = Emitter(processor, function.natives)
    emitter.pointers[launch] = "ptr %launch"
    emitter.values.update({thread: "i64 %thread", first: "i64 %first", last: "i64 %last"})

    code = loops.Builder()
    job, arguments = code.follow(launch, Launch.JOB), code.follow(launch, Launch.ARGUMENTS)
    slots, scratch = code.follow(job, Job.SLOTS), code.follow(job, Job.SCRATCH)
    for position, parameter in enumerate(function.parameters):
        slot = code.load(arguments, position * WORD)
        if isinstance(parameter, loops.Memory):
            code.follow(slots, slot, parameter)
        else:
            code.body.append(loops.Load(parameter, slots, slot, None))
    mine = thread * code.load(job, Job.SCRATCH_PER_THREAD)
    emitter.body(code.body)

    emitter.pointers[function.flag] = emitter.pointer(job, ex.lift(Job.OUT_OF_RANGE))
    for memory, offset in function.offsets(Storage.SCRATCH, ALIGNMENT)[0].items():
        emitter.pointers[memory] = emitter.pointer(scratch, mine + offset)
    tasks = loops.For(function.task, first, last, 1, function.grid, function.body)
    emitter.body([tasks, loops.Return(function.tasks)])
    return emitter.module(symbol, "ptr %launch, i64 %thread, i64 %first, i64 %last")

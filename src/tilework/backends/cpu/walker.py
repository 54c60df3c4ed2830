"""The native loop with which every thread of a team walks a launch list.

Launches that may overlap form a phase. Each task has a ticket, and tickets only ever count up. A
thread claims some of the open phase's tickets, runs their tasks, and counts them as done; whoever
finishes the last one opens the next phase. So no thread waits for another that holds no work,
and none touches a job unless it holds tickets that keep that job alive.
"""

import enum

from tilework.backends.cpu.emitter import Emitter
from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Processor
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.loops import Builder, Memory
from tilework.tile.ir import INDEX

SYMBOL = "walk"

_FOREVER = 1 << 62
# About a millisecond: longer than Python takes between two steps of a model.
_SPINS = 1 << 15
# Bounds the time between two looks at the clock.
_MOST_TASKS = 256
# About half a second, after which the caller's thread lets Python handle signals.
_SLICE_TICKS = {"x86_64": 1 << 30, "aarch64": 1 << 24}


class State(enum.IntEnum):
    """Offsets in what a team shares. One cache line holds all that changes."""

    NEXT_TICKET = 0 * WORD
    DONE_TICKETS = 1 * WORD
    END_TICKET = 2 * WORD
    # The open phase, as offsets in the launch list.
    PHASE_START = 3 * WORD
    PHASE_END = 4 * WORD
    # The end of the list. Setting it to zero abandons the job.
    LIST_END = 5 * WORD
    JOB = 6 * WORD
    IS_RUNNING = 7 * WORD
    THREADS = 8 * WORD
    SIZE = 9 * WORD


def emit_walker(processor: Processor) -> str:
    """`walk(state, thread, start)` gives 1 if the job has ended, and 0 to take a rest.

    Thread 0 is the caller's. It passes a nonzero `start` to begin the job that the state names.
    """
    state, code = Memory("state"), Builder()
    thread, start = ex.Variable(INDEX, 1, ()), ex.Variable(INDEX, 1, ())
    is_caller = ex.equal(thread, 0)
    deadline = code.call("ticks") + _SLICE_TICKS.get(processor.architecture, 1 << 30)
    must_open, spins = code.register(start), code.register(0)
    with code.when(start > 0):
        code.store(state, State.PHASE_END, 0)
        code.effect("atomic_store", state, State.IS_RUNNING, 1)

    with code.loop(0, _FOREVER):
        with code.when(code.get(must_open) > 0):
            code.set(must_open, _open_phase(code, state))
        ticket = code.call("atomic_load", state, State.NEXT_TICKET)
        end = code.call("atomic_load", state, State.END_TICKET)
        is_idle = ex.equal(code.get(must_open), 0) & (ticket >= end)
        with code.when(is_idle):
            with code.when(
                is_caller & ex.equal(code.call("atomic_load", state, State.IS_RUNNING), 0)
            ):
                code.leave(1)
            code.set(spins, code.get(spins) + 1)
            with code.when(code.get(spins) > _SPINS):
                code.leave(0)
            code.effect("pause")
        with code.when(ex.equal(code.get(must_open), 0) & (ticket < end)):
            with code.when(is_caller & (code.call("ticks") > deadline)):
                code.leave(0)
            # Large shares first, so that threads read long runs of memory and still end together.
            share = (end - ticket) // (2 * code.load(state, State.THREADS))
            last = ticket + ex.minimum(ex.maximum(share, 1), _MOST_TASKS)
            seen = code.call("compare_exchange", state, State.NEXT_TICKET, ticket, last)
            with code.when(ex.equal(seen, ticket)):
                _run_tasks(code, state, thread, ticket, last)
                done = code.call("atomic_add", state, State.DONE_TICKETS, last - ticket)
                is_last = ex.equal(done + last - ticket, end)
                code.set(must_open, ex.convert(is_last, INDEX))
                code.set(spins, 0)

    emitter = Emitter(processor, {})
    emitter.pointers[state] = "ptr %state"
    emitter.values.update({thread: "i64 %thread", start: "i64 %start"})
    emitter.body(code.body)
    return emitter.module(SYMBOL, "ptr %state, i64 %thread, i64 %start")


def _launches(code: Builder, state: Memory) -> Memory:
    return code.follow(code.follow(state, State.JOB), Job.LAUNCHES)


def _open_phase(code: Builder, state: Memory) -> Expr:
    """Publish the next phase's tickets, or the job's end. Gives 1 if the phase has no tasks."""
    launches, start = _launches(code, state), code.load(state, State.PHASE_END)
    first = code.load(state, State.END_TICKET)
    list_end = code.call("atomic_load", state, State.LIST_END)
    ticket = code.register(first)
    with code.when(start < list_end):
        phase_end = code.load(launches, start + Launch.PHASE_END)
        code.store(state, State.PHASE_END, phase_end)
        with code.loop(start, phase_end, Launch.SIZE) as at:
            code.store(launches, at + Launch.FIRST_TICKET, code.get(ticket))
            code.set(ticket, code.get(ticket) + code.call("call_indirect", launches, at, 0, 0, 0))
            code.store(launches, at + Launch.END_TICKET, code.get(ticket))
    code.store(state, State.PHASE_START, start)
    end = code.get(ticket)
    with code.when(end > first):
        code.effect("atomic_store", state, State.END_TICKET, end)
    with code.when(start >= list_end):
        code.effect("atomic_store", state, State.IS_RUNNING, 0)
    return ex.convert(ex.equal(end, first) & (start < list_end), INDEX)


def _run_tasks(code: Builder, state: Memory, thread: Expr, ticket: Expr, last: Expr) -> None:
    launches, start = _launches(code, state), code.load(state, State.PHASE_START)
    end = ex.minimum(
        code.load(state, State.PHASE_END), code.call("atomic_load", state, State.LIST_END)
    )
    with code.loop(start, end, Launch.SIZE) as at:
        first = code.load(launches, at + Launch.FIRST_TICKET)
        low = ex.maximum(ticket, first)
        high = ex.minimum(last, code.load(launches, at + Launch.END_TICKET))
        with code.when(low < high):
            code.call("call_indirect", launches, at, thread, low - first, high - first)

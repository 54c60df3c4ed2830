"""The native loop with which every thread of a team walks a launch list.

Launches that may overlap form a phase, whose work is dealt out as tickets: an equal run to each
thread's queue. So a thread meets the same rows, in its own cache, from one phase to the next. When
its queue is empty it takes from the others'. Whoever finishes the last ticket opens the next phase.
No thread waits for another that holds no tickets, and none touches a job unless it holds some,
which keep that job alive. Tickets only count up, so a stale claim always fails.
"""

import enum

from tilework.backends.cpu.emitter import Emitter
from tilework.backends.cpu.job import WORD, Job, Launch
from tilework.backends.cpu.llvm import Processor
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower.expressions import Expr
from tilework.lower.loops import Builder, Memory
from tilework.tile.ir import INDEX

SYMBOL = "walk"

# The caller rests after about a millisecond without work: a thread that holds some may need a core.
_SPINS = 1 << 15
# After some tens of microseconds, the others offer their cores to any thread that wants one.
_EAGER_SPINS = 1 << 11
# An idle thread looks at the others' queues only this often, since looking slows their owners.
_SPINS_BETWEEN_SEARCHES = 256
# Bounds the time between two looks at the clock.
_MOST_TICKETS = 256
# After each slice the caller's thread lets Python handle signals.
_SLICES_PER_SECOND = 2
# The others rest after this part of a slice without work, which is some milliseconds. Waking one
# takes longer than a kernel on a million elements does.
_SLICES_PER_REST = 64


class State(enum.IntEnum):
    """Offsets in what a team shares. A queue for each thread follows it."""

    # The open phase: its tickets, those not yet finished, and its offsets in the launch list.
    TICKETS = 0 * WORD
    UNFINISHED = 1 * WORD
    PHASE_START = 2 * WORD
    PHASE_END = 3 * WORD
    # The end of the list. Setting it to zero abandons the job.
    LIST_END = 4 * WORD
    JOB = 5 * WORD
    THREADS = 6 * WORD
    # The address of the system's function that offers the core to another thread.
    YIELD = 7 * WORD
    # Whether one task may take so long that the clock must be looked at after each.
    HAS_LONG_TASKS = 8 * WORD
    # Idle threads poll this, so it has cache lines to itself.
    IS_RUNNING = 16 * WORD
    SIZE = 32 * WORD


class Queue(enum.IntEnum):
    NEXT = 0 * WORD
    END = 1 * WORD
    # What to take from a ticket to get its place in the phase.
    ORIGIN = 2 * WORD
    SIZE = 16 * WORD


def emit_walker(processor: Processor) -> str:
    """`walk(state, thread, start)` gives 1 if the job has ended, and 0 to take a rest.

    Thread 0 is the caller's. It passes a nonzero `start` to begin the job that the state names.
    """
    walker, start = _Walker(), ex.Variable(INDEX, 1, ())
    walker.walk(start)
    emitter = Emitter(processor, {})
    emitter.pointers[walker.state] = "ptr %state"
    emitter.values.update({walker.thread: "i64 %thread", start: "i64 %start"})
    emitter.body(walker.code.body)
    return emitter.module(SYMBOL, "ptr %state, i64 %thread, i64 %start")


def emit_lone_walker(processor: Processor) -> str:
    """`walk(job, list_end)` runs a whole job on the caller's thread, and gives its range flag."""
    code, job, list_end = Builder(), Memory("job"), ex.Variable(INDEX, 1, ())
    launches = code.follow(job, Job.LAUNCHES)
    code.store(job, Job.OUT_OF_RANGE, 0)
    with code.loop(0, list_end, Launch.SIZE) as at:
        tasks = code.call("call_indirect", launches, at, 0, 0, 0)
        code.call("call_indirect", launches, at, 0, 0, tasks)
    code.leave(code.load(job, Job.OUT_OF_RANGE))
    emitter = Emitter(processor, {})
    emitter.pointers[job], emitter.values[list_end] = "ptr %job", "i64 %list_end"
    emitter.body(code.body)
    return emitter.module(SYMBOL, "ptr %job, i64 %list_end")


class _Walker:
    def __init__(self) -> None:
        self.code, self.state, self.thread = Builder(), Memory("state"), ex.Variable(INDEX, 1, ())
        self._threads = self.code.load(self.state, State.THREADS)

    def walk(self, start: Expr) -> None:
        code, state, is_caller = self.code, self.state, ex.equal(self.thread, 0)
        slice_ticks = code.call("tick_rate") // _SLICES_PER_SECOND
        deadline = code.call("ticks") + slice_ticks
        must_open, spins = code.register(start), code.register(0)
        last_worked, patience = code.register(code.call("ticks")), slice_ticks // _SLICES_PER_REST
        with code.when(start > 0):
            code.store(state, State.PHASE_END, 0)
            code.effect("atomic_store", state, State.IS_RUNNING, 1)

        with code.repeat(lambda: ex.constant(True, DType.BOOL)):
            with code.repeat(lambda: code.get(must_open) > 0):
                code.set(must_open, self._open_phase())
            with code.when(is_caller & (code.call("ticks") > deadline)):
                code.leave(0)
            is_searching = ex.equal(code.get(spins) % _SPINS_BETWEEN_SEARCHES, 0)
            finished = self._work(ex.where(is_searching, self._threads, 1))
            with code.when(finished > 0):
                unfinished = code.call("atomic_add", state, State.UNFINISHED, -finished)
                code.set(must_open, ex.convert(ex.equal(unfinished, finished), INDEX))
                code.set(spins, 0)
                code.set(last_worked, code.call("ticks"))
            with code.when(ex.equal(finished, 0)):
                with code.when(is_caller & ex.equal(self._read(State.IS_RUNNING), 0)):
                    code.leave(1)
                code.set(spins, code.get(spins) + 1)
                with code.when(is_caller & (code.get(spins) > _SPINS)):
                    code.leave(0)
                with code.when(~is_caller & is_searching & (code.get(spins) > _EAGER_SPINS)):
                    with code.when(code.call("ticks") - code.get(last_worked) > patience):
                        code.leave(0)
                    code.call("call_indirect", state, State.YIELD, 0, 0, 0)
                code.effect("pause")

    def _read(self, offset: ex.Operand) -> Expr:
        return self.code.call("atomic_load", self.state, offset)

    def _queue(self, index: Expr) -> Expr:
        return index % self._threads * Queue.SIZE + State.SIZE

    def _launches(self) -> Memory:
        return self.code.follow(self.code.follow(self.state, State.JOB), Job.LAUNCHES)

    def _open_phase(self) -> Expr:
        """Deal out the next phase, or announce the job's end. Gives 1 if the phase has no tasks."""
        code, state = self.code, self.state
        start, is_empty = code.load(state, State.PHASE_END), code.register(0)
        has_ended = start >= self._read(State.LIST_END)
        with code.when(has_ended):
            code.effect("atomic_store", state, State.IS_RUNNING, 0)
        with code.when(~has_ended):
            launches, most = self._launches(), code.register(0)
            end = code.load(launches, start + Launch.PHASE_END)
            with code.loop(start, end, Launch.SIZE) as at:
                tasks = code.call("call_indirect", launches, at, 0, 0, 0)
                # Writing takes the line from every other cache, and counts seldom change.
                with code.when(ex.differ(tasks, code.load(launches, at + Launch.TASKS))):
                    code.store(launches, at + Launch.TASKS, tasks)
                code.set(most, ex.maximum(code.get(most), tasks))
            tickets = code.get(most)
            code.store(state, State.PHASE_START, start)
            code.store(state, State.PHASE_END, end)
            code.store(state, State.TICKETS, tickets)
            code.store(state, State.UNFINISHED, tickets)
            self._deal(tickets)
            code.set(is_empty, ex.convert(ex.equal(tickets, 0), INDEX))
        return code.get(is_empty)

    def _deal(self, tickets: Expr) -> None:
        code, hands = self.code, ex.minimum(tickets, self._threads)
        # A lone ticket stays with this thread, which is awake and has the data.
        first_queue = ex.where(ex.equal(tickets, 1), self.thread, 0)
        with code.loop(0, hands) as i:
            queue, first = self._queue(first_queue + i), tickets * i // hands
            origin = code.load(self.state, queue + Queue.END) - first
            code.store(self.state, queue + Queue.ORIGIN, origin)
            end = origin + tickets * (i + 1) // hands
            code.effect("atomic_store", self.state, queue + Queue.END, end)

    def _work(self, queues: Expr) -> Expr:
        """Run tickets from this thread's queue and the ones after it. Gives how many."""
        code = self.code
        finished, index = code.register(0), code.register(0)
        most = ex.where(self._read(State.HAS_LONG_TASKS) > 0, ex.lift(1), _MOST_TICKETS)
        with code.repeat(lambda: (code.get(index) < queues) & (code.get(finished) < most)):
            queue = self._queue(self.thread + code.get(index))
            ticket, end = self._read(queue + Queue.NEXT), self._read(queue + Queue.END)
            code.set(index, code.get(index) + ex.convert(ticket >= end, INDEX))
            with code.when(ticket < end):
                # Large shares first: threads read long runs of memory, and still end together.
                share = ex.minimum((end - ticket + 1) // 2, most)
                at = queue + Queue.NEXT
                seen = code.call("compare_exchange", self.state, at, ticket, ticket + share)
                with code.when(ex.equal(seen, ticket)):
                    first = ticket - code.load(self.state, queue + Queue.ORIGIN)
                    self._run(first, first + share)
                    code.set(finished, code.get(finished) + share)
        return code.get(finished)

    def _run(self, first: Expr, last: Expr) -> None:
        """A run of tickets stands for the same fraction of every launch in the phase."""
        code, state, launches = self.code, self.state, self._launches()
        tickets = code.load(state, State.TICKETS)
        end = ex.minimum(code.load(state, State.PHASE_END), self._read(State.LIST_END))
        with code.loop(code.load(state, State.PHASE_START), end, Launch.SIZE) as at:
            tasks = code.load(launches, at + Launch.TASKS)
            low, high = first * tasks // tickets, last * tasks // tickets
            with code.when(low < high):
                code.call("call_indirect", launches, at, self.thread, low, high)

"""The loop IR's statements, and the builder that writes them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tilework.dtypes import DType
from tilework.ir import Dim
from tilework.lower.expressions import Expr, Operand, Variable, broadcast, known, lift
from tilework.tile import MatrixInstruction, Schedule, Storage
from tilework.tile.ir import INDEX

# A loop that must be written out, since its counter picks registers.
UNROLLED = Schedule("unrolled", parallel=False)
# The size of an asynchronous copy, and the rows of that size in the smallest matrix that a matrix
# unit reads from shared memory.
CHUNK_BYTES, CHUNK_ROWS = 16, 8


@dataclass(eq=False)
class Memory:
    """A buffer that the function is given, or `nbytes` of its own. Offsets count bytes."""

    name: str
    storage: Storage = Storage.HEAP
    nbytes: int = 0
    # The type of the elements in memory of its own.
    dtype: DType = DType.UINT8
    # Whether so much is written, and never read, that it may as well go past the caches.
    is_streamed: bool = False


@dataclass(eq=False)
class Register:
    dtype: DType
    lanes: int


@dataclass
class Load:
    """With several lanes, a scalar offset loads neighbours and a vector of offsets gathers."""

    result: Variable
    memory: Memory
    offset: Expr
    mask: Expr | None


@dataclass
class Store:
    value: Expr
    memory: Memory
    offset: Expr
    mask: Expr | None


@dataclass
class Follow:
    """Takes the memory that a pointer in other memory points to."""

    result: Memory
    memory: Memory
    offset: Expr


@dataclass
class Get:
    result: Variable
    register: Register


@dataclass
class Set:
    register: Register
    value: Expr


@dataclass
class Effect:
    """Whatever else a back end does by name. Lowering asks these of a group:

    - `barrier()`: all of its threads arrive, and see each other's writes to any memory.
    - `exchange(x, lanes)`: gives the `x` of the thread whose index differs in the bits `lanes`.
    - `commit_copies()`: makes a batch of the thread's copies since the last one, even of none.
    - `await_copies(n)`: waits until at most the thread's last `n` batches are unfinished.
    - `publish()`: lets a matrix unit that reads shared memory see the thread's writes there.
    """

    name: str
    memory: Memory | None
    operands: tuple[Expr, ...]
    result: Variable | None


@dataclass
class Copy:
    """Starts to fill `CHUNK_BYTES` of shared memory: `nbytes` from a buffer, and then zeros."""

    target: Memory
    target_offset: Expr
    source: Memory
    source_offset: Expr
    nbytes: Expr


@dataclass
class SharedMatrix:
    """A factor that a matrix unit reads from shared memory, as small matrices."""

    memory: Memory
    offset: Expr
    # The bytes from one small matrix to the next, along the shared axis and along the other.
    depth_stride: int
    stride: int
    # Whether the rows of a small matrix run across the shared axis, rather than along it.
    is_transposed: bool


@dataclass
class MatrixMultiply:
    """Adds a product to the thread's accumulators in `memory`, from the one at `offset` on.

    A factor in registers is the thread's items, in order, packed into 32-bit words.
    """

    instruction: MatrixInstruction
    memory: Memory
    offset: Expr
    lhs: tuple[Expr, ...] | SharedMatrix
    rhs: tuple[Expr, ...] | SharedMatrix


@dataclass
class For:
    counter: Variable
    start: Expr
    stop: Expr
    step: int
    # Who shares the iterations, if the loop is not sequential.
    schedule: Schedule | None
    body: list["Statement"]


@dataclass
class If:
    condition: Expr
    body: list["Statement"]


@dataclass
class While:
    """`test` runs before each look at the condition."""

    test: list["Statement"]
    condition: Expr
    body: list["Statement"]


@dataclass
class Return:
    value: Expr


Statement: TypeAlias = (
    Load | Store | Follow | Get | Set | Effect | Copy | MatrixMultiply | For | If | While | Return
)


@dataclass
class Function:
    """A lowered kernel. `body` runs once for each `task` below `tasks`, as `grid` says."""

    name: str
    parameters: tuple[Memory | Variable, ...]
    # A word that it sets to 1 if an index is out of range.
    flag: Memory
    grid: Schedule
    task: Variable
    tasks: Expr
    # For a host that must size a launch: a bound on `tasks`, a size that is negative when the
    # function is not to run at all, and the threads that share a task.
    most_tasks: Dim | None
    guard: Dim
    threads: int
    allocations: list[Memory]
    body: list[Statement]
    natives: Mapping[str, Callable[..., Expr | None]]

    def offsets(self, storage: Storage, alignment: int) -> tuple[dict[Memory, int], int]:
        """Where each allocation of one kind starts if they lie in a row, and where they end."""
        offsets, end = {}, 0
        for memory in self.allocations:
            if memory.storage is storage:
                offsets[memory], end = end, end + memory.nbytes + -memory.nbytes % alignment
        return offsets, end


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If | While):
            yield from walk([*getattr(statement, "test", ()), *statement.body])


@dataclass
class Builder:
    body: list[Statement] = field(default_factory=list)
    allocations: list[Memory] = field(default_factory=list)

    def allocate(self, dtype: DType, elements: int, storage: Storage) -> Memory:
        dtype = DType.UINT8 if dtype is DType.BOOL else dtype
        name = f"tile{len(self.allocations)}"
        self.allocations.append(Memory(name, storage, dtype.nbytes(elements), dtype))
        return self.allocations[-1]

    def load(
        self,
        memory: Memory,
        offset: Operand,
        dtype: DType = INDEX,
        lanes: int = 1,
        mask: Expr | None = None,
    ) -> Expr:
        """Lanes outside `mask` give zero."""
        result = Variable(dtype, lanes, ())
        self.body.append(Load(result, memory, lift(offset), mask))
        return result

    def store(
        self, memory: Memory, offset: Operand, value: Operand, mask: Expr | None = None
    ) -> None:
        self.body.append(Store(lift(value), memory, lift(offset), mask))

    def follow(self, memory: Memory, offset: Operand, result: Memory | None = None) -> Memory:
        result = result or Memory(f"{memory.name}'")
        self.body.append(Follow(result, memory, lift(offset)))
        return result

    def register(self, initial: Operand, lanes: int = 1) -> Register:
        register = Register(lift(initial).dtype, lanes)
        self.set(register, initial)
        return register

    def get(self, register: Register) -> Expr:
        result = Variable(register.dtype, register.lanes, ())
        self.body.append(Get(result, register))
        return result

    def set(self, register: Register, value: Operand) -> None:
        self.body.append(Set(register, broadcast(lift(value, register.dtype), register.lanes)))

    def effect(self, name: str, memory: Memory | None = None, *operands: Operand) -> None:
        self.body.append(Effect(name, memory, tuple(map(lift, operands)), None))

    def call(self, name: str, memory: Memory | None = None, *operands: Operand) -> Expr:
        """An effect that gives an index."""
        result = Variable(INDEX, 1, ())
        self.body.append(Effect(name, memory, tuple(map(lift, operands)), result))
        return result

    def exchange(self, value: Expr, lanes: int) -> Expr:
        result = Variable(value.dtype, 1, ())
        self.body.append(Effect("exchange", None, (value, lift(lanes)), result))
        return result

    def barrier(self) -> None:
        if self.body[-1:] != [Effect("barrier", None, (), None)]:
            self.effect("barrier")

    def leave(self, value: Operand) -> None:
        self.body.append(Return(lift(value)))

    @contextmanager
    def loop(
        self, start: Operand, stop: Operand, step: int = 1, schedule: Schedule | None = None
    ) -> Iterator[Expr]:
        first, end = lift(start), lift(stop)
        if None not in (known(first), known(end)) and 0 < known(end) - known(first) <= step:
            yield first
            return
        counter = Variable(INDEX, 1, (), multiple=math.gcd(first.multiple, step))
        with self._nested(For(counter, first, end, step, schedule, [])):
            yield counter

    @contextmanager
    def when(self, condition: Expr | None) -> Iterator[None]:
        """`None` always holds."""
        if condition is None:
            yield
            return
        with self._nested(If(condition, [])):
            yield

    @contextmanager
    def repeat(self, test: Callable[[], Expr]) -> Iterator[None]:
        """Loop for as long as what `test` builds holds."""
        start, condition = len(self.body), test()
        statement = While(self.body[start:], condition, [])
        del self.body[start:]
        with self._nested(statement):
            yield

    @contextmanager
    def _nested(self, statement: For | If | While) -> Iterator[None]:
        outer, self.body = self.body, statement.body
        outer.append(statement)
        yield
        self.body = outer

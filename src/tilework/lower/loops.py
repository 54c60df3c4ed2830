"""The loop IR's statements, and the builder that writes them."""

import math
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import TypeAlias

from tilework.dtypes import DType
from tilework.lower.expressions import Expr, Operand, Variable, broadcast, known, lift
from tilework.tile import Schedule, Storage
from tilework.tile.ir import INDEX


@dataclass(eq=False)
class Memory:
    """A buffer that the function is given, or `nbytes` of its own. Offsets count bytes."""

    name: str
    storage: Storage = Storage.HEAP
    nbytes: int = 0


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
    """Whatever else a back end does by name: a barrier, a prefetch, an atomic operation."""

    name: str
    memory: Memory | None
    operands: tuple[Expr, ...]
    result: Variable | None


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


Statement: TypeAlias = Load | Store | Follow | Get | Set | Effect | For | If | While | Return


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
    allocations: list[Memory]
    body: list[Statement]
    natives: Mapping[str, Callable[..., Expr | None]]


def walk(body: list[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        if isinstance(statement, For | If | While):
            yield from walk([*getattr(statement, "test", ()), *statement.body])


@dataclass
class Builder:
    body: list[Statement] = field(default_factory=list)
    allocations: list[Memory] = field(default_factory=list)

    def allocate(self, nbytes: int, storage: Storage) -> Memory:
        self.allocations.append(Memory(f"tile{len(self.allocations)}", storage, nbytes))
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

"""Loop IR as source text, for any language with C's statements. Only scalars reach it."""

from abc import ABC, abstractmethod
from collections import ChainMap
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from itertools import count

from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.lower.expand import branch_statements, expand
from tilework.lower.expressions import Constant, Expr, Operation

INFIX = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "quotient": "/",
    "shl": "<<",
    "shr": ">>",
    "and": "&",
    "or": "|",
    "xor": "^",
    "less": "<",
    "less_equal": "<=",
    "equal": "==",
    "not_equal": "!=",
}


class SourceWriter(ABC):
    """Names each value where it is first needed. No name comes from the kernel's source."""

    def __init__(self, function: loops.Function) -> None:
        self.function = function
        self.lines: list[str] = []
        self.values = ChainMap[Expr, str]()
        # Every type that the function computes in, so that a device can refuse one.
        self.dtypes: set[DType] = set()
        self._numbers = count()
        self._registers: dict[loops.Register, str] = {}
        self._indent = "  "

    @abstractmethod
    def declaration(self, name: str, dtype: DType, text: str, is_mutable: bool) -> str:
        """A local variable with its first value, without a semicolon."""

    @abstractmethod
    def literal(self, value: float, dtype: DType) -> str: ...

    @abstractmethod
    def primitive(self, node: Operation, operands: list[str]) -> str:
        """An operation that `expand` has left."""

    @abstractmethod
    def load(self, memory: loops.Memory, offset: str, dtype: DType) -> str: ...

    @abstractmethod
    def store(self, memory: loops.Memory, offset: str, dtype: DType, value: str) -> str: ...

    @abstractmethod
    def special(self, statement: loops.Statement) -> None:
        """Write an effect, a copy or a matrix instruction."""

    def unroll(self) -> None:  # noqa: B027
        """Ask that the next loop be written out, if the language can."""

    def line(self, text: str) -> None:
        self.lines.append(self._indent + text)

    @contextmanager
    def block(self, head: str) -> Iterator[None]:
        self.line(f"{head} {{")
        self._indent, self.values = self._indent + "  ", self.values.new_child()
        yield
        self._indent, self.values = self._indent[2:], self.values.parents
        self.line("}")

    def define(self, dtype: DType, text: str, is_mutable: bool = False) -> str:
        name = f"v{next(self._numbers)}"
        self.dtypes.add(dtype)
        self.line(self.declaration(name, dtype, text, is_mutable) + ";")
        return name

    def value(self, root: Expr) -> str:
        for node in ex.postorder([root], self.values):
            if node not in self.values:
                self.values[node] = self._node(node)
        return self.values[root]

    def _node(self, node: Expr) -> str:
        if isinstance(node, Constant):
            return self.literal(node.value, node.dtype)
        assert isinstance(node, Operation) and node.lanes == 1, node
        if (expansion := expand(node, self.function.natives)) is not None:
            return self.value(expansion)
        if node.name == "branch":
            body, result = branch_statements(node, node.operands[0])
            self.body(body)
            return self.values[result]
        return self.define(
            node.dtype, self.primitive(node, [self.values[x] for x in node.operands])
        )

    def tasks(self, first: str, step: str) -> None:
        """The function's body, for every `step`th task from `first` on."""
        function = self.function
        self._loop(function.task, first, self.value(function.tasks), step, function.body)

    def _loop(
        self, counter: Expr, start: str, stop: str, step: str, body: list[loops.Statement]
    ) -> None:
        name = f"n{next(self._numbers)}"
        first = self.declaration(name, counter.dtype, start, is_mutable=True)
        with self.block(f"for ({first}; {name} < {stop}; {name} += {step})"):
            self.values[counter] = name
            self.body(body)

    def body(self, statements: Iterable[loops.Statement]) -> None:
        for statement in statements:
            match statement:
                case loops.Load(result, memory, offset):
                    loaded = self.load(memory, self.value(offset), result.dtype)
                    self.values[result] = self.define(result.dtype, loaded)
                case loops.Store(value, memory, offset):
                    self.line(
                        self.store(memory, self.value(offset), value.dtype, self.value(value)) + ";"
                    )
                case loops.Get(result, register):
                    self.values[result] = self.define(result.dtype, self._registers[register])
                case loops.Set(register, value) if register in self._registers:
                    self.line(f"{self._registers[register]} = {self.value(value)};")
                case loops.Set(register, value):
                    self._registers[register] = self.define(value.dtype, self.value(value), True)
                case loops.For(counter, start, stop, step, schedule, inner):
                    bounds = self.value(start), self.value(stop), self.literal(step, counter.dtype)
                    if schedule == loops.UNROLLED:
                        self.unroll()
                    self._loop(counter, *bounds, inner)
                case loops.If(condition, inner):
                    with self.block(f"if ({self.value(condition)})"):
                        self.body(inner)
                case _:
                    self.special(statement)

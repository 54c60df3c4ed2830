"""A record of the steps that follow from some marked values, from which a gradient is made.

A value forgets its step when it is computed. A tape does not, so the function that is being
differentiated can read its tensors.
"""

from collections.abc import Sequence
from contextvars import ContextVar
from typing import NamedTuple

from tilework.errors import TraceError
from tilework.ir import Graph, GraphBuilder, Node, OperationIr, Scalar
from tilework.tensor.lazy.values import Step, Value


class Entry(NamedTuple):
    # Only its form counts: which operands are scalars, its attributes, and its results' types.
    operation: OperationIr
    # A list of its own, whose references keep the inputs from being overwritten in place.
    inputs: list[Value]
    scalars: Sequence[Scalar]
    results: list[Value]

    @classmethod
    def of(cls, step: Step, results: list[Value]) -> "Entry":
        return cls(step.form.operation, [*step.inputs], step.scalars, results)


class Excerpt(NamedTuple):
    """A graph, and the values that its inputs and outputs stand for."""

    graph: Graph
    inputs: list[Value]
    outputs: list[Value]


class Tape:
    """Gradients that are taken inside one another share one."""

    def __init__(self) -> None:
        self.entries: list[Entry] = []
        self._marked: list[Value] = []
        self._is_open = True

    def mark(self, value: Value) -> None:
        """Each step that takes `value` is recorded, and marks its results."""
        if value.tape not in (None, self):
            raise _shared()
        value.tape = self
        self._marked.append(value)

    def add(self, entry: Entry) -> None:
        if any(x.tape not in (None, self) for x in entry.inputs):
            raise _shared()
        if self._is_open:
            self.entries.append(entry)
            for value in entry.results:
                self.mark(value)

    def cut(self, start: int) -> list[Entry]:
        """Remove the entries from `start` on."""
        removed, self.entries[start:] = self.entries[start:], []
        return removed

    def close(self) -> None:
        self._is_open = False
        for value in self._marked:
            value.tape = None
        self.entries, self._marked = [], []


taping = ContextVar[Tape | None]("taping", default=None)


def excerpt(
    entries: Sequence[Entry], inputs: Sequence[Value] = (), outputs: Sequence[Value] = ()
) -> Excerpt:
    """The graph of some entries.

    After `inputs` come the other values that they read, and after `outputs` those of their results
    that have been computed or can still be asked for.
    """
    builder = GraphBuilder()
    nodes = {x: builder.input(*x.type) for x in inputs}
    read, kept = [*inputs], [*outputs]

    def node_of(value: Value) -> Node:
        if value not in nodes:
            nodes[value] = builder.input(*value.type)
            read.append(value)
        return nodes[value]

    for operation, tensors, scalars, results in entries:
        numbers, others = iter(scalars), map(node_of, tensors)
        operands = [
            next(numbers) if isinstance(x, Scalar) else next(others) for x in operation.operands
        ]
        nodes.update(zip(results, builder.copy(operation, operands), strict=True))
        kept += [x for x in results if x.handles or x.buffer is not None]
    return Excerpt(builder.build([node_of(x) for x in kept]), read, kept)


def _shared() -> TraceError:
    return TraceError(
        "Another thread is differentiating with respect to this tensor or module. "
        "Give each thread its own, as with `copy.deepcopy`."
    )

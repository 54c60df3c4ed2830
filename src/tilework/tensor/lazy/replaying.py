"""Recording a graph that was made from a tape, on the values that the tape was made of."""

import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager

from tilework.ir import Graph, Scalar
from tilework.runtime import Device
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.tape import Tape, taping
from tilework.tensor.lazy.values import Value


@contextmanager
def on_tape(inputs: Sequence[Value] = ()) -> Iterator[Tape]:
    """The tape that is running, or else a new one.

    Outside a trace, all that is recorded meanwhile becomes one Program. What is pending beforehand
    is computed first, so that the Program is the same each time.
    """
    if (tape := taping.get()) is not None:
        yield tape
        return
    is_eager = not stream.tracing.get()
    if is_eager:
        stream.flush([x for x in inputs if x.device is not None])
        stream.drain()
    token = taping.set(tape := Tape())
    try:
        yield tape
    finally:
        taping.reset(token)
        tape.close()
    if is_eager:
        stream.drain()


def replay(
    graph: Graph, inputs: Sequence[Value], device: Device | None, heirs: Sequence[Value] = ()
) -> list[Value]:
    """The graph's outputs. Its steps on `device` are those that have no inputs.

    The first outputs are `heirs` themselves: values that were recorded before with the same
    contents, and that from now on come from these steps, so that nothing is computed twice.
    """
    values = {x.id: value for x, value in zip(graph.inputs, inputs, strict=True)}
    waiting = {x.id: heir for x, heir in zip(graph.outputs, heirs, strict=False)}
    for op in graph.operations:
        operands = [x if isinstance(x, Scalar) else values[x.id] for x in op.operands]
        # A tape that records this step holds this very list.
        results = stream.record_copy(op, operands, device)
        for place, x in enumerate(op.results):
            if x.id in waiting:
                results[place] = _inherit(waiting[x.id], results[place])
            values[x.id] = results[place]
    return [values[x.id] for x in graph.outputs]


def _inherit(heir: Value, value: Value) -> Value:
    heir.tape = None
    if value.tape is not None:
        value.tape.mark(heir)
    if heir.step is not None and (step := value.step) is not None:
        heir.id, heir.step, heir.device = value.id, step, value.device
        step.results = [weakref.ref(heir) if x() is value else x for x in step.results]
    return heir

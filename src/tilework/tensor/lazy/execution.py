"""Compiling a Graph, and running its Program on buffers."""

import weakref
from collections.abc import Mapping, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from tilework.ir import Custom, Graph, Scalar, evaluate
from tilework.runtime import Buffer, BufferSpec, Device, Executable, Program
from tilework.runtime.memory import reclaimers

if TYPE_CHECKING:
    from tilework.ops import Precision

# The compiler is imported where it is called: a warm start never needs it.


class Idle(list[Executable]):
    """A Program's executables that no thread is using."""

    def __init__(self, threads: int | None = None) -> None:
        self.threads = threads
        _all_idle[id(self)] = self


def _drop_idle() -> None:
    """They hold temporaries, and can be loaded again."""
    for reference in _all_idle.valuerefs():
        if idle := reference():
            idle.clear()


_all_idle = weakref.WeakValueDictionary[int, Idle]()
reclaimers.append(_drop_idle)


def compile_program(
    graph: Graph,
    device: Device,
    precision: "Precision | None" = None,
    variant: str | None = None,
    constants: frozenset[int] = frozenset(),
) -> Program:
    from tilework.compiler import compile_graph
    from tilework.ops import DEFAULT_VARIANT, Precision

    precision, variant = precision or Precision.ACCURACY, variant or DEFAULT_VARIANT
    graph = with_definitions(graph)
    return compile_graph(graph, device, precision=precision, variant=variant, constants=constants)


def with_definitions(graph: Graph) -> Graph:
    """Mark each of a user's operations with its definition, so that Programs are keyed on that."""
    if not any(isinstance(op, Custom) for op in graph.operations):
        return graph
    from tilework.ops.custom import stamp

    return replace(graph, operations=tuple(map(stamp, graph.operations)))


def pack_constant(buffer: Buffer, spec: BufferSpec, device: Device) -> Buffer:
    from tilework.compiler import pack

    return buffer if spec.packing is None else pack(buffer, spec, device)


def run_program(
    program: Program,
    device: Device,
    inputs: Sequence[Buffer],
    scalars: Sequence[Scalar],
    sizes: Mapping[str, int],
    idle: Idle | None = None,
) -> list[Buffer]:
    """The buffers of the graph's outputs.

    Without `idle`, executables are shared with other callers, and kept only for recent Programs.
    """
    buffers = [*inputs]
    for spec in program.buffers[len(buffers) :]:
        nbytes: Any = evaluate(spec.nbytes, sizes) if sizes else spec.nbytes
        buffers.append(device.device_memory.allocate(nbytes, spec.dtype))

    idle = _recent_executables(program, device) if idle is None else idle
    try:
        executable = idle.pop()
    except IndexError:
        executable = device.load(program, idle.threads)
    try:
        executable.call(buffers, scalars, sizes)
    finally:
        idle.append(executable)
    return [buffers[position] for position in program.outputs]


@lru_cache(maxsize=64)
def _recent_executables(program: Program, device: Device) -> Idle:
    return Idle()

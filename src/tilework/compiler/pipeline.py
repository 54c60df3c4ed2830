"""The passes from a graph to a Program, in order."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from tilework.compiler.assemble import assemble
from tilework.compiler.context import Context
from tilework.compiler.fuse import Group, fuse
from tilework.compiler.memory_plan import plan_memory
from tilework.compiler.packing import choose_packings, packed_bytes
from tilework.compiler.simplify import separate_outputs, simplify
from tilework.dtypes import DType
from tilework.ir import Dim, Graph, symbols
from tilework.lower import Function, lower
from tilework.runtime import BufferSpec, Launch, Program
from tilework.tile import Kernel, choose_tiling, format_kernel


@dataclass(frozen=True)
class Unit:
    """A kernel, and the groups that it runs. Identical layers share one."""

    kernel: Kernel
    groups: list[Group]


class Compilation:
    """Everything short of machine code, kept so that it can be explained."""

    def __init__(self, graph: Graph, constants: frozenset[int], context: Context) -> None:
        self.context = context
        simplified = simplify(graph, context)
        self.graph = separate_outputs(simplified)
        self.groups = fuse(self.graph, context)
        self.memory = plan_memory(self.graph, self.groups, len(graph.inputs))
        packable = {self.graph.inputs[i].id for i in constants - _handed_back(simplified)}
        self.packings = choose_packings(self.groups, packable, context)
        # A scalar is passed in a word, as the widest type of its kind.
        self._scalars = {
            x.id: DType.FP64 if isinstance(scalar.value, float) else DType.INT64
            for x, scalar in zip(self.graph.inputs[len(graph.inputs) :], graph.scalars, strict=True)
        }
        units: dict[str, Unit] = {}
        for group in self.groups:
            kernel = assemble(group, self.packings, self._scalars)
            units.setdefault(format_kernel(kernel), Unit(kernel, [])).groups.append(group)
        self.units = list(units.values())

    def program(self) -> Program:
        memory = self.memory
        buffers = [
            BufferSpec(x.dtype, x.shape, packed_bytes(x.dtype, x.shape, packing), packing)
            for x in memory.buffers
            for packing in [self.packings.get(x.id)]
        ]
        names = sorted(
            _symbols(size for spec in buffers for size in spec.shape).union(
                _symbols(size for sizes in memory.temporaries for size in sizes),
                *(unit.kernel.symbols() for unit in self.units),
            )
        )
        first = len(buffers) + len(memory.temporaries)
        slots: dict[int | str, int] = dict(memory.slots.items())
        slots.update(zip([*names, *self._scalars], count(first), strict=False))
        kernels = {group: index for index, unit in enumerate(self.units) for group in unit.groups}
        launches = []
        for group, waits in zip(self.groups, memory.waits, strict=True):
            sizes = self.units[kernels[group]].kernel.symbols()
            arguments: list[int | str] = [group.result.id, *(x.id for x in group.inputs), *sizes]
            launches.append(Launch(kernels[group], tuple(slots[key] for key in arguments), waits))
        emit = self.context.device.emit
        return Program(
            tuple(buffers),
            tuple(memory.slots[x.id] for x in self.graph.outputs),
            tuple(map(tuple, memory.temporaries)),
            tuple(names),
            len(self._scalars),
            tuple(emit(schedule_and_lower(unit.kernel, self.context)) for unit in self.units),
            tuple(launches),
        )


def _handed_back(graph: Graph) -> set[int]:
    """The positions of the inputs whose bytes become an output, and so must stay row-major."""
    outputs = {x.id for x in graph.outputs}
    returned = {position for position, x in enumerate(graph.inputs) if x.id in outputs}
    return returned | {source for source, _ in graph.donations}


def _symbols(sizes: Iterable[Dim]) -> set[str]:
    return {name for size in sizes for name in symbols(size)}


def schedule_and_lower(kernel: Kernel, context: Context) -> Function:
    return lower(kernel, choose_tiling(kernel, context.target.blocking), context.targets)


def kernel_program(kernel: Kernel, buffers: Iterable[BufferSpec], context: Context) -> Program:
    """A Program that launches one kernel, with a buffer for each of its parameters."""
    specs, names = tuple(buffers), kernel.symbols()
    binary = context.device.emit(schedule_and_lower(kernel, context))
    launch = Launch(0, tuple(range(len(specs) + len(names))), waits=True)
    return Program(specs, (0,), (), names, 0, (binary,), (launch,))

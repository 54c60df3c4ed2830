"""The passes from a graph to a Program, in order."""

from collections.abc import Iterable
from dataclasses import dataclass
from itertools import count

from tilework.compiler.assemble import assemble
from tilework.compiler.context import Context
from tilework.compiler.cost import count_cost
from tilework.compiler.fuse import fuse
from tilework.compiler.groups import Group
from tilework.compiler.image_training import arrange_images
from tilework.compiler.memory_plan import plan_memory
from tilework.compiler.mixed_precision import narrow_saved_results
from tilework.compiler.overlap import map_overlapping
from tilework.compiler.packing import choose_packings, packed_bytes
from tilework.compiler.simplify import lift_literals, lift_scalars, separate_outputs, simplify
from tilework.compiler.unrolled import lift_turns
from tilework.compiler.updates import copy_before_updates
from tilework.ir import Dim, Graph, Scalar, plain_dtype, symbols
from tilework.lower import Function, schedule
from tilework.ops.library.channels_last import PACK
from tilework.runtime import Binary, BufferSpec, Launch, Program
from tilework.runtime.program import passed_as
from tilework.tile import Kernel, Tiling, format_kernel


@dataclass(frozen=True)
class Unit:
    """A kernel, and the groups that it runs. Identical layers share one."""

    kernel: Kernel
    uses_matrix_unit: bool
    groups: list[Group]

    def lower(self, context: Context) -> list[tuple[Tiling, Function]]:
        return schedule(
            self.kernel, context.target.blocking, context.targets, self.uses_matrix_unit
        )

    def emit(self, context: Context) -> tuple[Binary, ...]:
        return tuple(context.device.emit(function) for _, function in self.lower(context))


class Compilation:
    """Everything short of machine code, kept so that it can be explained."""

    def __init__(
        self, graph: Graph, constants: frozenset[int], context: Context, is_simple: bool = False
    ) -> None:
        """A graph that `is_simple` has been simplified, and its scalars are compiled in."""
        self.context = context
        simplified, turns = graph, list[Scalar]()
        if not is_simple:
            simplified = narrow_saved_results(lift_scalars(graph), context)
            simplified = simplify(arrange_images(simplified, context), context)
            simplified, turns = lift_turns(simplified)
        simplified, literals = lift_literals(simplified, context)
        self._literals = turns + literals
        self.graph = separate_outputs(copy_before_updates(simplified, context))
        self.groups = fuse(self.graph, context)
        self.memory = plan_memory(self.graph, self.groups, len(graph.inputs))
        packable = {self.graph.inputs[i].id for i in constants - _handed_back(simplified)}
        packable |= {x.result.id for x in self.groups if x.steps[-1].op.name == PACK}
        self.packings = choose_packings(self.groups, packable, context)
        self._scalars = {x.id: plain_dtype(x.dtype) for x in self.graph.inputs[len(graph.inputs) :]}
        passed = {id: passed_as(dtype) for id, dtype in self._scalars.items()}
        units: dict[tuple[str, bool], Unit] = {}
        for group in self.groups:
            kernel = assemble(group, self.packings, passed)
            on_unit = group.anchor is not None and group.anchor[1].uses_matrix_unit
            unit = units.setdefault((format_kernel(kernel), on_unit), Unit(kernel, on_unit, []))
            unit.groups.append(group)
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
        binaries: list[Binary] = []
        kernels: dict[Group, tuple[Unit, range]] = {}
        emitted = map_overlapping(lambda unit: unit.emit(self.context), self.units)
        for unit, own in zip(self.units, emitted, strict=True):
            start = len(binaries)
            binaries += own
            kernels |= dict.fromkeys(unit.groups, (unit, range(start, len(binaries))))
        launches = []
        for group, waits in zip(self.groups, memory.waits, strict=True):
            unit, alternatives = kernels[group]
            keys: list[int | str] = [x.id for x in (group.result, *group.inputs)]
            arguments = tuple(slots[key] for key in (*keys, *unit.kernel.symbols()))
            launches += [Launch(kernel, arguments, waits) for kernel in alternatives]
        units = {binaries: unit for unit, binaries in kernels.values()}
        costs = {key: count_cost(unit.kernel, len(key)) for key, unit in units.items()}
        return Program(
            tuple(buffers),
            tuple(memory.slots[x.id] for x in self.graph.outputs),
            tuple(memory.temporaries),
            tuple(names),
            tuple(self._scalars.values()),
            tuple(binaries),
            tuple(launches),
            tuple(self._literals),
            costs=tuple(costs[kernels[group][1]] for group in self.groups),
        )


def _handed_back(graph: Graph) -> set[int]:
    """The positions of the inputs whose bytes become an output, and so must stay row-major."""
    outputs = {x.id for x in graph.outputs}
    returned = {position for position, x in enumerate(graph.inputs) if x.id in outputs}
    return returned | {source for source, _ in graph.donations}


def _symbols(sizes: Iterable[Dim]) -> set[str]:
    return {name for size in sizes for name in symbols(size)}


def kernel_program(kernel: Kernel, buffers: Iterable[BufferSpec], context: Context) -> Program:
    """A Program that launches one kernel, with a buffer for each of its parameters."""
    specs, names = tuple(buffers), kernel.symbols()
    binaries = Unit(kernel, False, []).emit(context)
    slots = tuple(range(len(specs) + len(names)))
    launches = tuple(Launch(index, slots, waits=True) for index in range(len(binaries)))
    return Program(specs, (0,), (), names, (), binaries, launches)

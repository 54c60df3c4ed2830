"""Computes a network's constants from its weights, one at a time, with few compilations."""

from collections import defaultdict
from collections.abc import Sequence

from tilework.compiler.entry import compile_graph, pack
from tilework.compiler.folding import ancestry
from tilework.ir import Graph, evaluate
from tilework.ir.generalization import generalize, outline_of, sizes_of
from tilework.runtime import Buffer, BufferSpec, Device, Executable


def run_setup(
    setup: Graph, weights: Sequence[Buffer], specs: Sequence[BufferSpec], device: Device
) -> list[Buffer]:
    """Each of the graph's outputs, in the layout that its spec asks for."""
    sources = {x.id: buffer for x, buffer in zip(setup.inputs, weights, strict=True)}
    constants: dict[int, Buffer] = {}

    def keep(position: int, buffer: Buffer) -> None:
        spec = specs[position]
        constants[position] = buffer if spec.packing is None else pack(buffer, spec, device)

    # Parts that differ only in their sizes share a Program.
    families = defaultdict[object, dict[int, Graph]](dict)
    for position, output in enumerate(setup.outputs):
        if output.id in sources:
            keep(position, sources[output.id])
            continue
        part = ancestry(setup, [output], ())
        used = {x.id: x for op in part.operations for x in op.inputs() if x.id in sources}
        part = Graph(tuple(used.values()), part.outputs, part.operations)
        families[_outline(part)][position] = part

    for parts in families.values():
        samples = [_sample(part) for part in parts.values()]
        graph, sites = generalize([*parts.values()][-1], samples, is_complete=True)
        symbolic = [size for op in graph.operations for size in sizes_of(op)]
        executable: Executable | None = None
        for (position, part), sample in zip(parts.items(), samples, strict=True):
            sizes = {
                x: sample[site] // evaluate(symbolic[site], {x: 1}) for x, site in sites.items()
            }
            own = executable = executable or device.load(compile_graph(graph, device))
            if [evaluate(size, sizes) for size in symbolic] != sample:
                own, sizes = device.load(compile_graph(part, device)), {}
            spec = own.program.buffers[-1]
            result = device.device_memory.allocate(evaluate(spec.nbytes, sizes), spec.dtype)
            own.call([*(sources[x.id] for x in part.inputs), result], part.scalars, sizes)
            keep(position, result)
    return [constants[position] for position in range(len(setup.outputs))]


def _sample(graph: Graph) -> list[int]:
    return [evaluate(size, {}) for op in graph.operations for size in sizes_of(op)]


def _outline(graph: Graph) -> object:
    operations = graph.relative().operations
    return tuple((outline_of(op), *(x.id for x in op.nodes())) for op in operations)

"""Computes a network's constants from its weights, mostly one at a time, with few compilations."""

from collections import defaultdict
from collections.abc import Hashable, Iterator, Mapping, Sequence
from weakref import WeakValueDictionary

import numpy as np
from msgspec.structs import replace

from tilework.compiler.entry import compile_graph, pack
from tilework.compiler.groups import estimated_bytes
from tilework.dtypes import Quantized
from tilework.errors import ArgumentError
from tilework.ir import Dim, Graph, OperationIr, TensorIr, evaluate
from tilework.ir.generalization import generalize, outline_of, sizes_of
from tilework.runtime import Buffer, BufferSpec, Device, Executable
from tilework.runtime.scales import has_finite_scales

# Networks that make the same constant from the same weights hold one copy between them.
_shared = WeakValueDictionary[Hashable, Buffer]()
# Beyond this many operations in common with other constants, one is not computed alone.
_MOST_REPEATED = 64


def run_setup(
    setup: Graph,
    weights: Sequence[tuple[Hashable, Buffer]],
    specs: Sequence[BufferSpec],
    device: Device,
) -> list[Buffer]:
    """Each of the graph's outputs, in the layout that its spec asks for.

    Each weight comes after a name, which no other contents ever have.
    """
    names = {x.id: name for x, (name, _) in zip(setup.inputs, weights, strict=True)}
    sources = {x.id: buffer for x, (_, buffer) in zip(setup.inputs, weights, strict=True)}
    parts = list(_parts(setup))
    keys = [
        (
            part.relative().to_bytes(),
            part.scalars,
            spec,
            device,
            *(names.get(x.id, object()) for x in part.inputs),
        )
        for part, spec in zip(parts, specs, strict=False)
    ]
    constants = {key: buffer for key in keys if (buffer := _shared.get(key)) is not None}
    missing = {i: part for i, part in enumerate(parts) if keys[i] not in constants}
    for i, buffer in _compute(setup, missing, sources, device):
        if setup.outputs[i].id not in sources:
            _check_quantized(setup.outputs[i], buffer)
        packed = buffer if specs[i].packing is None else pack(buffer, specs[i], device)
        constants[keys[i]] = packed
        if specs[i].packing or parts[i].operations:
            _shared[keys[i]] = packed
    return [constants[key] for key in keys]


def are_finite(graph: Graph, weights: Sequence[Buffer], device: Device) -> bool:
    """Whether each of the graph's outputs, which are FP32, is."""
    sources = {x.id: buffer for x, buffer in zip(graph.inputs, weights, strict=True)}
    return all(
        np.isfinite(buffer.read(estimated_bytes(graph.outputs[i])).view(np.float32)).all()
        for i, buffer in _compute(graph, dict(enumerate(_parts(graph))), sources, device)
    )


def _check_quantized(x: TensorIr, buffer: Buffer) -> None:
    if isinstance(x.dtype, Quantized) and not has_finite_scales(buffer, x.dtype, x.shape):
        raise ArgumentError(
            f"Cannot quantize a weight to {x.type}: it holds NaN, infinity, or a value too large "
            'for the scales. Replace those values, or use precision="bf16".'
        )


def _parts(graph: Graph) -> Iterator[Graph]:
    """For each output, the graph that gives it alone, or else one that takes it as an input."""
    places = {x.id: place for place, op in enumerate(graph.operations) for x in op.results}
    met: set[int] = set()
    for output in graph.outputs:
        inputs: dict[int, TensorIr] = {}
        found: dict[int, OperationIr] = {}
        pending, repeats = [output], 0
        for x in pending:
            if x.id not in places:
                inputs[x.id] = x
            elif (place := places[x.id]) not in found:
                found[place] = graph.operations[place]
                pending += found[place].inputs()
                repeats += place in met
                met.add(place)
            if repeats > _MOST_REPEATED:
                inputs, found = {output.id: output}, {}
                break
        yield Graph((*inputs.values(),), (output,), tuple(found[i] for i in sorted(found)))


def _compute(
    whole: Graph, parts: Mapping[int, Graph], sources: Mapping[int, Buffer], device: Device
) -> Iterator[tuple[int, Buffer]]:
    # Parts that differ only in their sizes share a Program.
    families = defaultdict[Hashable, dict[int, Graph]](dict)
    entangled: dict[int, TensorIr] = {}
    for i, part in parts.items():
        if part.operations:
            families[_outline(part)][i] = part
        elif (x := part.outputs[0]).id in sources:
            yield i, sources[x.id]
        else:
            entangled[i] = x

    if entangled:
        graph = replace(whole, outputs=(*entangled.values(),))
        results = _run(device.load(compile_graph(graph, device)), graph, sources, {}, device)
        yield from zip(entangled, results, strict=True)

    for family in families.values():
        samples = [[evaluate(size, {}) for size in _sizes(part)] for part in family.values()]
        graph, sites = generalize([*family.values()][-1], samples, is_complete=True)
        symbolic, general = _sizes(graph), device.load(compile_graph(graph, device))
        for (i, part), sample in zip(family.items(), samples, strict=True):
            sizes = {
                x: sample[site] // evaluate(symbolic[site], {x: 1}) for x, site in sites.items()
            }
            fits = [evaluate(size, sizes) for size in symbolic] == sample
            executable = general if fits else device.load(compile_graph(part, device))
            yield i, _run(executable, part, sources, sizes, device)[0]


def _run(
    executable: Executable,
    graph: Graph,
    sources: Mapping[int, Buffer],
    sizes: Mapping[str, int],
    device: Device,
) -> list[Buffer]:
    specs = executable.program.buffers[len(graph.inputs) :]
    results = [device.device_memory.allocate(evaluate(x.nbytes, sizes), x.dtype) for x in specs]
    executable.call([*(sources[x.id] for x in graph.inputs), *results], graph.scalars, sizes)
    return results


def _sizes(graph: Graph) -> list[Dim]:
    return [size for op in graph.operations for size in sizes_of(op)]


def _outline(graph: Graph) -> Hashable:
    operations = graph.relative().operations
    return tuple((outline_of(op), *(x.id for x in op.nodes())) for op in operations)

"""What the rest of Tilework calls: compiling and packing, through the caches."""

import math
from collections import OrderedDict
from collections.abc import Callable

import msgspec

from tilework import tile
from tilework.compiler.context import Context
from tilework.compiler.inference import specialize
from tilework.compiler.packing import pack_weight, packed_bytes
from tilework.compiler.pipeline import Compilation, kernel_program
from tilework.dtypes import Quantized
from tilework.ir import Dim, Graph, decode_hook, encode_hook, evaluate, round_up, symbol
from tilework.ops import DEFAULT_VARIANT, INFERENCE_VARIANT, Precision, custom
from tilework.ops.registry import AS_INSTALLED, registry_fingerprint
from tilework.runtime import (
    Buffer,
    BufferSpec,
    Device,
    DiskCache,
    GraphDevice,
    Program,
    source_fingerprint,
)

_compilations = 0


def compilation_count() -> int:
    """How many Programs this process has compiled. One that a cache held does not count."""
    return _compilations


def compile_graph(
    graph: Graph,
    device: Device,
    *,
    precision: Precision = Precision.ACCURACY,
    variant: str = DEFAULT_VARIANT,
    constants: frozenset[int] = frozenset(),
) -> Program:
    """`constants` are the positions of the inputs that the Program may want packed."""
    context, relative = Context(device, precision, variant), graph.relative()
    key = relative.to_bytes(), sorted(constants), precision.value, variant, registry_fingerprint()
    return _cached(key, device, lambda: _compile(relative, constants, context))


def compile_network(
    graph: Graph, argument_count: int, device: Device, precision: Precision, folds: bool
) -> tuple[Program, Graph, Graph]:
    """For a graph whose scalars and last inputs never change.

    The Program takes the arguments, and then what `run_setup` makes of the first graph. The
    second gives the gains that it `folds` into filters, for `are_finite`.
    """
    context = Context(device, precision, INFERENCE_VARIANT)

    def build() -> bytes:
        setup, gains, main = specialize(graph, argument_count, context, folds)
        constants = frozenset(range(argument_count, len(main.inputs)))
        program = _compile(main, constants, context, is_simple=True)
        return msgspec.msgpack.encode((program, setup, gains), enc_hook=encode_hook)

    scalars = msgspec.msgpack.encode(graph.scalars, enc_hook=encode_hook)
    parts = graph.relative().to_bytes(), scalars, argument_count, precision.value, folds
    data = _get_or_compile(_key((*parts, registry_fingerprint()), device), build)
    return msgspec.msgpack.decode(data, type=tuple[Program, Graph, Graph], dec_hook=decode_hook)


def compile_source(source: bytes, device: Device) -> Program:
    """The Program for what a `GraphDevice` was given, in this process or another."""

    def build() -> Program:
        job = msgspec.msgpack.decode(source, type=_Source, dec_hook=decode_hook)
        context = Context(device, job.precision, job.variant)
        return Compilation(job.graph, frozenset(job.constants), context, job.is_simple).program()

    return _cached((source, registry_fingerprint()), device, build)


class _Source(msgspec.Struct):
    graph: Graph
    constants: list[int]
    precision: Precision
    variant: str
    is_simple: bool


def _compile(
    graph: Graph, constants: frozenset[int], context: Context, is_simple: bool = False
) -> Program:
    if not isinstance(context.device, GraphDevice) or _needs_this_process(graph):
        return Compilation(graph, constants, context, is_simple).program()
    job = _Source(graph, sorted(constants), context.precision, context.variant, is_simple)
    return context.device.compile(msgspec.msgpack.encode(job, enc_hook=encode_hook))


def _needs_this_process(graph: Graph) -> bool:
    """A graph holds no code, and no other process has what a script has defined or registered."""
    is_custom = any(op.name.startswith(custom.PREFIX) for op in graph.operations)
    return is_custom or registry_fingerprint() != AS_INSTALLED


def pack(weight: Buffer, spec: BufferSpec, device: Device) -> Buffer:
    """A copy of a row-major weight in the layout that `spec` asks for."""
    packing, dtype = spec.packing, spec.dtype
    assert packing is not None
    # One Program serves every shape that holds whole words and blocks.
    unit = math.lcm(packing.depth, dtype.format.group if isinstance(dtype, Quantized) else 1)
    rows, depth = (evaluate(size, {}) for size in spec.shape)
    shape: tuple[Dim, Dim] = symbol("rows"), symbol("units") * unit
    sizes = {"rows": rows, "units": depth // unit}
    if isinstance(dtype, Quantized) and (dtype.format.outer or dtype.format.block_bits % 8):
        shape, sizes = (rows, depth), {}

    def build() -> Program:
        padded = round_up(shape[0], packing.panel), shape[1]
        out = tile.Buffer(padded, dtype, writable=True, packing=packing)
        kernel = pack_weight.trace(out, tile.Buffer(shape, dtype), packing=packing)
        specs = (
            BufferSpec(dtype, shape, packed_bytes(dtype, shape, x), x) for x in (packing, None)
        )
        return kernel_program(kernel, specs, Context(device))

    packed = device.device_memory.allocate(evaluate(spec.nbytes, {}), dtype)
    key = msgspec.msgpack.encode((dtype, shape, packing), enc_hook=encode_hook)
    device.load(_cached(key, device, build)).call([packed, weight], (), sizes)
    return packed


def _key(parts: object, device: Device) -> str:
    return DiskCache.key("program", source_fingerprint(), device.identity, parts)


def _get_or_compile(key: str, build: Callable[[], bytes]) -> bytes:
    def counted() -> bytes:
        global _compilations
        _compilations += 1
        return build()

    return DiskCache.instance().get_or_build(key, counted)


def _cached(parts: object, device: Device, build: Callable[[], Program]) -> Program:
    key = _key(parts, device)
    # Popping and putting back keeps the most recently used last, and needs no lock.
    program = _recent.pop(key, None) or Program.from_bytes(
        _get_or_compile(key, lambda: build().to_bytes())
    )
    _recent[key] = program
    if len(_recent) > _MOST_RECENT:
        _recent.popitem(last=False)
    return program


_MOST_RECENT = 256
_recent = OrderedDict[str, Program]()

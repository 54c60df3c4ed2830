"""A trained network as one Program: what the importers and the embedder run."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import BinaryIO

import msgspec

from tilework.errors import ArgumentError
from tilework.ir import Graph, decode_hook, encode_hook, evaluate
from tilework.runtime import Buffer, Device, Program, default_device, get_device
from tilework.runtime.host import Bytes
from tilework.runtime.memory import ALIGNMENT, HostBuffer
from tilework.tensor import trees
from tilework.tensor.compiling.compiled import Signature, buffers_of
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.execution import Idle, run_program, with_definitions
from tilework.tensor.lazy.stream import Value, leaf
from tilework.tensor.tensor import DeviceLike, Tensor, TensorSpec, copy_buffer
from tilework.tensor.tracing import Trace

Network = Callable[[list[Tensor], list[Tensor]], Sequence[Tensor]]

_PRECISIONS = {"fp32": "accuracy", "bf16": "bf16", "int8": "int8"}


class _Header(msgspec.Struct, frozen=True):
    program: Program
    signature: Signature


@dataclass(eq=False, repr=False)
class Frozen:
    """Made by `compile` or `open`. Several threads may call it at once."""

    _header: _Header
    _constants: list[Buffer]
    device: Device
    threads: int | None
    # It can bind the Program to other weights. One that was opened has none.
    recipe: "Recipe | None" = None
    # Holding the value that owns a buffer keeps a later write from overwriting it.
    _owners: Sequence[Value] = ()

    def __post_init__(self) -> None:
        self.program, self._idle = self._header.program, Idle(self.threads)
        self.graph = self.recipe and self.recipe.graph

    @classmethod
    def compile(
        cls,
        function: Network,
        inputs: Sequence[TensorSpec],
        weights: Sequence[Tensor],
        *,
        device: DeviceLike = None,
        precision: str = "fp32",
        threads: int | None = None,
    ) -> "Frozen":
        """Trace `function(inputs, weights)`. The tensors that it captures are weights too."""
        device, precision = get_device(device), check_precision(precision)
        specs, call = trees.flatten(([*inputs], [x.type for x in weights], {}), TensorSpec)
        with default_device(device):
            graph, captured = Trace(function, specs, call).to_graph({})
        recipe = Recipe.compile(graph, len(inputs), captured, device, precision)
        return recipe.bind(weights, device, threads)

    def __call__(self, *arguments: Tensor) -> list[Tensor]:
        sizes, types = self._header.signature.fit(tuple([x.type for x in arguments]))
        device, (home, inputs) = self.device, buffers_of(arguments)
        if home is not device:
            inputs = [copy_buffer(buffer, device) for buffer in inputs]
        buffers = run_program(self.program, device, inputs + self._constants, (), sizes, self._idle)
        return [Tensor(leaf(x, device, y, True)) for x, y in zip(types, buffers, strict=True)]

    def write(self, file: BinaryIO) -> bytes:
        """Write the packed weights, and give the header that `open` needs with them."""
        for place, buffer in zip(_places(self._header), self._constants, strict=True):
            file.write(bytes(place.start - file.tell()))
            data = buffer.array if isinstance(buffer, HostBuffer) else buffer.read()
            file.write(data[: len(place)].data)
        return msgspec.msgpack.encode(self._header, enc_hook=encode_hook)

    @classmethod
    def open(
        cls, header: bytes, payload: Bytes, device: DeviceLike = None, threads: int | None = None
    ) -> "Frozen":
        """`payload` is what `write` wrote. A CPU uses it where it lies."""
        device = get_device(device)
        decoded = msgspec.msgpack.decode(header, type=_Header, dec_hook=decode_hook)
        wrap = device.device_memory.wrap
        constants = [wrap(payload[place.start : place.stop]) for place in _places(decoded)]
        return cls(decoded, constants, device, threads)


def check_precision(precision: str) -> str:
    if not isinstance(precision, str) or precision not in _PRECISIONS:
        raise ArgumentError(f"precision cannot be {precision!r}. Use one of {[*_PRECISIONS]}.")
    return precision


class Recipe(msgspec.Struct, frozen=True):
    """How a Program's constants come from weights."""

    header: _Header
    graph: Graph
    setup: Graph
    gains: Graph
    captured: list[Value]
    precision: str

    @classmethod
    def compile(
        cls,
        graph: Graph,
        argument_count: int,
        captured: list[Value],
        device: Device,
        precision: str,
        folds: bool = True,
    ) -> "Recipe":
        from tilework.compiler import compile_network
        from tilework.ops import Precision

        defined, policy = with_definitions(graph), Precision(_PRECISIONS[precision])
        program, setup, gains = compile_network(defined, argument_count, device, policy, folds)
        header = _Header(program, Signature.of(graph, argument_count))
        return cls(header, graph, setup, gains, captured, precision)

    def bind(self, weights: Sequence[Tensor], device: Device, threads: int | None) -> Frozen:
        from tilework.compiler import are_finite, run_setup

        values = [*(x.value for x in weights), *self.captured]
        stream.flush(values)
        buffers = [stream.buffer_of(value) for value in values]
        sources = [
            (weakref.ref(value), buffer if value.device is device else copy_buffer(buffer, device))
            for value, buffer in zip(values, buffers, strict=True)
        ]
        count = len(self.header.signature.inputs)
        if not are_finite(self.gains, [buffer for _, buffer in sources], device):
            plain = self.compile(self.graph, count, self.captured, device, self.precision, False)
            return plain.bind(weights, device, threads)
        constants = run_setup(self.setup, sources, self.header.program.buffers[count:], device)
        used = set(map(id, constants))
        owners = [value for value in values if id(value.buffer) in used]
        return Frozen(self.header, constants, device, threads, self, owners)


def _places(header: _Header) -> Iterator[range]:
    program, end = header.program, 0
    for spec in program.buffers[len(header.signature.inputs) : min(program.outputs, default=None)]:
        start = end + -end % ALIGNMENT
        end = start + evaluate(spec.nbytes, {})
        yield range(start, end)

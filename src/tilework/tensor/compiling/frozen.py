"""A trained network as one Program: what the importers and the embedder run."""

from collections.abc import Callable, Iterator, Sequence
from typing import BinaryIO

import msgspec

from tilework.errors import ArgumentError
from tilework.ir import Graph, decode_hook, encode_hook, evaluate
from tilework.runtime import Buffer, Device, Program, default_device, get_device
from tilework.runtime.host import Bytes
from tilework.runtime.memory import ALIGNMENT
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


class Frozen:
    """Made by `compile` or `open`. Several threads may call it at once."""

    def __init__(
        self, header: _Header, constants: list[Buffer], device: Device, threads: int | None
    ) -> None:
        self.program, self.device = header.program, device
        self.graph: Graph | None = None
        self._header, self._constants, self._threads = header, constants, threads
        self._idle = Idle(threads)
        self.recipe: Recipe | None = None
        # Holding the value that owns a buffer keeps a later write from overwriting it.
        self._owners: list[Value] = []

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
        from tilework.compiler import compile_network
        from tilework.ops import Precision

        device, policy = get_device(device), Precision(_PRECISIONS[check_precision(precision)])
        specs, call = trees.flatten(([*inputs], [x.type for x in weights], {}), TensorSpec)
        with default_device(device):
            graph, captured = Trace(function, specs, call).to_graph({})
        program, setup = compile_network(with_definitions(graph), len(inputs), device, policy)
        header = _Header(program, Signature.of(graph, len(inputs)))
        return Recipe(header, graph, setup, captured).bind(weights, device, threads)

    def with_weights(self, weights: Sequence[Tensor]) -> "Frozen":
        """The same Program on other values, of the same types."""
        assert self.recipe is not None
        return self.recipe.bind(weights, self.device, self._threads)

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
            file.write(buffer.read(len(place)).data)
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
    captured: list[Value]

    def bind(self, weights: Sequence[Tensor], device: Device, threads: int | None) -> Frozen:
        from tilework.compiler import run_setup

        values = [*(x.value for x in weights), *self.captured]
        sources = [
            buffer if value.device is device else copy_buffer(buffer, device)
            for value in values
            for buffer in [stream.buffer_of(value)]
        ]
        specs = self.header.program.buffers[len(self.header.signature.inputs) :]
        constants = run_setup(self.setup, sources, specs, device)
        frozen = Frozen(self.header, constants, device, threads)
        frozen.graph, frozen.recipe = self.graph, self
        used = set(map(id, constants))
        frozen._owners = [
            x for x, buffer in zip(values, sources, strict=True) if id(buffer) in used
        ]
        return frozen


def _places(header: _Header) -> Iterator[range]:
    program, end = header.program, 0
    for spec in program.buffers[len(header.signature.inputs) : min(program.outputs, default=None)]:
        start = end + -end % ALIGNMENT
        end = start + evaluate(spec.nbytes, {})
        yield range(start, end)

"""Running a model stage by stage. Each is traced when first needed, and then found on disk."""

import itertools
import os
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, BinaryIO

import msgspec
import numpy as np

from tilework.dtypes import Array, from_storage, to_numpy_dtype
from tilework.errors import ArgumentError, DTypeError, ShapeError, TileworkError, UnsupportedError
from tilework.ir import Dim, TensorType, decode_hook, encode_hook, evaluate, plain_dtype, symbol
from tilework.onnx.sizes import name_symbol
from tilework.onnx.stages import Collect, Finish, Known, Read, Stage, State, carrier_type, wrap
from tilework.runtime import Device, DiskCache, ForkSafeLock, HostBuffer
from tilework.tensor import Tensor
from tilework.tensor.compiling.frozen import Frozen
from tilework.tensor.compiling.graphs import call_graph
from tilework.tensor.lazy.stream import leaf

if TYPE_CHECKING:
    from tilework.onnx.instructions import Model
    from tilework.onnx.values import Network

# A longer tensor that the host reads is a constant of the next stage, and not symbols.
_MOST_SYMBOLS = 64


@dataclass
class Entry:
    """A state, and the stages from it that this process has opened."""

    state: State
    key: str
    variants: "list[_Variant]" = field(default_factory=list)


@dataclass
class _Variant:
    stage: Stage
    frozen: Frozen | None
    # Where it leads, by the answer to its request.
    successors: dict[object, Entry] = field(default_factory=dict)


class Runner:
    """`key` must cover the model, and all else that shapes its Programs."""

    def __init__(
        self,
        model: "Callable[[], Model]",
        key: str,
        device: Device,
        precision: str,
        threads: int | None,
    ) -> None:
        self._model, self._key = model, key
        self._device, self._precision, self._threads = device, precision, threads
        self._entries: dict[str, Entry] = {}
        self._lock = ForkSafeLock()
        self._nothing = device.device_memory.allocate(0)

    def entry(self, state: State) -> Entry:
        key = DiskCache.key(self._key, state.encode())
        return self._entries.setdefault(key, Entry(state, key))

    def prepare(self, entry: Entry, guesses: list[dict[str, int]]) -> None:
        """Have the first stage ready, unless it would serve only some of these guessed sizes."""

        def build() -> bytes:
            try:
                stage, network = self._trace(entry.state, guesses[0])
            except TileworkError as error:
                # The guess itself may be what is wrong.
                if not guesses[0] or isinstance(error, UnsupportedError | DTypeError):
                    raise
                return b""
            if not all(_serves(stage, dict(sizes)) for sizes in guesses):
                return b""
            self._open(entry, lambda: (stage, network))
            return b"compiled"

        is_compiled = DiskCache.instance().get_or_build(DiskCache.key(entry.key, "guess"), build)
        if is_compiled and not entry.variants:
            self._open(entry, lambda: self._trace(entry.state, guesses[0]))

    def run(
        self, entry: Entry, tensors: dict[str, Tensor], sizes: dict[str, int], options: object
    ) -> list[Array]:
        stacks = defaultdict[str, list[tuple[TensorType, Array]]](list)
        while True:
            if getattr(options, "terminate", False):
                raise ArgumentError("The run was ended by `run_options.terminate`. Unset that.")
            variant = self._select(entry, sizes)
            stage = variant.stage
            answer: TensorType | Known | None = None
            try:
                tensors = self._compute(variant, tensors, sizes)
            except ShapeError:
                self._find_misfit(entry.state, sizes)
                raise
            if isinstance(request := stage.request, Finish):
                return _results(stage, request, tensors, sizes)
            for name, spec in stage.items.items():
                stacks[name].append((spec, tensors.pop(name).numpy()))
            sizes.update({name: evaluate(size, sizes) for name, size in stage.rebound.items()})
            if isinstance(request, Read):
                answer = _read(request, tensors.pop(request.name), sizes)
            elif isinstance(request, Collect):
                answer, stacked = _collect(request, stacks.pop(request.name, []), sizes)
                tensors[request.name] = wrap(stacked, self._device)
            entry = self._successor(variant, answer)

    def _select(self, entry: Entry, sizes: dict[str, int]) -> _Variant:
        for index in itertools.count():
            if index == len(entry.variants):
                with self._lock:
                    if index == len(entry.variants):
                        self._open(entry, lambda: self._trace(entry.state, sizes))
            if _serves(entry.variants[index].stage, sizes):
                break
        return entry.variants[index]

    def _compute(
        self, variant: _Variant, tensors: dict[str, Tensor], sizes: dict[str, int]
    ) -> dict[str, Tensor]:
        stage, device = variant.stage, self._device
        results = {new: tensors[old] for new, old in stage.kept.items()}
        if variant.frozen is not None:
            inputs = [tensors[name] for name in stage.inputs]
            if stage.symbols:
                carrier = carrier_type(tuple([sizes[name] for name in stage.symbols]))
                inputs.append(Tensor(leaf(carrier, device, self._nothing)))
            if stage.is_random:
                inputs.append(wrap(np.frombuffer(os.urandom(8), np.int64).reshape(()), device))
            results.update(zip(stage.outputs, variant.frozen(*inputs), strict=True))
        return results

    def _find_misfit(self, state: State, sizes: dict[str, int]) -> None:
        """A Program speaks only of symbols. A trace with their values names the node at fault."""
        try:
            self._model()
        except TileworkError:
            # Its file has changed, or onnx is not installed. Neither is what went wrong.
            return
        try:
            self._trace(state.evaluated(sizes), sizes)
        except TileworkError as error:
            raise ShapeError(str(error)) from None

    def _successor(self, variant: _Variant, answer: TensorType | Known | None) -> Entry:
        # Equal floats may differ, as 0.0 and -0.0 do.
        key = repr(answer) if isinstance(answer, Known) and answer.dtype.is_float else answer
        if (entry := variant.successors.get(key)) is None:
            after, request = variant.stage.after, variant.stage.request
            if answer is not None and isinstance(request, Read | Collect):
                after = State(after.frames, after.index, {**after.values, request.name: answer})
            entry = variant.successors[key] = self.entry(after)
        return entry

    def _trace(self, state: State, sizes: dict[str, int]) -> "tuple[Stage, Network]":
        model = self._model()
        from tilework.onnx.tracing import trace_stage

        return trace_stage(model, state, sizes, self._device)

    def _open(self, entry: Entry, trace: "Callable[[], tuple[Stage, Network]]") -> None:
        """Add the entry's next stage on disk, or else make one that takes that place."""

        def write(file: BinaryIO) -> bytes:
            stage, (graph, *_, weights) = trace()
            header = None
            if stage.outputs:
                header = Frozen.compile(
                    lambda inputs, weights: call_graph(graph, [*inputs, *weights]),
                    [x.type for x in graph.inputs[: len(graph.inputs) - len(weights)]],
                    weights,
                    device=self._device,
                    precision=self._precision,
                ).write(file)
            return msgspec.msgpack.encode((stage, header), enc_hook=encode_hook)

        key = DiskCache.key(entry.key, len(entry.variants))
        record, payload = DiskCache.instance().map_or_build(key, write)
        kinds = tuple[Stage, bytes | None]
        stage, header = msgspec.msgpack.decode(record, type=kinds, dec_hook=decode_hook)
        frozen = Frozen.open(header, payload, self._device, self._threads) if header else None
        entry.variants.append(_Variant(stage, frozen))


def _serves(stage: Stage, sizes: dict[str, int]) -> bool:
    return all(assumption.holds(sizes) for assumption in stage.assumptions)


def _read(request: Read, x: Tensor, sizes: dict[str, int]) -> Known:
    array, dtype = x.numpy(), plain_dtype(x.dtype)
    if request.exact or not dtype.is_integer or array.size > _MOST_SYMBOLS:
        return Known.of(array, dtype)
    items = []
    for place, number in enumerate(array.reshape(-1).tolist()):
        name = name_symbol("read", request.name, place)
        # A symbol is never negative, so each pattern of signs has a stage of its own.
        sizes[name] = number if number >= 0 else -1 - number
        items.append(symbol(name) if number >= 0 else -1 - symbol(name))
    return Known(dtype, array.shape, tuple(items))


def _collect(
    request: Collect, items: list[tuple[TensorType, Array]], sizes: dict[str, int]
) -> tuple[TensorType, Array]:
    spec = items[-1][0] if items else request.item
    if len({array.shape for _, array in items}) > 1:
        raise ShapeError("The turns of a loop give items of several shapes. Give them one shape.")
    if items:
        stacked = np.stack([array for _, array in items])
    else:
        shape = [0, *(evaluate(size, sizes) for size in spec.shape)]
        stacked = np.empty(shape, to_numpy_dtype(plain_dtype(spec.dtype)))
    dims: list[Dim] = []
    for axis, (size, actual) in enumerate(zip((None, *spec.shape), stacked.shape, strict=True)):
        # The loop's own symbols may have moved on since the last item was made.
        if size is None or evaluate(size, sizes) != actual:
            sizes[name := name_symbol("stack", request.name, axis)] = actual
            size = symbol(name)
        dims.append(size)
    return TensorType(tuple(dims), spec.dtype), stacked


def _results(
    stage: Stage, request: Finish, tensors: dict[str, Tensor], sizes: dict[str, int]
) -> list[Array]:
    """Arrays that share memory with nothing else: a Program's own buffers where they can be."""
    results, taken = [], set()
    for name in request.names:
        if isinstance(known := stage.after.values[name], Known):
            results.append(known.to_array(sizes))
            continue
        x = tensors[name]
        if name in stage.kept or not isinstance(buffer := x.buffer, HostBuffer) or buffer in taken:
            results.append(x.numpy())
        else:
            taken.add(buffer)
            shape: Any = x.shape
            results.append(from_storage(buffer.array, plain_dtype(x.dtype), shape))
    return results

"""The values of a stage that is being traced, and the graph that they come to."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from tilework import tensor as tw
from tilework.dtypes import Array, DType, from_numpy_dtype, to_numpy_dtype
from tilework.ir import Expr, Graph, Shape, TensorType, symbol, symbols
from tilework.onnx.sizes import Sizes
from tilework.onnx.stages import SEED_TYPE, Known, carrier_type, wrap
from tilework.runtime import Device
from tilework.tensor import Tensor
from tilework.tensor.lazy import stream
from tilework.tensor.namespace.creation import as_operand

# The host computes with arrays of up to so many elements.
MOST_KNOWN = 1024


@dataclass(frozen=True, eq=False)
class Host:
    """A value that is known while tracing. If it has symbolic sizes, the array holds objects."""

    array: Array
    dtype: DType

    @classmethod
    def of(cls, given: Any, dtype: DType = DType.INT64) -> "Host":
        """`dtype` is the type that an array of objects stands for."""
        array = np.asarray(given, object if type(given) is int else None)
        if array.dtype != object:
            return cls(array, from_numpy_dtype(array.dtype))
        if any(isinstance(item, Expr) for item in array.flat):
            return cls(array, dtype)
        return cls(array.astype(np.int64).astype(to_numpy_dtype(dtype)), dtype)

    @property
    def shape(self) -> tuple[int, ...]:
        return self.array.shape

    @property
    def size(self) -> int:
        return self.array.size

    def fixed(self, sizes: Sizes) -> Array:
        if self.array.dtype != object:
            return self.array
        numbers = [sizes.fixed(size) for size in self.array.flat]
        return np.array(numbers, to_numpy_dtype(self.dtype)).reshape(self.shape)


Value: TypeAlias = Tensor | Host


class Network(NamedTuple):
    """A graph whose inputs are as a `Stage` describes them, and then weights."""

    graph: Graph
    inputs: tuple[str, ...]
    symbols: tuple[str, ...]
    is_random: bool
    weights: list[Tensor]


class Values(dict[str, Value]):
    """By name. Those that are missing are the model's constants."""

    def __init__(
        self, given: Mapping[str, TensorType | Known], constants: Mapping[str, Array], sizes: Sizes
    ) -> None:
        self.sizes, self._constants = sizes, constants
        # The name under which each placeholder came into the stage.
        self.arguments: dict[stream.Value, str] = {}
        self._tensors: dict[Host, Tensor] = {}
        self._arrays: dict[stream.Value, Array] = {}
        self._seed, self._draws = _placeholder(SEED_TYPE), itertools.count()
        for name, x in given.items():
            if isinstance(x, Known):
                self[name] = Host(x.to_array(), x.dtype)
            else:
                self[name] = tensor = _placeholder(x)
                self.arguments[tensor.value] = name
        self._hosts: dict[str, Host] = {}

    def __missing__(self, name: str) -> Host:
        return self._hosts.setdefault(name, Host.of(self._constants[name]))

    def tensor(self, value: Value) -> Tensor:
        if not isinstance(value, Host):
            return value.copy()
        if value not in self._tensors:
            self._tensors[value] = x = _as_tensor(value)
            if value.array.dtype != object:
                self._arrays[x.value] = value.array
        return self._tensors[value].copy()

    def constant_of(self, x: Tensor) -> Array | None:
        return self._arrays.get(x.value)

    def seed(self) -> Tensor:
        return self._seed + next(self._draws)

    def network(self, outputs: Sequence[Tensor], device: Device) -> Network:
        results = [x.value for x in outputs]
        recording = stream.gather(results, device=None)
        leaves = set(recording.leaves)
        inputs = [x for x in self.arguments if x in leaves]
        names = tuple(self.arguments[x] for x in inputs)
        operations = [step.form.operation for step in recording.steps]
        used = _symbols_in(
            (x.attributes.values(), [y.shape for y in x.nodes()]) for x in operations
        )
        bound = {size for x in inputs for size in x.type.shape}
        unbound = tuple(sorted({name for name in used if symbol(name) not in bound}))
        if unbound:
            inputs.append(_placeholder(carrier_type(tuple(map(symbol, unbound)))).value)
        if is_random := self._seed.value in leaves:
            inputs.append(self._seed.value)
        leaves -= set(inputs)
        stored = [x for x in recording.leaves if x in leaves]
        weights = [Tensor(x) if x.device else wrap(self._arrays[x], device) for x in stored]
        graph = recording.to_graph([*inputs, *stored], results)
        return Network(graph, names, unbound, is_random, weights)


def resized(x: Tensor, shape: Shape) -> Tensor:
    """`x`, with its sizes written another way. A guard must make sure that they are the same."""
    if shape == x.shape:
        return x
    return x.apply("slice", x, starts=(0,) * x.ndim, steps=(1,) * x.ndim, shape=shape)


def _placeholder(x: TensorType) -> Tensor:
    return Tensor(stream.leaf(x, None))


def _as_tensor(value: Host) -> Tensor:
    array, dtype = value.array, value.dtype
    if array.dtype == object:
        items = [tw.full((1,), as_operand(size), dtype=dtype) for size in array.flat]
        return (tw.concat(items) if len(items) > 1 else items[0]).reshape(array.shape)
    if array.size == 1:
        # The compiler's patterns look at such numbers.
        return tw.full(array.shape, array.item(), dtype=dtype)
    return _placeholder(TensorType(array.shape, dtype))


def _symbols_in(items: Iterable[Any]) -> Iterator[str]:
    for item in items:
        if isinstance(item, Expr):
            yield from symbols(item)
        elif isinstance(item, Iterable) and not isinstance(item, str):
            yield from _symbols_in(item)

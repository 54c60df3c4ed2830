"""A stretch of a graph that runs as one Program, called on PyTorch's tensors."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch

from tilework import settings
from tilework.ir import Graph
from tilework.runtime import Device
from tilework.tensor import Tensor
from tilework.tensor.compiling.frozen import Frozen, Recipe
from tilework.tensor.compiling.graphs import call_graph
from tilework.torch.memory import Layout, borrow
from tilework.torch.weights import Snapshot, Weight, current_weights

# A weight that has changed before this many calls in a row is not worth packing.
_MOST_CHANGES = 8
# Some of PyTorch's kernels ask to write what they only read, which removes its mark. Marks are
# ignored once this many bytes have been checksummed on such false alarms.
_MOST_WASTED = 1 << 29

_address = torch.Tensor.const_data_ptr


class Options(NamedTuple):
    device: Device
    precision: str
    # None follows PyTorch's setting.
    threads: int | None


@dataclass
class _Packing:
    """The Program on one set of weights. Modules of one class share a graph, and have one each."""

    frozen: Frozen
    snapshot: Snapshot
    # These remove it from its stage when a weight dies.
    weights: list[weakref.ref[Weight]]
    wasted: int = 0


class Stage:
    """`graph` takes and gives tensors with their axes in the order of these layouts."""

    def __init__(
        self,
        graph: Graph,
        inputs: Sequence[Layout],
        outputs: Sequence[Layout],
        weights: Sequence[int],
        options: Options,
    ) -> None:
        self._graph, self._inputs, self._outputs, self._options = graph, inputs, outputs, options
        self._most_threads = settings.threads()
        self._lock = threading.Lock()
        self._variant = _Variant(graph, weights)
        # How many calls in a row have had to pack again, and the weights that were packed last.
        self._changes = 0
        self._latest: list[weakref.ref[Weight]] = []

    def run(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        variant, device = self._variant, self._options.device
        weights = [arguments[position] for position in variant.weights]
        threads = self._options.threads or min(torch.get_num_threads(), self._most_threads)
        key = threads, *map(_address, weights)
        packing = variant.packings.get(key)
        if packing is not None and packing.snapshot.matches(weights):
            self._changes = 0
        else:
            with self._lock:
                packing = self._pack(variant, key, weights)
            if packing is None:
                return self.run(*arguments)
        inputs = [self._inputs[position].dense(arguments[position]) for position in variant.inputs]
        results = packing.frozen(*[borrow(x, device) for x in inputs])
        return [*map(Layout.export, self._outputs, results)]

    def _pack(
        self, variant: "_Variant", key: tuple[int, ...], tensors: list[torch.Tensor]
    ) -> _Packing | None:
        """None if some weights have become plain inputs instead."""
        if variant is not self._variant:
            return None
        layouts = [self._inputs[position] for position in variant.weights]
        weights = current_weights([*map(Layout.dense, layouts, tensors)], self._options.device)
        packing = variant.packings.get(key)
        if packing is not None and [reference() for reference in packing.weights] == weights:
            packing.wasted += sum(x.nbytes for x in tensors)
            packing.snapshot = Snapshot(tensors, heeds_marks=packing.wasted < _MOST_WASTED)
            return packing

        is_kept = [reference() is not None for reference in self._latest]
        self._changes = 0 if all(is_kept) else self._changes + 1
        if self._changes >= _MOST_CHANGES:
            kept = [
                position for position, is_so in zip(variant.weights, is_kept, strict=True) if is_so
            ]
            self._variant, self._changes, self._latest = _Variant(self._graph, kept), 0, []
            return None

        frozen = variant.bind([weight.tensor for weight in weights], self._options, threads=key[0])
        packings = variant.packings
        self._latest = [weakref.ref(weight) for weight in weights]
        references = [weakref.ref(weight, lambda _: packings.pop(key, None)) for weight in weights]
        packing = packings[key] = _Packing(frozen, Snapshot(tensors, heeds_marks=True), references)
        return packing


class _Variant:
    """The graph with these of its arguments as weights."""

    def __init__(self, graph: Graph, weights: Sequence[int]) -> None:
        self._graph, self.weights = graph, weights
        self.inputs = sorted({*range(len(graph.inputs))} - {*weights})
        self._recipe: Recipe | None = None
        # By the number of threads and the weights' addresses.
        self.packings: dict[tuple[int, ...], _Packing] = {}

    def bind(self, weights: list[Tensor], options: Options, threads: int) -> Frozen:
        if self._recipe is not None:
            return self._recipe.bind(weights, options.device, threads)
        specs = [self._graph.inputs[position].type for position in self.inputs]
        frozen = Frozen.compile(
            self._network,
            specs,
            weights,
            device=options.device,
            precision=options.precision,
            threads=threads,
        )
        self._recipe = frozen.recipe
        return frozen

    def _network(self, inputs: list[Tensor], weights: list[Tensor]) -> Sequence[Tensor]:
        placed = dict(zip([*self.inputs, *self.weights], [*inputs, *weights], strict=True))
        return call_graph(self._graph, [placed[position] for position in sorted(placed)])

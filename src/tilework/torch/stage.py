"""A stretch of a graph that runs as one Program, called on PyTorch's tensors."""

import threading
import weakref
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache, partial
from itertools import compress
from typing import NamedTuple

import torch

from tilework import settings
from tilework.ir import Graph
from tilework.runtime import Device
from tilework.tensor import Tensor
from tilework.tensor.compiling.frozen import Frozen, Recipe
from tilework.tensor.compiling.graphs import call_graph
from tilework.torch.memory import Layout, address, borrow
from tilework.torch.weights import Snapshot, Weight, current_weights

# Weights that have changed before this many calls in a row are plain inputs for that many more.
_MOST_CHANGES, _UNPACKED_CALLS = 8, 256
# Some of PyTorch's kernels ask to write what they only read, which removes its mark. Marks are
# ignored once this many bytes have been checksummed on such false alarms.
_MOST_WASTED = 1 << 29


class Options(NamedTuple):
    device: Device
    precision: str
    # None follows PyTorch's setting.
    threads: int | None
    pack_weights: bool


@dataclass
class _Packing:
    """The Program on one set of weights. Modules of one class share a graph, and have one each."""

    frozen: Frozen
    snapshot: Snapshot
    # The death of any of these removes it from its variant.
    weights: list[weakref.ref[Weight]]
    wasted: int = 0


class _Variant:
    """The graph, with the arguments at these positions as weights."""

    def __init__(self, graph: Graph, options: Options, weights: tuple[int, ...]) -> None:
        self._graph, self._options, self.weights = graph, options, weights
        self.inputs = sorted({*range(len(graph.inputs))} - {*weights})
        self._recipe: Recipe | None = None
        # By the number of threads and the weights' addresses.
        self.packings: dict[tuple[int, ...], _Packing] = {}

    def bind(self, weights: list[Tensor], threads: int) -> Frozen:
        device, precision = self._options.device, self._options.precision
        if self._recipe is not None:
            return self._recipe.bind(weights, device, threads)
        specs = [self._graph.inputs[position].type for position in self.inputs]
        frozen = Frozen.compile(
            self._network, specs, weights, device=device, precision=precision, threads=threads
        )
        self._recipe = frozen.recipe
        return frozen

    def _network(self, inputs: list[Tensor], weights: list[Tensor]) -> Sequence[Tensor]:
        placed = dict(zip([*self.inputs, *self.weights], [*inputs, *weights], strict=True))
        return call_graph(self._graph, [placed[position] for position in sorted(placed)])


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
        self._inputs, self._outputs, self._options = inputs, outputs, options
        self._most_threads = settings.threads()
        self._lock = threading.Lock()
        self._variant_for = cache(partial(_Variant, graph, options))
        self._variant = self._usual = self._variant_for(tuple(weights))
        # How many calls in a row have had to pack again, and the weights that were packed last.
        self._changes = 0
        self._latest: list[weakref.ref[Weight]] = []
        self._calls_left = 0

    def run(self, *arguments: torch.Tensor) -> list[torch.Tensor]:
        variant, device = self._variant, self._options.device
        weights = [*map(arguments.__getitem__, variant.weights)]
        threads = self._options.threads or min(torch.get_num_threads(), self._most_threads)
        key = threads, *map(address, weights)
        packing = variant.packings.get(key)
        if packing is not None and packing.snapshot.matches(weights):
            self._changes = 0
        else:
            with self._lock:
                packing = self._pack(variant, key, weights)
        if variant is not self._usual:
            self._count_down()
        inputs = [self._inputs[position].dense(arguments[position]) for position in variant.inputs]
        results = packing.frozen(*[borrow(x, device) for x in inputs])
        return [*map(Layout.export, self._outputs, results)]

    def _pack(
        self, variant: _Variant, key: tuple[int, ...], tensors: list[torch.Tensor]
    ) -> _Packing:
        layouts = [self._inputs[position] for position in variant.weights]
        weights = current_weights([*map(Layout.dense, layouts, tensors)], self._options.device)
        packings = variant.packings
        packing = packings.get(key)
        if packing is not None and [reference() for reference in packing.weights] == weights:
            packing.wasted += sum(x.nbytes for x in tensors)
            packing.snapshot = Snapshot(tensors, heeds_marks=packing.wasted < _MOST_WASTED)
            return packing

        frozen = variant.bind([weight.tensor for weight in weights], threads=key[0])
        references = [weakref.ref(weight, lambda _: packings.pop(key, None)) for weight in weights]
        packing = packings[key] = _Packing(frozen, Snapshot(tensors, heeds_marks=True), references)
        self._count_change(variant, weights)
        return packing

    def _count_change(self, variant: _Variant, weights: list[Weight]) -> None:
        is_kept = [reference() is not None for reference in self._latest]
        self._changes = 0 if all(is_kept) else self._changes + 1
        self._latest = [*map(weakref.ref, weights)]
        if self._changes >= _MOST_CHANGES:
            self._switch(self._variant_for(tuple(compress(variant.weights, is_kept))))

    def _count_down(self) -> None:
        self._calls_left -= 1
        if self._calls_left <= 0:
            self._switch(self._usual)

    def _switch(self, variant: _Variant) -> None:
        self._variant, self._changes, self._latest = variant, 0, []
        self._calls_left = _UNPACKED_CALLS

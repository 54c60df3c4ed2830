"""The order of launches: readers before overwriters, and large tensors done with soon."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush
from typing import NamedTuple

from tilework.dtypes import storage_bytes
from tilework.ir import TensorIr, evaluate, symbols

# What a length that is not yet known is taken for.
_UNKNOWN_LENGTH = 512
_TINY_BYTES = 1 << 16
# A tensor is small beside one that is this many times its size.
_RATIO = 8
# The graph's own order lets more launches share a phase, so another must save this much.
_WORTHWHILE = 0.9


class Task(NamedTuple):
    result: TensorIr
    inputs: Sequence[TensorIr]


def order_tasks(
    tasks: Sequence[Task], outputs: Collection[int], successors: Mapping[int, int]
) -> list[int]:
    """Their places, in the order in which to run them.

    By id, `successors` has the tensor that is written over another, once all else has read that.
    """
    orderer = _Orderer(tasks, outputs, successors)
    try:
        plain = orderer.order(is_eager=False)
    except CycleError:
        # The memory plan reports the state that would have to be copied.
        return list(range(len(tasks)))
    eager = orderer.order(is_eager=True)
    return eager if orderer.peak(eager) < _WORTHWHILE * orderer.peak(plain) else plain


class _Orderer:
    def __init__(
        self, tasks: Sequence[Task], outputs: Collection[int], successors: Mapping[int, int]
    ) -> None:
        places = {task.result.id: place for place, task in enumerate(tasks)}
        # An output has its buffer from the start.
        self._bytes = [0 if x.id in outputs else _estimate(x) for x, _ in tasks]
        self._sources = [[places[x.id] for x in inputs if x.id in places] for _, inputs in tasks]
        self._readers = defaultdict[int, set[int]](set)
        self._before = {place: [*sources] for place, sources in enumerate(self._sources)}
        for place, task in enumerate(tasks):
            for source in self._sources[place]:
                self._readers[source].add(place)
            for x in task.inputs:
                if (writer := places.get(successors.get(x.id, -1), place)) != place:
                    self._before[writer].append(place)

    def order(self, is_eager: bool) -> list[int]:
        """An eager order hurries each task that frees memory, or brings that nearer at no cost."""
        sorter = TopologicalSorter(self._before)
        sorter.prepare()
        readers = {source: set(each) for source, each in self._readers.items()}
        queue: list[tuple[bool, int]] = []
        ready: set[int] = set()
        ordered = []

        def offer(place: int) -> None:
            own, sources = self._bytes[place], self._sources[place]
            is_urgent = own <= _TINY_BYTES or any(
                own <= self._bytes[x] * (_RATIO if len(readers[x]) == 1 else 1 / _RATIO)
                for x in sources
            )
            heappush(queue, (not (is_eager and is_urgent), place))

        while sorter.is_active():
            for place in sorter.get_ready():
                ready.add(place)
                offer(place)
            if (place := heappop(queue)[1]) not in ready:
                continue
            ready.remove(place)
            sorter.done(place)
            ordered.append(place)
            for source in self._sources[place]:
                readers[source].remove(place)
                if len(readers[source]) == 1 and readers[source] <= ready:
                    offer(*readers[source])
        return ordered

    def peak(self, order: Sequence[int]) -> int:
        """The most bytes of temporaries that are alive at once."""
        reads, alive, most = Counter[int](), 0, 0
        for place in order:
            alive += self._bytes[place]
            most = max(most, alive)
            reads.update(sources := self._sources[place])
            alive -= sum(self._bytes[x] for x in sources if reads[x] == len(self._readers[x]))
        return most


def _estimate(x: TensorIr) -> int:
    nbytes = storage_bytes(x.dtype, x.shape)
    return evaluate(nbytes, dict.fromkeys(symbols(nbytes), _UNKNOWN_LENGTH))

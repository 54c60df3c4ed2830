"""The order of launches: readers before overwriters, and large tensors done with soon."""

from collections import Counter, defaultdict
from collections.abc import Collection, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from heapq import heappop, heappush

from tilework.compiler.groups import Group, estimated_bytes

_TINY_BYTES = 1 << 16
# A tensor is small beside one that is this many times its size.
_RATIO = 8
# The graph's own order lets more launches share a phase, so another must save this much.
_WORTHWHILE = 0.9


def order_groups(
    groups: list[Group], outputs: Collection[int], successors: Mapping[int, int]
) -> list[Group]:
    """By id, `successors` has the tensor that is written over another once all have read that."""
    orderer = _Orderer(groups, outputs, successors)
    try:
        plain = orderer.order(is_eager=False)
    except CycleError:
        # The memory plan reports the state that would have to be copied.
        return groups
    eager = orderer.order(is_eager=True)
    best = eager if orderer.peak(eager) < _WORTHWHILE * orderer.peak(plain) else plain
    return [groups[place] for place in best]


class _Orderer:
    def __init__(
        self, groups: list[Group], outputs: Collection[int], successors: Mapping[int, int]
    ) -> None:
        results, inputs = [x.result for x in groups], [x.inputs for x in groups]
        places = {x.id: place for place, x in enumerate(results)}
        # An output has its buffer from the start.
        self._bytes = [0 if x.id in outputs else estimated_bytes(x) for x in results]
        self._sources = [[places[x.id] for x in own if x.id in places] for own in inputs]
        self._readers = defaultdict[int, set[int]](set)
        self._before = {place: [*sources] for place, sources in enumerate(self._sources)}
        for place, own in enumerate(inputs):
            for source in self._sources[place]:
                self._readers[source].add(place)
            for x in own:
                if (writer := places.get(successors.get(x.id, -1), place)) != place:
                    self._before[writer].append(place)

    def order(self, is_eager: bool) -> list[int]:
        """An eager order hurries each group that frees memory, or brings that nearer at no cost."""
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

"""Computes a cheap result again for its late readers, if what it comes from is alive then anyway.

So a training step keeps an activation's input for the backward pass, and not its output too.
"""

from collections import defaultdict
from collections.abc import Iterator, Mapping
from dataclasses import replace
from itertools import pairwise

from tilework.compiler.groups import LONG_WAIT, Group, estimated_bytes
from tilework.ir import Graph, Operand, TensorIr

# A smaller tensor is neither worth computing again, nor costly to keep.
_SMALL_BYTES = 1 << 18
_WORTHWHILE_BYTES = 1 << 24


def recompute_cheap_results(
    graph: Graph, groups: list[Group], successors: Mapping[int, int], ids: Iterator[int]
) -> list[Group]:
    # A copy runs before the group at its key's first place, in the order of the second.
    schedule = {(place, place): group for place, group in enumerate(groups)}
    made = {group.result.id: key for key, group in schedule.items()}
    readers = defaultdict[int, list[tuple[int, int]]](list)
    for key, group in schedule.items():
        for x in group.inputs:
            readers[x.id].append(key)
    last_reads = {id: keys[-1] for id, keys in readers.items()}
    lasting = {x.id for x in (*graph.inputs, *graph.outputs)}

    def is_at_hand(x: TensorIr, when: tuple[int, int]) -> bool:
        if x.id in successors and made.get(successors[x.id], (0, 0)) < when:
            return False
        return x.id in lasting or estimated_bytes(x) < _SMALL_BYTES or last_reads[x.id] >= when

    saved = 0
    # Backwards, so that a copy is a late reader of what it comes from.
    for place, group in reversed([*enumerate(groups)]):
        result = group.result
        if not _is_cheap(group) or result.id in lasting or result.id in successors:
            continue
        keys = sorted(readers[result.id])
        wait, first = max(((b[0] - a[0], b) for a, b in pairwise(keys)), default=(0, (0, 0)))
        if wait < LONG_WAIT or not all(is_at_hand(x, first) for x in group.inputs):
            continue
        copy = TensorIr(next(ids), result.shape, result.dtype)
        for key in keys[keys.index(first) :]:
            schedule[key] = _renamed(schedule[key], result, copy)
        schedule[first[0], place] = _renamed(group, result, copy)
        for x in group.inputs:
            readers[x.id].append((first[0], place))
            last_reads[x.id] = max(last_reads[x.id], (first[0], place))
        saved += estimated_bytes(result)
    return [schedule[key] for key in sorted(schedule)] if saved >= _WORTHWHILE_BYTES else groups


def _is_cheap(group: Group) -> bool:
    is_one_pass = group.anchor is None or group.anchor[1].is_one_pass
    return is_one_pass and estimated_bytes(group.result) >= _SMALL_BYTES


def _renamed(group: Group, old: TensorIr, new: TensorIr) -> Group:
    def tensor(x: TensorIr) -> TensorIr:
        return new.with_status(x.status) if x.id == old.id else x

    def operand(x: Operand) -> Operand:
        return tensor(x) if isinstance(x, TensorIr) else x

    steps = [
        replace(x, op=x.op.replace([*map(operand, x.op.operands)], [tensor(x.result)]))
        for x in group.steps
    ]
    return Group(steps, {new.id if id == old.id else id for id in group.aligned})

"""Groups operations into kernels.

A formula runs inside whatever reads it, unless that would repeat its work. Formulas that follow a
kernel, element for element, run inside that kernel as its epilogue.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator
from itertools import count
from typing import NamedTuple

from tilework.compiler.context import Context
from tilework.compiler.groups import Group, Step
from tilework.compiler.order import order_groups
from tilework.compiler.recompute import recompute_cheap_results
from tilework.compiler.repeats import cheap_to_repeat
from tilework.dtypes import Quantized
from tilework.errors import CompileError
from tilework.ir import Graph, OperationIr, TensorIr, exact_div, make_operation, plain_dtype
from tilework.ops import Element, Kernel, Reads

# Bounds the depth to which tracing recurses, and the time that one kernel takes to compile.
_LONGEST_CHAIN = 48


class _Use(NamedTuple):
    """One way in which a group reads a tensor."""

    group: Group
    # The nearest step on the way that moves elements. Uses that agree on it share their values.
    route: Step | None
    is_aligned: bool
    # Whether an element is read several times.
    repeats: bool


def fuse(graph: Graph, context: Context) -> list[Group]:
    """Groups in an order in which they can run."""
    cheap = cheap_to_repeat(graph, context)
    steps = [_step(op, context, op.results[0].id in cheap) for op in graph.operations]
    outputs, successors = {x.id for x in graph.outputs}, _successors(graph, steps)
    kept, most_inputs = outputs | _running_totals(graph, steps), context.target.blocking.most_inputs
    groups = _gather(steps, kept, successors)
    while cuts := {id for group in groups for id in _cuts(group, most_inputs)} - kept:
        kept |= cuts
        groups = _gather(steps, kept, successors)
    groups = order_groups(groups, outputs, successors)
    groups = _attach_epilogues(groups, outputs, successors, most_inputs)
    ids = count(1 + max((x.id for x in (*graph.inputs, *(s.result for s in steps))), default=0))
    groups = recompute_cheap_results(graph, groups, successors, ids)
    return [part for group in groups for part in _split_nibbles(group, ids, context)]


def _step(op: OperationIr, context: Context, is_cheap: bool = False) -> Step:
    implementation = context.implementation(op)
    if len(op.results) != 1 or not isinstance(implementation, Element | Kernel):
        raise CompileError(f"{op.name} must be an `Element` or a `Kernel` with one result.")
    return Step(op, implementation, is_cheap)


def _successors(graph: Graph, steps: list[Step]) -> dict[int, int]:
    """By id, the tensor that is written over each one that is donated or updated."""
    updates = {step.result.id: x.id for step in steps if (x := Group([step]).updated)}
    successors = {}
    for source, target in graph.donations:
        # The buffer is first written where the output's chain of updates starts.
        first = graph.outputs[target].id
        while first in updates:
            first = updates[first]
        if first != graph.inputs[source].id:
            successors[graph.inputs[source].id] = first
    return successors | {old: new for new, old in updates.items()}


def _running_totals(graph: Graph, steps: list[Step]) -> set[int]:
    """In a sum of many kernels' results, each can be added as it is made, and none be stored."""
    uses = Counter(x.id for op in graph.operations for x in op.inputs())
    terms: set[int] = set()
    sums: set[int] = set()
    totals: set[int] = set()
    for step in steps:
        own = {x.id for x in step.op.inputs() if x.shape == step.result.shape and uses[x.id] == 1}
        if isinstance(step.implementation, Kernel):
            if step.implementation.takes_epilogue:
                terms.add(step.result.id)
        elif step.op.name == "reshape" and any(x.id in terms for x in step.op.inputs()):
            terms.update(step.result.id for x in step.op.inputs() if uses[x.id] == 1)
        elif step.op.name == "add" and own & terms:
            sums.add(step.result.id)
            totals |= own & sums
    return totals


def _gather(steps: list[Step], kept: set[int], successors: dict[int, int]) -> list[Group]:
    """Walk backwards, so that every use of a result is known when its step is met."""
    groups: list[Group] = []
    uses = defaultdict[int, set[_Use]](set)
    depths = defaultdict[int, int](int)
    places = {step.result.id: place for place, step in enumerate(steps)}
    ends: dict[Group, int] = {}

    def is_read_too_late(x: TensorIr, use: _Use) -> bool:
        if x.id not in successors:
            return False
        place = places.get(successors[x.id], -1)
        # Only an element that is about to be replaced can be read while its buffer is written.
        return ends[use.group] > place or (ends[use.group] == place and not use.is_aligned)

    for step in reversed(steps):
        mine, depth = uses[step.result.id], depths[step.result.id]
        needs_memory = (
            step.result.id in kept
            or step.result.id in successors
            or depth >= _LONGEST_CHAIN
            or any(is_read_too_late(x, use) for x in step.op.inputs() for use in mine)
        )
        if needs_memory or not _can_inline(step, mine):
            groups.append(Group())
            ends[groups[-1]] = places[step.result.id]
            mine, depth = {_Use(groups[-1], None, True, False)}, 0
        for group in {use.group for use in mine}:
            group.steps.append(step)
        for position, x in enumerate(step.op.inputs()):
            uses[x.id].update(_through(step, position, use) for use in mine)
            depths[x.id] = max(depths[x.id], depth + 1)

    moved = {(use.group, id) for id, each in uses.items() for use in each if not use.is_aligned}
    for group in groups:
        group.steps.reverse()
        group.aligned = {x.id for x in group.inputs if (group, x.id) not in moved}
    return groups[::-1]


def _cuts(group: Group, most_inputs: int) -> Iterator[int]:
    """The results to keep in memory, so that no part of the group reads too many inputs."""
    if len(group.inputs) <= most_inputs:
        return
    behind: dict[int, set[int]] = {}
    for step in group.steps[:-1]:
        inputs = set[int]().union(*(behind.get(x.id, {x.id}) for x in step.op.inputs()))
        # A formula has at most three operands.
        if len(inputs) > most_inputs // 3:
            yield step.result.id
        else:
            behind[step.result.id] = inputs


def _can_inline(step: Step, uses: set[_Use]) -> bool:
    if isinstance(step.implementation, Kernel) or isinstance(step.result.dtype, Quantized):
        return False
    if step.implementation.is_free:
        return True
    # A scalar is computed once in each task, however often it is read.
    is_repeated = step.result.shape != () and any(use.repeats for use in uses)
    return not is_repeated and (step.is_cheap or len({(use.group, use.route) for use in uses}) == 1)


def _through(step: Step, position: int, use: _Use) -> _Use:
    """How a step's input is read, if its result is read as `use` says."""
    match step.implementation:
        case Kernel(streams=streams):
            return _Use(use.group, step, False, position not in streams)
        case Element(reads=Reads.SAME_PLACE):
            if step.op.inputs()[position].shape == step.result.shape:
                return use
            return _Use(use.group, step, False, True)
        case Element(reads=Reads.SAME_ORDER):
            return use._replace(route=step)
    return _Use(use.group, step, False, use.repeats or not step.implementation.is_free)


def _attach_epilogues(
    groups: list[Group], outputs: set[int], successors: dict[int, int], most_inputs: int
) -> list[Group]:
    readers = Counter(x.id for group in groups for x in group.inputs)
    written: set[int] = set()
    # Kernels whose result only one group reads. They can wait until that group runs.
    movable: dict[int, Group] = {}
    absorbed = set()

    def can_wait(host: Group) -> bool:
        return written.isdisjoint(successors.get(x.id) for x in host.inputs)

    for group in groups:
        id = group.result.id
        written.add(id)
        if group.anchor is None:
            latest_first = [movable[x] for x in sorted(group.aligned & movable.keys())[::-1]]
            room = most_inputs + 1 - len(group.inputs)
            hosts = [
                x for x in latest_first if _fits(x, group) and can_wait(x) and len(x.inputs) <= room
            ]
            if hosts:
                absorbed.add(hosts[0])
                group.aligned -= {x.id for x in hosts[0].inputs}
                group.steps = list(dict.fromkeys([*hosts[0].steps, *group.steps]))
        elif readers[id] == 1 and id not in outputs and id not in successors:
            movable[id] = group
    return [group for group in groups if group not in absorbed]


def _fits(host: Group, epilogue: Group) -> bool:
    assert host.anchor is not None
    (_, kernel), dtype = host.anchor, epilogue.result.dtype
    if not kernel.takes_epilogue or isinstance(host.result.dtype, Quantized):
        return False
    if isinstance(dtype, Quantized):
        has_whole_blocks = kernel.writes_rows and exact_div(
            host.result.shape[-1], dtype.format.group
        )
        return dtype.axis == -1 and bool(has_whole_blocks)
    return not dtype.is_packed


def _split_nibbles(group: Group, ids: Iterator[int], context: Context) -> list[Group]:
    """A kernel's tiles may end inside a byte, so a flat loop packs its four-bit results."""
    last, dtype = group.steps[-1], plain_dtype(group.result.dtype)
    kernel = last.implementation
    if not (dtype.is_packed and isinstance(kernel, Kernel) and kernel.takes_epilogue):
        return [group]
    narrow = TensorIr(next(ids), group.result.shape, dtype)
    widen = _step(make_operation("cast", [narrow], {"dtype": dtype.compute}, ids), context)
    pack = make_operation("cast", [widen.result], {"dtype": dtype}, iter([group.result.id]))
    steps = [*group.steps[:-1], Step(last.op.replace(outputs=[narrow]), kernel), widen]
    return [Group(steps), Group([_step(pack, context)], {widen.result.id})]

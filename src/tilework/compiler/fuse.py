"""Groups operations into kernels.

A formula runs inside whatever reads it, unless that would repeat its work. Formulas that follow a
kernel, element for element, run inside that kernel as its epilogue.
"""

from collections import defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

from tilework.compiler.context import Context
from tilework.dtypes import Quantized
from tilework.errors import CompileError
from tilework.ir import Graph, OperationIr, TensorIr, exact_div
from tilework.ops import Element, Kernel, Reads

# Bounds the depth to which tracing recurses, and the time that one kernel takes to compile.
_LONGEST_CHAIN = 48


@dataclass(eq=False)
class Step:
    """An operation with one result, and its implementation."""

    op: OperationIr
    implementation: Element | Kernel

    @property
    def result(self) -> TensorIr:
        return self.op.results[0]


@dataclass(eq=False)
class Group:
    """One launch. It writes the result of its last step, and holds at most one `Kernel`."""

    steps: list[Step] = field(default_factory=list)
    # The ids of the inputs whose elements each go only into the result's element of that number.
    aligned: set[int] = field(default_factory=set)

    @property
    def result(self) -> TensorIr:
        return self.steps[-1].result

    @property
    def anchor(self) -> tuple[Step, Kernel] | None:
        kernels = (
            (s, s.implementation) for s in self.steps if isinstance(s.implementation, Kernel)
        )
        return next(kernels, None)

    @property
    def inputs(self) -> list[TensorIr]:
        made = {step.result.id for step in self.steps}
        read = {x.id: x for step in self.steps for x in step.op.inputs() if x.id not in made}
        return list(read.values())

    @property
    def updated(self) -> TensorIr | None:
        """The input whose buffer the kernel must write."""
        match self.anchor:
            case step, Kernel(updates=int(position)):
                return step.op.inputs()[position]
        return None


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
    steps = [_step(op, context) for op in graph.operations]
    updated = {x.id for step in steps if (x := Group([step]).updated)}
    groups = _gather(steps, {x.id for x in graph.outputs}, updated)
    return _attach_epilogues(groups, {x.id for x in graph.outputs}, updated)


def _step(op: OperationIr, context: Context) -> Step:
    implementation = context.implementation(op)
    if len(op.results) != 1 or not isinstance(implementation, Element | Kernel):
        raise CompileError(f"{op.name} must be an `Element` or a `Kernel` with one result.")
    return Step(op, implementation)


def _gather(steps: list[Step], outputs: set[int], updated: set[int]) -> list[Group]:
    """Walk backwards, so that every use of a result is known when its step is met."""
    groups: list[Group] = []
    uses = defaultdict[int, set[_Use]](set)
    depths = defaultdict[int, int](int)
    for step in reversed(steps):
        mine, depth = uses[step.result.id], depths[step.result.id]
        needs_memory = (
            step.result.id in outputs
            or depth >= _LONGEST_CHAIN
            # What is about to be overwritten must be read now, and must be in a buffer.
            or not updated.isdisjoint(x.id for x in step.op.nodes())
        )
        if needs_memory or not _can_inline(step, mine):
            groups.append(Group())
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


def _can_inline(step: Step, uses: set[_Use]) -> bool:
    if isinstance(step.implementation, Kernel) or isinstance(step.result.dtype, Quantized):
        return False
    if step.implementation.is_free:
        return True
    # A scalar is computed once in each task, however often it is read.
    is_repeated = step.result.shape != () and any(use.repeats for use in uses)
    return not is_repeated and len({(use.group, use.route) for use in uses}) == 1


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


def _attach_epilogues(groups: list[Group], outputs: set[int], updated: set[int]) -> list[Group]:
    readers = defaultdict[int, int](int)
    for group in groups:
        for x in group.inputs:
            readers[x.id] += 1
    # Kernels whose result only one group reads. They can wait until that group runs.
    movable: dict[int, Group] = {}
    absorbed = set()
    for group in groups:
        if group.anchor is None:
            latest_first = sorted(group.aligned & movable.keys(), reverse=True)
            hosts = [movable[id] for id in latest_first if _fits(movable[id], group)]
            if hosts:
                absorbed.add(hosts[0])
                group.aligned -= {x.id for x in hosts[0].inputs}
                group.steps = list(dict.fromkeys([*hosts[0].steps, *group.steps]))
        elif (
            readers[group.result.id] == 1
            and group.result.id not in outputs
            and updated.isdisjoint(x.id for x in (group.result, *group.inputs))
        ):
            movable[group.result.id] = group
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

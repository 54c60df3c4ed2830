"""Gives each tensor a buffer, and finds which launches may overlap."""

from dataclasses import dataclass
from itertools import count

from tilework.compiler.groups import LONG_WAIT, Group
from tilework.compiler.vacancies import LARGE_BYTES, Sizes, Vacancies, Vacancy, with_tenant
from tilework.dtypes import DType, storage_bytes
from tilework.errors import CompileError
from tilework.ir import Custom, Dim, Graph, OperationIr, TensorIr, TensorStatus, assign_statuses


@dataclass(frozen=True)
class MemoryPlan:
    # By id, each tensor's slot: one of `buffers`, or after those, a temporary.
    slots: dict[int, int]
    buffers: list[TensorIr]
    # The sizes of the tensors that take turns in each temporary.
    temporaries: list[Sizes]
    # For each group, whether it must wait for the ones before it.
    waits: list[bool]


def plan_memory(graph: Graph, groups: list[Group], input_count: int) -> MemoryPlan:
    """The graph's inputs after the first `input_count` are scalars, and get no slot."""
    launches = tuple(Custom("launch", (*group.inputs,), (group.result,)) for group in groups)
    marked = assign_statuses(Graph(graph.inputs, graph.outputs, launches, graph.donations))
    planner = _Planner(graph, groups, input_count)
    pending = iter(groups)
    for op in marked.operations:
        if isinstance(op, Custom):
            planner.launch(next(pending), op)
        planner.release(op)
    return planner.plan


class _Planner:
    def __init__(self, graph: Graph, groups: list[Group], input_count: int) -> None:
        inputs = graph.inputs[:input_count]
        donors = {target: source for source, target in graph.donations}
        buffers = [*inputs, *(x for i, x in enumerate(graph.outputs) if i not in donors)]
        self.plan = MemoryPlan({x.id: slot for slot, x in enumerate(buffers)}, buffers, [], [])
        self._tenants = {slot: x.id for slot, x in enumerate(inputs)}
        slots = self.plan.slots
        slots.update({graph.outputs[target].id: source for target, source in donors.items()})
        # A tensor that is updated into an output starts out in the output's buffer.
        for group in reversed(groups):
            if group.updated and group.result.id in slots:
                slots.setdefault(group.updated.id, slots[group.result.id])
        # Slots that have been read, written and vacated since the last launch that waits.
        self._read: set[int] = set()
        self._written: set[int] = set()
        self._vacated = Vacancies()
        self._free, self._turns = Vacancies(), count()
        self._last_reads = {x.id: place for place, group in enumerate(groups) for x in group.inputs}

    def launch(self, group: Group, op: OperationIr) -> None:
        slots, result = self.plan.slots, group.result
        dying = {x.id for x in op.inputs() if x.status is TensorStatus.READ_WRITE}
        aligned = dying & group.aligned
        reusable = [x.id for x in op.inputs() if x.id in aligned and _is_alike(x, result)]
        if group.updated:
            reusable = [group.updated.id] if group.updated.id in dying else []
            if (
                not reusable
                or slots.setdefault(result.id, slots[reusable[0]]) != slots[reusable[0]]
            ):
                raise _must_copy(group, "its input must be donated, and not be used afterwards")
        for id in reusable:
            if slots.get(id, -1) >= len(self.plan.buffers):
                slots.setdefault(result.id, slots[id])

        read, target = {slots[x.id] for x in op.inputs() if x.id in slots}, slots.get(result.id)
        waits = (
            not self._written.isdisjoint(read) or target in self._read or target in self._written
        )
        nbytes = storage_bytes(result.dtype, result.shape)
        stays = self._last_reads.get(result.id, 0) - len(self.plan.waits) >= LONG_WAIT
        if target is None and isinstance(nbytes, int) and nbytes >= LARGE_BYTES:
            waits = waits or self._is_worth_a_wait(nbytes, stays)
        if waits:
            for vacancy in self._vacated:
                self._free.add(vacancy)
            self._read, self._written, self._vacated = set(), set(), Vacancies()
        if target is None:
            target = slots[result.id] = self._take(nbytes, stays)
        elif self._tenants.get(target) not in (None, *reusable):
            error = _must_copy(group, "the state that it replaces is still needed while it runs")
            error.position = target
            raise error
        self._tenants[target] = result.id
        self._read |= read
        self._written.add(target)
        self.plan.waits.append(waits)

    def release(self, op: OperationIr) -> None:
        for x in op.inputs():
            slot = self.plan.slots.get(x.id)
            if (
                x.status is TensorStatus.READ_WRITE
                and slot is not None
                and self._tenants.get(slot) == x.id
            ):
                del self._tenants[slot]
                if (temporary := slot - len(self.plan.buffers)) >= 0:
                    sizes = self.plan.temporaries[temporary]
                    self._vacated.add(Vacancy(slot, sizes, next(self._turns)))

    def _is_worth_a_wait(self, nbytes: int, stays: bool) -> bool:
        """Whether the best temporary is one that a launch which may still be running uses."""
        busy, free = self._vacated.best(nbytes, stays), self._free.best(nbytes, stays)
        return busy is not None and (free is None or busy < free)

    def _take(self, nbytes: Dim, stays: bool) -> int:
        first, temporaries = len(self.plan.buffers), self.plan.temporaries
        if (vacancy := self._free.take(nbytes, stays)) is None:
            temporaries.append((nbytes,))
            return first + len(temporaries) - 1
        temporaries[vacancy.slot - first] = with_tenant(vacancy.sizes, nbytes)
        return vacancy.slot


def _is_alike(a: TensorIr, b: TensorIr) -> bool:
    """Whether elements of one number lie at the same place in both."""
    return a.dtype == b.dtype and (a.shape == b.shape or isinstance(a.dtype, DType))


def _must_copy(group: Group, why: str) -> CompileError:
    return CompileError(f"`{group.steps[-1].op.name}` cannot update state in place: {why}.")

"""One trace of a jitted function: its Program, when that is valid, and what a call changes."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from operator import attrgetter
from typing import Any

from tilework.errors import CompileError, RetraceWarning, TraceError
from tilework.runtime import Buffer, Device, default_device, get_device
from tilework.runtime.locks import ForkSafeLock
from tilework.tensor import trees
from tilework.tensor.compiling import state
from tilework.tensor.compiling.captures import NEVER, Captures, Guard
from tilework.tensor.compiling.compiled import Compiled, Options, recordings_of
from tilework.tensor.compiling.indices import IndexCheck, index_check
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.donation import uninterrupted
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor, TensorSpec
from tilework.tensor.tracing import Trace

# Each repeats the passes over the graph.
_MOST_RETRIES = 8
# State that is made at the first call costs a trace or two, which is no cause for a warning.
_MOST_WASTED_TRACES = 4


@dataclass(frozen=True, slots=True)
class Entry:
    """The Program takes the arguments, then the `variables`. Positions count through both.

    Its outputs are the results, the `kept`, the `replaced`, and then the `updated` in place.
    """

    compiled: Compiled
    structure: trees.Structure
    variables: list[Tensor]
    # Tensors that the function made and left where it can reach them.
    kept: list[Tensor]
    replaced: list[int]
    updated: list[int]
    lock: ForkSafeLock
    check: IndexCheck | None
    guard: Guard = NEVER
    # By position, the arguments that the function also captures.
    bound: Mapping[int, Tensor] | None = None
    # The positions of the other arguments that it writes to.
    written: Sequence[int] = ()
    # The ids of the tensors that the function can reach, and of those that it writes to.
    reachable: frozenset[int] = frozenset()
    overwritten: frozenset[int] = frozenset()
    # Whether it gives one tensor, and has no variables and no effects.
    is_plain: bool = False

    def takes(self, tensors: Sequence[Tensor]) -> bool:
        return all(tensors[position] is x for position, x in (self.bound or {}).items())

    def run(self, tensors: Sequence[Tensor], inputs: list[Buffer]) -> Any:
        if self.written or self.overwritten:
            self._check_aliases(tensors)
        if not (self.updated or self.replaced):
            return self._run(tensors, inputs + self._buffers(self.variables))
        given = [*tensors, *self.variables]
        with self.lock:
            state.make_private([given[i] for i in self.updated], self.compiled.device)
            inputs = self._buffers(given)
            if self.check:
                self.check(tensors, inputs)
            with uninterrupted():
                return self._run(tensors, inputs)

    def _buffers(self, tensors: Sequence[Tensor]) -> list[Buffer]:
        return state.buffers_on(tensors, self.compiled.device)

    def _run(self, tensors: Sequence[Tensor], inputs: list[Buffer]) -> Any:
        outputs = iter(self.compiled.run(tensors, inputs))
        result = trees.unflatten(self.structure, outputs)
        for x in self.kept:
            x.rebind(next(outputs))
        for i in self.replaced:
            x = tensors[i] if i < len(tensors) else self.variables[i - len(tensors)]
            x.rebind(next(outputs))
        return result

    def _check_aliases(self, tensors: Sequence[Tensor]) -> None:
        ids = [id(x) for position, x in enumerate(tensors) if position not in (self.bound or ())]
        written = {id(tensors[position]) for position in self.written}
        is_shared = sum(map(written.__contains__, ids)) > len(written) or written & self.reachable
        if is_shared or not self.overwritten.isdisjoint(ids):
            raise TraceError(
                "The function writes to a tensor that it gets twice, as arguments or by capture, "
                "and a trace cannot tell that they are one. Pass `x.copy()`, or pass it once."
            )


class Tracer:
    """Makes the entries of one function."""

    def __init__(self, donate: Mapping[int, int], options: Options) -> None:
        self._donate, self._options = donate, options
        self._history = state.History()
        self._wasted = 0
        # Held while state is updated, and during a trace, in which state has no data.
        self.lock = ForkSafeLock()

    def trace(
        self,
        function: Callable[..., Any],
        roots: Sequence[object],
        arguments: Sequence[Tensor],
        types: Sequence[TensorSpec],
        call: trees.Structure,
        home: Device | None,
    ) -> Entry:
        """`function` captures what `roots` lead to. `home` is its arguments' device, if any."""
        from tilework.ops.registry import registry_fingerprint

        found = Captures(roots)
        state.tell_apart(found.tensors)
        reachable = frozenset(map(id, found.tensors))
        bound = {
            i: x for i, x in enumerate(arguments) if id(x) in reachable and state.is_declared(x)
        }
        with state.Journal(found.tensors) as journal, default_device(get_device(home)):
            trace = Trace(function, types, call, bound)
            after = Captures(roots).tensors
        before, written = journal.before, journal.written
        state.declare(written)

        # What Python has read may have decided the course of the trace.
        steady = [x for x in before if before[x] not in journal.read]
        changing = [x for x in steady if x not in written and self._history.is_variable(x)]
        largest = max([*written, *changing], key=lambda x: x.value.nbytes, default=None)
        device = get_device(home or (None if largest is None else largest.device))
        changing = [*written, *(x for x in changing if state.can_go(x, device))]
        made = {x: value for x, value in after.items() if value and id(x) not in reachable}
        owners = {before[x]: x for x in changing}
        entry, sources = self._compile(trace, owners, written, made, device)

        self._history.add(x for x, value in before.items() if value in sources)
        waste = partial(self._waste, getattr(roots[0], "__name__", type(roots[0]).__name__))
        if frozenset(map(id, after)) != reachable:
            guard = waste("it rebinds or stores a tensor. Write `w -= g` for `w = w - g`")
        elif not journal.read.isdisjoint(map(before.get, written)):
            guard = waste("Python reads state that it writes. Use `where`, or read it later")
        elif any(x.handles for x in sources.difference(before.values())):
            # The search has missed it, so it could change without the guard's noticing.
            guard = waste("it uses a tensor that cannot be watched. Pass that as an argument")
        else:
            self._wasted = 0
            measures: list[Callable[[], object]] = [registry_fingerprint]
            if changing:
                measures.append(partial(_types, changing))
            if home is None and largest is not None:
                measures.append(partial(getattr, largest, "device"))
            variable = set(map(id, changing))
            guard = found.guard([x for x in found.tensors if id(x) not in variable], *measures)
        has_state = entry.variables or entry.kept or trace.written
        return replace(
            entry,
            guard=guard,
            bound=bound,
            reachable=reachable,
            overwritten=frozenset(map(id, written)),
            is_plain=trace.structure is None and not has_state,
        )

    def _waste(self, name: str, cause: str) -> Guard:
        """The guard of a trace that serves only this call."""
        self._wasted += 1
        if self._wasted == _MOST_WASTED_TRACES:
            message = f"`{name}` is traced at every call, which is slow, because {cause}."
            warnings.warn(message, RetraceWarning, stacklevel=4)
        return NEVER

    def _compile(
        self,
        trace: Trace,
        owners: Mapping[Value, Tensor],
        written: Mapping[Tensor, Value],
        made: Mapping[Tensor, Value],
        device: Device,
    ) -> tuple[Entry, set[Value]]:
        """An entry that is never valid yet, and the values that its constants come from.

        `owners` are the tensors that change, by the values that they had before the trace.
        """
        donations = trace.donations(self._donate)
        writes = {i: value for i, value in trace.written.items() if i not in donations}
        written_arguments = [*writes]
        ends = [*trace.outputs, *writes.values(), *written.values()]
        state.lift([*ends, *made.values()], owners)
        # They outlive the trace, and get their values when the Program has run.
        kept = sorted((x for x in made if made[x].device is None), key=lambda x: made[x].id)
        leaves = stream.gather([*ends, *(made[x] for x in kept)], None).leaves
        firsts = {x: value for value, x in owners.items()}
        variables = [*dict.fromkeys([*written, *(owners[x] for x in leaves if x in owners)])]
        writes.update(enumerate(written.values(), len(trace.types)))

        def compile(in_place: set[int]) -> tuple[Entry, set[Value]]:
            types = [*trace.types, *(x.type for x in variables)]
            updated = [i for i, value in writes.items() if i in in_place and value.type == types[i]]
            replaced = sorted(writes.keys() - updated)
            outputs = [*(made[x] for x in kept), *(writes[i] for i in (*replaced, *updated))]
            first = len(trace.outputs) + len(outputs) - len(updated)
            pairs = donations | {source: target for target, source in enumerate(updated, first)}
            graph, constants = trace.to_graph(pairs, [firsts[x] for x in variables], outputs)
            sources, counts = _sources(constants), (len(variables), len(updated))
            compiled = Compiled(graph, constants, device, self._options, *counts)
            check = None
            if writes:
                check = index_check(graph, len(trace.types), constants, device, self._options)
            parts = trace.structure, variables, kept, replaced, updated, self.lock, check
            return Entry(compiled, *parts, written=written_arguments), sources

        in_place = set(writes)
        while True:
            try:
                return compile(in_place)
            except CompileError as error:
                if not in_place:
                    raise
                # Some state is still read while its next value is written, as in `w[...] = w.T`.
                may_retry = (
                    error.position in in_place and len(writes) - len(in_place) < _MOST_RETRIES
                )
                in_place = in_place - {error.position} if may_retry else set()


def _types(tensors: Sequence[Tensor]) -> list[TensorSpec]:
    return [*map(attrgetter("_type"), tensors)]


def _sources(constants: Sequence[Value]) -> set[Value]:
    return {value for each in recordings_of(constants) for value in (*each.leaves, *each.computed)}

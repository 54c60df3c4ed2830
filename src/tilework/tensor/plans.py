"""Finding the Program for a recording, without building a graph for one that has been seen.

The first recording of an outline is compiled for its exact sizes. One with other sizes is compiled
with symbols for those that changed, and that Program serves all later ones that it fits.
"""

import importlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any, NamedTuple

from tilework.errors import CompileError, TileworkError
from tilework.ir import Dim, Graph, element_count, evaluate, generalize, sizes_of
from tilework.runtime import Device, Program
from tilework.tensor.execution import Idle, compile_program
from tilework.tensor.values import Recording, Value

_MOST_PLANS = 2048
_MOST_OUTLINES = 256
_MOST_TEMPLATES = 16
# Constant sizes make faster kernels. That repays a compilation once a tensor of `_LARGE` elements
# has come through a symbolic Program `_STREAK` times in a row, and `_WORTH_COMPILING` in all.
_LARGE = 1 << 15
_STREAK = 4
_WORTH_COMPILING = 1 << 23


class Template:
    """A Program, with the size that it has at each site of its graph."""

    def __init__(self, graph: Graph, symbols: dict[str, int], device: Device) -> None:
        self.program: Program = compile_program(graph, device)
        self.idle = Idle()
        self.symbols = symbols
        self._sizes: list[Dim] = [size for op in graph.operations for size in sizes_of(op)]
        # The sizes of the latest runs, and how many there have been of them.
        self.latest: object = None
        self.streak = 0

    def fit(self, sample: Sequence[int]) -> dict[str, int] | None:
        """The values of the symbols that give exactly these sizes."""
        values = {name: sample[site] for name, site in self.symbols.items()}
        for size, wanted in zip(self._sizes, sample, strict=True):
            if (size if type(size) is int else evaluate(size, values)) != wanted:
                return None
        return values


class Plan(NamedTuple):
    template: Template
    sizes: dict[str, int]
    # After how many runs in a row these sizes get a Program of their own. Zero for never.
    patience: int = 0


class _Outline:
    """The Programs of the recordings that differ only in their sizes."""

    def __init__(self, key: Hashable) -> None:
        self._templates = deque[Template](maxlen=_MOST_TEMPLATES)
        self._samples = deque[Sequence[int]](maxlen=_MOST_TEMPLATES)
        self._takes_symbols = True
        self._is_refused = False

    def plan(
        self, sample: Sequence[int], graph: Callable[[], Graph], device: Device, exact: bool
    ) -> Plan | None:
        for template in sorted(self._templates, key=lambda each: len(each.symbols)):
            if not (exact and template.symbols) and (sizes := template.fit(sample)) is not None:
                return Plan(template, sizes)
        if self._is_refused:
            return None
        concrete = graph()
        try:
            new = (not exact and self._generalize(concrete, sample, device)) or Template(
                concrete, {}, device
            )
        except CompileError:
            if not concrete.donations:
                raise
            self._is_refused = True
            return None
        self._samples.append(sample)
        self._templates.append(new)
        return Plan(new, new.fit(sample) or {})

    def _generalize(self, graph: Graph, sample: Sequence[int], device: Device) -> Template | None:
        if not self._samples or not self._takes_symbols:
            return None
        # A kernel that compares or counts with a size raises TypeError for a symbol.
        with suppress(TileworkError, TypeError):
            template = Template(*generalize(graph, [*self._samples, sample]), device)
            if template.fit(sample) is not None:
                return template
        self._takes_symbols = False
        return None


_outline = lru_cache(_MOST_OUTLINES)(_Outline)
_plans: dict[Hashable, Plan] = {}


def find_plan(
    recording: Recording,
    outputs: Sequence[Value],
    donations: tuple[tuple[int, int], ...],
    device: Device,
) -> Plan | None:
    """None if the outputs cannot be written over the donated leaves."""
    forms = tuple([step.form for step in recording.steps])
    context = recording.wiring(outputs), donations, device, _registry().registry_fingerprint()
    plan = _plans.get((forms, context))
    if plan is not None and not _is_outgrown(plan):
        return plan

    plan = _outline((context, *[form.outline for form in forms])).plan(
        [size for form in forms for size in form.sizes],
        lambda: recording.to_graph(recording.leaves, outputs, donations),
        device,
        exact=plan is not None,
    )
    if plan is not None:
        plan = plan._replace(patience=_patience(plan, recording))
        plan.template.latest, plan.template.streak = plan, 1
        if len(_plans) >= _MOST_PLANS:
            _plans.clear()
        _plans[forms, context] = plan
    return plan


@cache
def _registry() -> Any:
    """Imported late, since recording and tracing never need it."""
    return importlib.import_module("tilework.ops.registry")


def _patience(plan: Plan, recording: Recording) -> int:
    # Only lengths are worth fixing: a slice costs the same wherever it starts.
    if all(isinstance(spec.nbytes, int) for spec in plan.template.program.buffers):
        return 0
    counts: list[Any] = [element_count(x.type.shape) for x in recording.computed]
    counts += [
        element_count(x.shape)
        for step in recording.steps
        if not step.form.is_view
        for x in step.form.operation.inputs()
    ]
    largest: int = max(counts)
    return max(_STREAK, _WORTH_COMPILING // largest) if largest >= _LARGE else 0


def _is_outgrown(plan: Plan) -> bool:
    template = plan.template
    template.streak = template.streak + 1 if template.latest is plan else 1
    template.latest = plan
    return 0 < plan.patience <= template.streak

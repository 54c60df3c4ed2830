"""Finding the Program for a recording, without building a graph for one that has been seen.

The first recording of an outline is compiled for its exact sizes. One with other sizes is compiled
with symbols for those that changed, and that Program serves all later ones that it fits.
"""

import importlib
from collections import deque
from collections.abc import Callable, Hashable, Sequence
from contextlib import suppress
from functools import cache, lru_cache
from typing import Any

from tilework.errors import CompileError, TileworkError
from tilework.ir import Dim, Expr, Graph, Scalar, element_count, evaluate
from tilework.ir.generalization import LARGE_TENSOR, generalize, sizes_of
from tilework.runtime import Buffer, Device
from tilework.tensor.lazy.execution import Idle, compile_program, run_program
from tilework.tensor.lazy.values import Recording, Value

# How many steps the remembered recordings may have in all.
_MOST_STEPS = 8192
_MOST_OUTLINES = 256
_MOST_TEMPLATES = 16
# An executable keeps its temporaries, so only a few with large ones stay loaded.
_HEAVY_BYTES = 1 << 20
_MOST_HEAVY = 16
# About as many elements as can be worked through in the time of one compilation.
_WORTH_COMPILING = 1 << 24


class _Template:
    """A Program, with the size that it has at each site of its graph."""

    def __init__(self, graph: Graph, symbols: dict[str, int], device: Device) -> None:
        self.program, self.device, self.symbols = compile_program(graph, device), device, symbols
        self.idle = Idle()
        self._sizes: list[Dim] = [size for op in graph.operations for size in sizes_of(op)]
        # The plan that it was last found for, and how many times in a row.
        self.latest, self.streak = 0, 0

    def fit(self, sample: Sequence[int]) -> dict[str, int] | None:
        """The values of the symbols that give exactly these sizes."""
        values = {name: sample[site] for name, site in self.symbols.items()}
        for size, wanted in zip(self._sizes, sample, strict=True):
            if (size if type(size) is int else evaluate(size, values)) != wanted:
                return None
        return values


@lru_cache(_MOST_HEAVY)
def _heavy_executables(template: _Template) -> Idle:
    return Idle()


class Plan:
    """How to run one recording: a template, and the values of its symbols."""

    def __init__(self, template: _Template, sizes: dict[str, int], patience: int) -> None:
        self._template, self._sizes, self._patience = template, sizes, patience
        temporaries = template.program.temporaries
        nbytes = sum(max(evaluate(n, sizes) for n in tenants) for tenants in temporaries)
        self._is_heavy = nbytes > _HEAVY_BYTES
        template.latest, template.streak = id(self), 1

    def is_outgrown(self) -> bool:
        """Count a use. True once there have been enough in a row to compile for these sizes."""
        template = self._template
        template.streak = template.streak + 1 if template.latest == id(self) else 1
        template.latest = id(self)
        return 0 < self._patience <= template.streak

    def run(self, inputs: Sequence[Buffer], scalars: Sequence[Scalar]) -> list[Buffer]:
        template = self._template
        idle = _heavy_executables(template) if self._is_heavy else template.idle
        return run_program(template.program, template.device, inputs, scalars, self._sizes, idle)


class _Outline:
    """The Programs of the recordings that differ only in their sizes."""

    def __init__(self) -> None:
        self._templates = deque[_Template](maxlen=_MOST_TEMPLATES)
        self._samples = deque[Sequence[int]](maxlen=_MOST_TEMPLATES)
        self._takes_symbols = self._takes_donations = True
        self._patience = 2

    def plan(
        self, recording: Recording, graph: Callable[[], Graph], device: Device, exact: bool
    ) -> Plan | None:
        sample = [size for step in recording.steps for size in step.form.sizes]
        for template in sorted(self._templates, key=lambda each: len(each.symbols)):
            if not (exact and template.symbols) and (sizes := template.fit(sample)) is not None:
                return Plan(template, sizes, self._patience_with(template, recording))
        if not self._takes_donations:
            return None
        concrete = graph()
        try:
            general = None if exact else self._generalize(concrete, sample, device)
            template = general or _Template(concrete, {}, device)
        except CompileError:
            if not concrete.donations:
                raise
            self._takes_donations = False
            return None
        self._samples.append(sample)
        self._templates.append(template)
        if exact:
            self._patience *= 2
        return Plan(template, template.fit(sample) or {}, self._patience_with(template, recording))

    def _generalize(self, graph: Graph, sample: Sequence[int], device: Device) -> _Template | None:
        if not self._samples or not self._takes_symbols:
            return None
        # A kernel that compares or counts with a size raises TypeError for a symbol.
        with suppress(TileworkError, TypeError):
            template = _Template(*generalize(graph, [*self._samples, sample]), device)
            if template.fit(sample) is not None:
                return template
        self._takes_symbols = False
        return None

    def _patience_with(self, template: _Template, recording: Recording) -> int:
        """Constant sizes make faster kernels. After how many runs in a row to have them, or 0.

        It doubles each time, until compiling takes no longer than the runs that led up to it.
        """
        # A slice costs the same wherever it starts.
        if not any(isinstance(spec.nbytes, Expr) for spec in template.program.buffers):
            return 0
        read = [x for step in recording.steps if not step.form.is_view for x in step.inputs]
        counts: list[Any] = [element_count(x.type.shape) for x in (*read, *recording.computed)]
        largest: int = max(counts)
        if largest < LARGE_TENSOR:
            return 0
        return min(self._patience, max(2, _WORTH_COMPILING // largest))


@lru_cache(_MOST_OUTLINES)
def _outline(key: Hashable) -> _Outline:
    return _Outline()


_plans: dict[Hashable, Plan] = {}
_steps = 0


def find_plan(
    recording: Recording,
    outputs: Sequence[Value],
    donations: tuple[tuple[int, int], ...],
    device: Device,
) -> Plan | None:
    """None if the outputs cannot be written over the donated leaves."""
    global _steps
    forms = tuple([step.form for step in recording.steps])
    context = recording.wiring(outputs), donations, device, _registry().registry_fingerprint()
    plan = _plans.get((forms, context))
    if plan is not None and not plan.is_outgrown():
        return plan

    plan = _outline((context, *[form.outline for form in forms])).plan(
        recording,
        lambda: recording.to_graph(recording.leaves, outputs, donations),
        device,
        exact=plan is not None,
    )
    if plan is not None:
        if _steps >= _MOST_STEPS:
            _plans.clear()
            _steps = 0
        _plans[forms, context] = plan
        _steps += len(forms)
    return plan


def forget() -> None:
    """Treat every recording as a first one again."""
    _plans.clear()
    _outline.cache_clear()


@cache
def _registry() -> Any:
    """Imported late, since recording and tracing never need it."""
    return importlib.import_module("tilework.ops.registry")

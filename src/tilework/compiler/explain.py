"""Each stage of a compilation, for people to read."""

from dataclasses import dataclass
from typing import NamedTuple

from tilework.compiler.context import Context
from tilework.compiler.groups import Group, Step
from tilework.compiler.pipeline import Compilation, Unit
from tilework.compiler.simplify import FUSION
from tilework.ir import Graph
from tilework.lower import format_function
from tilework.ops import DEFAULT_VARIANT, Precision
from tilework.runtime import Device
from tilework.tile import format_kernel


class Choice(NamedTuple):
    """What an operation got, and why."""

    name: str
    variant: str
    fusion: str
    reason: str


@dataclass(frozen=True)
class KernelReport:
    name: str
    launches: int
    operations: list[Choice]
    _unit: Unit
    _context: Context

    def listings(self) -> dict[str, str]:
        """Its text at each stage, from tile IR to what the device runs."""
        stages = [
            {
                "tile": format_kernel(self._unit.kernel, tiling.sizes),
                "loop": format_function(function),
                **self._context.device.listings(function),
            }
            for tiling, function in self._unit.lower(self._context)
        ]
        return {stage: "\n\n".join(each[stage] for each in stages) for stage in stages[0]}


@dataclass(frozen=True)
class Explanation:
    graph: str
    optimized: str
    memory: str
    kernels: list[KernelReport]


def explain(
    graph: Graph,
    device: Device,
    *,
    precision: Precision = Precision.ACCURACY,
    variant: str = DEFAULT_VARIANT,
    constants: frozenset[int] = frozenset(),
) -> Explanation:
    """What `compile_graph` does with the same arguments."""
    context = Context(device, precision, variant)
    compilation = Compilation(graph, constants, context)
    names: dict[Group, str] = {}
    reports = []
    for index, unit in enumerate(compilation.units):
        name, group = f"{index}_{unit.kernel.name}", unit.groups[0]
        names |= dict.fromkeys(unit.groups, name)
        choices = [_choice(step, group, context) for step in group.steps]
        reports.append(KernelReport(name, len(unit.groups), choices, unit, context))
    return Explanation(str(graph), str(compilation.graph), _memory(compilation, names), reports)


def _choice(step: Step, group: Group, context: Context) -> Choice:
    entry, anchor = context.entry(step.op), group.anchor
    if FUSION in step.op.attributes:
        *parts, why = step.op.attributes[FUSION]
        fusion = f"pattern of {', '.join(parts)}"
        return Choice(entry.name, entry.variant, fusion, f"{entry.reason}; {why}")
    if anchor is None:
        fusion = "elementwise chain" if len(group.steps) > 1 else "alone"
    elif step is anchor[0]:
        fusion = "kernel"
    else:
        is_before = group.steps.index(step) < group.steps.index(anchor[0])
        fusion = f"{'prologue' if is_before else 'epilogue'} of {anchor[0].op.name}"
    return Choice(entry.name, entry.variant, fusion, entry.reason)


def _memory(compilation: Compilation, names: dict[Group, str]) -> str:
    plan = compilation.memory

    def place(id: int) -> str:
        if id not in plan.slots:
            return "scalar"
        temporary = plan.slots[id] - len(plan.buffers)
        packed = " (packed)" if id in compilation.packings else ""
        return f"temp{temporary}" if temporary >= 0 else f"buffer{plan.slots[id]}{packed}"

    lines = [
        f"temp{index}: the largest of {', '.join(map(str, sizes))} bytes"
        for index, sizes in enumerate(plan.temporaries)
    ]
    for group, waits in zip(compilation.groups, plan.waits, strict=True):
        inputs = ", ".join(place(x.id) for x in group.inputs)
        lines.append(
            f"{'wait, ' if waits else '      '}{place(group.result.id)} = {names[group]}({inputs})"
        )
    return "\n".join(lines)

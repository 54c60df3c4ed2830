"""Patterns of operations that one kernel can replace, and finding them in a graph."""

import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from tilework.dtypes import ElementType
from tilework.ir import Graph, OperationIr, TensorIr
from tilework.ops.pattern import Binding, DataFlow, Form, root_names

DEFAULT_VARIANT = "default"
# For trained networks, whose results may change by rounding. Numbers are compiled in.
INFERENCE_VARIANT = "inference"


@dataclass(frozen=True)
class FusedOpMeta:
    """Where `pattern` gives a `dtype` (`None` is any), the operation `name` may replace it."""

    pattern: Form
    name: str
    dtype: ElementType | None = None
    variant: str = DEFAULT_VARIANT
    # Gives the fused operation's attributes, or `None` for a match that it cannot stand for.
    describe: Callable[["Match"], Mapping[str, Any] | None] | None = None

    @property
    def summary(self) -> str:
        """The pattern, or as much of it as fits on a line."""
        return textwrap.shorten(str(self.pattern), 100)

    def __str__(self) -> str:
        return f"{self.summary} -> {self.name} [{self.dtype or 'any type'}; {self.variant}]"


@dataclass(frozen=True)
class Match:
    """The fused operation takes `inputs`, and stands where `root` stood with `root`'s results."""

    meta: FusedOpMeta
    # In the graph's order.
    operations: tuple[OperationIr, ...]
    # In the order in which the pattern first names them.
    inputs: tuple[TensorIr, ...]
    # Those of the operations and the pattern's `Number`s, until `meta.describe` gives others.
    attributes: Mapping[str, Any]
    reason: str = ""

    @property
    def root(self) -> OperationIr:
        """The operation that gives the result."""
        return self.operations[-1]

    def named(self, *names: str) -> list[OperationIr]:
        """The matched operations that have one of these names."""
        return [op for op in self.operations if op.name in names]


def find_matches(
    graph: Graph,
    metas: Sequence[FusedOpMeta],
    variant: str,
    can_replace: Callable[[str, Iterable[TensorIr], Iterable[OperationIr]], bool],
) -> list[Match]:
    """Matches that share no operation, in the order of their roots.

    The longest wins, then the one of the exact variant, then of the exact dtype, then the newest.
    `can_replace` gets the fused operation's name, its inputs, and the operations that it swallows.
    """
    flow = DataFlow(graph)
    by_root: dict[str, list[FusedOpMeta]] = {}
    for meta in reversed(metas):
        for name in root_names(meta.pattern) if meta.variant in (variant, DEFAULT_VARIANT) else ():
            by_root.setdefault(name, []).append(meta)

    candidates = [
        (meta, binding)
        for root, op in enumerate(graph.operations)
        for meta in by_root.get(op.name, ())
        if op.results and meta.dtype in (None, op.results[0].dtype)
        for binding in flow.matches(meta.pattern, root)
    ]

    def rank(candidate: tuple[FusedOpMeta, Binding]) -> tuple[int, bool, bool]:
        meta, binding = candidate
        return -len(binding.positions), meta.variant != variant, meta.dtype is None

    taken: set[int] = set()
    matches = {}
    for meta, binding in sorted(candidates, key=rank):
        match = taken.isdisjoint(binding.positions) and _described(meta, binding, graph)
        if match and can_replace(meta.name, match.inputs, match.operations):
            taken |= binding.positions
            reason = f"the longest match is {meta.summary}"
            if meta.variant != variant:
                reason += f", of the default variant rather than {variant!r}"
            matches[max(binding.positions)] = replace(match, reason=reason)
    return [matches[root] for root in sorted(matches)]


def _described(meta: FusedOpMeta, binding: Binding, graph: Graph) -> Match | None:
    operations = tuple(graph.operations[position] for position in sorted(binding.positions))
    own = {name: value for op in operations for name, value in op.attributes.items()}
    match = Match(meta, operations, tuple(binding.leaves.values()), own | dict(binding.numbers))
    attributes = meta.describe(match) if meta.describe else match.attributes
    return None if attributes is None else replace(match, attributes=attributes)

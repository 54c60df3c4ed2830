"""Patterns of operations that one kernel can replace, and finding them in a graph."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from tilework.dtypes import ElementType
from tilework.errors import ArgumentError
from tilework.ir import Attributes, Drop, Graph, Operand, OperationIr, TensorIr

DEFAULT_VARIANT = "default"
# For trained networks, whose results may change by rounding. Numbers are compiled in.
INFERENCE_VARIANT = "inference"

# Not maximum and minimum: which zero they return may depend on the order.
_COMMUTATIVE = frozenset(
    {"add", "multiply", "equal", "not_equal"}
    | {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
)


@dataclass(frozen=True, init=False)
class Pattern:
    """An operation and what feeds it: `Pattern("relu", Pattern("add", "x", "bias"))`.

    A string names a tensor that the fused operation takes, and means the same one wherever it
    appears. Attributes that are given must be equal; the others may be anything.
    """

    name: str
    operands: tuple["Pattern | str", ...]
    attributes: Attributes

    def __init__(self, name: str, /, *operands: "Pattern | str", **attributes: Any) -> None:
        for operand in operands:
            if not isinstance(operand, Pattern | str):
                raise ArgumentError(
                    f"{operand!r} cannot be an operand in a pattern. Give a Pattern or a name."
                )
        object.__setattr__(self, "name", name)
        object.__setattr__(self, "operands", operands)
        object.__setattr__(self, "attributes", Attributes(attributes))

    def __str__(self) -> str:
        attributes = (f"{name}={value!r}" for name, value in self.attributes.items())
        return f"{self.name}({', '.join([*map(str, self.operands), *attributes])})"


@dataclass(frozen=True)
class FusedOpMeta:
    """Where `pattern` gives a `dtype` (`None` is any), the operation `name` may replace it."""

    pattern: Pattern
    name: str
    dtype: ElementType | None = None
    variant: str = DEFAULT_VARIANT

    def __str__(self) -> str:
        return f"{self.pattern} -> {self.name} [{self.dtype or 'any type'}; {self.variant}]"


@dataclass(frozen=True)
class Match:
    """The fused operation takes `inputs`, and stands where `root` stood with `root`'s results."""

    meta: FusedOpMeta
    # In the graph's order.
    operations: tuple[OperationIr, ...]
    # In the order in which the pattern first names them.
    inputs: tuple[TensorIr, ...]
    reason: str

    @property
    def root(self) -> OperationIr:
        return self.operations[-1]


class _Binding(NamedTuple):
    """A match so far: the positions of its operations, and the tensor that each name means."""

    positions: frozenset[int]
    leaves: Mapping[str, TensorIr]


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
    flow = _DataFlow(graph)
    by_root: dict[str, list[FusedOpMeta]] = {}
    for meta in reversed(metas):
        if meta.variant in (variant, DEFAULT_VARIANT):
            by_root.setdefault(meta.pattern.name, []).append(meta)

    candidates = [
        (meta, binding)
        for root, op in enumerate(graph.operations)
        for meta in by_root.get(op.name, ())
        if op.results and meta.dtype in (None, op.results[0].dtype)
        for binding in flow.match(meta.pattern, root, _Binding(frozenset(), {}))
        if flow.is_self_contained(binding, root)
        and can_replace(
            meta.name, binding.leaves.values(), (graph.operations[at] for at in binding.positions)
        )
    ]

    def rank(candidate: tuple[FusedOpMeta, _Binding]) -> tuple[int, bool, bool]:
        meta, binding = candidate
        return -len(binding.positions), meta.variant != variant, meta.dtype is None

    taken: set[int] = set()
    matches = {}
    for meta, (positions, leaves) in sorted(candidates, key=rank):
        if taken.isdisjoint(positions):
            taken |= positions
            operations = tuple(graph.operations[position] for position in sorted(positions))
            reason = f"the longest match is {meta.pattern}"
            if meta.variant != variant:
                reason += f", of the default variant rather than {variant!r}"
            matches[max(positions)] = Match(meta, operations, tuple(leaves.values()), reason)
    return [matches[root] for root in sorted(matches)]


class _DataFlow:
    def __init__(self, graph: Graph) -> None:
        self.operations = graph.operations
        # An operation with several results can only be a root: a pattern cannot say which it means.
        self.producers = {
            op.results[0].id: position
            for position, op in enumerate(graph.operations)
            if len(op.results) == 1
        }
        self.uses = Counter(x.id for x in graph.outputs)
        self.uses.update(
            x.id for op in graph.operations if not isinstance(op, Drop) for x in op.inputs()
        )

    def match(self, pattern: Pattern, position: int, binding: _Binding) -> Iterator[_Binding]:
        """Every way to extend `binding` so that `pattern` is the operation at `position`."""
        op = self.operations[position]
        if op.name != pattern.name or len(op.operands) != len(pattern.operands):
            return
        if not pattern.attributes.items() <= op.attributes.items():
            return
        orders = [op.operands, op.operands[::-1]] if op.name in _COMMUTATIVE else [op.operands]
        for operands in orders:
            ways = [_Binding(binding.positions | {position}, binding.leaves)]
            for part, x in zip(pattern.operands, operands, strict=True):
                ways = [longer for way in ways for longer in self._match_operand(part, x, way)]
            yield from ways

    def is_self_contained(self, binding: _Binding, root: int) -> bool:
        """Whether the values that fusing would swallow are needed by nothing that remains."""
        inner_uses = Counter(x.id for at in binding.positions for x in self.operations[at].inputs())
        inputs = {x.id for x in binding.leaves.values()}
        swallowed = (self.operations[at].results[0].id for at in binding.positions - {root})
        return all(inner_uses[id] == self.uses[id] and id not in inputs for id in swallowed)

    def _match_operand(
        self, pattern: Pattern | str, x: Operand, binding: _Binding
    ) -> Iterator[_Binding]:
        if not isinstance(x, TensorIr):
            return
        if isinstance(pattern, str):
            if binding.leaves.get(pattern, x).id == x.id:
                yield _Binding(binding.positions, {**binding.leaves, pattern: x})
        elif x.id in self.producers:
            yield from self.match(pattern, self.producers[x.id], binding)

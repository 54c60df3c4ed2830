"""A model as the tracer walks it: lists of instructions, some of which have bodies."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from tilework.dtypes import Array
from tilework.onnx.stages import Frame


@dataclass(frozen=True, eq=False)
class Instruction:
    """A node of the model, or a part of one. Every name is unique in the whole model."""

    key: str
    # An empty name is a value that is left out.
    inputs: Sequence[str]
    outputs: Sequence[str]
    # Without one, or if it refuses, the body runs instead.
    row: Callable[..., Any] | None = None
    attributes: Mapping[str, Any] = field(default_factory=dict)
    body: "Callable[[Frame], Sequence[Instruction]] | None" = None
    # What the body reads besides the inputs.
    captures: frozenset[str] = frozenset()
    fold: Callable[..., Any] | None = None
    operator: str = ""
    opset: int = 0
    # How errors speak of it.
    label: str = "The graph"

    @property
    def reads(self) -> list[str]:
        return [*filter(None, self.inputs), *sorted(self.captures)]

    @property
    def writes(self) -> Sequence[str]:
        return self.outputs


@dataclass(frozen=True, eq=False)
class Turn(Instruction):
    """Starts a turn of a loop, and with it a stage.

    It gives the loop's variables their values and counts the turn. Any further inputs are items to
    stack, under the names of the further outputs.
    """

    counter: str = ""
    variables: int = 0

    @property
    def writes(self) -> Sequence[str]:
        return [self.counter, *self.outputs]


@dataclass(frozen=True)
class Model:
    instructions: Sequence[Instruction]
    outputs: tuple[str, ...]
    constants: dict[str, Array]

    @cached_property
    def last_reads(self) -> dict[str, int]:
        """By name, the place of the last instruction that reads it. Outputs are read at the end."""
        reads = [*(x.reads for x in self.instructions), self.outputs]
        return {name: place for place, names in enumerate(reads) for name in names}


def free_names(instructions: Iterable[Instruction]) -> frozenset[str]:
    """What they read and do not themselves define first."""
    free, defined = set[str](), set[str]()
    for instruction in instructions:
        free.update(name for name in instruction.reads if name not in defined)
        defined.update(instruction.writes)
    return frozenset(free)


def schedule(instructions: Sequence[Instruction], results: Sequence[str]) -> list[Instruction]:
    """Those that the results need, each as late as it can be, so that little outlives a stage."""
    makers = {name: x for x in instructions for name in x.outputs}
    ordered, seen, stack = [], set(), [(name, False) for name in reversed(results)]
    while stack:
        name, is_ready = stack.pop()
        if is_ready:
            ordered.append(makers[name])
        elif (maker := makers.get(name)) and maker not in seen:
            seen.add(maker)
            stack += [(name, True), *((each, False) for each in reversed(maker.reads))]
    return ordered


def rename(key: str, sources: Sequence[str], targets: Sequence[str]) -> list[Instruction]:
    """Instructions that give these values other names."""
    pairs = enumerate(zip(sources, targets, strict=False))
    return [
        Instruction(f"{key}={place}", [source], [target], same, fold=same)
        for place, (source, target) in pairs
        if source and target
    ]


def same(x: Any) -> Any:
    return x

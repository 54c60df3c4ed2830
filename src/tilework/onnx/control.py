"""`If`, `Loop` and `Scan`, as instructions with bodies."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from tilework import tensor as tw
from tilework.dtypes import Array
from tilework.errors import FormatError, ShapeError
from tilework.ir import Dim, TensorType
from tilework.onnx.instructions import Instruction, Turn, free_names, rename
from tilework.onnx.operators.table import Node
from tilework.onnx.stages import Collect, Read
from tilework.tensor import Tensor, TensorSpec


class Subgraph(NamedTuple):
    inputs: Sequence[str]
    instructions: Sequence[Instruction]
    outputs: Sequence[str]
    # Of its outputs, as far as the model declares them. An unknown size is 0.
    types: Sequence[TensorType]


@dataclass
class Enter(Exception):
    """Raised by a row to have a body run. `values` are given names for it first."""

    choice: tuple[int, ...] = ()
    repeats: bool = False
    values: dict[str, Tensor] | None = None


@dataclass
class Pause(Exception):
    """Raised by a row to end the stage. It runs again in the next, with the host's answer."""

    request: Read | Collect
    tensor: Tensor | None = None


def branch(node: Instruction, then_branch: Subgraph, else_branch: Subgraph) -> Instruction:
    def choose(condition: int) -> None:
        raise Enter((int(bool(condition)),))

    for graph in (else_branch, then_branch):
        _expect_counts(node, graph, 0, len(node.outputs))
    bodies = [inline(node, graph) for graph in (else_branch, then_branch)]
    captures = free_names(bodies[0]) | free_names(bodies[1])
    return replace(node, row=choose, body=lambda frame: bodies[frame.choice[0]], captures=captures)


def loop(node: Instruction, body: Subgraph) -> Instruction:
    _expect_counts(node, body, max(len(node.inputs), 2), len(node.outputs) + 1)
    limit, going, *first = [*node.inputs, "", ""][: len(body.inputs)]
    return with_body(node, _repeat(node.key, limit, going, first, body, node.outputs))


def scan(
    node: Instruction,
    body: Subgraph,
    num_scan_inputs: int,
    scan_input_axes: Sequence[int] = (),
    scan_input_directions: Sequence[int] = (),
    scan_output_axes: Sequence[int] = (),
    scan_output_directions: Sequence[int] = (),
) -> Instruction:
    _expect_counts(node, body, len(node.inputs), len(node.outputs))
    count = len(node.inputs) - num_scan_inputs
    states, sequences, results = node.inputs[:count], node.inputs[count:], node.outputs[count:]
    # The place in the sequences is a variable and not the counter, which is a symbol: a Program
    # runs again much sooner if none of its sizes has changed.
    roles = "length", "counter", "going", "start", "place", "following"
    length, counter, going, start, place, following = (f"{node.key}:{role}" for role in roles)
    stacks = [f"{node.key}:stack{number}" for number in range(len(results))]

    def part(
        row: Callable[..., Any], inputs: Sequence[str], output: str, **fixed: Any
    ) -> Instruction:
        return Instruction(f"{output}:scan", inputs, [output], row, fixed, label=node.label)

    def layouts(axes: Sequence[int], flips: Sequence[int], total: int) -> list[dict[str, int]]:
        pairs = zip(axes or [0] * total, flips or [0] * total, strict=True)
        return [{"axis": axis, "is_backward": is_backward} for axis, is_backward in pairs]

    reading = layouts(scan_input_axes, scan_input_directions, len(sequences))
    writing = layouts(scan_output_axes, scan_output_directions, len(results))
    picks = [
        part(_pick, [sequence, place], item, **layout)
        for sequence, item, layout in zip(sequences, body.inputs[count:], reading, strict=True)
    ]
    turn = Subgraph(
        [counter, going, place, *body.inputs[:count]],
        [*picks, *body.instructions, part(lambda x: x + 1, [place], following)],
        [going, following, *body.outputs],
        body.types,
    )
    instructions = [
        part(_length, sequences, length, axes=[layout["axis"] for layout in reading]),
        part(lambda: np.array(0), [], start),
        *_repeat(
            node.key, length, "", [start, *states], turn, ["", *node.outputs[:count], *stacks]
        ),
    ]
    for stack, result, layout in zip(stacks, results, writing, strict=True):
        instructions.append(part(_arrange, [stack], result, **layout))
    return with_body(node, instructions)


def inline(node: Instruction, graph: Subgraph) -> list[Instruction]:
    return [*graph.instructions, *rename(node.key, graph.outputs, node.outputs)]


def with_body(node: Instruction, instructions: list[Instruction]) -> Instruction:
    return replace(node, body=lambda _: instructions, captures=free_names(instructions))


def _repeat(
    key: str, limit: str, going: str, first: Sequence[str], body: Subgraph, results: Sequence[str]
) -> list[Instruction]:
    """The body takes a counter, a condition and the variables, and gives all but the first."""
    counter, *variables = body.inputs
    stacks = [f"{key}:items{place}#" for place in range(len(body.outputs) - len(variables))]
    turn = partial(Turn, counter=counter, variables=len(variables))
    start = (
        [] if going else [Instruction(key, [], [going := f"{key}:true"], lambda: np.array(True))]
    )
    start.append(turn(f"{key}:first", [going, *first], variables))
    inner = [*body.instructions, turn(f"{key}:next", body.outputs, [*variables, *stacks])]
    again = Instruction(f"{key}:again", [limit, counter, variables[0]], [], _go_on)
    again = replace(again, body=lambda _: inner, captures=free_names(inner) | {*variables})

    empties = body.types[len(body.types) - len(stacks) :]
    collected = [
        Instruction(stack[:-1], [], [result], partial(_collect, stack=stack, item=item))
        for stack, result, item in zip(stacks, results[len(first) :], empties, strict=True)
    ]
    return [*start, again, *rename(key, variables[1:], results), *collected]


def _go_on(node: Node, limit: Dim | None, counter: Dim, going: int) -> None:
    if going and (limit is None or node.sizes.less(counter, limit)):
        raise Enter(repeats=True)


def _collect(node: Any, *, stack: str, item: TensorType) -> Tensor:
    stacked: Tensor = node.ask(Collect(stack, item))
    return stacked


def _length(node: Node, *sequences: TensorSpec, axes: Sequence[int]) -> Array:
    first, *others = (x.shape[axis] for x, axis in zip(sequences, axes, strict=True))
    if not all(node.sizes.equal(first, other) for other in others):
        raise ShapeError("the sequences differ in length. Give them one length.")
    return np.array(first, object)


def _pick(x: Tensor, place: Tensor, *, axis: int, is_backward: int) -> Tensor:
    return tw.take(x, -1 - place if is_backward else place, axis=axis)


def _arrange(x: Tensor, *, axis: int, is_backward: int) -> Tensor:
    ordered = tw.flip(x, axis=0) if is_backward else x
    return tw.moveaxis(ordered, 0, axis) if axis else ordered


def _expect_counts(node: Instruction, graph: Subgraph, inputs: int, outputs: int) -> None:
    if (len(graph.inputs), len(graph.outputs)) != (inputs, outputs):
        raise FormatError(
            f"{node.label} needs a graph with {inputs} inputs and {outputs} outputs, not "
            f"{len(graph.inputs)} and {len(graph.outputs)}. Export the model again."
        )

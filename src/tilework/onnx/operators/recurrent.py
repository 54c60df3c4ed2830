"""RNN, GRU and LSTM. The inputs of all steps are projected at once, ahead of the loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import tilework as tw
from tilework import nn
from tilework.onnx.operators.activations import Activation, named_activation
from tilework.onnx.operators.arguments import expect_supported, plus, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of

# Whether each pass runs backwards.
_PASSES = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}


class _Pass(NamedTuple):
    """What a cell needs in one direction."""

    number: int
    # [gates * hidden, hidden] and [gates * hidden]
    weight: Tensor
    bias: Tensor | None
    activations: list[Activation]
    # Bounds what goes into a gate.
    clip: Callable[[Tensor], Tensor]


# From a step's projected input and the states to the next states. The first is the output.
Cell = Callable[[_Pass, Tensor, list[Tensor]], list[Tensor]]


def _gates(x: Tensor, count: int) -> tuple[Tensor, ...]:
    return tw.unstack(x.reshape(*x.shape[:-1], count, x.shape[-1] // count), axis=-2)


def _recur(
    node: Node,
    cell: Cell,
    defaults: list[str],
    inputs: Sequence[Any],
    initials: list[Tensor | None],
    *,
    direction: str = "forward",
    layout: int = 0,
    hidden_size: int | None = None,
    clip: float | None = None,
    activations: list[str] | None = None,
    activation_alpha: Sequence[float] = (),
    activation_beta: Sequence[float] = (),
    **others: Any,
) -> list[Tensor]:
    """Every step's output, and then each last state. The weights give `hidden_size`."""
    for name in others:
        node.refuse(f"the attribute {name}")
    expect_supported(node, "direction", direction, _PASSES)
    x, weight, recurrence, bias, lengths = inputs
    dtype, x = dtype_of(x), widened(tw.swap_dims(x, 0, 1) if layout else x)
    zeros = tw.zeros((len(_PASSES[direction]), x.shape[1], recurrence.shape[2]), dtype=dtype_of(x))
    firsts = [
        zeros if each is None else widened(tw.swap_dims(each, 0, layout)) for each in initials
    ]
    given: dict[str, Iterator[float]] = {
        "alpha": iter(activation_alpha),
        "beta": iter(activation_beta),
    }
    functions = [
        named_activation(node, name, lambda key: next(given.get(key, iter(())), None))
        for name in activations or defaults * 2
    ]

    passes = []
    for number, is_backwards in enumerate(_PASSES[direction]):
        input_bias, own_bias = (None, None) if bias is None else _gates(bias[number], 2)
        own = _Pass(
            number,
            recurrence[number],
            own_bias,
            functions[number * len(defaults) :][: len(defaults)],
            lambda gate: gate if clip is None else tw.clip(gate, -clip, clip),
        )
        projected, states = (
            nn.linear(x, weight[number], input_bias),
            [each[number] for each in firsts],
        )
        passes.append(_run(node, cell, own, projected, states, lengths, is_backwards))
    outputs, *lasts = zip(*passes, strict=True)
    y = tw.moveaxis(tw.stack(outputs, axis=1), 2, 0 if layout else 2)
    return [each.astype(dtype) for each in (y, *(tw.stack(last, axis=layout) for last in lasts))]


def _run(
    node: Node,
    cell: Cell,
    own: _Pass,
    projected: Tensor,
    states: list[Tensor],
    lengths: Tensor | None,
    is_backwards: bool,
) -> list[Tensor]:
    """One direction. Past a sequence's length its states stay as they are, and its output is 0."""

    def step(old: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        new = cell(own, items[0], old)
        if lengths is None:
            return new, new[:1]
        kept = [tw.where(items[1], a, b) for a, b in zip(new, old, strict=True)]
        return kept, [tw.where(items[1], new[0], 0.0)]

    def ordered(x: Tensor) -> Tensor:
        return tw.flip(x, axis=0) if is_backwards else x

    sequences = [projected]
    if lengths is not None:
        sequences.append(tw.arange(projected.shape[0])[:, None, None] < lengths[:, None])
    lasts, (outputs,) = node.scan(step, states, list(map(ordered, sequences)))
    if lengths is not None:
        lasts = [tw.where(lengths[:, None] > 0, last, 0.0) for last in lasts]
    return [ordered(outputs), *lasts]


@operator("RNN")
def rnn(
    node: Node,
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    **attributes: Any,
) -> list[Tensor]:
    def cell(own: _Pass, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        return [
            own.activations[0](own.clip(projected + nn.linear(states[0], own.weight, own.bias)))
        ]

    return _recur(
        node, cell, ["Tanh"], (x, weight, recurrence, bias, lengths), [initial], **attributes
    )


@operator("GRU")
def gru(
    node: Node,
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    *,
    linear_before_reset: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(own: _Pass, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden,), (f, g), size = states, own.activations, 2 * states[0].shape[1]

        def recurring(state: Tensor, rows: slice) -> Tensor:
            return nn.linear(state, own.weight[rows], None if own.bias is None else own.bias[rows])

        gates, last = slice(size), slice(size, None)
        update, reset = _gates(f(own.clip(projected[:, gates] + recurring(hidden, gates))), 2)
        memory = (
            reset * recurring(hidden, last)
            if linear_before_reset
            else recurring(reset * hidden, last)
        )
        return [(1 - update) * g(own.clip(projected[:, last] + memory)) + update * hidden]

    inputs = x, weight, recurrence, bias, lengths
    return _recur(node, cell, ["Sigmoid", "Tanh"], inputs, [initial], **attributes)


@operator("LSTM")
def lstm(
    node: Node,
    x: Tensor,
    weight: Tensor,
    recurrence: Tensor,
    bias: Tensor | None = None,
    lengths: Tensor | None = None,
    initial: Tensor | None = None,
    initial_memory: Tensor | None = None,
    peepholes: Tensor | None = None,
    *,
    input_forget: int = 0,
    **attributes: Any,
) -> list[Tensor]:
    def cell(own: _Pass, projected: Tensor, states: list[Tensor]) -> list[Tensor]:
        (hidden, memory), (f, g, h) = states, own.activations
        *gates, candidate = _gates(projected + nn.linear(hidden, own.weight, own.bias), 4)

        def gate(number: int, memory: Tensor) -> Tensor:
            """The gates are input, output and forget."""
            seen = None if peepholes is None else _gates(peepholes[own.number], 3)[number] * memory
            return f(own.clip(plus(gates[number], seen)))

        taken = gate(0, memory)
        kept = 1 - taken if input_forget else gate(2, memory)
        memory = kept * memory + taken * g(own.clip(candidate))
        return [gate(1, memory) * h(memory), memory]

    inputs, initials = (x, weight, recurrence, bias, lengths), [initial, initial_memory]
    return _recur(node, cell, ["Sigmoid", "Tanh", "Tanh"], inputs, initials, **attributes)

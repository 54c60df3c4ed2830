"""RNN, GRU and LSTM. The inputs of all steps are projected at once, ahead of the loop."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from tilework import nn
from tilework import tensor as tw
from tilework.ir import ceil_div
from tilework.onnx.operators.activations import Activation, named_activation
from tilework.onnx.operators.arguments import expect_supported, plus, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand

# Whether each pass runs backwards.
_PASSES = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
# The steps in one turn of the loop. Returning to the host costs more than a small step does.
_STRIDE = 8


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
    firsts = [zeros if s is None else widened(tw.swap_dims(s, 0, layout)) for s in initials]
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
        projected = nn.linear(x, weight[number], input_bias)
        states = [each[number] for each in firsts]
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
    length = projected.shape[0]
    stride = _STRIDE
    if isinstance(length, int) and length > 0:
        stride = ceil_div(length, ceil_div(length, _STRIDE))
    turns = ceil_div(length, stride)

    def ordered(x: Tensor) -> Tensor:
        return tw.flip(x, axis=0) if is_backwards else x

    def by_turns(x: Tensor) -> Tensor:
        filled = tw.pad(ordered(x), [(0, turns * stride - length), (0, 0), (0, 0)])
        return filled.reshape(turns, stride, *x.shape[1:])

    def turn(states: list[Tensor], items: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        outputs = []
        for inputs, is_inside in zip(*items, strict=True):
            pairs = zip(cell(own, inputs, states), states, strict=True)
            states = [tw.where(is_inside, new, old) for new, old in pairs]
            outputs.append(states[0])
        return states, [tw.stack(outputs)]

    ends = as_operand(length) if lengths is None else lengths[:, None]
    is_inside = tw.arange(length)[:, None, None] < ends
    lasts, (outputs,) = node.scan(turn, states, [by_turns(projected), by_turns(is_inside)])
    outputs = ordered(outputs.reshape(turns * stride, *states[0].shape)[:length])
    return [tw.where(is_inside, outputs, 0.0), *(tw.where(ends > 0, x, 0.0) for x in lasts)]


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
        total = projected + nn.linear(states[0], own.weight, own.bias)
        return [own.activations[0](own.clip(total))]

    inputs = x, weight, recurrence, bias, lengths
    return _recur(node, cell, ["Tanh"], inputs, [initial], **attributes)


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
        if linear_before_reset:
            memory = reset * recurring(hidden, last)
        else:
            memory = recurring(reset * hidden, last)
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

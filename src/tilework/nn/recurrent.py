"""PyTorch's recurrent layers. A sequence is unrolled, so its length cannot be symbolic."""

import math
from typing import Any, ClassVar, TypeAlias

import tilework.tensor as tw
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, plain_dtype
from tilework.ir.rules import expect_choice, expect_shape
from tilework.nn import activations, init
from tilework.nn.functions import linear, relu, sigmoid
from tilework.nn.module import Module, parameter
from tilework.tensor import Tensor
from tilework.tensor.tensor import expect_tensor

# The hidden state, and an LSTM's cell state.
State: TypeAlias = tuple[Tensor, ...]


class _Recurrent(Module):
    gate_count: ClassVar[int]
    state_count: ClassVar[int] = 1
    hidden_size: int

    def _next(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        raise NotImplementedError

    def _add_weights(self, suffix: str, input_size: int, bias: bool) -> None:
        rows, bound = self.gate_count * self.hidden_size, 1 / math.sqrt(max(self.hidden_size, 1))
        shapes = {"weight_ih": [rows, input_size], "weight_hh": [rows, self.hidden_size]}
        for name, shape in (shapes | {"bias_ih": [rows], "bias_hh": [rows]}).items():
            is_wanted = bias or name in shapes
            x = init.uniform_(parameter(*shape), -bound, bound) if is_wanted else None
            setattr(self, name + suffix, x)

    def _project(self, x: Tensor, suffix: str) -> Tensor:
        return linear(x, getattr(self, f"weight_{suffix}"), getattr(self, f"bias_{suffix}"))

    def _gates(self, x: Tensor) -> list[Tensor]:
        size = self.hidden_size
        return [x[..., i * size : (i + 1) * size] for i in range(self.gate_count)]

    def _first_state(self, given: Any, x: Tensor, *leading: Dim) -> State:
        shape = *leading, self.hidden_size
        if given is None:
            return (
                tw.zeros(shape, dtype=plain_dtype(x.dtype), device=x.device),
            ) * self.state_count
        state = tuple(given) if isinstance(given, tuple | list) else (given,)
        if len(state) != self.state_count:
            raise ArgumentError("An LSTM's state is a pair, and any other a tensor. Give that.")
        for part in state:
            expect_shape("The state", expect_tensor(part).type, shape)
        return state


class _Simple(_Recurrent):
    gate_count = 1
    nonlinearity: str

    def _next(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        total = from_input + from_hidden
        return (relu(total) if self.nonlinearity == "relu" else tw.tanh(total),)


class _LongShort(_Recurrent):
    gate_count, state_count = 4, 2

    def _next(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        take, keep, new, show = self._gates(from_input + from_hidden)
        cell = sigmoid(keep) * state[1] + sigmoid(take) * tw.tanh(new)
        return sigmoid(show) * tw.tanh(cell), cell


class _Gated(_Recurrent):
    gate_count = 3

    def _next(self, from_input: Tensor, from_hidden: Tensor, state: State) -> State:
        (reset, keep, new), hidden = self._gates(from_input), self._gates(from_hidden)
        new = tw.tanh(new + sigmoid(reset + hidden[0]) * hidden[2])
        return (new + sigmoid(keep + hidden[1]) * (state[0] - new),)


class _Cell(_Recurrent):
    def __init__(self, input_size: int, hidden_size: int, bias: bool = True) -> None:
        self.input_size, self.hidden_size = input_size, hidden_size
        self._add_weights("", input_size, bias)

    def __call__(self, x: Tensor, hx: Any = None) -> Any:
        state = self._first_state(hx, x, *expect_tensor(x).shape[:-1])
        return _unpacked(self._next(self._project(x, "ih"), self._project(state[0], "hh"), state))


class _Layers(_Recurrent):
    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        bias: bool = True,
        batch_first: bool = False,
        dropout: float = 0.0,
        bidirectional: bool = False,
    ) -> None:
        if num_layers < 1:
            raise ArgumentError(f"num_layers cannot be {num_layers}. Give 1 or more.")
        self.input_size, self.hidden_size, self.num_layers = input_size, hidden_size, num_layers
        self.batch_first, self.dropout, self.bidirectional = batch_first, dropout, bidirectional
        for layer in range(num_layers):
            for suffix in (suffixes := self._suffixes(layer)):
                self._add_weights(
                    suffix, len(suffixes) * hidden_size if layer else input_size, bias
                )

    def _suffixes(self, layer: int) -> list[str]:
        return [f"_l{layer}", f"_l{layer}_reverse"][: 1 + self.bidirectional]

    def __call__(self, x: Tensor, hx: Any = None) -> tuple[Tensor, Any]:
        """The last layer's hidden state at every step, and every layer's last state."""
        axis = int(self.batch_first and expect_tensor(x).ndim == 3)
        if x.ndim not in (2, 3) or not isinstance(x.shape[axis], int) or x.shape[axis] == 0:
            raise ShapeError(f"{x.type} is not a sequence. Give 2 or 3 axes, and a fixed length.")
        x, count = tw.moveaxis(x, axis, 0), self.num_layers * (1 + self.bidirectional)
        first, last = self._first_state(hx, x, count, *x.shape[1:-1]), list[State]()
        for layer in range(self.num_layers):
            x = activations.dropout(x, self.dropout, self.training and layer > 0)
            directions = []
            for suffix in self._suffixes(layer):
                outputs, state = self._scan(x, tuple(part[len(last)] for part in first), suffix)
                directions.append(outputs)
                last.append(state)
            x = tw.concat(directions, axis=-1)
        return tw.moveaxis(x, 0, axis), _unpacked(tuple(map(tw.stack, zip(*last, strict=True))))

    def _scan(self, x: Tensor, state: State, suffix: str) -> tuple[Tensor, State]:
        outputs, order = [], -1 if suffix.endswith("reverse") else 1
        for step in [*self._project(x, f"ih{suffix}")][::order]:
            state = self._next(step, self._project(state[0], f"hh{suffix}"), state)
            outputs.append(state[0])
        return tw.stack(outputs[::order]), state


def _unpacked(state: State) -> Tensor | State:
    return state if state[1:] else state[0]


class RNNCell(_Simple, _Cell):
    """One step of an `RNN`, which gives the next hidden state."""

    def __init__(
        self, input_size: int, hidden_size: int, bias: bool = True, nonlinearity: str = "tanh"
    ) -> None:
        expect_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, bias)
        self.nonlinearity = nonlinearity


class RNN(_Simple, _Layers):
    """Layers of an Elman network. A call gives `(output, hidden)`."""

    def __init__(
        self,
        input_size: int,
        hidden_size: int,
        num_layers: int = 1,
        nonlinearity: str = "tanh",
        *arguments: Any,
        **options: Any,
    ) -> None:
        expect_choice("nonlinearity", nonlinearity, ("tanh", "relu"))
        super().__init__(input_size, hidden_size, num_layers, *arguments, **options)
        self.nonlinearity = nonlinearity


class LSTMCell(_LongShort, _Cell):
    """One step of an `LSTM`, which gives the next `(hidden, cell)`."""


class LSTM(_LongShort, _Layers):
    """Layers of long short-term memory. A call gives `(output, (hidden, cell))`."""


class GRUCell(_Gated, _Cell):
    """One step of a `GRU`, which gives the next hidden state."""


class GRU(_Gated, _Layers):
    """Layers of gated recurrent units. A call gives `(output, hidden)`."""

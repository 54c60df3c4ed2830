"""Tracing a function to a Graph."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from operator import is_
from types import MappingProxyType
from typing import Any, TypeAlias

import msgspec

from tilework.errors import ArgumentError, DTypeError, TraceError
from tilework.ir import Graph, TensorType, tensor_type
from tilework.tensor import trees
from tilework.tensor.compiling.captures import ATOMS, Captures
from tilework.tensor.compiling.state import Journal
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor, TensorSpec

# From an argument's position to the position of the output that it becomes.
Donations: TypeAlias = Mapping[int, int] | Iterable[tuple[int, int]]


def trace(
    function: Callable[..., Any], /, *arguments: Any, donate: Donations = (), **keywords: Any
) -> Graph:
    """The graph of `function` on tensors of these types, with a copy of those that it captures.

    The graph takes and gives the tensors of any containers one by one, and writes to no argument.
    """
    leaves, call = trees.flatten((*arguments, keywords), (Tensor, TensorType))
    for x in trees.statics(call):
        if hasattr(x, "__array_interface__") and not isinstance(x, ATOMS):
            raise DTypeError(f"Expected a Tensor, not a {type(x).__name__}. Use `asarray`.")
    with Journal(Captures([function]).tensors) as journal:
        traced = Trace(function, [x.type if isinstance(x, Tensor) else x for x in leaves], call)
    if journal.written:
        raise TraceError(
            "A graph cannot write to a tensor that it captures, or draw from a generator outside "
            "it. Return the new value, or pass in `rng.next_seed()`."
        )
    if any(x is not None for x in trees.statics(traced.structure)) or not traced.outputs:
        raise TraceError("A traced function must return a Tensor, or containers of them.")
    graph, captured = traced.to_graph(traced.donations(dict(donate)))
    stream.flush(captured)
    constants = tuple(stream.read(value).tobytes() for value in captured)
    return msgspec.structs.replace(graph, constants=constants)


class Trace:
    """One run of a function on placeholders. `call` describes `(*arguments, keywords)`.

    At the positions in `bound`, the function gets those tensors themselves.
    """

    def __init__(
        self,
        function: Callable[..., Any],
        specs: Sequence[TensorSpec],
        call: trees.Structure,
        bound: Mapping[int, Tensor] = MappingProxyType({}),
    ) -> None:
        self._call, self.types = call, [tensor_type(*spec) for spec in specs]
        self._placeholders = [stream.leaf(type, None) for type in self.types]
        tensors = [bound.get(i, Tensor(value)) for i, value in enumerate(self._placeholders)]
        *arguments, keywords = given = trees.unflatten(call, iter(tensors))
        token = stream.tracing.set(True)
        try:
            results, self.structure = trees.flatten(function(*arguments, **keywords), Tensor)
        finally:
            stream.tracing.reset(token)

        now, call_now = trees.flatten(given, Tensor)
        if call_now != call or not all(map(is_, now, tensors)):
            raise TraceError(
                "The function changes a container that it was passed, of which it has only a "
                "copy. Return the new container, or write to its tensors, as in `p['w'] -= g`."
            )
        for x in trees.statics(self.structure):
            if not isinstance(x, ATOMS):
                raise TraceError(
                    f"A traced function cannot return a {type(x).__name__}. It must return a "
                    "Tensor, a number or a string, or tuples, lists, dicts or dataclasses of them."
                )
        self.outputs: list[Value] = [x.value for x in results]
        # By position among the tensors, the last value of each that the function wrote to.
        self.written = {
            position: x.value
            for position, (x, first) in enumerate(zip(tensors, self._placeholders, strict=True))
            if x.value is not first and position not in bound
        }

    def donations(self, donate: Mapping[int, int]) -> dict[int, int]:
        """From positions of arguments and results to those of their tensors."""
        is_sequence = isinstance(self.structure, trees.Branch) and not self.structure.keys
        results = trees.spans(self.structure) if is_sequence else [range(len(self.outputs))]
        pairs: dict[int, int] = {}
        for source, target in donate.items():
            before = argument_span(self._call, source, "donate")
            if not 0 <= target < len(results) or len(results[target]) != len(before):
                raise ArgumentError(
                    f"Cannot donate argument {source} to output {target} of {len(results)}. "
                    f"Name an output that holds as many tensors, {len(before)}."
                )
            pairs.update(zip(before, results[target], strict=True))
        return pairs

    def to_graph(
        self,
        donations: Mapping[int, int],
        more_inputs: Sequence[Value] = (),
        more_outputs: Sequence[Value] = (),
    ) -> tuple[Graph, list[Value]]:
        """The graph, and the other values that it captures, which are its last inputs."""
        outputs = [*self.outputs, *more_outputs]
        recording = stream.gather(outputs, device=None)
        arguments = {*self._placeholders, *more_inputs}
        captured = [value for value in recording.leaves if value not in arguments]
        if any(value.device is None for value in captured):
            raise TraceError("The function uses a tensor of another trace. Pass it as an argument.")
        inputs = [*self._placeholders, *more_inputs, *captured]
        return recording.to_graph(inputs, outputs, donations.items()), captured


def argument_span(call: trees.Structure, position: int, option: str) -> range:
    """The positions, among a call's tensors, of those in one of its positional arguments."""
    spans = trees.spans(call)[:-1]
    if not 0 <= position < len(spans):
        raise ArgumentError(
            f"Cannot apply `{option}` to argument {position} of {len(spans)}. Pass it by position."
        )
    return spans[position]

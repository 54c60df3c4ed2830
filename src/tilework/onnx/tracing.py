"""Tracing one stage: walking the instructions from a state until the host is needed."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tilework.errors import ShapeError, TileworkError, UnsupportedError
from tilework.ir import Dim, Shape, TensorType, symbol
from tilework.ir.validation import MOST_DIMENSIONS
from tilework.onnx.calls import call, scan_body
from tilework.onnx.control import Enter, Pause
from tilework.onnx.faults import blaming
from tilework.onnx.instructions import Instruction, Model, Turn
from tilework.onnx.sizes import Sizes, name_symbol
from tilework.onnx.stages import Collect, Finish, Frame, Known, Read, Stage, State
from tilework.onnx.values import MOST_KNOWN, Host, Network, Values
from tilework.runtime import Device, default_device
from tilework.tensor import Tensor
from tilework.tensor.lazy import stream

# Fusion stores few tensors, so only this keeps the others' indices from overflowing.
_MOST_ELEMENTS = 1 << 40


def trace_stage(
    model: Model, state: State, sizes: dict[str, int], device: Device
) -> tuple[Stage, Network]:
    """The stage that serves a run in which the state's symbols have these values."""
    token = stream.tracing.set(True)
    try:
        with default_device(device):
            tracer = _Tracer(model, state, Sizes(sizes))
            return tracer.end(tracer.walk(), device)
    finally:
        stream.tracing.reset(token)


@dataclass
class _Ending:
    request: Read | Collect | Finish | None = None
    rebound: dict[str, Dim] = field(default_factory=dict)
    # The types under which the next stage takes a loop's variables.
    types: dict[str, TensorType] = field(default_factory=dict)
    items: Sequence[str] = ()


class _Tracer:
    def __init__(self, model: Model, state: State, sizes: Sizes) -> None:
        self._model, self._values = model, Values(state.values, model.constants, sizes)
        # What the host has read stays known, however long it is.
        self._known = {name for name, x in state.values.items() if isinstance(x, Known)}
        self._frames, self._bodies = list[Frame](), [model.instructions]
        for frame in state.frames:
            self._enter(frame)
        self._index = state.index
        for x in state.values.values():
            self._check_shape(x.shape)

    def walk(self) -> _Ending:
        while self._index < len(self._bodies[-1]):
            instruction = self._bodies[-1][self._index]
            try:
                with blaming("it"):
                    if isinstance(instruction, Turn):
                        return self._turn(instruction)
                    self._run(instruction)
            except Pause as pause:
                if pause.tensor is not None:
                    self._values[pause.request.name] = pause.tensor
                return _Ending(pause.request)
            except TileworkError as error:
                raise type(error)(f"{instruction.label}: {error}") from error.__cause__
        for name in self._model.outputs:
            self._values[name] = self._values[name]
        return _Ending(Finish(self._model.outputs))

    def end(self, ending: _Ending, device: Device) -> tuple[Stage, Network]:
        values, kept, outputs = self._values, {}, {}
        after: dict[str, Any] = {}
        items: dict[str, Any] = {}
        for name in [*self._live_names(), *ending.items]:
            value = values[name]
            if isinstance(value, Host) and (value.size <= MOST_KNOWN or name in self._known):
                after[name] = Known.of(value.array, value.dtype)
                continue
            x = values.tensor(value)
            (items if name in ending.items else after)[name] = ending.types.get(name, x.type)
            if x.value in values.arguments:
                kept[name] = values.arguments[x.value]
            else:
                outputs[name] = x
        network = values.network(list(outputs.values()), device)
        # A size of any magnitude becomes a number as the last element of a range.
        operations = [op for op in network.graph.operations if op.name != "arange"]
        for shape in {x.shape for op in operations for x in op.results}:
            self._check_shape(shape)
        stage = Stage(
            assumptions=tuple(values.sizes.assumptions),
            inputs=network.inputs,
            symbols=network.symbols,
            is_random=network.is_random,
            outputs=tuple(outputs),
            kept=kept,
            rebound=ending.rebound,
            items=items,
            after=State(tuple(self._frames), self._index, after),
            request=ending.request,
        )
        return stage, network

    def _run(self, instruction: Instruction) -> None:
        values = self._values
        if instruction.row is None:
            return self._enter_definition(instruction)
        try:
            results = call(instruction, values)
        except Enter as entry:
            values.update(entry.values or {})
            is_scan = entry.values is not None
            return self._enter(Frame(self._index, entry.choice, (), entry.repeats, is_scan))
        except UnsupportedError:
            if instruction.body is None:
                raise
            return self._enter_definition(instruction)
        for place, name in enumerate(instruction.outputs):
            result = results[place] if place < len(results) else None
            if name and result is None:
                raise UnsupportedError(f"Tilework cannot give its output {place}. Leave that out.")
            if name:
                values[name] = result if isinstance(result, Tensor | Host) else Host.of(result)
                self._check_shape(values[name].shape)
        return self._advance()

    def _check_shape(self, shape: Shape) -> None:
        sizes = list(map(self._values.sizes.example, shape))
        if len(sizes) > MOST_DIMENSIONS or math.prod(filter(None, sizes)) > _MOST_ELEMENTS:
            raise ShapeError(
                f"A tensor of shape {sizes} has more than {MOST_DIMENSIONS} axes or "
                f"{_MOST_ELEMENTS:,} elements. Check the model and its inputs."
            )

    def _enter_definition(self, instruction: Instruction) -> None:
        inputs = [self._values[name] if name else None for name in instruction.inputs]
        types = [None if x is None else TensorType(x.shape, x.dtype) for x in inputs]
        self._enter(Frame(self._index, types=tuple(types)))

    def _enter(self, frame: Frame) -> None:
        owner = self._bodies[-1][frame.index]
        if frame.is_scan:
            self._bodies.append(scan_body(owner, self._values, frame))
        else:
            assert owner.body is not None
            self._bodies.append(owner.body(frame))
        self._frames.append(frame)
        self._index = -1
        self._advance()

    def _advance(self) -> None:
        self._index += 1
        while self._frames and self._index == len(self._bodies[-1]):
            self._bodies.pop()
            frame = self._frames.pop()
            self._index = frame.index + (not frame.repeats)

    def _turn(self, turn: Turn) -> _Ending:
        """A size that changes from turn to turn becomes a symbol, so that the states repeat."""
        values, ending = self._values, _Ending(items=turn.outputs[turn.variables :])
        counter = name_symbol("turn", turn.counter)
        ending.rebound[counter] = symbol(counter) + 1 if turn.counter in values else 0
        given = [values[name] for name in turn.inputs]
        for place, (name, value) in enumerate(zip(turn.outputs, given, strict=True)):
            before = values.get(name)
            # A condition that is known need not be read.
            values[name] = new = values.tensor(value) if place else value
            if isinstance(new, Tensor) and before is not None and len(before.shape) == new.ndim:
                shape = list(new.shape)
                for axis, size in enumerate(new.shape):
                    if size != before.shape[axis]:
                        ending.rebound[each := name_symbol("size", name, axis)] = size
                        shape[axis] = symbol(each)
                ending.types[name] = TensorType(tuple(shape), new.dtype)
        values[turn.counter] = Host.of(np.array(symbol(counter), object))
        self._advance()
        return ending

    def _live_names(self) -> list[str]:
        """Those that an instruction has yet to read, or that one under way has asked for."""
        places = [*((x.index, x.repeats) for x in self._frames), (self._index, True)]
        first, *starts = (index + (not runs_again) for index, runs_again in places)
        # The model's own instructions are too many to go through for each stage.
        needed = {x for x in self._values if self._model.last_reads.get(x, -1) >= first}
        for body, start in zip(self._bodies[1:], starts, strict=True):
            needed.update(name for x in body[start:] for name in x.reads)
        under_way = zip(self._bodies, places, strict=True)
        keys = tuple(f"{x.key}#" for body, (at, again) in under_way for x in body[at : at + again])
        return sorted(x for x in self._values if x in needed or x.startswith(keys))

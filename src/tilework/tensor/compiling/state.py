"""Captured tensors that change: finding them in a trace, and updating them where they lie.

A trace leaves captured tensors as they are, so what it computes from them alone is merely pending.
Afterwards, all that follows from a variable joins the graph, and the rest stays constant.
"""

import sys
from collections.abc import Collection, Iterable, Sequence
from contextvars import ContextVar
from typing import Self
from weakref import WeakValueDictionary, getweakrefcount

from tilework.errors import DeviceError
from tilework.runtime import Buffer, Device
from tilework.tensor.lazy import flushing, stream
from tilework.tensor.lazy.stream import Value, leaf
from tilework.tensor.lazy.values import by_id
from tilework.tensor.tensor import Tensor, copy_buffer

# A counter or a rate goes to whichever device needs it. Moving more than that is the user's choice.
_PORTABLE_BYTES = 16
# About as many traces take as long as one compilation.
_MOST_REPACKINGS = 16
# What `getrefcount` gives for an item of a list that one other object refers to.
_ONE_OWNER = next(map(sys.getrefcount, [object()])) + 1

_variables = WeakValueDictionary[int, Tensor]()
journal = ContextVar["Journal | None"]("journal", default=None)


def declare(tensors: Iterable[Tensor]) -> None:
    """These will keep changing, so a function that captures one is to take it as an input."""
    _variables.update((id(x), x) for x in tensors)


def is_declared(x: Tensor) -> bool:
    return id(x) in _variables


class History:
    """The values that one function's constants have had.

    To make a constant a variable takes a compilation, so that waits until it has proved worth one.
    """

    def __init__(self) -> None:
        self._values: dict[int, set[int]] = {}

    def is_variable(self, x: Tensor) -> bool:
        if len(self._values.get(id(x), ())) < _MOST_REPACKINGS:
            return id(x) not in self._values and is_declared(x)
        declare([x])
        return True

    def add(self, constants: Iterable[Tensor]) -> None:
        self._values = {id(x): {*self._values.get(id(x), ()), x.value.id} for x in constants}


class Journal:
    """What a trace does with tensors that have data. Its writes to them are undone at the end."""

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self.before = {x: x._value for x in tensors if x._value and x._value.device}
        # In the order of the writes, which unlike that of a search is the same in every process.
        self.written: dict[Tensor, Value] = {}
        self.read: set[Value] = set()
        self._stand_ins: dict[Tensor, Tensor] = {}

    def adopt(self, x: Tensor) -> Tensor:
        """What to use for a tensor that no search finds, and that other threads may be using."""
        if x not in self._stand_ins:
            self._stand_ins[x] = x.copy()
            self.before[x] = self._stand_ins[x].value
        return self._stand_ins[x]

    def __enter__(self) -> Self:
        self._tokens = journal.set(self), flushing.reads.set(self.read)
        return self

    def __exit__(self, *exception: object) -> None:
        journal.reset(self._tokens[0])
        flushing.reads.reset(self._tokens[1])
        del self._tokens
        used = {x: self._stand_ins.get(x, x) for x in self.before}
        changed = [x for x in used if used[x]._value not in (None, self.before[x])]
        for x in sorted(changed, key=lambda x: used[x].value.id):
            self.written[x] = used[x].value
            used[x].restore(self.before[x])


def tell_apart(tensors: Iterable[Tensor]) -> None:
    """Compute them, and give copies values of their own: one may be state and the other not."""
    held = [x for x in tensors if x._value and x._value.device]
    stream.flush(sorted({x.value for x in held}, key=by_id))
    seen = set()
    for x in held:
        if (value := x.value) in seen:
            x.restore(leaf(value.type, value.device, value.buffer))
            x.value.base = value.base or value
        seen.add(value)


def lift(outputs: Sequence[Value], variables: Collection[Value]) -> None:
    """Make whatever leads from `variables` to `outputs` a part of the trace."""
    captured = stream.gather(outputs, None).leaves
    for device in {x.device for x in captured} - {None}:
        for value in sorted(stream.gather(captured, device).computed, key=by_id):
            if value.step and any(x.device is None or x in variables for x in value.step.inputs):
                value.device = value.pending = None


def can_go(x: Tensor, device: Device) -> bool:
    return x.device is device or x.value.nbytes <= _PORTABLE_BYTES


def make_private(tensors: Sequence[Tensor], device: Device) -> None:
    """Give each a buffer on `device` that nothing else will read, so that it may be overwritten."""
    values = [x._value or x.value for x in tensors]
    if pending := [value for value in values if value.buffer is None]:
        stream.flush(pending)
        pending.clear()
    # A copy, a view, a pending step or a compiled function that needs a value refers to it.
    for x, value, references in zip(tensors, values, [*map(sys.getrefcount, values)], strict=True):
        is_alone = references == _ONE_OWNER and value.owns_buffer and not getweakrefcount(value)
        if not is_alone or value.device is not device:
            x.restore(leaf(value.type, device, _copy(x, device), owned=True))


def buffers_on(tensors: Sequence[Tensor], device: Device) -> list[Buffer]:
    return [
        value.buffer
        if (value := x._value) and value.buffer is not None and value.device is device
        else (stream.buffer_of(x.value) if x.device is device else _copy(x, device))
        for x in tensors
    ]


def _copy(x: Tensor, device: Device) -> Buffer:
    if not can_go(x, device):
        raise DeviceError(
            f"The function runs on {device}, but its state is on {x.device}. "
            "Move its arguments with `x.to_device(...)`, or a module with `to`."
        )
    return copy_buffer(stream.buffer_of(x.value), device)

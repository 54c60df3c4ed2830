"""Tensors' contents, and the steps that lead to those that are still pending.

A pending value refers to its operands, so what nobody can ask for any more is never computed.
"""

import sys
import weakref
from collections.abc import Iterable, Sequence
from operator import attrgetter
from typing import TYPE_CHECKING, Any, NamedTuple

import msgspec

from tilework.dtypes import storage_bytes
from tilework.errors import DeviceError, TileworkError
from tilework.ir import Graph, GraphBuilder, Scalar, TensorType
from tilework.runtime import Buffer, Device
from tilework.tensor.lazy.forms import Form

if TYPE_CHECKING:
    from tilework.tensor.lazy.tape import Tape


class Pending(list["weakref.ref[Value]"]):
    """The values that one thread has recorded, in order. Some may have died or been computed."""

    __slots__ = ("allocated", "kept")

    def __init__(self) -> None:
        # The bytes of the buffers that the thread's values have been given since it last looked.
        self.allocated = 0
        # Its length when it was last pruned.
        self.kept = 0

    def prune(self) -> "list[Value]":
        """Keep only the values that are alive and still pending, and give them."""
        values = [x for reference in self if (x := reference()) and x.pending is self]
        self[:], self.kept = map(weakref.ref, values), len(values)
        return values


class Step(msgspec.Struct, eq=False):
    """One use of an operation."""

    # Steps are numbered as they are recorded. Their results' ids count up from this.
    id: int
    form: Form
    inputs: "tuple[Value, ...]"
    scalars: tuple[Scalar, ...]
    # Its results, if there are several, so that computing one can keep the others.
    results: "Sequence[weakref.ref[Value]]" = ()


class Value(msgspec.Struct, eq=False, weakref=True):
    """A buffer, the step that will fill one, or a placeholder in a trace. Contents never change."""

    id: int
    type: TensorType
    # None for a placeholder and all that follows from one: those never get a buffer.
    device: Device | None
    buffer: Buffer | None = None
    step: Step | None = None
    # Its thread's, until it is computed.
    pending: Pending | None = None
    # Whether nothing but this value leads to its buffer.
    owns_buffer: bool = False
    # Whether a write moved a Tensor on from it. Only such a value is worth overwriting.
    is_replaced: bool = False
    # The value whose buffer its own is a part of.
    base: "Value | None" = None
    # Why it could not be computed, if that was found when nobody was asking for it.
    failure: TileworkError | None = None
    # Each Tensor that stands for it refers to this, so Python does the counting. A `__del__`
    # would be slower, and would swallow any Ctrl-C that fell inside it.
    token: object = msgspec.field(default_factory=object)
    # Set while a gradient is being taken of something that it follows from.
    tape: "Tape | None" = None

    @property
    def handles(self) -> int:
        """How many Tensors stand for it. While any does, the value may still be asked for."""
        return sys.getrefcount(self.token) - 2

    @property
    def nbytes(self) -> int:
        shape: Any = self.type.shape
        nbytes: int = storage_bytes(self.type.dtype, shape)
        return nbytes

    def fill(self, buffer: Buffer, base: "Value | None" = None) -> None:
        # Another thread may have computed it too.
        if self.buffer is None:
            self.base, self.owns_buffer, self.buffer = base, base is None, buffer
        if (pending := self.pending) is not None:
            pending.allocated += buffer.nbytes
        self.step = self.pending = None

    def fail(self, error: TileworkError) -> None:
        # A fresh one, since a traceback would keep the operands alive.
        self.failure = type(error)(*error.args)
        self.step = self.pending = None


def common_device(values: Iterable[Value]) -> Device | None:
    """None if any is a placeholder: a trace runs where its arguments turn out to be."""
    devices = {value.device for value in values}
    if None in devices:
        return None
    if len(devices) > 1:
        raise DeviceError(
            f"The tensors are on different devices: {', '.join(sorted(map(str, devices)))}. "
            "Move them to one with `x.to_device(...)`."
        )
    return devices.pop()


class Recording(NamedTuple):
    """The steps that lead to some values, in the order in which they were recorded."""

    steps: list[Step]
    computed: list[Value]
    leaves: list[Value]

    def wiring(self, outputs: Sequence[Value]) -> tuple[int, ...]:
        """Where each input and output comes from. With the forms, this determines the graph."""
        places: dict[int, int] = {}
        for step in self.steps:
            places[step.id] = len(places)
            if step.results:
                for id in range(step.id + 1, step.id + len(step.results)):
                    places[id] = len(places)
        for place, x in enumerate(self.leaves):
            places[x.id] = ~place
        wiring = [places[x.id] for step in self.steps for x in step.inputs]
        for x in outputs:
            wiring.append(places[x.id])
        return tuple(wiring)

    def to_graph(
        self,
        inputs: Sequence[Value],
        outputs: Sequence[Value],
        donations: Iterable[tuple[int, int]] = (),
    ) -> Graph:
        builder = GraphBuilder()
        nodes = {x.id: builder.input(*x.type) for x in inputs}
        for step in self.steps:
            operands, scalars = [nodes[x.id] for x in step.inputs], iter(step.scalars)
            for id, node in enumerate(step.form.build(builder, operands, scalars), step.id):
                nodes.setdefault(id, node)
        return builder.build([nodes[x.id] for x in outputs], donations)


def gather(outputs: Iterable[Value], device: Device | None) -> Recording:
    """Follow `outputs` back through the steps that are pending on `device`."""
    steps: dict[Step, None] = {}
    computed, leaves = [], []
    seen = set()
    queue = list(outputs)
    for value in queue:
        if value in seen:
            continue
        seen.add(value)
        # Read once: another thread may be computing the same value.
        step = value.step
        if step is None or value.device is not device:
            leaves.append(value)
            continue
        computed.append(value)
        steps[step] = None
        queue += step.inputs
        for reference in step.results:
            if (sibling := reference()) and sibling.step is step and sibling not in seen:
                seen.add(sibling)
                computed.append(sibling)
    return Recording(sorted(steps, key=by_id), computed, leaves)


by_id = attrgetter("id")

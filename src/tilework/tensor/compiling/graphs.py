"""Calling a Graph on tensors."""

from collections.abc import Sequence

import msgspec
import numpy as np

from tilework.errors import CompileError, TileworkError
from tilework.ir import Custom, Graph, OperationIr, Scalar, replay
from tilework.runtime import Device, get_device
from tilework.tensor.compiling.compiled import Compiled, Options, buffers_of
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor, expect_tensor


def call_graph(graph: Graph, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
    """Inside a trace or a gradient its operations are recorded. Else it runs, as one Program."""
    types = tuple([expect_tensor(x).type for x in arguments])
    if stream.is_building():
        return _record(graph, arguments)
    device, inputs = buffers_of(arguments)
    compiled = _Resident.of(graph, device).compiled()
    compiled.fit(types)
    return tuple(compiled.run(arguments, inputs))


def _record(graph: Graph, arguments: Sequence[Tensor]) -> tuple[Tensor, ...]:
    def copy(op: OperationIr, operands: Sequence[Tensor | Scalar]) -> tuple[Tensor, ...]:
        values = [x if isinstance(x, Scalar) else x.value for x in operands]
        return tuple(map(Tensor, stream.record_copy(op, values, device)))

    home = stream.common_device([x.value for x in arguments]) if arguments else None
    device = None if stream.tracing.get() else home
    constants = _Resident.of(graph, home).constants if graph.constants else []
    return tuple(x.copy() for x in replay(graph, [*arguments, *map(Tensor, constants)], copy))


class _Resident:
    """What a graph keeps on one device, for as long as the graph lives."""

    def __init__(self, graph: Graph, device: Device) -> None:
        from tilework.ops.registry import registry_fingerprint

        # A caller's tensors are never ended, and a reference to `graph` would be a cycle.
        self._graph = msgspec.structs.replace(graph, constants=(), donations=())
        self._device, self._fingerprint = device, registry_fingerprint
        self._compiled: tuple[str, Compiled] | None = None
        inputs = graph.inputs[len(graph.inputs) - len(graph.constants) :]
        self.constants: list[Value] = [
            Tensor.from_storage(np.frombuffer(data, np.uint8), x.shape, x.dtype, device).value
            for x, data in zip(inputs, graph.constants, strict=True)
        ]

    @staticmethod
    def of(graph: Graph, device: Device | None) -> "_Resident":
        device = device or get_device()
        resident: _Resident | None = graph.residents.get(device)
        if resident is None:
            resident = graph.residents[device] = _Resident(graph, device)
        return resident

    def compiled(self) -> Compiled:
        fingerprint = self._fingerprint()
        if self._compiled is None or self._compiled[0] != fingerprint:
            self._compiled = fingerprint, self._compile()
        return self._compiled[1]

    def _compile(self) -> Compiled:
        try:
            return Compiled(self._graph, self.constants, self._device, Options())
        except Exception as error:
            # A custom operation has no rule, so only its implementation can refuse its operands.
            names = {op.name for op in self._graph.operations if isinstance(op, Custom)}
            if isinstance(error, TileworkError) or not names:
                raise
            raise CompileError(
                f"The graph's custom operations ({', '.join(sorted(names))}) do not fit those that "
                f"are registered: {error!r}. Trace and save it again."
            ) from error

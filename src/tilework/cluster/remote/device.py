"""The devices of a cluster's machines, as `ray:0`, `ray:1` and so on."""

import itertools
import threading
import time
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import lru_cache, partial
from typing import TYPE_CHECKING, Any

import msgspec
import ray
from ray.exceptions import RayError
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from tilework.cluster.remote.host import Description, DeviceHost, Span, list_devices
from tilework.cluster.remote.link import Handle, Link
from tilework.cluster.remote.memory import RemoteBuffer, RemoteMemory
from tilework.errors import ClusterError
from tilework.ir import Scalar
from tilework.runtime import (
    Binary,
    Buffer,
    ConstructionKey,
    Device,
    DeviceId,
    DeviceRegistry,
    DeviceType,
    GraphDevice,
    Program,
)
from tilework.runtime.binding import KernelRun, observers
from tilework.tile import TileTarget, TileTargetRegistry

if TYPE_CHECKING:
    from tilework.lower import Function

RAY = DeviceType("ray")
# The actor keeps this many Programs besides those that are loaded.
_MOST_PROGRAMS = 4096


def discover(registry: DeviceRegistry) -> None:
    """Every machine's first device comes first, so that `ray:i` is the CPU of machine i."""
    nodes = [node for node in ray.nodes() if node["Alive"]]  # type: ignore[no-untyped-call]
    nodes.sort(key=lambda node: (node["NodeManagerAddress"], node["NodeID"]))
    survey = ray.remote(list_devices)
    try:
        names = ray.get([survey.options(**_on(node)).remote() for node in nodes])
    except RayError as error:
        raise ClusterError(
            "A machine of the cluster did not list its devices. See that each is up, and has the "
            f"same Python and Tilework. Ray says: {error}"
        ) from error
    ranks = (zip(nodes, rank, strict=True) for rank in itertools.zip_longest(*names))
    places = [(node, name) for rank in ranks for node, name in rank if name is not None]
    for index, (node, name) in enumerate(places):
        id = DeviceId(RAY, index)
        registry.register_device(id, partial(RemoteDevice, id=id, node=node, name=name))


def _on(node: Mapping[str, Any]) -> dict[str, Any]:
    """A device is idle for most of its life, so it reserves no core."""
    strategy = NodeAffinitySchedulingStrategy(node["NodeID"], soft=False)
    return {"num_cpus": 0, "scheduling_strategy": strategy}


class RemoteDevice(GraphDevice):
    def __init__(
        self, key: ConstructionKey, id: DeviceId, node: Mapping[str, Any], name: str
    ) -> None:
        super().__init__(key, id)
        self.actor = ray.remote(DeviceHost).options(**_on(node)).remote(name)
        self._link = Link(str(id), self.actor)
        self.traffic = self._link.traffic
        self._description: Description = self._link.ask("describe")
        own = self._description.properties
        self.properties = replace(own, name=f"{own.name} ({name} of {node['NodeManagerAddress']})")
        self.device_memory = RemoteMemory(self._link, self._description.capacity)
        self._send_graph = lru_cache(_MOST_PROGRAMS)(self._compile)
        self._send_program = lru_cache(_MOST_PROGRAMS)(self._keep)

    @property
    def target(self) -> TileTarget:
        return self._description.target

    @property
    def targets(self) -> TileTargetRegistry:
        return self._description.targets

    @property
    def identity(self) -> str:
        return f"{RAY} {self._description.identity}"

    def compile(self, source: bytes) -> Program:
        return self._send_graph(source)[1]

    def emit(self, function: "Function") -> Binary:
        binary: Binary = self._link.ask("emit", function)
        return binary

    def listings(self, function: "Function") -> dict[str, str]:
        listings: dict[str, str] = self._link.ask("listings", function)
        return listings

    def load(self, program: Program, threads: int | None = None) -> "RemoteExecutable":
        source = program.source
        kept = self._send_graph(source)[0] if source else self._send_program(program.to_bytes())
        handle = self._link.handle()
        self._link.ask("load", handle.number, kept.number, threads)
        return RemoteExecutable(program, self, self._link, handle)

    def _compile(self, source: bytes) -> tuple[Handle, Program]:
        handle = self._link.handle()
        program = Program.from_bytes(self._link.ask("compile", handle.number, source))
        self.traffic.graphs += 1
        return handle, msgspec.structs.replace(program, source=source)

    def _keep(self, program: bytes) -> Handle:
        handle = self._link.handle()
        self._link.tell("keep", handle.number, program)
        return handle


class RemoteExecutable:
    """A run is one round trip, which carries the commands that lead up to it."""

    def __init__(self, program: Program, device: Device, link: Link, handle: Handle) -> None:
        self.program, self._device, self._link, self._handle = program, device, link, handle

    def bind(self, position: int, buffer: Buffer | None) -> None:
        self._link.tell("bind", self._handle.number, position, buffer and _span(buffer))

    def bind_scalars(self, scalars: Sequence[Scalar]) -> None:
        self._link.tell("bind_scalars", self._handle.number, tuple(scalars))

    def run(self, sizes: Mapping[str, int]) -> None:
        self._launch("run", dict(sizes))

    def call(
        self, buffers: Sequence[Buffer], scalars: Sequence[Scalar], sizes: Mapping[str, int]
    ) -> None:
        self._launch("call", [*map(_span, buffers)], tuple(scalars), dict(sizes))

    def _launch(self, method: str, *arguments: object) -> None:
        question = method, self._handle.number, *arguments
        if not observers:
            self._link.ask(*question)
            return
        now, thread = time.perf_counter(), threading.get_ident()
        for cost, sizes, start, end in self._link.ask("observe", *question):
            for observe in tuple(observers):
                observe(KernelRun(self._device, cost, sizes, thread, now + start, now + end))


def _span(buffer: Buffer) -> Span:
    assert isinstance(buffer, RemoteBuffer)
    return buffer.span

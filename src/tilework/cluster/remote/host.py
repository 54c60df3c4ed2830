"""The actor's side: a real device, and the things on it that a client knows by number."""

import pickle
import time
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from msgspec.structs import replace
from ray import cloudpickle

from tilework.errors import TileworkError
from tilework.ir import Scalar
from tilework.runtime import (
    Binary,
    Buffer,
    DeviceProperties,
    DeviceRegistry,
    MemoryUsage,
    Program,
    get_device,
    source_fingerprint,
)
from tilework.runtime.binding import KernelRun, observers
from tilework.runtime.host import Bytes
from tilework.tile import TileTarget, TileTargetRegistry

if TYPE_CHECKING:
    from tilework.lower import Function

# A buffer's number, and the offset and the length of a part of it.
Span: TypeAlias = tuple[int, int, int]
# A method's name, the number of the thing that it makes or changes, and its other arguments.
Command: TypeAlias = tuple[Any, ...]


class Description(NamedTuple):
    identity: str
    properties: DeviceProperties
    capacity: int
    target: TileTarget
    targets: TileTargetRegistry


def list_devices() -> list[str]:
    return list(map(str, DeviceRegistry.instance().list_device_ids()))


class DeviceHost:
    def __init__(self, name: str) -> None:
        self._name = name
        # Buffers, Programs and executables. In place of one that was spoilt, the error.
        self._things: dict[int, Any] = {}

    def execute(self, message: bytes) -> bytes:
        """Carry out the commands in order, and then answer the question, if there is one.

        Nobody waits for a command, so its error is kept for whatever uses its thing next.
        """
        commands, question = pickle.loads(message)
        for method, number, *arguments in commands:
            try:
                getattr(self, method)(number, *arguments)
            except TileworkError as error:
                self._things[number] = error.with_traceback(None)
        try:
            reply = question and getattr(self, question[0])(*question[1:])
        except TileworkError as error:
            reply = error
        return bytes(cloudpickle.dumps(reply))  # type: ignore[no-untyped-call]

    def describe(self) -> Description:
        device = get_device(self._name)
        identity = f"{device.identity} {source_fingerprint()}"
        capacity = device.device_memory.capacity
        return Description(identity, device.properties, capacity, device.target, device.targets)

    def drop(self, number: int) -> None:
        self._things.pop(number, None)

    def allocate(self, number: int, nbytes: int) -> None:
        self._things[number] = get_device(self._name).device_memory.allocate(nbytes)

    def write(self, number: int, offset: int, data: Bytes) -> None:
        self._thing(number).write(data, offset)

    def copy(self, number: int, offset: int, source: Span) -> None:
        self._buffer((number, offset, source[2])).copy_from(self._buffer(source))

    def read(self, span: Span) -> Bytes:
        return self._buffer(span).read()

    def usage(self) -> MemoryUsage:
        return get_device(self._name).device_memory.usage

    def trim(self) -> None:
        get_device(self._name).device_memory.trim()

    def compile(self, number: int, source: bytes) -> bytes:
        """Gives the Program without its code."""
        from tilework.compiler import compile_source

        program = self._things[number] = compile_source(source, get_device(self._name))
        kernels = tuple(replace(kernel, code=b"") for kernel in program.kernels)
        return replace(program, kernels=kernels).to_bytes()

    def keep(self, number: int, program: bytes) -> None:
        self._things[number] = Program.from_bytes(program)

    def emit(self, function: "Function") -> Binary:
        return get_device(self._name).emit(function)

    def listings(self, function: "Function") -> dict[str, str]:
        return get_device(self._name).listings(function)

    def load(self, number: int, program: int, threads: int | None) -> None:
        self._things[number] = get_device(self._name).load(self._thing(program), threads)

    def bind(self, number: int, position: int, span: Span | None) -> None:
        self._thing(number).bind(position, span and self._buffer(span))

    def bind_scalars(self, number: int, scalars: Sequence[Scalar]) -> None:
        self._thing(number).bind_scalars(scalars)

    def run(self, number: int, sizes: Mapping[str, int]) -> None:
        self._thing(number).run(sizes)

    def call(
        self,
        number: int,
        spans: Sequence[Span],
        scalars: Sequence[Scalar],
        sizes: Mapping[str, int],
    ) -> None:
        self._thing(number).call([*map(self._buffer, spans)], scalars, sizes)

    def observe(self, method: str, *arguments: object) -> list[tuple[Any, ...]]:
        """Run or call. Gives each kernel's cost and sizes, and when it started and ended."""
        runs, start = list[KernelRun](), time.perf_counter()
        observers.append(runs.append)
        try:
            getattr(self, method)(*arguments)
        finally:
            observers.remove(runs.append)
        return [(run.cost, run.sizes, run.start - start, run.end - start) for run in runs]

    def _thing(self, number: int) -> Any:
        if isinstance(thing := self._things[number], TileworkError):
            raise type(thing)(*thing.args)
        return thing

    def _buffer(self, span: Span) -> Buffer:
        number, offset, nbytes = span
        whole: Buffer = self._thing(number)
        return whole if nbytes == whole.nbytes else whole.view(offset, nbytes)

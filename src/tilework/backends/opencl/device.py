"""An OpenCL device."""

import weakref
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import pyopencl as cl

from tilework.backends.gpu import Dispatch, GpuDevice
from tilework.backends.opencl import pocl
from tilework.backends.opencl.dialect import OPENCL
from tilework.backends.opencl.memory import OpenClMemory, PinnedMemory, driver_errors
from tilework.dtypes import DType
from tilework.errors import DeviceError, UnsupportedError
from tilework.lower import Function
from tilework.lower.c_family import ENTRY, CWriter
from tilework.lower.maths import WITHOUT_FP64
from tilework.runtime import (
    Binary,
    ConstructionKey,
    DeviceId,
    DeviceProperties,
    DeviceRegistry,
    DeviceType,
    ExecutionContext,
    ForkSafeLock,
)
from tilework.tile import GpuTarget

# Some drivers' compilers, such as Oclgrind's, crash if two threads are in them.
_compiler_lock = ForkSafeLock()


def discover(registry: DeviceRegistry) -> None:
    pocl.forbid_vectorizing()
    devices: list[cl.Device] = []
    # The loader reports having no driver as an error, and a driver having no device likewise.
    with suppress(cl.Error):
        for platform in cl.get_platforms():
            with suppress(cl.Error):
                devices += (x for x in platform.get_devices() if x.available)
    if not devices:
        raise DeviceError(
            "No OpenCL driver offers a device. Install your GPU's, or PoCL to run on the CPU "
            "(Debian's package is pocl-opencl-icd)."
        )
    for index, device in enumerate(sorted(devices, key=lambda x: not x.type & cl.device_type.GPU)):
        id = DeviceId(DeviceType.OPENCL, index)
        registry.register_device(id, partial(OpenClDevice, id=id, device=device))


def features_of(device: cl.Device) -> tuple[str, ...]:
    extensions, single, flags = (
        device.extensions.split(),
        device.single_fp_config,
        cl.device_fp_config,
    )
    has = {
        "fp64": "cl_khr_fp64" in extensions,
        "int64": device.profile == "FULL_PROFILE" or "cles_khr_int64" in extensions,
        "fma": single & flags.FMA,
        "subnormals": single & flags.DENORM,
        "exact_division": single & flags.CORRECTLY_ROUNDED_DIVIDE_SQRT,
    }
    return tuple(name for name, is_present in has.items() if is_present)


def target_of(device: cl.Device, value: str) -> GpuTarget:
    threads = min(GpuTarget.threads, device.max_work_group_size, device.max_work_item_sizes[0])
    return GpuTarget(
        value,
        # A device may report far more than lets several groups share a compute unit.
        scratchpad_bytes=min(device.local_mem_size, 32 << 10),
        compute_units=device.max_compute_units,
        # Reductions halve the group until one thread is left.
        threads=1 << threads.bit_length() - 1,
        natives={} if "fp64" in features_of(device) else WITHOUT_FP64,
    )


class Queue(ExecutionContext):
    def __init__(self, device: GpuDevice[Any], queue: cl.CommandQueue) -> None:
        super().__init__(device)
        self._gpu, self._queue = device, queue

    def synchronize(self) -> None:
        self._gpu.check_process()
        with driver_errors("finish its kernels"):
            self._queue.finish()


class OpenClDevice(GpuDevice[cl.Kernel]):
    dialect = OPENCL

    def __init__(
        self,
        key: ConstructionKey,
        id: DeviceId,
        device: cl.Device,
        target: GpuTarget | None = None,
    ) -> None:
        self._device, self._features = device, features_of(device)
        if "int64" not in self._features:
            raise UnsupportedError(
                f"{device.name} cannot compute in INT64, in which every kernel finds its "
                "elements. Use another device."
            )
        value = f"OpenCL_{id.index}" if id.index else "OpenCL"
        super().__init__(key, id, target or target_of(device, value))
        self._options = ["-w"]
        if "exact_division" in self._features:
            self._options.append("-cl-fp32-correctly-rounded-divide-sqrt")
        with driver_errors("open the device"):
            self._context = cl.Context([device])
            self._queue = cl.CommandQueue(self._context)
        self.context = Queue(self, self._queue)
        self.pinned_memory = pinned = PinnedMemory(self._queue)
        self.device_memory = self._memory = OpenClMemory(self._queue, pinned)
        self._program = lru_cache(maxsize=256)(self._load_program)

    @cached_property
    def properties(self) -> DeviceProperties:
        name, units = self._device.name.strip(), self._device.max_compute_units
        return DeviceProperties(name, self._memory.capacity, units, self._features)

    @cached_property
    def identity(self) -> str:
        device = self._device
        driver = f"{device.platform.version} {device.version} {device.driver_version}"
        return f"OpenCL {device.name} {driver} {self._features} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        self.check_process()
        writer = self._write(function)
        self.require(writer.dtypes, [] if "fp64" in self._features else [DType.FP64], function)
        with _compiler_lock, driver_errors(f"compile `{function.name}`"):
            # The Program's entry in the disk cache holds the binary, so pyopencl need not.
            program = cl.Program(self._context, writer.text)
            program.build(self._options, cache_dir=False)  # type: ignore[arg-type]
            return self.binary(function, bytes(program.binaries[0]), writer.scratchpad_bytes)

    def listings(self, function: Function) -> dict[str, str]:
        return {"source": self._write(function).text}

    def _write(self, function: Function) -> CWriter:
        if self._device.platform.name == pocl.PLATFORM:
            return CWriter(pocl.with_closing_barriers(function), pocl.with_fresh_ids(self.dialect))
        return CWriter(function, self.dialect)

    def load_kernel(self, binary: Binary) -> cl.Kernel:
        # A kernel holds its arguments, so threads cannot share one. Each executable has its own.
        with driver_errors(f"load `{binary.name}`"):
            return cl.Kernel(self._program(binary.code), ENTRY)

    def _load_program(self, code: bytes) -> cl.Program:
        program = cl.Program(self._context, [self._device], [code])
        program.build(self._options)
        return program

    def record(self, dispatches: Sequence[Dispatch[cl.Kernel]]) -> Callable[[], None]:
        calls = [(x.handle, x.groups, x.binary.threads, list(_arguments(x))) for x in dispatches]

        def queue() -> None:
            with driver_errors("launch a kernel"):
                for kernel, groups, threads, arguments in calls:
                    for index, x in enumerate(arguments):
                        kernel.set_arg(index, x if isinstance(x, np.integer) else x.buffer)
                    cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * threads,), (threads,))

        return queue


def _arguments(dispatch: Dispatch[cl.Kernel]) -> Iterator[Any]:
    """Blocks are held weakly: a record is kept while idle, and must not keep memory with it."""
    for argument in dispatch.arguments:
        if isinstance(argument, int):
            yield np.uint64(argument)
        else:
            yield from (weakref.proxy(argument.block), np.int64(argument.offset))

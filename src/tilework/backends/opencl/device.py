"""An OpenCL device."""

from collections.abc import Callable, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyopencl as cl

from tilework.backends.gpu import DeviceMemory, Dispatch, GpuDevice
from tilework.backends.opencl.dialect import OPENCL
from tilework.dtypes import DType
from tilework.lower import Function
from tilework.lower.c_family import ENTRY, CWriter
from tilework.runtime import (
    Binary,
    ConstructionKey,
    DeviceId,
    DeviceProperties,
    DeviceRegistry,
    DeviceType,
)
from tilework.runtime.host import Bytes
from tilework.tile import GpuTarget


def discover() -> None:
    for index, device in enumerate(d for p in cl.get_platforms() for d in p.get_devices()):
        id = DeviceId(DeviceType.OPENCL, index)
        DeviceRegistry.instance().register_device(id, partial(OpenClDevice, id=id, device=device))


class Block:
    def __init__(self, buffer: Any) -> None:
        self.buffer = buffer


class OpenClMemory(DeviceMemory[Block]):
    def __init__(self, queue: Any) -> None:
        super().__init__(queue.device.global_mem_size)
        self._queue = queue

    def reserve(self, nbytes: int) -> Block:
        return Block(cl.Buffer(self._queue.context, cl.mem_flags.READ_WRITE, nbytes))

    def upload(self, block: Block, offset: int, data: Bytes) -> None:
        cl.enqueue_copy(self._queue, block.buffer, data, dst_offset=offset)

    def download(self, block: Block, offset: int, data: Bytes) -> None:
        cl.enqueue_copy(self._queue, data, block.buffer, src_offset=offset)

    def copy(self, target: Block, to: int, source: Block, offset: int, nbytes: int) -> None:
        cl.enqueue_copy(
            self._queue,
            target.buffer,
            source.buffer,
            byte_count=nbytes,
            src_offset=offset,
            dst_offset=to,
        )


class OpenClDevice(GpuDevice[Any]):
    def __init__(self, key: ConstructionKey, id: DeviceId, device: Any) -> None:
        super().__init__(
            key,
            id,
            GpuTarget(
                f"OpenCL_{id.index}", min(device.local_mem_size, 32 << 10), device.max_compute_units
            ),
        )
        self._device = device
        self._queue = cl.CommandQueue(cl.Context([device]))
        self.device_memory = OpenClMemory(self._queue)

    @cached_property
    def properties(self) -> DeviceProperties:
        return DeviceProperties(
            self._device.name, self._device.global_mem_size, self._device.max_compute_units
        )

    @property
    def identity(self) -> str:
        return f"OpenCL {self._device.name} {self._device.driver_version} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        writer = CWriter(function, OPENCL)
        self.require(writer.dtypes, [] if self._device.double_fp_config else [DType.FP64], function)
        return self.binary(function, writer.text.encode(), writer.scratchpad_bytes)

    def listings(self, function: Function) -> dict[str, str]:
        return {"source": CWriter(function, OPENCL).text}

    def load_kernel(self, binary: Binary) -> Any:
        program = cl.Program(self._queue.context, binary.code.decode())
        return cl.Kernel(program.build(["-w", "-cl-fp32-correctly-rounded-divide-sqrt"]), ENTRY)

    def record(self, dispatches: Sequence[Dispatch[Any]]) -> Callable[[], None]:
        calls = [
            (
                each.handle,
                each.groups,
                each.binary.threads,
                [
                    part
                    for x in each.arguments
                    for part in (
                        [np.uint64(x)]
                        if isinstance(x, int)
                        else [x.block.buffer, np.int64(x.offset)]
                    )
                ],
            )
            for each in dispatches
        ]

        def queue() -> None:
            for kernel, groups, threads, arguments in calls:
                kernel.set_args(*arguments)
                cl.enqueue_nd_range_kernel(self._queue, kernel, (groups * threads,), (threads,))

        return queue

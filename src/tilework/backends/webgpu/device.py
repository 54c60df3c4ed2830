"""A WebGPU adapter as a device."""

import os
from collections import Counter
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache, partial
from typing import Any

import numpy as np
import wgpu

from tilework.backends.gpu import Dispatch, GpuDevice
from tilework.backends.webgpu.memory import WebGpuMemory
from tilework.backends.webgpu.natives import ON_BITS
from tilework.backends.webgpu.shader import ENTRY, Shader
from tilework.backends.webgpu.writer import WgslWriter
from tilework.dtypes import DType
from tilework.errors import CompileError, DeviceError, UnsupportedError
from tilework.lower import Function
from tilework.lower.maths import WITHOUT_FP64
from tilework.runtime import (
    Binary,
    ConstructionKey,
    DeviceId,
    DeviceProperties,
    DeviceRegistry,
    DeviceType,
)
from tilework.tile import GpuTarget

_FEATURES = {"shader-int64": (DType.INT64, DType.UINT64), "shader-f64": (DType.FP64,)}
# WebGPU does not tell. This is a middling GPU's number.
_COMPUTE_UNITS = 32
# Every adapter takes offsets into a uniform buffer that are multiples of 256 bytes.
_ALIGNED_WORDS = 32
# No compiler can count these steps without taking them.
_LONG_LOOP = """
@group(0) @binding(0) var<storage, read_write> steps: u32;
@compute @workgroup_size(1) fn main() {
  for (var n = 0u; n < 100000u; n += 1u + (steps >> 31u)) { steps += 1u; }
}"""


def discover(registry: DeviceRegistry) -> None:
    if not os.environ.keys() & {"XDG_RUNTIME_DIR", "MESA_VK_DEVICE_SELECT", "DRI_PRIME"}:
        # With no desktop and no preference, all that Mesa's selection layer does is print errors.
        os.environ.setdefault("NODEVICE_SELECT", "1")
    # OpenGL lists the same hardware again, and never has 64-bit integers.
    adapters = [x for x in wgpu.gpu.enumerate_adapters_sync() if x.info["backend_type"] != "OpenGL"]
    if not adapters:
        raise DeviceError(
            "wgpu finds no Metal, Vulkan or Direct3D 12 adapter. Install your GPU's Vulkan driver "
            "and the Vulkan loader (`libvulkan1` on Debian)."
        )
    counts = Counter[DeviceType]()
    ranks = {"DiscreteGPU": 0, "IntegratedGPU": 1, "CPU": 3}
    for adapter in sorted(adapters, key=lambda x: ranks.get(x.info["adapter_type"], 2)):
        type = DeviceType.METAL if adapter.info["backend_type"] == "Metal" else DeviceType.WEBGPU
        id = DeviceId(type, counts[type])
        registry.register_device(id, partial(WebGpuDevice, id=id, adapter=adapter))
        counts[type] += 1


class WebGpuDevice(GpuDevice[Shader]):
    device_memory: WebGpuMemory

    def __init__(self, key: ConstructionKey, id: DeviceId, adapter: Any) -> None:
        features = [name for name in _FEATURES if name in adapter.features]
        self._lacking = [x for name in _FEATURES if name not in features for x in _FEATURES[name]]
        self._info, self._features = adapter.info, tuple(features)
        self._device = adapter.request_device_sync(required_features=features)
        if adapter.info["adapter_type"] == "CPU":
            _check_long_loops(self._device)
        # No subgroups: wgpu can neither fix their size nor say which threads form one.
        target = GpuTarget(
            f"WebGPU_{id}",
            self._device.limits["max-compute-workgroup-storage-size"],
            _COMPUTE_UNITS,
            scratchpad_element_bytes=4,
            natives={**ON_BITS, **(WITHOUT_FP64 if DType.FP64 in self._lacking else {})},
        )
        super().__init__(key, id, target)
        self.device_memory = WebGpuMemory(self._device)
        self._uniform_layout = self._layout([{"type": "uniform", "has_dynamic_offset": True}])
        self._storage_layout = lru_cache(None)(lambda n: self._layout([{"type": "storage"}] * n))
        self._pipeline = lru_cache(1 << 10)(self._create_pipeline)
        self._bind_group = lru_cache(1 << 13)(self._create_bind_group)

    @cached_property
    def properties(self) -> DeviceProperties:
        features = self._info["backend_type"], *self._features
        return DeviceProperties(
            self._info["device"],
            self.device_memory.capacity,
            _COMPUTE_UNITS,
            features,
            missing_dtypes=tuple(self._lacking),
        )

    @property
    def identity(self) -> str:
        return f"WebGPU {self._features} {self.target_identity}"

    def emit(self, function: Function) -> Binary:
        writer = WgslWriter(function)
        self.require(writer.dtypes, self._lacking, function)
        return self.binary(function, writer.shader.to_bytes(), writer.scratchpad_bytes)

    def listings(self, function: Function) -> dict[str, str]:
        shader = WgslWriter(function).shader
        return {"source": shader.text([1] * len(shader.bindings), self.device_memory.chunk_bytes)}

    def load_kernel(self, binary: Binary) -> Shader:
        return Shader.from_bytes(binary.code)

    def record(self, dispatches: Sequence[Dispatch[Shader]]) -> Callable[[], None]:
        if not dispatches:
            return lambda: None
        # Sizes change more often than buffers do, so they have a bind group of their own.
        width = 1 + max(len(each.arguments) for each in dispatches)
        table = np.zeros((len(dispatches), width + -width % _ALIGNED_WORDS), np.uint64)
        steps = [self._prepare(each, row[1:]) for each, row in zip(dispatches, table, strict=True)]
        buffer = self._device.create_buffer_with_data(data=table, usage=wgpu.BufferUsage.UNIFORM)
        row_bytes = table[0].nbytes
        uniforms = self._device.create_bind_group(
            layout=self._uniform_layout,
            entries=[{"binding": 0, "resource": {"buffer": buffer, "size": row_bytes}}],
        )

        def submit() -> None:
            # A command buffer runs only once.
            encoder = self._device.create_command_encoder()
            commands = encoder.begin_compute_pass()
            for row, (pipeline, storage, groups) in enumerate(steps):
                commands.set_pipeline(pipeline)
                commands.set_bind_group(0, storage)
                commands.set_bind_group(1, uniforms, [row * row_bytes])
                commands.dispatch_workgroups(groups)
            commands.end()
            self.device_memory.submit(encoder)

        return submit

    def _prepare(self, dispatch: Dispatch[Shader], words: Any) -> tuple[Any, Any, int]:
        """Fills in a word for each argument. Gives the pipeline, its buffers, and the groups."""
        chunks: dict[int, list[Any]] = {}
        for number, argument in enumerate(dispatch.arguments):
            if isinstance(argument, int):
                words[number] = argument
            else:
                chunks[number], words[number] = self.device_memory.locate(argument)
        bound = [chunks[binding.argument] for binding in dispatch.handle.bindings]
        pipeline = self._pipeline(dispatch.binary.name, dispatch.handle, tuple(map(len, bound)))
        return pipeline, self._bind_group(*(x for each in bound for x in each)), dispatch.groups

    def _create_pipeline(self, name: str, shader: Shader, chunk_counts: tuple[int, ...]) -> Any:
        device, count, chunk_bytes = self._device, sum(chunk_counts), self.device_memory.chunk_bytes
        if count > (most := device.limits["max-storage-buffers-per-shader-stage"]):
            raise UnsupportedError(
                f"`{name}` needs {count} bindings of up to {chunk_bytes / 1e6:,.0f} MB, and {self} "
                f"gives a kernel {most}. Use fewer or smaller tensors in it, or another device."
            )
        layouts = [self._storage_layout(count), self._uniform_layout]
        try:
            module = device.create_shader_module(code=shader.text(chunk_counts, chunk_bytes))
            return device.create_compute_pipeline(
                layout=device.create_pipeline_layout(bind_group_layouts=layouts),
                compute={"module": module, "entry_point": ENTRY},
            )
        except wgpu.GPUError as error:
            raise CompileError(f"The driver of {self} refuses `{name}`: {error}") from error

    def _create_bind_group(self, *chunks: Any) -> Any:
        entries = [{"binding": n, "resource": {"buffer": x}} for n, x in enumerate(chunks)]
        layout = self._storage_layout(len(chunks))
        return self._device.create_bind_group(layout=layout, entries=entries)

    def _layout(self, buffers: list[dict[str, Any]]) -> Any:
        # Even inputs are writable, since one dispatch cannot bind a buffer in both ways.
        entries = [
            {"binding": number, "visibility": wgpu.ShaderStage.COMPUTE, "buffer": buffer}
            for number, buffer in enumerate(buffers)
        ]
        return self._device.create_bind_group_layout(entries=entries)


def _check_long_loops(device: Any) -> None:
    """Older versions of lavapipe leave a loop after 65,535 steps, and report nothing."""
    steps = device.create_buffer(size=4, usage=wgpu.BufferUsage.STORAGE | wgpu.BufferUsage.COPY_SRC)
    module = device.create_shader_module(code=_LONG_LOOP)
    pipeline = device.create_compute_pipeline(layout="auto", compute={"module": module})
    layout, entry = pipeline.get_bind_group_layout(0), {"binding": 0, "resource": {"buffer": steps}}
    encoder = device.create_command_encoder()
    commands = encoder.begin_compute_pass()
    commands.set_pipeline(pipeline)
    commands.set_bind_group(0, device.create_bind_group(layout=layout, entries=[entry]))
    commands.dispatch_workgroups(1)
    commands.end()
    device.queue.submit([encoder.finish()])
    if device.queue.read_buffer(steps).cast("I")[0] != 100_000:
        raise DeviceError(
            "This software driver cuts long loops short, which would give wrong results. "
            "Install a newer Mesa, and name its lavapipe in `VK_ICD_FILENAMES`."
        )

"""What the GPU back ends share: pooled device memory, and running a Program on a queue."""

from tilework.backends.gpu.device import Dispatch, GpuDevice
from tilework.backends.gpu.memory import DeviceBuffer, DeviceMemory

__all__ = ["DeviceBuffer", "DeviceMemory", "Dispatch", "GpuDevice"]

"""The WebGPU back end, through wgpu: Metal on Apple's hardware, Vulkan or Direct3D elsewhere."""

from tilework.errors import DeviceError, MissingPackageError
from tilework.runtime import DeviceRegistry, DeviceType


def register() -> None:
    types = DeviceType.METAL, DeviceType.WEBGPU
    DeviceRegistry.instance().register_backend("webgpu", types, _discover)


def _discover() -> None:
    try:
        from tilework.backends.webgpu.device import discover
    except ImportError as error:
        raise DeviceError(f"{error}. {MissingPackageError.remedy('webgpu')}") from error
    discover(DeviceRegistry.instance())

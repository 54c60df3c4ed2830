"""The OpenCL back end, through pyopencl."""

from tilework.errors import DeviceError, MissingPackageError
from tilework.runtime import DeviceRegistry, DeviceType


def register() -> None:
    DeviceRegistry.instance().register_backend("opencl", [DeviceType.OPENCL], _discover)


def _discover() -> None:
    try:
        from tilework.backends.opencl.device import discover
    except ImportError as error:
        raise DeviceError(
            f"pyopencl cannot be imported ({error}). {MissingPackageError.remedy('opencl')}"
        ) from error
    discover(DeviceRegistry.instance())

"""The Array API's inspection interface: what this library and its devices can do."""

from contextlib import suppress
from typing import Any

from tilework.dtypes import DType
from tilework.errors import DeviceError
from tilework.runtime import Device, DeviceRegistry, get_device
from tilework.tensor.namespace.data_types import Kind, isdtype
from tilework.tensor.tensor import DeviceLike

__all__ = ["__array_api_version__", "__array_namespace_info__"]

__array_api_version__ = "2025.12"


class Info:
    def capabilities(self) -> dict[str, Any]:
        return {"boolean indexing": True, "data-dependent shapes": True, "max dimensions": None}

    def default_device(self) -> Device:
        return get_device()

    def default_dtypes(self, *, device: DeviceLike = None) -> dict[str, DType]:
        get_device(device)
        return {"real floating": DType.FP32, "integral": DType.INT64, "indexing": DType.INT64}

    def devices(self) -> tuple[Device, ...]:
        """Every device that can be used. Asking starts each one."""
        usable = []
        for id in DeviceRegistry.instance().list_device_ids():
            with suppress(DeviceError):
                usable.append(get_device(id))
        return tuple(usable)

    def dtypes(self, *, device: DeviceLike = None, kind: Kind | None = None) -> dict[str, DType]:
        """The standard's types that the device has. The standard leaves out the narrow ones."""
        missing = get_device(device).properties.missing_dtypes
        present = (dtype for dtype in DType if dtype.is_host_compatible and dtype not in missing)
        return {dtype.value: dtype for dtype in present if kind is None or isdtype(dtype, kind)}


def __array_namespace_info__() -> Info:
    """The Array API's inspection object, which lists devices, types and capabilities."""
    return Info()

"""The CUDA back end. It needs NVIDIA's driver and the `cuda` extra, and no toolkit."""

from tilework.runtime import DeviceRegistry, DeviceType


def register() -> None:
    DeviceRegistry.instance().register_backend("cuda", [DeviceType.CUDA], _discover)


def _discover() -> None:
    from tilework.backends.cuda.device import discover

    discover(DeviceRegistry.instance())

"""The ROCm back end. It needs the HIP runtime and hiprtc, of ROCm 6 or later."""

from tilework.runtime import DeviceRegistry, DeviceType


def register() -> None:
    DeviceRegistry.instance().register_backend("rocm", [DeviceType.ROCM], _discover)


def _discover() -> None:
    from tilework.backends.rocm.device import discover

    discover(DeviceRegistry.instance())

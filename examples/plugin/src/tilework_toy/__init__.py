"""An example of a Tilework plugin."""

from tilework.ops import OperationRegistry
from tilework.runtime import DeviceRegistry

from tilework_toy import device, operations


def register() -> None:
    """The entry point. Every process that uses Tilework runs it, so it must open no driver."""
    DeviceRegistry.instance().register_backend("toy", [device.TOY], device.discover)
    operations.register(OperationRegistry.instance())

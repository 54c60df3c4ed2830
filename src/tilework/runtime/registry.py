"""The devices that exist, each built when it is first asked for."""

import threading
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NoReturn

from tilework.errors import DeviceError, RegistryError
from tilework.runtime.device import ConstructionKey, Device, DeviceId, DeviceType
from tilework.runtime.locks import ForkSafeLock
from tilework.runtime.plugins import load_plugins, plugin_failures

DeviceFactory = Callable[[ConstructionKey], Device]


@dataclass
class _Slot:
    factory: DeviceFactory
    device: Device | None = None
    # Each device has its own lock, so that a slow driver holds up no query and no other device.
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    building_thread: int | None = None


class DeviceRegistry:
    """Device factories by id. It is thread-safe, and only `get_device` builds anything."""

    def __init__(self) -> None:
        self._slots: dict[DeviceId, _Slot] = {}

    def __reduce__(self) -> NoReturn:
        raise RegistryError("A device registry cannot be copied. Use `DeviceRegistry.instance()`.")

    @staticmethod
    def instance() -> "DeviceRegistry":
        """The process's registry, with every plugin's devices in it."""
        load_plugins()
        return _instance

    def register_device(self, id: DeviceId | str, factory: DeviceFactory) -> None:
        slot = _Slot(factory)
        # One atomic step, so that of two threads with the same id exactly one fails.
        if self._slots.setdefault(_as_id(id), slot) is not slot:
            raise RegistryError(f"Device {id} is already registered. Give this one another index.")

    def get_device(self, id: DeviceId | str) -> Device:
        id = _as_id(id)
        slot = self._slots.get(id)
        if slot is None:
            self._raise_unknown(id)
        with slot.lock:
            if slot.device is None:
                slot.device = _build(id, slot)
            return slot.device

    def has_device(self, id: DeviceId | str) -> bool:
        try:
            return _as_id(id) in self._slots
        except DeviceError:
            return False

    def has_device_type(self, type: DeviceType | str) -> bool:
        return self.get_device_count(type) > 0

    def get_device_count(self, type: DeviceType | str) -> int:
        return sum(id.type.name == str(type).lower() for id in self.list_device_ids())

    def list_device_ids(self) -> list[DeviceId]:
        """In the order of registration."""
        return list(self._slots.copy())

    def list_device_types(self) -> list[DeviceType]:
        return list(dict.fromkeys(id.type for id in self.list_device_ids()))

    def _raise_unknown(self, id: DeviceId) -> NoReturn:
        known = ", ".join(map(str, self.list_device_ids())) or "none"
        message = f"There is no device {id}. Available devices: {known}."
        failures = plugin_failures()
        raise DeviceError(" ".join([message, *map(str, failures)])) from next(iter(failures), None)


def get_device(device: str | DeviceId | Device | None = None) -> Device:
    """The device that a user's `device=` argument means. `None` is the CPU."""
    if isinstance(device, Device):
        return device
    return DeviceRegistry.instance().get_device(_DEFAULT if device is None else device)


def _as_id(id: object) -> DeviceId:
    return id if isinstance(id, DeviceId) else DeviceId.parse(str(id))


def _build(id: DeviceId, slot: _Slot) -> Device:
    if slot.building_thread == threading.get_ident():
        raise DeviceError(f"The factory of {id} asks for the device that it is building.")
    slot.building_thread = threading.get_ident()
    try:
        device = slot.factory(object.__new__(ConstructionKey))
    except Exception as error:
        raise DeviceError(f"Device {id} could not be created: {error}") from error
    finally:
        slot.building_thread = None
    if not isinstance(device, Device) or device.id != id:
        raise DeviceError(f"The factory of {id} returned {device!r}, which is not that device.")
    return device


_DEFAULT = DeviceId(DeviceType.CPU)
_instance = DeviceRegistry()

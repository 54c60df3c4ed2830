"""The devices that exist, each built when it is first asked for."""

import itertools
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import NoReturn

from tilework import settings
from tilework.errors import DeviceError, RegistryError
from tilework.runtime.device import ConstructionKey, Device, DeviceId, DeviceType
from tilework.runtime.locks import ForkSafeLock
from tilework.runtime.plugins import load_plugins, plugin_failures

DeviceFactory = Callable[[ConstructionKey], Device]


@dataclass
class _Backend:
    types: frozenset[str]
    discover: Callable[[], None]
    rank: int
    is_listed: Callable[[], bool]
    discovering_thread: int | None = None
    discovered: bool = False
    failure: Exception | None = None


@dataclass
class _Slot:
    factory: DeviceFactory
    # Its place in lists. A back end's devices share its rank, whenever they are discovered.
    rank: int
    device: Device | None = None
    # Each device has its own lock, so that a slow driver holds up no query and no other device.
    lock: ForkSafeLock = field(default_factory=ForkSafeLock)
    building_thread: int | None = None


class DeviceRegistry:
    """Device factories by id. It is thread-safe, and only `get_device` builds anything."""

    def __init__(self) -> None:
        self._slots: dict[DeviceId, _Slot] = {}
        self._backends: dict[str, _Backend] = {}
        self._ranks = itertools.count()
        # One lock for all back ends, so that two which ask about each other cannot deadlock.
        self._discovery = ForkSafeLock()

    def __reduce__(self) -> NoReturn:
        raise RegistryError("A device registry cannot be copied. Use `DeviceRegistry.instance()`.")

    @staticmethod
    def instance() -> "DeviceRegistry":
        """The process's registry, with every plugin's devices in it."""
        load_plugins()
        return _instance

    def register_backend(
        self,
        name: str,
        device_types: Iterable[DeviceType | str],
        discover: Callable[[], None],
        *,
        is_listed: Callable[[], bool] = lambda: True,
    ) -> None:
        """Have `discover` run once, when one of these types is asked about or devices are listed.

        It calls `register_device` for each device that it finds, or raises `DeviceError` with the
        reason that there is none and what to install. While `is_listed` is false, a mere listing
        does not run it.
        """
        types = frozenset(str(type).lower() for type in device_types)
        backend = _Backend(types, discover, next(self._ranks), is_listed)
        if self._backends.setdefault(name, backend) is not backend:
            raise RegistryError(f"The back end {name!r} is already registered. Rename this one.")

    def register_device(self, id: DeviceId | str, factory: DeviceFactory) -> None:
        """Add a device, which `factory` builds on first use. An id that is taken raises."""
        id = _as_id(id)
        backends = self._backends_of(id.type).values()
        ranks = (each.rank for each in backends if each.discovering_thread is not None)
        slot = _Slot(factory, next(ranks, next(self._ranks)))
        # One atomic step, so that of two threads with the same id exactly one fails.
        if self._slots.setdefault(id, slot) is not slot:
            raise RegistryError(f"Device {id} is already registered. Give this one another index.")

    def get_device(self, id: DeviceId | str) -> Device:
        """The one instance of this device, which is built when it is first asked for."""
        id = _as_id(id)
        if (slot := self._slots.get(id)) and slot.device is not None:
            return slot.device
        if not self.has_device(id):
            self._raise_unknown(id)
        slot = self._slots[id]
        with slot.lock:
            if slot.device is None:
                slot.device = _build(id, slot)
            return slot.device

    def has_device(self, id: DeviceId | str) -> bool:
        """Whether this device exists. It is not built."""
        try:
            id = _as_id(id)
        except DeviceError:
            return False
        self._discover(id.type)
        return id in self._slots

    def has_device_type(self, type: DeviceType | str) -> bool:
        """Whether any device of this type exists."""
        return self.get_device_count(type) > 0

    def get_device_count(self, type: DeviceType | str) -> int:
        """How many devices of this type there are."""
        self._discover(type)
        return sum(id.type.name == str(type).lower() for id in self._slots.copy())

    def list_device_ids(self) -> list[DeviceId]:
        """In the order of registration, with a back end's devices where it was registered."""
        self._discover()
        slots = self._slots.copy()
        return sorted(slots, key=lambda id: slots[id].rank)

    def list_device_types(self) -> list[DeviceType]:
        """The types that have a device, in the order of `list_device_ids`."""
        return list(dict.fromkeys(id.type for id in self.list_device_ids()))

    def list_absent_backends(self) -> dict[str, str]:
        """For each back end that cannot be used, by name, the reason and the remedy."""
        self._discover()
        backends = self._backends_of(None)
        return {name: str(each.failure) for name, each in backends.items() if each.failure}

    def _backends_of(self, type: DeviceType | str | None) -> dict[str, _Backend]:
        return {
            name: backend
            for name, backend in self._backends.copy().items()
            if type is None or str(type).lower() in backend.types
        }

    def _discover(self, type: DeviceType | str | None = None) -> None:
        for backend in self._backends_of(type).values():
            if backend.discovered or backend.discovering_thread == threading.get_ident():
                continue
            if type is None and not backend.is_listed():
                continue
            with self._discovery:
                if not backend.discovered:
                    self._run_discovery(backend)

    def _run_discovery(self, backend: _Backend) -> None:
        def found() -> list[DeviceId]:
            return [id for id, slot in self._slots.copy().items() if slot.rank == backend.rank]

        # Ctrl-C or `fork` may have cut an earlier attempt short.
        for id in found():
            del self._slots[id]
        backend.discovering_thread = threading.get_ident()
        try:
            backend.discover()
            if not found():
                raise DeviceError("It found no device. Check the hardware and its driver.")
        except DeviceError as error:
            backend.failure = error
        except Exception as error:
            backend.failure = DeviceError(
                f"Looking for devices failed: {type(error).__name__}: {error}. "
                "Repair or reinstall the driver."
            )
            backend.failure.__cause__ = error
        finally:
            backend.discovering_thread = None
        backend.discovered = True

    def _raise_unknown(self, id: DeviceId) -> NoReturn:
        for name, backend in self._backends_of(id.type).items():
            if backend.failure:
                raise DeviceError(
                    f"There is no device {id}, because the {name} back end cannot be used. "
                    f"{backend.failure}"
                ) from backend.failure
        known = ", ".join(map(str, self.list_device_ids())) or "none"
        message = f"There is no device {id}. Available devices: {known}."
        failures = plugin_failures()
        raise DeviceError(" ".join([message, *map(str, failures)])) from next(iter(failures), None)


def get_device(device: str | DeviceId | Device | None = None) -> Device:
    """The device that a user's `device=` means. `None` is `TILEWORK_DEVICE`, or else the CPU."""
    device = _chosen.get() if device is None else device
    if isinstance(device, Device):
        return device
    registry = DeviceRegistry.instance()
    if device is not None:
        return registry.get_device(device)
    if (name := settings.device()) is None:
        return registry.get_device(_DEFAULT)
    try:
        return registry.get_device(name)
    except DeviceError as error:
        raise DeviceError(f"TILEWORK_DEVICE is {name!r}. {error}") from error


@contextmanager
def default_device(device: str | DeviceId | Device) -> Iterator[None]:
    """Within this, in this thread, a `device=` of `None` means `device`."""
    token = _chosen.set(get_device(device))
    try:
        yield
    finally:
        _chosen.reset(token)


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
_chosen = ContextVar[Device | None]("device", default=None)
_instance = DeviceRegistry()

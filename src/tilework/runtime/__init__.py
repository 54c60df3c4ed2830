"""Devices, their memory, the Programs that they run, and the disk cache."""

from tilework.runtime.cache import DiskCache
from tilework.runtime.device import (
    ConstructionKey,
    Device,
    DeviceId,
    DeviceProperties,
    DeviceType,
    ExecutionContext,
    GraphDevice,
)
from tilework.runtime.host import usable_memory
from tilework.runtime.locks import ForkSafeLock, register_at_fork
from tilework.runtime.memory import Buffer, HostBuffer, HostMemory, MemoryResource, MemoryUsage
from tilework.runtime.plugins import load_plugins, source_fingerprint
from tilework.runtime.program import Binary, BufferSpec, Executable, Launch, Program
from tilework.runtime.registry import DeviceFactory, DeviceRegistry, default_device, get_device

__all__ = [
    "Binary",
    "Buffer",
    "BufferSpec",
    "ConstructionKey",
    "Device",
    "DeviceFactory",
    "DeviceId",
    "DeviceProperties",
    "DeviceRegistry",
    "DeviceType",
    "DiskCache",
    "Executable",
    "ExecutionContext",
    "ForkSafeLock",
    "GraphDevice",
    "HostBuffer",
    "HostMemory",
    "Launch",
    "MemoryResource",
    "MemoryUsage",
    "Program",
    "default_device",
    "get_device",
    "load_plugins",
    "register_at_fork",
    "source_fingerprint",
    "usable_memory",
]

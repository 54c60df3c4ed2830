"""`tilework devices` and `tilework ops`: what the registries hold."""

from tilework.cli.terminal import print_table
from tilework.errors import DeviceError
from tilework.ops.registry import OperationRegistry
from tilework.runtime import DeviceId, DeviceRegistry, get_device


def devices() -> None:
    """List the devices that can run a model, and why any back end has none."""
    registry = DeviceRegistry.instance()
    ids = registry.list_device_ids()
    print_table(["Device", "Name", "Memory", "Compute units", "Features"], map(_describe, ids))
    if absent := registry.list_absent_backends():
        print()
        print_table(["Absent back end", "Reason and remedy"], absent.items())


def _describe(id: DeviceId) -> list[object]:
    try:
        found = get_device(id).properties
    except DeviceError as error:
        return [id, error]
    memory = f"{found.memory_bytes / 1e9:.1f} GB"
    return [id, found.name, memory, found.compute_units, " ".join(found.features)]


def ops() -> None:
    """List the registered operations and fused patterns."""
    registry = OperationRegistry.instance()
    print_table(
        ["Operation", "Serves", "Variant"],
        ([entry.name, entry.type_id, entry.variant] for entry in registry.entries()),
    )
    print()
    print_table(
        ["Fused operation", "Type", "Variant", "Pattern"],
        ([meta.name, meta.dtype or "any", meta.variant, meta.summary] for meta in registry.fused()),
    )

"""Work on many machines, through Ray: `batch`, `finetune` and the devices `ray:0`, `ray:1`, ...

Every process imports this as a plugin, so all but `register` loads on first use.
"""

import importlib
import sys
from typing import TYPE_CHECKING

from tilework import settings
from tilework.errors import DeviceError, MissingPackageError
from tilework.runtime import DeviceRegistry

__all__ = ["batch", "connect", "finetune", "register"]

if TYPE_CHECKING:
    from tilework.cluster.batching.running import batch
    from tilework.cluster.connection import connect
    from tilework.cluster.training import finetune
else:
    _HOMES = {"batch": "batching.running", "connect": "connection", "finetune": "training"}

    def __getattr__(name):
        if name not in _HOMES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def register() -> None:
    """The plugin's entry point, which adds the `ray` back end."""
    DeviceRegistry.instance().register_backend("ray", ["ray"], _discover, is_listed=_is_in_use)


def _is_in_use() -> bool:
    """Whether this process has joined a cluster, or has been told of one."""
    ray = sys.modules.get("ray")
    if ray is None or not ray.is_initialized():
        return settings.ray_address() is not None
    # A worker's devices are those of its own machine.
    return bool(getattr(ray.get_runtime_context().worker, "mode", None) != ray.WORKER_MODE)


def _discover() -> None:
    from tilework.cluster.connection import connect

    try:
        connect()
    except MissingPackageError as error:
        raise DeviceError(str(error)) from error
    from tilework.cluster.remote.device import discover

    discover(DeviceRegistry.instance())

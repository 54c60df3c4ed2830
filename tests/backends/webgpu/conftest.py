import itertools
import sys
from functools import partial
from types import SimpleNamespace

import pytest
from conformance.devices import simulated

from tilework.runtime import DeviceId, DeviceRegistry

# Each device claims a tile target that is named after its id.
_indices = itertools.count(100)


@pytest.fixture(scope="session")
def gpu():
    return simulated("metal" if sys.platform == "darwin" else "webgpu")


@pytest.fixture(scope="session")
def lesser(gpu):
    """Builds a device on the same hardware, without some features or with lower limits."""
    import wgpu

    from tilework.backends.webgpu.device import WebGpuDevice

    def build(without=(), **limits):
        real = wgpu.gpu.request_adapter_sync(power_preference="high-performance")
        adapter = SimpleNamespace(
            info=real.info,
            features=real.features - set(without),
            request_device_sync=partial(real.request_device_sync, required_limits=limits),
        )
        id, registry = DeviceId(gpu.id.type, next(_indices)), DeviceRegistry()
        registry.register_device(id, partial(WebGpuDevice, id=id, adapter=adapter))
        return registry.get_device(id)

    return build


@pytest.fixture(scope="session")
def chunked(lesser):
    """A device whose bindings hold 4 KiB."""
    return lesser(max_storage_buffer_binding_size=4096)

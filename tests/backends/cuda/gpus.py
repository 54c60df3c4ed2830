"""The GPUs that kernels are compiled and interpreted for."""

from conformance import missing

from tilework.backends.cuda import nvrtc
from tilework.backends.cuda.target import Architecture
from tilework.errors import DeviceError

A100 = Architecture(80, 163 << 10, 108)
H100 = Architecture(90, 227 << 10, 132)
RTX_4090 = Architecture(89, 99 << 10, 128)
T4 = Architecture(75, 64 << 10, 40)


def target_of(gpu):
    return gpu.target(f"CUDA {gpu.name}")


def require_nvrtc():
    try:
        nvrtc.version()
    except DeviceError as error:
        missing(error)

"""The GPUs that kernels are compiled and interpreted for."""

from tilework.backends.rocm import hiprtc
from tilework.backends.rocm.target import Architecture

MI210 = Architecture("gfx90a", 64, 104)
RX_7900 = Architecture("gfx1100", 32, 48)


def target_of(gpu):
    return gpu.target(f"ROCM {gpu.name}")


def call_hiprtc(name, *arguments):
    return getattr(hiprtc, name)(*arguments)

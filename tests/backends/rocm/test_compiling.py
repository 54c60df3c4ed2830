"""hiprtc goes all the way to machine code, and needs no GPU."""

import struct
from functools import cache

import pytest
from backends.compiling import WORKLOADS, kernels_of
from backends.rocm.gpus import MI210, RX_7900, target_of
from backends.simulated import NotingDevice
from conformance import name_of, normal, run

import tilework as tw
from tilework.backends.rocm import hiprtc
from tilework.backends.rocm.target import HIP
from tilework.lower.c_family import CWriter

pytestmark = pytest.mark.usefixtures("compiler")
every_gpu = pytest.mark.parametrize("gpu", [MI210, RX_7900], ids=name_of)


@cache
def compile_once(source, name, architecture):
    return hiprtc.compile_source(source, name, architecture)


def instructions(code):
    """The bytes of a code object's executable section."""
    table, size, count = struct.unpack_from("<Q10xHH", code, 0x28)
    # Each section's flags, offset and size.
    sections = [struct.unpack_from("<8xQ8xQQ", code, table + i * size) for i in range(count)]
    (text,) = [code[start : start + length] for flags, start, length in sections if flags & 4]
    return text


@pytest.mark.slow
@every_gpu
# Without a matrix unit, that variant's kernels are the default's.
@pytest.mark.parametrize("workload", [name for name in WORKLOADS if not name.endswith("-matrix")])
def test_every_kernel_compiles(workload, gpu):
    for function in kernels_of(workload, target_of(gpu)):
        code = compile_once(CWriter(function, HIP).text, function.name, gpu.name)
        # The object's metadata is MessagePack, in which a small number is its own byte.
        assert b".wavefront_size%c" % gpu.wavefront in code


@every_gpu
def test_a_product_and_a_sum_are_rounded_apart(gpu):
    device = NotingDevice.build(target_of(gpu))
    run(device, lambda x, y, z: x * y + z, *[normal(100)] * 3)
    (function,) = device.functions
    source = CWriter(function, HIP).text
    ours, apart, fused = (
        instructions(hiprtc.compile_source(pragma + source, function.name, gpu.name))
        for pragma in ("", *(f"#pragma clang fp contract({mode})\n" for mode in ("off", "fast")))
    )
    assert ours == apart != fused


@pytest.mark.parametrize("architecture", ["gfx9999", "sm_80", "", "gfx90a:nonsense+"])
def test_an_unknown_architecture_never_reaches_the_compiler(architecture):
    with pytest.raises(tw.DeviceError, match="cannot compile for"):
        hiprtc.compile_source("", "empty", architecture)


def test_a_rejected_kernel_is_reported_with_the_compilers_words():
    with pytest.raises(tw.CompileError, match=r"(?s)`broken` for gfx90a.*nonsense"):
        hiprtc.compile_source("nonsense;", "broken", "gfx90a")

"""NVRTC goes all the way to machine code, so it rejects any PTX that a GPU lacks."""

from functools import cache

import numpy as np
import pytest
from backends.compiling import WORKLOADS, kernels_of
from backends.cuda.gpus import A100, H100, RTX_4090, T4, require_nvrtc, target_of
from backends.simulated import NotingDevice
from conformance import name_of

import tilework as tw
from tilework.backends.cuda import nvrtc
from tilework.backends.cuda.dialect import CUDA
from tilework.dtypes import DType
from tilework.lower.c_family import CWriter

_compile_source = cache(nvrtc.compile_source)


@pytest.fixture(autouse=True)
def compiler():
    require_nvrtc()


def compile_for(gpu, function):
    writer = CWriter(function, CUDA)
    assert writer.scratchpad_bytes <= gpu.scratchpad_bytes
    return _compile_source(writer.text, function.name, gpu.name)


def ptx_of(gpu, function, *shapes, dtype=DType.BF16, **options):
    device = NotingDevice.build(target_of(gpu))
    inputs = (tw.asarray(np.zeros(shape), dtype=dtype, device=device) for shape in shapes)
    tw.jit(function, **options)(*inputs)
    return "".join(compile_for(gpu, each).ptx for each in device.functions)


@pytest.mark.slow
@pytest.mark.parametrize("gpu", [A100, H100], ids=name_of)
@pytest.mark.parametrize("workload", WORKLOADS)
def test_every_kernel_compiles(workload, gpu):
    for function in kernels_of(workload, target_of(gpu)):
        assert compile_for(gpu, function).cubin.startswith(b"\x7fELF")


def test_a_gpu_from_before_ampere_gets_none_of_its_instructions():
    for function in kernels_of("llama-bf16-matrix", target_of(T4)):
        compile_for(T4, function)


def test_fp8_avoids_a_matrix_unit_that_sums_in_fewer_bits():
    shapes = (128, 256), (128, 256)
    ptx = ptx_of(RTX_4090, tw.nn.linear, *shapes, dtype=DType.FP8_E4M3, variant="matrix")
    assert "e4m3.e4m3" not in ptx


@pytest.mark.parametrize(
    ("gpu", "dtype", "instruction"),
    [
        (A100, DType.FP16, "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32"),
        (A100, DType.BF16, "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"),
        (A100, DType.INT8, "mma.sync.aligned.m16n8k32.row.col.s32.s8.s8.s32"),
        (H100, DType.FP8_E4M3, "mma.sync.aligned.m16n8k32.row.col.f32.e4m3.e4m3.f32"),
        (H100, DType.FP8_E5M2, "mma.sync.aligned.m16n8k32.row.col.f32.e5m2.e5m2.f32"),
        (H100, DType.FP16, "wgmma.mma_async.sync.aligned.m64n64k16.f32.f16.f16"),
        (H100, DType.BF16, "wgmma.mma_async.sync.aligned.m64n64k16.f32.bf16.bf16"),
        (H100, DType.INT8, "wgmma.mma_async.sync.aligned.m64n64k32.s32.s8.s8"),
    ],
    ids=name_of,
)
def test_linear_feeds_the_matrix_unit_by_asynchronous_copies(gpu, dtype, instruction):
    # Plain integers are no weights for `linear`, whose product `matmul` shares.
    linear = tw.nn.linear if dtype.is_float else lambda x, weight: x @ weight.mT
    ptx = ptx_of(gpu, linear, (128, 256), (128, 256), dtype=dtype, variant="matrix")
    assert instruction in ptx
    assert "cp.async.cg.shared.global" in ptx
    assert ("fence.proxy.async" in ptx) == instruction.startswith("wgmma")
    # Accumulators that had no register would be in this space.
    assert ".local" not in ptx


@pytest.mark.parametrize(("gpu", "unit"), [(A100, "mma.sync"), (H100, "wgmma.mma")], ids=name_of)
@pytest.mark.parametrize("variant", ["default", "matrix"])
def test_a_models_products_use_the_matrix_unit_only_if_asked_to(gpu, unit, variant):
    functions = kernels_of(f"llama-int8-{variant}", target_of(gpu))
    for name in ("linear", "gated_linear", "attention_parts"):
        ptx = "".join(compile_for(gpu, f).ptx for f in functions if name in f.name)
        assert ptx
        assert (unit in ptx) == (variant == "matrix")
        assert "cp.async.cg" in ptx or name != "attention_parts"


@pytest.mark.parametrize(("gpu", "unit"), [(A100, "mma.sync"), (H100, "wgmma.mma")], ids=name_of)
def test_attention_feeds_the_matrix_unit_by_asynchronous_copies(gpu, unit):
    options = {"variant": "matrix", "precision": tw.ops.Precision.SPEED}
    ptx = ptx_of(gpu, tw.nn.attention, *[(2, 256, 64)] * 3, **options)
    assert unit in ptx
    assert "cp.async.cg" in ptx


@pytest.mark.parametrize("dtype", [DType.BF16, DType.FP16], ids=str)
def test_a_thin_product_loads_sixteen_bytes_at_once_and_sums_by_shuffles(dtype):
    ptx = ptx_of(A100, tw.nn.linear, (1, 2048), (512, 2048), dtype=dtype)
    assert any(wide in ptx for wide in ("global.v4.b32", "global.v4.u32", "global.v2.b64"))
    assert "shfl.sync.bfly" in ptx


def test_a_product_and_a_sum_are_rounded_apart():
    ptx = ptx_of(A100, lambda x, y, z: x * y + z, *[(100,)] * 3, dtype=DType.FP32)
    # The assembler may fuse any that name no rounding.
    assert "mul.rn.f32" in ptx
    assert "add.rn.f32" in ptx
    assert "fma" not in ptx


def test_a_rejected_kernel_is_reported_with_the_compilers_words():
    with pytest.raises(tw.CompileError, match=r"(?s)`broken` for sm_80.*nonsense"):
        nvrtc.compile_source("nonsense;", "broken", "sm_80")

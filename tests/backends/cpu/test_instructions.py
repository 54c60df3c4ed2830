import re

import numpy as np
import pytest
from conformance import name_of
from conformance.devices import build_cpu, undefined_symbols

import tilework as tw
from tilework.backends.cpu.llvm import Processor, compile_object
from tilework.compiler import explain
from tilework.dtypes import INT4_BLOCKS, DType
from tilework.ops import Precision

INT4 = tw.Quantized(INT4_BLOCKS)


@pytest.mark.parametrize(
    ("name", "weight", "instruction"),
    [
        ("vnni", DType.BF16, r"vdpbf16ps.*zmm"),
        ("vnni", INT4, r"vpdpbusd.*zmm"),
        ("vnni", INT4, r"vpermb.*zmm"),
        ("avx512", DType.FP32, r"vfmadd\d+ps.*zmm"),
        ("avx512", DType.BF16, r"vfmadd\d+ps.*zmm"),
        ("avx512", INT4, r"vpmaddubsw"),
        ("avxvnni", INT4, r"\{vex\}\s+vpdpbusd.*ymm"),
        ("avx2", DType.FP32, r"vfmadd\d+ps.*ymm"),
        ("avx2", DType.FP16, r"vcvtph2ps.*ymm"),
        ("avx2", INT4, r"vpmaddubsw.*ymm"),
        ("portable", DType.FP32, r"\smulps"),
        ("portable", INT4, r"\spmullw"),
        ("sdot", INT4, r"sdot\s+v\d+\.4s"),
        ("neon", DType.FP32, r"fmla\s+v\d+\.4s"),
        ("neon", INT4, r"smull2?\s+v\d+\.8h"),
    ],
    ids=name_of,
)
def test_linear_uses_the_best_instruction_that_the_processor_has(name, weight, instruction):
    graph = tw.trace(
        tw.nn.linear, tw.TensorSpec((2, 64), tw.float32), tw.TensorSpec((64, 64), weight)
    )
    report = explain(graph, build_cpu(name), precision=Precision.SPEED, constants=frozenset({1}))
    assert re.search(instruction, report.kernels[-1].listings()["assembly"])


@pytest.mark.parametrize(
    ("name", "dtype", "instruction"),
    [
        ("vnni", DType.BF16, r"vdpbf16ps.*zmm"),
        ("vnni", DType.INT8, r"vpdpbusd.*zmm"),
        ("avx2", DType.INT8, r"vpmaddwd.*ymm"),
        ("sdot", DType.UINT8, r"sdot\s+v\d+\.4s"),
    ],
    ids=name_of,
)
def test_ordinary_factors_reach_the_best_instruction_without_gathers(name, dtype, instruction):
    graph = tw.trace(lambda a, b: a.T @ b.T, *[tw.TensorSpec((96, 96), dtype)] * 2)
    (kernel,) = explain(graph, build_cpu(name)).kernels
    assert re.search(instruction, kernel.listings()["assembly"])
    assert "gather" not in kernel.listings()["llvm"]


@pytest.mark.parametrize(("rows", "is_fetched"), [(64, False), (4096, True)])
@pytest.mark.parametrize(
    "function", [lambda x, v: x.astype(DType.FP8_E4M3), lambda x, v: v @ x], ids=["cast", "product"]
)
def test_only_a_tensor_too_large_for_the_cache_is_fetched_ahead(function, rows, is_fetched):
    # A product reads rows of whole blocks in place, and leaves those to the processor.
    specs = (tw.TensorSpec(shape, DType.FP32) for shape in ((rows, 4099), (rows,)))
    (kernel,) = explain(tw.trace(function, *specs), build_cpu("avx2")).kernels
    assert ("prefetch" in kernel.listings()["llvm"]) == is_fetched


def test_the_check_for_imports_sees_a_runtime_helper():
    text = "define half @narrow(double %x) { %y = fptrunc double %x to half \n ret half %y }"
    processor = Processor("x86_64-unknown-linux-gnu", "x86-64", frozenset())
    assert undefined_symbols(compile_object(text, processor)) == ["__truncdfhf2"]


@pytest.mark.parametrize("offset", [0, 4])
def test_a_result_too_large_for_the_caches_is_streamed_wherever_it_lies(offset):
    device, x = build_cpu("host"), np.arange(1 << 23, dtype=np.int32)
    buffer = device.device_memory.allocate(x.nbytes + offset).view(offset, x.nbytes)
    buffer.write(x)
    tensor = tw.Tensor.from_buffer(buffer, x.shape, tw.int32, device, owned=True)
    (kernel,) = explain(tw.trace(tw.negative, tensor), build_cpu("avx2")).kernels
    assert "vmovnt" in kernel.listings()["assembly"]
    np.testing.assert_array_equal(tw.jit(tw.negative, donate={0: 0})(tensor).numpy(), -x)

"""Code for other operating systems, as far as it can be checked without running it."""

import re
import struct
from functools import cache

import pytest

import tilework as tw
from tilework.backends.cpu.device import CpuDevice
from tilework.backends.cpu.instruction_sets import named_processor
from tilework.backends.cpu.llvm import compile_assembly, compile_object, describe_host
from tilework.backends.cpu.walker import emit_walker
from tilework.compiler import explain
from tilework.dtypes import INT4_BLOCKS
from tilework.ops import Precision
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType

ELF, MACH_O = b"\x7fELF", struct.pack("<I", 0xFEEDFACF)


@cache
def layer():
    def forward(x, weight):
        return tw.astype(tw.nn.softmax(tw.nn.linear(x, weight), axis=-1), tw.float16)

    weight = tw.TensorSpec((64, 64), tw.Quantized(INT4_BLOCKS))
    return tw.trace(forward, tw.TensorSpec((1, 64), tw.float32), weight)


@pytest.mark.parametrize(
    ("triple", "isa", "magic"),
    [("x86_64-pc-windows-msvc", "avx2", ELF), ("arm64-apple-darwin24.0.0", "sdot", MACH_O)],
    ids=["Windows", "macOS"],
)
def test_code_is_in_the_loaders_format_and_calls_no_library(triple, isa, magic):
    processor = named_processor(isa, describe_host(triple, "", set()).triple)
    id, registry = DeviceId(DeviceType.CPU), DeviceRegistry()
    registry.register_device(id, lambda key: CpuDevice(key, id, processor, f"CPU {triple}"))
    options = {"precision": Precision.SPEED, "constants": frozenset({1})}
    kernels = explain(layer(), registry.get_device(id), **options).kernels
    walker = emit_walker(processor)
    listings = [compile_assembly(walker, processor), *(x.listings()["assembly"] for x in kernels)]
    assert not re.findall(r"\s(?:callq|bl)\s+\w+", "".join(listings))
    assert compile_object(walker, processor).startswith(magic)


@pytest.mark.parametrize("triple", ["arm64-apple-darwin24.0.0", "aarch64-unknown-linux-gnu"])
def test_an_arm_team_asks_how_fast_its_timer_counts(triple):
    processor = named_processor("neon", triple)
    read = re.findall(r"mrs\s+x\d+, (\w+)", compile_assembly(emit_walker(processor), processor))
    assert set(read) == {"CNTFRQ_EL0", "CNTVCT_EL0"}


def test_windows_probes_a_large_frame_without_a_table_of_imports():
    processor = named_processor("avx2", describe_host("x86_64-pc-windows-msvc", "", set()).triple)
    text = "define void @f(ptr %use) { %x = alloca [9000 x i8] call void %use(ptr %x) ret void }"
    assert re.search(r"movabsq\s+\$__chkstk", compile_assembly(text, processor))


@pytest.mark.parametrize(
    ("triple", "features"),
    [
        ("arm64-apple-darwin24.0.0", {"neon", "dotprod"}),
        ("aarch64-unknown-linux-gnu", {"neon"}),
        ("x86_64-apple-darwin24.0.0", set()),
    ],
)
def test_an_arm_host_has_the_features_that_llvm_does_not_list(triple, features):
    assert describe_host(triple, "", set()).features == features

import ctypes
import gc
import platform

import pytest

from tilework.backends.cpu.llvm import compile_object, host_processor


class Heap(ctypes.Structure):
    _fields_ = [("_", ctypes.c_size_t * 7), ("used", ctypes.c_size_t), ("__", ctypes.c_size_t * 2)]


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="It asks glibc what is allocated.")
def test_a_compilation_frees_its_passes():
    measure = ctypes.CFUNCTYPE(Heap)(("mallinfo2", ctypes.CDLL(None)))

    def used_after(count):
        for _ in range(count):
            compile_object("define i64 @same(i64 %x) { ret i64 %x }", host_processor())
        gc.collect()
        return measure().used

    before = used_after(5)
    # The passes take 28 KB. llvmlite has no way to free 1.5 KB of their builder.
    assert (used_after(50) - before) / 50 < 4000

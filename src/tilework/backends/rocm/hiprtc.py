"""From HIP C++ to a GPU's code object. This needs no GPU and no driver."""

import ctypes
from ctypes import byref, c_char_p, c_size_t, c_void_p
from functools import cache
from typing import Any

from tilework.backends.rocm.libraries import load_library
from tilework.errors import CompileError, DeviceError

# Fusing a multiply and an add that were not asked for as one would change results.
OPTIONS = (b"-O3", b"-ffp-contract=off", b"-w")


@cache
def _library() -> Any:
    library = load_library("hiprtc")
    library.hiprtcGetErrorString.restype = c_char_p
    return library


def _call(function: str, *arguments: Any) -> None:
    if status := getattr(_library(), function)(*arguments):
        raise CompileError(f"`{function}`: {_library().hiprtcGetErrorString(status).decode()}.")


@cache
def architectures() -> frozenset[str]:
    """Those that it can compile for. Only the library that hiprtc compiles with can say."""
    manager, count, name = load_library("amd_comgr"), c_size_t(), c_char_p()
    manager.amd_comgr_get_isa_count(byref(count))
    names = set()
    for index in range(count.value):
        manager.amd_comgr_get_isa_name(c_size_t(index), byref(name))
        names.add((name.value or b"").decode().removeprefix("amdgcn-amd-amdhsa--"))
    return frozenset(names)


def check_architecture(architecture: str) -> None:
    """hiprtc crashes the process on one that it does not know."""
    if architecture not in architectures():
        raise DeviceError(
            f"This release of ROCm cannot compile for {architecture!r}. "
            "Install one that supports the GPU."
        )


def compile_source(source: str, name: str, architecture: str) -> bytes:
    check_architecture(architecture)
    options, program = [f"--offload-arch={architecture}".encode(), *OPTIONS], c_void_p()
    _call("hiprtcCreateProgram", byref(program), source.encode(), b"kernel.hip", 0, None, None)
    try:
        _call("hiprtcCompileProgram", program, len(options), (c_char_p * len(options))(*options))
        return _output(program, "Code")
    except CompileError as error:
        log = _output(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        raise CompileError(f"hiprtc cannot compile `{name}` for {architecture}:\n{log}") from error
    finally:
        _call("hiprtcDestroyProgram", byref(program))


def _output(program: c_void_p, kind: str) -> bytes:
    size = c_size_t()
    _call(f"hiprtcGet{kind}Size", program, byref(size))
    data = ctypes.create_string_buffer(size.value)
    _call(f"hiprtcGet{kind}", program, data)
    return data.raw

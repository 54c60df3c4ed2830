"""From CUDA C++ to a GPU's machine code. This needs no driver."""

from dataclasses import dataclass
from functools import cache
from typing import Any

from tilework.errors import CompileError, DeviceError, MissingPackageError


@dataclass(frozen=True)
class Compiled:
    cubin: bytes
    ptx: str


@cache
def _library() -> Any:
    try:
        from cuda.bindings import nvrtc

        # The first call loads the library itself.
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise DeviceError(f"NVRTC is missing. {MissingPackageError.remedy('cuda')}") from error
    return nvrtc


def _call(function: str, *arguments: Any) -> list[Any]:
    status, *results = getattr(_library(), function)(*arguments)
    if status:
        raise CompileError(f"`{function}` failed with {status.name}.")
    return list(results)


def version() -> tuple[int, int]:
    major, minor = _call("nvrtcVersion")
    return major, minor


def capabilities() -> list[int]:
    """The compute capabilities that it can compile for."""
    return list(_call("nvrtcGetSupportedArchs")[0])


def compile_source(source: str, name: str, architecture: str) -> Compiled:
    # Fusing a multiply and an add that were not asked for as one would change results.
    options = [f"--gpu-architecture={architecture}".encode(), b"--fmad=false", b"-w"]
    (program,) = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(options), options)
        return Compiled(_output(program, "CUBIN"), _text(program, "PTX"))
    except CompileError as error:
        log = _text(program, "ProgramLog")
        raise CompileError(f"NVRTC cannot compile `{name}` for {architecture}:\n{log}") from error
    finally:
        _call("nvrtcDestroyProgram", program)


def _output(program: Any, kind: str) -> bytes:
    data = bytearray(*_call(f"nvrtcGet{kind}Size", program))
    _call(f"nvrtcGet{kind}", program, data)
    return bytes(data)


def _text(program: Any, kind: str) -> str:
    return _output(program, kind).rstrip(b"\0").decode()

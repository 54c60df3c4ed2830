"""DLPack capsules to and from NumPy arrays of stored codes, whatever their element type.

NumPy makes, consumes and frees every capsule. A type that it lacks passes through it as unsigned
integers of the same width, and only the capsule's label is rewritten.
"""

import ctypes
from dataclasses import dataclass
from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, from_numpy_dtype, to_numpy_dtype
from tilework.errors import ExchangeError

# Devices, as (type, index): the host's memory, and one that only its owner can use.
HOST, PRIVATE = (1, 0), 12
# The types of memory that the host can read: its own, pinned by either GPU driver, and managed.
HOST_TYPES = (1, 3, 11, 13)

_UNSIGNED = 1
# (code, bits, lanes). A 4-bit element is a pair, as in PyTorch, so the last axis is halved.
_LABELS = {
    DType.BF16: (4, 16, 1),
    DType.FP8_E4M3: (10, 8, 1),
    DType.FP8_E5M2: (12, 8, 1),
    DType.FP4_E2M1: (17, 4, 2),
    DType.INT4: (0, 4, 2),
    DType.UINT4: (1, 4, 2),
}
_BY_LABEL = {label: dtype for dtype, label in _LABELS.items()}
# By a capsule's name, the bytes before its DLTensor: a version, a context, a deleter and flags.
_HEADERS = {b"dltensor": 0, b"dltensor_versioned": 16 + 2 * ctypes.sizeof(ctypes.c_void_p)}

# Prototypes of our own, since other libraries set the types of those in `pythonapi` as they like.
_is_capsule = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_IsValid", ctypes.pythonapi)
)
_contents = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class _Description(ctypes.Structure):
    """The start of a DLTensor."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device", ctypes.c_int32 * 2),
        ("rank", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
    )


@dataclass(frozen=True)
class _Producer:
    """NumPy takes a capsule only from an object that makes one."""

    capsule: Any

    def __dlpack__(self, **options: Any) -> Any:
        return self.capsule


def to_capsule(
    data: Array, dtype: DType, shape: tuple[int, ...], max_version: tuple[int, int] | None
) -> Any:
    """A capsule that shares these stored bytes, and keeps them alive."""
    if dtype is DType.FP4_E3M0:
        raise ExchangeError(f"DLPack has no type {dtype}. Convert the tensor with `astype`.")
    if dtype.is_packed:
        if not shape or shape[-1] % 2:
            raise ExchangeError(
                f"DLPack holds {dtype} in pairs along the last axis, which {list(shape)} does not "
                "divide into. Pad the tensor, or convert it with `astype`."
            )
        shape = (*shape[:-1], shape[-1] // 2)
    carrier = f"u{dtype.alignment}" if dtype in _LABELS else to_numpy_dtype(dtype)
    capsule = data.view(carrier).reshape(shape).__dlpack__(max_version=max_version)
    if dtype in _LABELS:
        description = _describe(capsule)
        description.code, description.bits, description.lanes = _LABELS[dtype]
    return capsule


def from_capsule(capsule: Any) -> tuple[Array, DType, tuple[int, ...]]:
    """An array that shares the capsule's memory, and the type and shape that it stands for."""
    description = _describe(capsule)
    label = description.code, description.bits, description.lanes
    dtype = _BY_LABEL.get(label)
    if dtype is not None:
        description.code, description.bits, description.lanes = _UNSIGNED, 8 * dtype.alignment, 1
    try:
        array = np.from_dlpack(_Producer(capsule))
    except (BufferError, RuntimeError) as error:
        raise ExchangeError(
            f"Cannot take a DLPack tensor of type code {label[0]} and {label[1]} bits: {error} "
            "Convert it to a type that Tilework has, in the host's memory."
        ) from error
    dtype = dtype or from_numpy_dtype(array.dtype)
    if dtype.is_packed:
        array = np.atleast_1d(array)
        return array, dtype, (*array.shape[:-1], 2 * array.shape[-1])
    return array, dtype, array.shape


def _describe(capsule: Any) -> _Description:
    for name, header in _HEADERS.items():
        if _is_capsule(capsule, name):
            address = _contents(capsule, name)
            if header and (major := ctypes.c_uint32.from_address(address).value) != 1:
                raise ExchangeError(f"The capsule is of DLPack {major}. Export it as version 1.")
            return _Description.from_address(address + header)
    raise ExchangeError(
        f"A {type(capsule).__name__} that has no `__dlpack__` must be an unused DLPack capsule. "
        "Convert other data with `asarray`."
    )

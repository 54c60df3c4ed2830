"""Finds ROCm's shared libraries."""

import ctypes
import ctypes.util
from typing import Any

from tilework import settings
from tilework.errors import DeviceError


def load_library(name: str) -> Any:
    """From ROCm's own folder, or else from where a distribution's packages put it."""
    own = sorted((settings.rocm_folder() / "lib").glob(f"lib{name}.so*"))
    path = str(own[0]) if own else ctypes.util.find_library(name)
    if path is None:
        raise DeviceError(
            f"ROCm's lib{name}.so was not found. Install ROCm 6 or later, and set ROCM_PATH "
            "if it is not in /opt/rocm."
        )
    try:
        return ctypes.CDLL(path)
    except OSError as error:
        raise DeviceError(
            f"ROCm's lib{name}.so cannot be loaded: {error}. Reinstall ROCm, or add its `lib` "
            "folder to LD_LIBRARY_PATH."
        ) from error

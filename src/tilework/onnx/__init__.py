"""Runs ONNX models. See docs/onnx.md."""

import importlib
from typing import Any

from tilework.onnx.session import Session, load, require_onnx
from tilework.onnx.signature import ModelMetadata, NodeArg

__all__ = ["ModelMetadata", "NodeArg", "Session", "load"]


def __getattr__(name: str) -> Any:
    # The back end derives from classes of the onnx package, which is slow to import.
    if name != "backend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    require_onnx()
    return importlib.import_module(f"{__name__}.backend")

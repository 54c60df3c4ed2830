"""What each operation runs as: the registry, fused patterns, and the forms of implementation."""

from tilework.ops.fused import DEFAULT_VARIANT, INFERENCE_VARIANT, FusedOpMeta, Match, Pattern
from tilework.ops.implementation import (
    Decomposition,
    Element,
    Implementation,
    Kernel,
    PerOperation,
    Reads,
    pointwise,
)
from tilework.ops.registry import Entry, OperationRegistry, Precision, TypeID

__all__ = [
    "DEFAULT_VARIANT",
    "INFERENCE_VARIANT",
    "Decomposition",
    "Element",
    "Entry",
    "FusedOpMeta",
    "Implementation",
    "Kernel",
    "Match",
    "OperationRegistry",
    "Pattern",
    "PerOperation",
    "Precision",
    "Reads",
    "TypeID",
    "pointwise",
]

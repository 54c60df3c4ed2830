"""What each operation runs as: the registry, fused patterns, and the forms of implementation."""

from tilework.ops.fused import DEFAULT_VARIANT, INFERENCE_VARIANT, FusedOpMeta, Match
from tilework.ops.implementation import (
    Decomposition,
    Element,
    Implementation,
    Kernel,
    PerOperation,
    Reads,
    pointwise,
)
from tilework.ops.pattern import Either, Number, Pattern, Product, Through
from tilework.ops.registry import Entry, OperationRegistry, Precision, TypeID

__all__ = [
    "DEFAULT_VARIANT",
    "INFERENCE_VARIANT",
    "Decomposition",
    "Either",
    "Element",
    "Entry",
    "FusedOpMeta",
    "Implementation",
    "Kernel",
    "Match",
    "Number",
    "OperationRegistry",
    "Pattern",
    "PerOperation",
    "Precision",
    "Product",
    "Reads",
    "Through",
    "TypeID",
    "pointwise",
]

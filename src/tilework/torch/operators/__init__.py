"""ATen's operators, as rows over `tw` operations."""

from tilework.torch.operators import creation, elementwise, indexing, layers, reductions, views
from tilework.torch.operators.table import ROWS, Call, decompositions, find_row, translate

__all__ = [
    "ROWS", "Call", "creation", "decompositions", "elementwise", "find_row", "indexing", "layers",
    "reductions", "translate", "views",
]  # fmt: skip

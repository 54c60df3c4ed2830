"""Every operation's entry. One that has none gets its backward form, or its decomposition."""

from tilework.autodiff import (
    attention,
    elementwise,
    groups,
    images,
    layers,
    products,
    reductions,
    views,
    writes,
)
from tilework.autodiff.sweep import ENTRIES

__all__ = ["ENTRIES"]

for _module in (
    elementwise,
    views,
    writes,
    reductions,
    products,
    groups,
    layers,
    images,
    attention,
):
    ENTRIES.update(_module.RULES)

"""The built-in implementations. Each is portable: it is written once for every device."""

from tilework.ops.implementation import Implementation
from tilework.ops.library import (
    attention,
    elementwise,
    indexing,
    matmul,
    norms,
    reductions,
    sampling,
)
from tilework.ops.registry import Factory, OperationRegistry


def register(registry: OperationRegistry) -> None:
    for module in (elementwise, indexing, reductions, norms, attention, sampling):
        for name, implementation in module.IMPLEMENTATIONS.items():
            registry.register(name, _always(implementation))
    for name, factory in matmul.FACTORIES.items():
        registry.register(name, factory)
    registry.register_fused(matmul.GATED_LINEAR)


def _always(implementation: Implementation) -> Factory:
    return lambda context, precision: implementation

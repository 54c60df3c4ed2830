"""The built-in implementations. Each is portable: it is written once for every device."""

from dataclasses import replace

from tilework.ops.implementation import Implementation, Kernel
from tilework.ops.library import (
    attention,
    attention_backward,
    batch_norm,
    channels_last,
    convolution,
    convolution_backward,
    elementwise,
    grouped_outer,
    groups,
    indexing,
    layers,
    linear_backward,
    losses,
    matmul,
    norms,
    paged_attention,
    pages,
    patterns,
    pooling,
    pooling_backward,
    quantization,
    random,
    reductions,
    resampling,
    resampling_backward,
    row_gradients,
    sampling,
    scans,
    segments,
    sorting,
    updates,
    windows,
)
from tilework.ops.registry import Factory, OperationRegistry, Precision
from tilework.runtime import ExecutionContext

# The same sources, with their dots on a GPU's matrix unit. It is no default until the conformance
# suite has passed with it on hardware, which alone can prove a fragment's layout.
MATRIX_VARIANT = "matrix"


def register(registry: OperationRegistry) -> None:
    for module in (
        elementwise,
        indexing,
        updates,
        quantization,
        reductions,
        scans,
        sorting,
        norms,
        row_gradients,
        layers,
        linear_backward,
        losses,
        groups,
        grouped_outer,
        segments,
        windows,
        convolution,
        channels_last,
        convolution_backward,
        pooling,
        pooling_backward,
        resampling,
        resampling_backward,
        batch_norm,
        attention,
        pages,
        paged_attention,
        patterns,
        sampling,
        random,
    ):
        for name, implementation in module.IMPLEMENTATIONS.items():
            registry.register(name, _always(implementation))
    for name, factory in (
        reductions.FACTORIES
        | scans.FACTORIES
        | updates.FACTORIES
        | elementwise.FACTORIES
        | attention.FACTORIES
        | attention_backward.FACTORIES
        | matmul.FACTORIES
        | linear_backward.FACTORIES
        | groups.FACTORIES
        | channels_last.FACTORIES
        | convolution_backward.FACTORIES
        | paged_attention.FACTORIES
    ).items():
        registry.register(name, factory)
    for entry in registry.entries():
        if entry.name in ("linear", "gated_linear", "matmul", "attention", "attention_parts"):
            registry.register(entry.name, _on_matrix_unit(entry.factory), variant=MATRIX_VARIANT)
    training = losses.PATTERN, linear_backward.PATTERN
    for pattern in (*matmul.GATED_LINEARS, *patterns.PATTERNS, *training):
        registry.register_fused(pattern)


def _on_matrix_unit(factory: Factory) -> Factory:
    def build(context: ExecutionContext, precision: Precision) -> Implementation:
        kernel = factory(context, precision)
        if not isinstance(kernel, Kernel) or not context.device.target.matrix_instructions:
            return kernel
        options = {"narrow": precision is not Precision.ACCURACY}
        return replace(kernel, uses_matrix_unit=True, options=options)

    return build


def _always(implementation: Implementation) -> Factory:
    return lambda context, precision: implementation

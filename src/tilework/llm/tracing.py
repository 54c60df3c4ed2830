"""A checkpoint's model, traced to the one graph that `llm.step` describes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import partial

import tilework.tensor as tw
from tilework import compiler, nn
from tilework.dtypes import (
    INT4_BLOCKS,
    INT6_BLOCKS,
    INT8_ACTIVATIONS,
    DType,
    ElementType,
    Quantized,
)
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.stored import StoredTensor
from tilework.ir import Dim, Graph
from tilework.llm.forward import forward
from tilework.llm.manifest import Manifest
from tilework.llm.modes import WEIGHT_MODES, WeightMode
from tilework.llm.step import PAGE_TOKENS, PAGES, STEP_INPUTS
from tilework.models import LanguageModel, read_model
from tilework.models.lora import DOWN, UP
from tilework.nn.kv_cache import LayerCache, narrow_dtype
from tilework.ops.registry import Precision
from tilework.runtime import Device, default_device
from tilework.tensor import Tensor, TensorSpec


@dataclass(frozen=True)
class TracedStep:
    graph: Graph
    precision: Precision
    weights: tuple[str, ...]
    # The weights' positions among the graph's inputs.
    constants: frozenset[int]
    context: int

    def compile(self, device: Device, variant: str) -> Manifest:
        graph = self.graph
        program = compiler.compile_graph(
            graph, device, precision=self.precision, variant=variant, constants=self.constants
        )
        return Manifest(program, graph.scalars, self.weights, graph.constants, self.context)

    def explain(self, device: Device, variant: str) -> compiler.Explanation:
        return compiler.explain(
            self.graph, device, precision=self.precision, variant=variant, constants=self.constants
        )


# The tables that a model makes are read back at once, so they need no other device.
@default_device("cpu")
def trace_step(
    checkpoint: Checkpoint,
    weights: str,
    kv_dtype: DType | None = None,
    *,
    extended: bool = False,
    device: Device | None = None,
) -> TracedStep:
    """Trace on types alone. Of the weights, this needs only the files' headers."""
    model, stored = read_model(checkpoint, extended=extended)
    mode = WEIGHT_MODES[weights]
    types = weight_types(model, stored, mode)
    specs = {name: TensorSpec(x.shape, types[name]) for name, x in model.named_parameters().items()}
    matrices = {types[name] for name in specs if _is_matrix(model, name, stored[name])}
    is_exact = matrices == {DType.FP32}
    if matrices == {WEIGHT_MODES["int8"].matrices}:
        mode = WEIGHT_MODES["int8"]

    geometry = model.geometry
    kv_dtype = kv_dtype or (DType.FP32 if is_exact else narrow_dtype(device, geometry.head_width))
    pages = LayerCache.specs(PAGES, PAGE_TOKENS, geometry.kv_heads, geometry.head_width, kv_dtype)
    first_page = len(STEP_INPUTS)
    first_weight = first_page + len(pages) * geometry.layers

    def step(*arguments: Tensor) -> list[Tensor]:
        model.load_parameters(dict(zip(specs, arguments[first_weight:], strict=True)))
        inputs = dict(zip(STEP_INPUTS, arguments, strict=False))
        return forward(
            model, partial(_project, mode=mode), arguments[first_page:first_weight], inputs
        )

    graph = tw.trace(
        step,
        *(TensorSpec(shape, dtype) for dtype, shape in STEP_INPUTS.values()),
        *pages * geometry.layers,
        *specs.values(),
        donate={page: output for output, page in enumerate(range(first_page, first_weight), 2)},
    )
    return TracedStep(
        graph,
        Precision.ACCURACY if is_exact else Precision.SPEED,
        tuple(specs),
        frozenset(range(first_weight, first_weight + len(specs))),
        geometry.context,
    )


def _project(x: Tensor, weight: Tensor, mode: WeightMode) -> Tensor:
    if not mode.refines_output or not isinstance(weight.dtype, Quantized):
        return nn.linear(x, weight)
    coarse = tw.dequantize(tw.quantize(x, INT8_ACTIVATIONS))
    # As rows of one product, the two terms share one read of the weights.
    terms = nn.linear(tw.concat([coarse[None], (x - coarse)[None]]), weight)
    return terms[0] + terms[1]


def weight_types(
    model: LanguageModel, stored: Mapping[str, StoredTensor], mode: WeightMode
) -> dict[str, ElementType]:
    """The type that each parameter is held in."""

    def choose(name: str, inputs: Dim) -> ElementType:
        own = stored[name].dtype
        if not _is_matrix(model, name, stored[name]):
            return own if isinstance(own, DType) else DType.FP32
        wanted = (mode.output if name == model.output_key else mode.matrices) or own
        # `quantize` gives 6 bits to some matrices of an `int4` model.
        if (wanted, own) == (Quantized(INT4_BLOCKS), Quantized(INT6_BLOCKS)):
            return own
        # Rows that do not divide into blocks stay as they are.
        return own if isinstance(wanted, Quantized) and inputs % wanted.format.group else wanted

    return {name: choose(name, x.shape[-1]) for name, x in model.named_parameters().items()}


def _is_matrix(model: LanguageModel, name: str, stored: StoredTensor) -> bool:
    return len(stored.shape) == 2 and not name.endswith((*model.unquantized_keys, DOWN, UP))

"""A checkpoint's model, traced to the one graph that `llm.step` describes."""

from dataclasses import dataclass

import tilework.tensor as tw
from tilework import compiler, nn
from tilework.dtypes import INT8_ACTIVATIONS, BlockFormat, DType, ElementType, Quantized
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.safetensors import StoredTensor
from tilework.ir import Graph
from tilework.llm.manifest import Manifest, Weight
from tilework.llm.options import WEIGHT_MODES, WeightMode
from tilework.llm.step import PAGE_TOKENS, PAGES, STEP_INPUTS
from tilework.models import LanguageModel, read_model
from tilework.nn.kv_cache import LayerCache, Placement
from tilework.ops.registry import Precision
from tilework.runtime import Device, default_device
from tilework.tensor import Tensor, TensorSpec


@dataclass(frozen=True)
class TracedStep:
    graph: Graph
    precision: Precision
    weights: tuple[Weight, ...]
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
def trace_step(checkpoint: Checkpoint, weights: str, kv_dtype: DType | None = None) -> TracedStep:
    """Trace on types alone. Of the weights, this needs only the files' headers."""
    model, stored = read_model(checkpoint)
    mode = WEIGHT_MODES[weights]
    specs = {
        name: TensorSpec(parameter.shape, _element_type(model, name, stored[name], mode))
        for name, parameter in model.named_parameters().items()
    }
    is_exact = (mode.matrices or specs[model.output_key].dtype) is DType.FP32

    geometry = model.geometry
    kv_dtype = kv_dtype or (DType.FP32 if is_exact else DType.FP16)
    pages = LayerCache.specs(PAGES, PAGE_TOKENS, geometry.kv_heads, geometry.head_width, kv_dtype)
    first_page = len(STEP_INPUTS)
    first_weight = first_page + len(pages) * geometry.layers

    def step(*arguments: Tensor) -> list[Tensor]:
        model.load_parameters(dict(zip(specs, arguments[first_weight:], strict=True)))
        inputs = dict(zip(STEP_INPUTS, arguments, strict=False))
        return _step(model, mode, arguments[first_page:first_weight], **inputs)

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
        tuple(Weight(stored[name].key, name.endswith(model.transposed_keys)) for name in specs),
        frozenset(range(first_weight, first_weight + len(specs))),
        geometry.context,
    )


def _step(
    model: LanguageModel,
    mode: WeightMode,
    pages: tuple[Tensor, ...],
    *,
    tokens: Tensor,
    positions: Tensor,
    slots: Tensor,
    starts: Tensor,
    page_table: Tensor,
    rows: Tensor,
    temperature: Tensor,
    top_k: Tensor,
    top_p: Tensor,
    seeds: Tensor,
) -> list[Tensor]:
    placement = Placement(positions, slots, starts, page_table)
    caches = [LayerCache(k, v, placement) for k, v in zip(pages[::2], pages[1::2], strict=True)]
    output = nn.loaded(model.named_parameters()[model.output_key])
    logits = _project(model(tokens, positions, caches, rows), output, mode)
    sampled = nn.sample(logits, temperature, top_k, top_p, seeds, tw.take(positions, rows))
    return [logits, sampled, *(pages for cache in caches for pages in (cache.keys, cache.values))]


def _project(x: Tensor, weight: Tensor, mode: WeightMode) -> Tensor:
    if not mode.refines_output or not isinstance(weight.dtype, Quantized):
        return nn.linear(x, weight)
    coarse = tw.dequantize(tw.quantize(x, INT8_ACTIVATIONS))
    # As rows of one product, the two terms share one read of the weights.
    terms = nn.linear(tw.concat([coarse[None], (x - coarse)[None]]), weight)
    return terms[0] + terms[1]


def _element_type(
    model: LanguageModel, name: str, stored: StoredTensor, mode: WeightMode
) -> ElementType:
    if len(stored.shape) != 2 or name in model.position_keys:
        return stored.dtype
    wanted = mode.output if name == model.output_key else mode.matrices
    if not isinstance(wanted, BlockFormat):
        return wanted or stored.dtype
    inputs = stored.shape[0 if name.endswith(model.transposed_keys) else 1]
    # Rows that do not divide into blocks stay as they are.
    return stored.dtype if inputs % wanted.group else Quantized(wanted)

"""The back end itself: AOT Autograd makes functional ATen graphs, and each is partitioned."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._dispatch.python import no_python_dispatcher
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import CompileContext, TracingContext
from torch.nn.functional import interpolate, scaled_dot_product_attention
from torch.utils._pytree import tree_leaves

from tilework.errors import ArgumentError, UnsupportedError
from tilework.runtime import get_device
from tilework.tensor.compiling.frozen import check_precision
from tilework.torch.operators import decompositions
from tilework.torch.partition import partition
from tilework.torch.stage import Options
from tilework.torch.training import dropout, split_joint

_OLDEST_TORCH = "2.13"
_DEFAULTS: dict[str, Any] = {
    "precision": "fp32",
    "device": None,
    "threads": None,
    "pack_weights": True,
}

# For each function that Dynamo compiles, however often, the operators that a warning has named.
_named = defaultdict[object, set[str]](set)


class FallbackWarning(UserWarning):
    """Some operators of a compiled graph run in PyTorch."""


def backend(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """What `torch.compile(..., backend="tilework")` calls. `mode` changes nothing."""
    if torch.__version__ < _OLDEST_TORCH:
        raise UnsupportedError(f"PyTorch is {torch.__version__}. Install {_OLDEST_TORCH} or later.")
    for function, whole in _KEPT_WHOLE.items():
        for node in module.graph.find_nodes(op="call_function", target=function):
            node.target = whole
    module.recompile()
    chosen = _read_options(options or {})
    # Quantized products would spoil gradients.
    training = chosen._replace(precision="fp32") if chosen.precision == "int8" else chosen
    compilation = CompileContext.current_compile_id()
    named = _named[compilation.frame_id] if compilation else set()
    compiled: Callable[..., Any] = aot_module_simplified(
        module,
        example_inputs,
        inference_compiler=partial(_compile_graph, named, chosen),
        fw_compiler=partial(_compile_graph, named, training, is_training=True),
        bw_compiler=partial(_compile_backward, named, training),
        partition_fn=split_joint,
        decompositions=decompositions() | {torch.ops.aten.native_dropout.default: dropout},
    )
    return compiled


# `torch.compiler.reset` calls this.
backend.reset = _named.clear  # type: ignore[attr-defined]


def _read_options(given: Mapping[str, Any]) -> Options:
    if unknown := sorted(given.keys() - _DEFAULTS.keys()):
        raise ArgumentError(f"There is no option {unknown[0]!r}. Use {', '.join(_DEFAULTS)}.")
    precision, device, threads, packs = (_DEFAULTS | {**given}).values()
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ArgumentError(f"threads cannot be {threads!r}. Use a positive integer.")
    return Options(get_device(device), check_precision(precision), threads, bool(packs))


def _attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    attn_mask: torch.Tensor | None = None,
    *rest: Any,
    **named: Any,
) -> torch.Tensor:
    """PyTorch would spell attention out unless its operands had four axes, or the mask two."""
    operands: list[Any] = [query, key, value, attn_mask]
    ranks = {query.ndim, key.ndim, value.ndim}
    is_whole = ranks == {4} and (attn_mask is None or attn_mask.ndim in (2, 4))
    if is_whole or max(ranks) > 4 or query.is_nested:
        return scaled_dot_product_attention(*operands, *rest, **named)
    lifted: list[Any] = [x if x is None else x[(None,) * (4 - x.ndim)] for x in operands]
    y = scaled_dot_product_attention(*lifted, *rest, **named)
    return y[(0,) * (4 - max(ranks))].contiguous()


def _interpolate(
    input: torch.Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    *rest: Any,
    **named: Any,
) -> Any:
    """PyTorch's Python rules would spell it out as gathers. Its own take only fixed sizes."""
    numbers = tree_leaves([*input.shape, size, scale_factor])
    is_fixed = not any(isinstance(n, torch.SymInt | torch.SymFloat) for n in numbers)
    is_whole = is_fixed and mode.endswith(("linear", "cubic")) and input.is_floating_point()
    with no_python_dispatcher() if is_whole else nullcontext():
        return interpolate(input, size, scale_factor, mode, *rest, **named)


_KEPT_WHOLE: dict[Any, Any] = {scaled_dot_product_attention: _attention, interpolate: _interpolate}


def _compile_graph(
    named: set[str],
    options: Options,
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    is_training: bool = False,
) -> Callable[[list[Any]], Any]:
    weights = _steady_inputs(is_training) if options.pack_weights else ()
    split, refusals = partition(module, weights, options)
    if new := [name + (why and f" ({why})") for name, why in refusals.items() if name not in named]:
        message = (
            f"Tilework leaves these operators to PyTorch, and runs the rest: {', '.join(new)}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
        named.update(refusals)

    def run(arguments: list[Any]) -> Any:
        return split.forward(arguments)

    # AOT Autograd then passes the arguments as one list.
    run._boxed_call = True  # type: ignore[attr-defined]
    return run


def _compile_backward(named: set[str], options: Options, *graph: Any) -> Any:
    """This and its result are called after the back end has returned, where Dynamo may be on."""
    unseen: Any = torch.compiler.disable
    return unseen(unseen(_compile_graph)(named, options._replace(pack_weights=False), *graph))


def _steady_inputs(is_training: bool) -> set[int]:
    """Positions of the parameters and buffers that neither the graph nor an optimizer writes."""
    metadata: Any = TracingContext.get().fw_metadata
    trained = {i for i, x in enumerate(metadata.input_info) if is_training and x.requires_grad}
    return {*metadata.static_input_indices} - {*metadata.mutated_inp_runtime_indices, *trained}

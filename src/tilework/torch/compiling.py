"""The back end itself: AOT Autograd makes functional ATen graphs, and each is partitioned."""

import warnings
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import CompileContext, TracingContext

from tilework.errors import ArgumentError
from tilework.runtime import get_device
from tilework.tensor.compiling.frozen import check_precision
from tilework.torch.operators import decompositions
from tilework.torch.partition import partition
from tilework.torch.stage import Options

_DEFAULTS = {"precision": "fp32", "device": None, "threads": None, "pack_weights": True}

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
    chosen = _read_options(options or {})
    # Rounded or quantized products would spoil gradients.
    exact = chosen._replace(precision="fp32")
    compilation = CompileContext.current_compile_id()
    compile_graph = partial(_compile_graph, _named[compilation.frame_id] if compilation else set())
    compiled: Callable[..., Any] = aot_module_simplified(
        module,
        example_inputs,
        inference_compiler=partial(compile_graph, chosen),
        fw_compiler=partial(compile_graph, exact),
        bw_compiler=partial(compile_graph, exact._replace(pack_weights=False)),
        decompositions=decompositions(),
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


# A backward graph is compiled and run after the back end has returned, where Dynamo may be on.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _compile_graph(
    named: set[str], options: Options, module: fx.GraphModule, example_inputs: Sequence[Any]
) -> Callable[[list[Any]], Any]:
    split, refusals = partition(module, _steady_inputs() if options.pack_weights else (), options)
    if new := [name + (why and f" ({why})") for name, why in refusals.items() if name not in named]:
        message = (
            f"Tilework leaves these operators to PyTorch, and runs the rest: {', '.join(new)}."
        )
        warnings.warn(message, FallbackWarning, stacklevel=2)
        named.update(refusals)

    def run(arguments: list[Any]) -> Any:
        return split.forward(*arguments)

    compiled: Any = run if options.pack_weights else torch.compiler.disable(run)
    compiled._boxed_call = True
    return compiled  # type: ignore[no-any-return]


def _steady_inputs() -> set[int]:
    """The positions of the parameters and buffers that the graph does not write."""
    metadata: Any = TracingContext.get().fw_metadata
    return {*metadata.static_input_indices} - {*metadata.mutated_inp_runtime_indices}

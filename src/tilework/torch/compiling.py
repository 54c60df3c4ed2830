"""The back end itself: AOT Autograd makes functional ATen graphs, and each is partitioned."""

import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._functorch.aot_autograd import aot_module_simplified
from torch._guards import TracingContext

from tilework.errors import ArgumentError
from tilework.runtime import get_device
from tilework.tensor.compiling.frozen import check_precision
from tilework.torch.operators import decompositions
from tilework.torch.partition import partition
from tilework.torch.stage import Options

_OPTIONS = {"precision": "fp32", "device": None, "threads": None, "pack_weights": True}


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
    chosen, packs = _read_options(options or {})
    # Rounded or quantized products would spoil gradients.
    exact = chosen._replace(precision="fp32")
    compiled: Callable[..., Any] = aot_module_simplified(
        module,
        example_inputs,
        inference_compiler=_compiler(chosen, packs),
        fw_compiler=_compiler(exact, packs),
        bw_compiler=_compiler(exact, packs=False),
        decompositions=decompositions(),
    )
    return compiled


def _read_options(given: Mapping[str, Any]) -> tuple[Options, bool]:
    if unknown := sorted(given.keys() - _OPTIONS.keys()):
        raise ArgumentError(f"There is no option {unknown[0]!r}. Use {', '.join(_OPTIONS)}.")
    precision, device, threads, packs = (_OPTIONS | {**given}).values()
    if threads is not None and (type(threads) is not int or threads < 1):
        raise ArgumentError(f"threads cannot be {threads!r}. Use a positive integer.")
    return Options(get_device(device), check_precision(precision), threads), bool(packs)


def _compiler(options: Options, packs: bool) -> Callable[..., Any]:
    # A backward graph is compiled and run outside the back end's call, where Dynamo may be on.
    @torch.compiler.disable
    def compile_graph(module: fx.GraphModule, example_inputs: Sequence[Any]) -> Any:
        split, refusals = partition(module, _steady_inputs() if packs else [], options)
        _warn(refusals)
        forward = split.forward if packs else torch.compiler.disable(split.forward)

        def run(arguments: list[Any]) -> Any:
            return forward(*arguments)

        run._boxed_call = True  # type: ignore[attr-defined]
        return run

    return compile_graph


def _steady_inputs() -> list[int]:
    """The positions of the parameters and buffers that the graph does not write."""
    metadata: Any = TracingContext.get().fw_metadata
    return [i for i in metadata.static_input_indices if not metadata.input_info[i].mutates_data]


def _warn(refusals: Mapping[str, str]) -> None:
    if names := [f"{name} ({why})" if why else name for name, why in refusals.items()]:
        warnings.warn(
            f"Tilework leaves these operators to PyTorch, and runs the rest: {', '.join(names)}.",
            FallbackWarning,
            stacklevel=2,
        )

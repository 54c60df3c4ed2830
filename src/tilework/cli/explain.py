"""`tilework explain`: what the compiler makes of a model, at each stage."""

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, Annotated

from typer import Option

from tilework.cli.arguments import Compiling, ModelName, with_groups
from tilework.cli.terminal import print_table
from tilework.errors import ArgumentError
from tilework.llm.loading import open_model
from tilework.llm.modes import parse_weights
from tilework.llm.options import check_variant
from tilework.runtime import get_device

if TYPE_CHECKING:
    from tilework.compiler import KernelReport


@with_groups
def explain(
    name: ModelName,
    model: Compiling,
    stage: Annotated[
        str | None,
        Option(help="graph, optimized or memory; or, for kernels, tile, loop or the device's own."),
    ] = None,
    kernel: Annotated[str | None, Option(help="Show only the kernel with this name.")] = None,
) -> None:
    """Show a model's kernels and how each was chosen, or one stage of its compilation."""
    from tilework.llm.tracing import trace_step

    weights, target = parse_weights(model.weights), get_device(model.device)
    check_variant(model.variant)
    step = trace_step(open_model(name, model.revision), weights, device=target)
    explanation = step.explain(target, model.variant)
    kernels = [report for report in explanation.kernels if kernel in (None, report.name)]
    if not kernels:
        names = ", ".join(report.name for report in explanation.kernels)
        raise ArgumentError(f"The model has no kernel {kernel!r}. Use one of {names}.")

    whole = {
        "graph": explanation.graph,
        "optimized": explanation.optimized,
        "memory": explanation.memory,
    }
    if stage in whole:
        print(whole[stage])
        return
    # The stages after the tile IR are the device's own.
    stages = [*whole, *kernels[0].listings()]
    if stage is None:
        print_table(["Kernel", "Launches", "Operation", "Variant", "Fusion", "Why"], _rows(kernels))
        print(f"\nTo see a stage, add --stage and one of {', '.join(stages)}.")
        print("To see one kernel, add --kernel and its name.")
    elif stage in stages:
        for report in kernels:
            print(f"=== {report.name} ===\n{report.listings()[stage]}\n")
    else:
        raise ArgumentError(f"There is no stage {stage!r}. Use one of {', '.join(stages)}.")


def _rows(kernels: Sequence["KernelReport"]) -> Iterator[list[object]]:
    for report in kernels:
        for index, choice in enumerate(report.operations):
            heading = ["", ""] if index else [report.name, str(report.launches)]
            yield [*heading, choice.name, choice.variant, choice.fusion, choice.reason]

"""`tilework profile`: the time that each kernel of a script, a saved graph or a model takes."""

import os
import runpy
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from tilework.cli.arguments import DeviceName, Revision, Weights
from tilework.errors import ArgumentError, NotFoundError
from tilework.runtime import default_device, get_device

if TYPE_CHECKING:
    from tilework.ir import TensorIr
    from tilework.tensor import Tensor
    from tilework.tensor.profiling import Profile

_PROMPT = "The quick brown fox jumps over the lazy dog."


def profile(
    target: Annotated[str, Argument(help="A Python script, a saved graph, or a model.")],
    arguments: Annotated[
        list[str] | None,
        Argument(help="A script's arguments, a graph's sizes as in n=128, or a model's prompt."),
    ] = None,
    trace: Annotated[Path | None, Option(help="Write a trace that Perfetto opens here.")] = None,
    device: DeviceName = None,
    repeat: Annotated[int, Option(min=1, help="Calls of a graph, or tokens of a model.")] = 16,
    weights: Weights = "auto",
    revision: Revision = None,
) -> None:
    """Time each kernel, and show its share of the roofline. Put `--` before a script's options."""
    from tilework.tensor.profiling import Profile

    path, rest, recorded = Path(target), arguments or [], Profile()
    if trace and (os.path.isdir(trace) or not os.path.isdir(trace.parent)):
        raise ArgumentError(f"Cannot write {trace}. Name a file in a folder that exists.")
    status = None
    with default_device(get_device(device)):
        if path.suffix == ".py":
            status = _run_script(recorded, path, rest)
        elif os.path.isfile(path):
            _run_graph(recorded, path, rest, repeat)
        else:
            _run_model(recorded, target, rest, repeat, weights=weights, revision=revision)
    print(recorded)
    if trace:
        recorded.save(trace)
    if status:
        sys.exit(status)


def _run_script(recorded: "Profile", path: Path, arguments: Sequence[str]) -> str | int | None:
    """Gives what the script passed to `sys.exit`."""
    if not os.path.isfile(path):
        raise NotFoundError(f"There is no script {path}. Check its path.")
    saved = sys.argv, sys.path
    sys.argv, sys.path = [str(path), *arguments], [str(path.resolve().parent), *sys.path]
    try:
        with recorded:
            runpy.run_path(str(path), run_name="__main__")
    except SystemExit as exit:
        return exit.code
    finally:
        sys.argv, sys.path = saved
    return None


def _run_graph(recorded: "Profile", path: Path, arguments: Sequence[str], calls: int) -> None:
    from tilework.ir import Graph, symbols

    graph = Graph.load(path)
    inputs = graph.inputs[: len(graph.inputs) - len(graph.constants)]
    names = sorted({name for x in inputs for size in x.shape for name in symbols(size)})
    given = {name: size for name, _, size in (text.partition("=") for text in arguments)}
    if sorted(given) != names or not all(size.isdecimal() for size in given.values()):
        wanted = " ".join(f"{name}=128" for name in names) or "nothing"
        raise ArgumentError(f"After {path}, give the graph's symbolic sizes: {wanted}.")
    tensors = [_example(x, {name: int(size) for name, size in given.items()}) for x in inputs]
    graph(*tensors)
    with recorded:
        for _ in range(calls):
            graph(*tensors)


def _example(x: "TensorIr", sizes: dict[str, int]) -> "Tensor":
    """Zero bytes are a value of every type, and an index into every tensor."""
    import numpy as np

    from tilework.dtypes import storage_bytes
    from tilework.ir import evaluate
    from tilework.tensor import Tensor

    shape = tuple(evaluate(size, sizes) for size in x.shape)
    return Tensor.from_storage(np.zeros(storage_bytes(x.dtype, shape), np.uint8), shape, x.dtype)


def _run_model(
    recorded: "Profile", name: str, words: Sequence[str], tokens: int, **options: Any
) -> None:
    from tilework import llm

    if unknown := [word for word in words if word.startswith("--")]:
        raise ArgumentError(f"There is no option {unknown[0]}. See `tilework profile --help`.")
    model, prompt = (
        llm.load(name, speculate=False, prefix_cache=False, **options),
        " ".join(words) or _PROMPT,
    )
    # The first steps fault the weights in.
    model.generate([0], max_tokens=2, ignore_eos=True)
    with recorded:
        model.generate(prompt, max_tokens=tokens, ignore_eos=True)

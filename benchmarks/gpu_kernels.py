"""Single BF16 kernels, timed against PyTorch's and checked against its FP32 results."""

import sys
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from itertools import chain

import torch
from gpu_bench import REPEATS, Bench, median_seconds, print_result, torch_seconds
from torch.nn import functional

import tilework as tw
from tilework.ops import DEFAULT_VARIANT, Precision

# Of a row's largest element: a few roundings to BF16, each of which costs up to 2 ** -8.
TOLERANCE = 0.02


@dataclass(frozen=True)
class Case:
    title: str
    ours: Callable[..., tw.Tensor]
    theirs: Callable[..., torch.Tensor]
    shapes: list[tuple[int, ...]]
    target: float
    # A case that counts its arithmetic is held to PyTorch's speed, and any other to the bandwidth.
    operations: int | None = None


def products(is_tiny: bool) -> list[Case]:
    n = 128 if is_tiny else 4096
    heads, length, width = (2, 128, 64) if is_tiny else (32, 4096, 128)
    return [
        Case(f"BF16 matmul at {n}", tw.matmul, torch.matmul, [(n, n)] * 2, 0.85, 2 * n**3),
        Case(
            f"Causal attention at {length}",
            partial(tw.nn.attention, causal=True),
            partial(functional.scaled_dot_product_attention, is_causal=True),
            [(1, heads, length, width)] * 3,
            0.8,
            2 * heads * length**2 * width,
        ),
    ]


def streams(is_tiny: bool) -> list[Case]:
    rows = (64, 256) if is_tiny else (32768, 4096)
    return [
        Case(
            "Fused elementwise, silu(a) * b + c",
            lambda a, b, c: tw.nn.silu(a) * b + c,
            lambda a, b, c: functional.silu(a) * b + c,
            [rows] * 3,
            0.85,
        ),
        Case(
            "RMS norm",
            partial(tw.nn.rms_norm, eps=1e-5),
            lambda x, weight: functional.rms_norm(x, weight.shape, weight, eps=1e-5),
            [rows, rows[1:]],
            0.85,
        ),
        Case("Softmax", tw.nn.softmax, partial(torch.softmax, dim=-1), [rows], 0.85),
    ]


def time_tilework(
    case: Case, inputs: list[torch.Tensor], bench: Bench, variant: str
) -> tuple[float, torch.Tensor]:
    """The seconds of one call, from a Program that makes `REPEATS` of them, and its result."""
    count, device = len(inputs), tw.runtime.get_device(bench.device)

    def repeated(*xs: tw.Tensor) -> list[tw.Tensor]:
        return [case.ours(*xs[start : start + count]) for start in range(0, len(xs), count)]

    # Each call has arguments of its own, or the compiler would merge them all into one.
    specs = [tw.TensorSpec(shape, tw.bfloat16) for shape in case.shapes] * REPEATS
    graph = tw.trace(repeated, *specs)
    program = tw.compiler.compile_graph(graph, device, precision=Precision.SPEED, variant=variant)
    memory, executable = device.device_memory, device.load(program)
    operands = [memory.wrap(x.view(torch.uint8).cpu().numpy()) for x in inputs]
    results = [memory.allocate(spec.nbytes) for spec in program.buffers[len(specs) :]]
    for position, buffer in enumerate(chain(operands * REPEATS, results)):
        executable.bind(position, buffer)
    executable.bind_scalars(graph.scalars)
    seconds = median_seconds(partial(executable.run, {})) / REPEATS
    return seconds, torch.from_numpy(results[-1].read()).view(torch.bfloat16)


def compare(case: Case, bench: Bench, variant: str) -> bool:
    """Print the case's row, and say whether its output is right."""
    torch.manual_seed(0)
    inputs = [torch.randn(shape, device=bench.torch_device).bfloat16() for shape in case.shapes]
    ours, result = time_tilework(case, inputs, bench, variant)
    theirs = torch_seconds(case.theirs, *inputs)

    expected = case.theirs(*(x.float() for x in inputs))
    error = (result.to(expected.device).view(expected.shape) - expected).abs()
    is_right = bool((error <= TOLERANCE * expected.abs().amax(-1, keepdim=True)).all())

    if case.operations:
        figures = [f"{case.operations / seconds / 1e12:,.2f} TFLOP/s" for seconds in (ours, theirs)]
        ratio, of = theirs / ours, "PyTorch"
    else:
        nbytes = sum(x.nbytes for x in (*inputs, result))
        figures = [f"{nbytes / seconds / 1e9:,.1f} GB/s" for seconds in (ours, theirs)]
        ratio, of = nbytes / ours / bench.bandwidth, "bandwidth"
    title = case.title if variant == DEFAULT_VARIANT else f"{case.title}, {variant}"
    print_result(title, *figures, ratio, of, case.target, is_right=is_right)
    return is_right


def compare_all(cases: list[Case], bench: Bench, variant: str) -> None:
    sys.exit(sum(not compare(case, bench, variant) for case in cases))


def compare_default(bench: Bench) -> None:
    compare_all(streams(bench.is_tiny) + products(bench.is_tiny), bench, DEFAULT_VARIANT)


def compare_on_matrix_unit(bench: Bench) -> None:
    compare_all(products(bench.is_tiny), bench, "matrix")

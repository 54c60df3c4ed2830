"""What the parts of the GPU benchmark share: the devices, the clock and the table."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from statistics import median

import torch

ROUNDS = 5
# Calls between two waits for the device, so that the cost of waiting counts for little.
REPEATS = 8


@dataclass(frozen=True)
class Bench:
    device: str
    torch_device: str
    is_tiny: bool
    # In bytes a second.
    bandwidth: float


def median_seconds(run: Callable[[], object]) -> float:
    """`run` must wait for its device. Its first call, which may compile, is not timed."""
    run()
    seconds = []
    for _ in range(ROUNDS):
        start = time.perf_counter()
        run()
        seconds.append(time.perf_counter() - start)
    return median(seconds)


def torch_seconds(function: Callable[..., object], *inputs: torch.Tensor) -> float:
    def run() -> None:
        for _ in range(REPEATS):
            function(*inputs)
        if not inputs[0].is_cpu:
            torch.accelerator.synchronize(inputs[0].device)

    return median_seconds(run) / REPEATS


def measure_bandwidth(torch_device: str, is_tiny: bool) -> float:
    """The faster of PyTorch's copy and its sum, over far more memory than any cache holds."""
    x = torch.rand(1 << (20 if is_tiny else 28), device=torch_device)
    copying = torch_seconds(torch.empty_like(x).copy_, x)
    return max(2 * x.nbytes / copying, x.nbytes / torch_seconds(torch.sum, x))


def print_row(title: str, ours: str, theirs: str, result: str, target: str) -> None:
    """Each row is printed at once, so that a run which is cut short keeps those that it has."""
    print(f"{title:36}{ours:>17}{theirs:>17}   {result:32}{target}".rstrip(), flush=True)


def print_result(
    title: str, ours: str, theirs: str, ratio: float, of: str, target: float, *, is_right: bool
) -> None:
    verdict = "WRONG OUTPUT" if not is_right else "met" if ratio >= target else "missed"
    print_row(title, ours, theirs, f"{ratio:.0%} of {of}", f"{target:.0%}: {verdict}")

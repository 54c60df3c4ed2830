"""Time an AdamW step of GPT-2, beside PyTorch's eager mode and `torch.compile`.

Needs the `bench` extra, and a C++ compiler for `torch.compile`. Run nothing else meanwhile. Each
engine has a process of its own, with an empty cache. None uses dropout, and PyTorch has its fused
optimizer.
"""

import argparse
import os
import resource
import tempfile
import time
from collections.abc import Callable
from itertools import product
from statistics import median
from typing import NamedTuple

import numpy as np
from engines import in_own_process
from rich.console import Console
from rich.table import Table

import tilework as tw
from tilework import settings

Step = Callable[[], float]
LEARNING_RATE = 1e-4


def tilework(name: str, tokens: np.ndarray, precision: str) -> Step:
    model, batch = tw.train.load(name), tw.train.pack(tokens)
    optimizer = tw.optim.AdamW(model, lr=LEARNING_RATE)

    @tw.jit(precision=precision)
    def step(batch: tw.train.Batch) -> tw.Tensor:
        loss, gradients = tw.value_and_grad(tw.train.Trainable.loss)(model, batch)
        optimizer.step(gradients)
        return loss

    return lambda: float(step(batch))


def pytorch(name: str, tokens: np.ndarray, precision: str, compiles: bool = False) -> Step:
    import torch
    from transformers import AutoModelForCausalLM

    torch.set_num_threads(settings.threads())
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    optimizer = torch.optim.AdamW(model.parameters(), lr=LEARNING_RATE, fused=True)
    inputs, targets = torch.tensor(tokens[:, :-1]), torch.tensor(tokens[:, 1:])

    @torch.compile(disable=not compiles)
    def loss_of(inputs: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            logits = model(inputs, use_cache=False).logits
            return torch.nn.functional.cross_entropy(logits.flatten(0, 1), targets.flatten())

    def step() -> float:
        loss = loss_of(inputs, targets)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


ENGINES = {
    "PyTorch": pytorch,
    "torch.compile": lambda *arguments: pytorch(*arguments, compiles=True),
    "Tilework": tilework,
}


class Result(NamedTuple):
    seconds: float
    first_seconds: float
    peak_bytes: int
    second_loss: float


def measure(engine: str, name: str, size: str, precision: str, budget: float) -> Result:
    texts, length = map(int, size.split("x"))
    tokens = np.random.default_rng(0).integers(10_000, size=(texts, length + 1))
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWORK_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = cache
        times, losses = [time.perf_counter()], []
        step = ENGINES[engine](name, tokens, precision)
        while len(losses) < 3 or times[-1] - times[1] < budget:
            losses.append(step())
            times.append(time.perf_counter())
    first, *others = np.diff(times)
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
    return Result(median(others), first, peak, losses[1])


def compare(title: str, results: dict[str, Result]) -> Table:
    table = Table(title, "ms", "Speed-up", "Peak MB", "Share", "To the first step, s", "Loss")
    peers = [result for engine, result in results.items() if engine != "Tilework"]
    for engine, (seconds, first, peak, loss) in results.items():
        speed = share = ""
        if engine == "Tilework" and peers:
            speed = f"{min(x.seconds for x in peers) / seconds:.2f}x"
            share = f"{peak / min(x.peak_bytes for x in peers):.0%}"
        cells = f"{seconds * 1e3:,.0f}", speed, f"{peak / 1e6:,.0f}", share, f"{first:.1f}"
        table.add_row(engine, *cells, f"{loss:.4f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="openai-community/gpt2")
    parser.add_argument("--sizes", nargs="+", default=["4x64", "4x512"], help="texts x tokens")
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--seconds", type=float, default=5, help="of steps, for each engine")
    options = parser.parse_args()
    for size, precision in product(options.sizes, options.precisions):
        arguments = options.model, size, precision, options.seconds
        results = {each: in_own_process(measure, each, *arguments) for each in options.engines}
        Console(width=120).print(compare(f"{size}, {precision}", results))


if __name__ == "__main__":
    main()

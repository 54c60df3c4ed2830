"""Time an epoch of examples/fashion_mnist.py, beside PyTorch's eager mode and `torch.compile`.

Needs the `bench` extra, and a C++ compiler for `torch.compile`. Run nothing else meanwhile. Engines
take turns, so that a slow spell falls on them all. They start from the same weights and see the
same batches, and PyTorch has its fused optimizer. The other networks train on noise.
"""

import argparse
import runpy
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise, product
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch
from rich.console import Console
from rich.table import Table

import tilework as tw
from tilework import settings

example = SimpleNamespace(**runpy.run_path(Path(__file__).parents[1] / "examples/fashion_mnist.py"))
Step = Callable[[np.ndarray, np.ndarray], float]
LEARNING_RATE, TURNS = 1e-3, 6


def normed(nn, inputs: int, outputs: int, window: int, stride: int = 1, groups: int = 1):
    convolution = nn.Conv2d(inputs, outputs, window, stride, window // 2, groups=groups, bias=False)
    return nn.Sequential(convolution, nn.BatchNorm2d(outputs))


def on_colours(nn, block: Callable, widths: list[int]):
    """Each block that widens the image halves its sides."""
    blocks = (block(a, b, 1 if a == b else 2) for a, b in pairwise(widths))
    head = nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(widths[-1], 10)
    return nn.Sequential(normed(nn, 3, widths[0], 3), nn.ReLU(), *blocks, *head)


def resnet(nn):
    class Block(nn.Module):
        def __init__(self, inputs: int, outputs: int, stride: int) -> None:
            super().__init__()
            first, second = normed(nn, inputs, outputs, 3, stride), normed(nn, outputs, outputs, 3)
            self.branch, self.relu = nn.Sequential(first, nn.ReLU(), second), nn.ReLU()
            self.shortcut = normed(nn, inputs, outputs, 1, stride) if stride > 1 else nn.Identity()

        def forward(self, x):
            return self.relu(self.branch(x) + self.shortcut(x))

    return on_colours(nn, Block, [32, 32, 64, 128])


def depthwise(nn):
    def block(inputs: int, outputs: int, stride: int):
        spatial = normed(nn, inputs, inputs, 3, stride, groups=inputs)
        return nn.Sequential(spatial, nn.ReLU(), normed(nn, inputs, outputs, 1), nn.ReLU())

    return on_colours(nn, block, [32, 32, 64, 64, 128, 128])


NETWORKS = {"example": example.classifier, "resnet": resnet, "depthwise": depthwise}


def tilework(network: Callable, weights: dict, precision: str) -> Step:
    model = network(tw.nn)
    model.load_state_dict({name: tw.asarray(x.numpy()) for name, x in weights.items()})
    return example.trainer(model, LEARNING_RATE, precision)


def pytorch(
    network: Callable, weights: dict, precision: str, compiles: bool = False, is_last: bool = False
) -> Step:
    layout = torch.channels_last if is_last else torch.contiguous_format
    model = network(torch.nn).to(memory_format=layout)
    model.load_state_dict(weights)
    optimizer = torch.optim.AdamW(
        model.parameters(), LEARNING_RATE, weight_decay=example.WEIGHT_DECAY, fused=True
    )

    @torch.compile(disable=not compiles, dynamic=False)
    def loss_of(images: torch.Tensor, classes: torch.Tensor) -> torch.Tensor:
        with torch.autocast("cpu", enabled=precision == "bf16"):
            return torch.nn.functional.cross_entropy(
                model(images.to(memory_format=layout)), classes
            )

    def step(images: np.ndarray, classes: np.ndarray) -> float:
        loss = loss_of(torch.from_numpy(images), torch.from_numpy(classes))
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


ENGINES = {
    "eager": pytorch,
    "eager-last": partial(pytorch, is_last=True),
    "compile": partial(pytorch, compiles=True),
    "compile-last": partial(pytorch, compiles=True, is_last=True),
    "tilework": tilework,
}


def batches_for(network: str, count: int | None) -> list[tuple[np.ndarray, np.ndarray]]:
    if network == "example":
        images, classes = example.read(example.DATA, "train")
    else:
        random, size = np.random.default_rng(0), (count or 30) * example.BATCH
        images, classes = (
            random.random((size, 3, 32, 32), np.float32),
            random.integers(10, size=size),
        )
    starts = range(0, len(images) - example.BATCH + 1, example.BATCH)[:count]
    return [(images[i : i + example.BATCH], classes[i : i + example.BATCH]) for i in starts]


def compare(name: str, precision: str, engines: list[str], count: int | None) -> Table:
    torch.manual_seed(0)
    torch.compiler.reset()
    batches, weights = batches_for(name, count), NETWORKS[name](torch.nn).state_dict()
    steps = {engine: ENGINES[engine](NETWORKS[name], weights, precision) for engine in engines}
    for step, batch in product(steps.values(), batches[:3]):
        step(*batch)
    seconds, losses = dict.fromkeys(steps, 0.0), {}
    for turn, (engine, step) in product(range(TURNS), steps.items()):
        start = time.perf_counter()
        losses[engine] = [step(*batch) for batch in batches[turn::TURNS]]
        seconds[engine] += time.perf_counter() - start
    best = min((x for engine, x in seconds.items() if engine != "tilework"), default=np.nan)
    table = Table(f"{name}, {precision}", f"{len(batches)} steps, s", "Step, ms", "Speed", "Loss")
    for engine, total in seconds.items():
        figures = f"{total:.2f}", f"{total / len(batches) * 1e3:.1f}", f"{best / total:.2f}x"
        table.add_row(engine, *figures, f"{np.mean(losses[engine]):.3f}")
    return table


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--networks", nargs="+", choices=NETWORKS, default=["example"])
    parser.add_argument("--precisions", nargs="+", default=["fp32", "bf16"])
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--steps", type=int, help="in place of an epoch")
    options = parser.parse_args()
    if options.steps is not None and options.steps < TURNS:
        parser.error(f"--steps must be at least {TURNS}")
    torch.set_num_threads(settings.threads())
    for name, precision in product(options.networks, options.precisions):
        Console().print(compare(name, precision, options.engines, options.steps))


if __name__ == "__main__":
    main()

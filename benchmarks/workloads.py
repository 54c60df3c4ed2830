"""Everyday programs and networks through each interface, small and large, the worst ratio first.

    python benchmarks/workloads.py [PATTERN]

Array code runs plain and under `jit` beside NumPy. Networks with random weights run as ONNX files
beside ONNX Runtime, and through `torch.compile`, forward and in training, beside PyTorch.
"""

import argparse
import io
import re
import time
import warnings
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import onnx
import onnxruntime
import torch
from timing import best_seconds
from torch import nn

import tilework as tw

# Tilework's call and its peer's. Each gives something that NumPy can read.
Pair = tuple[Callable[[], object], Callable[[], object]]


def k_means(xp, points):
    centres = points[:17]
    nearest = xp.argmin(xp.sum(centres**2, axis=1) - 2 * points @ centres.T, axis=1)
    members = xp.astype(nearest[:, None] == xp.arange(17), xp.float32)
    return members.T @ points / xp.sum(members, axis=0)[:, None]


def n_body(xp, places):
    apart = places[:, None] - places[None]
    return xp.sum(apart * (xp.sum(apart**2, axis=-1, keepdims=True) + 0.1) ** -1.5, axis=1)


def heat(xp, grid):
    for _ in range(4):
        inner = (grid[2:, 1:-1] + grid[:-2, 1:-1] + grid[1:-1, 2:] + grid[1:-1, :-2]) / 4
        grid = xp.pad(inner, 1)
    return grid


def logistic_step(xp, x):
    weights, labels = x[0] / 10, xp.astype(x[:, 0] > 0, xp.float32)
    return weights - (1 / (1 + xp.exp(-(x @ weights))) - labels) @ x / x.shape[0]


def power_iteration(xp, matrix):
    vector = matrix[0]
    for _ in range(8):
        vector = matrix @ vector
        vector = vector / xp.sqrt(vector @ vector)
    return vector


def correlations(xp, x):
    scores = (x - xp.mean(x, axis=0)) / xp.std(x, axis=0)
    return scores.T @ scores / x.shape[0]


def medians(xp, x):
    return xp.sort(x, axis=0)[x.shape[0] // 2]


def colours(xp, image):
    mixed = xp.clip(image @ image[0, :3], -1, 1)
    return xp.mean(xp.reshape(mixed, (-1, 2, image.shape[1] // 2, 2, 3)), axis=(1, 3))


PROGRAMS = {
    k_means: ((300, 10), (200_003, 30)),
    n_body: ((30, 3), (1501, 3)),
    heat: ((50, 50), (2001, 1503)),
    logistic_step: ((200, 13), (100_003, 91)),
    power_iteration: ((60, 60), (1499, 1499)),
    correlations: ((150, 7), (120_011, 41)),
    medians: ((101, 5), (20_001, 70)),
    colours: ((32, 32, 3), (1080, 1920, 3)),
}


class Recurrent(nn.Module):
    def __init__(self, layer: nn.Module) -> None:
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return self.layer(x)[0]


def _mobile() -> list[nn.Module]:
    depthwise = nn.Conv2d(120, 120, 5, stride=2, padding=2, groups=120)
    return [nn.Conv2d(24, 120, 1), nn.Hardswish(), depthwise, nn.ReLU6(), nn.Conv2d(120, 40, 1)]


def _decoder() -> list[nn.Module]:
    first = [nn.ConvTranspose2d(96, 48, 4, stride=2, padding=1), nn.GroupNorm(8, 48), nn.SiLU()]
    return [*first, nn.Upsample(scale_factor=2, mode="bilinear"), nn.Conv2d(48, 3, 3, padding=1)]


def _audio() -> list[nn.Module]:
    dilated = nn.Conv1d(80, 80, 7, dilation=3, padding=9)
    return [dilated, nn.LeakyReLU(), nn.ConvTranspose1d(80, 40, 8, stride=4), nn.Tanh()]


NETWORKS = {
    "perceptron": (
        lambda: [nn.Linear(57, 300), nn.ReLU(), nn.Linear(300, 300), nn.ReLU(), nn.Linear(300, 3)],
        ((1, 57), (3001, 57)),
    ),
    "lstm": (lambda: [Recurrent(nn.LSTM(40, 200))], ((12, 1, 40), (12, 50, 40))),
    "mobile": (_mobile, ((1, 24, 14, 14), (6, 24, 75, 75))),
    "grouped": (
        lambda: [nn.Conv2d(128, 128, 3, padding=1, groups=16), nn.ReLU(), nn.AvgPool2d(2)],
        ((1, 128, 14, 14), (5, 128, 58, 58)),
    ),
    "decoder": (_decoder, ((1, 96, 6, 6), (2, 96, 45, 45))),
    "audio": (_audio, ((1, 80, 50), (2, 80, 4001))),
    "volume": (
        lambda: [nn.Conv3d(12, 24, 3, padding=1), nn.InstanceNorm3d(24), nn.MaxPool3d(2)],
        ((1, 12, 8, 8, 8), (1, 12, 42, 42, 42)),
    ),
}


def _evaluated(function: Callable[..., tw.Tensor], x: tw.Tensor) -> tw.Tensor:
    tw.evaluate(result := function(x))
    return result


def _program(program: Callable, wrap: Callable, x: np.ndarray) -> Pair:
    return partial(_evaluated, wrap(partial(program, tw)), tw.asarray(x)), partial(program, np, x)


def _onnx(module: nn.Module, x: np.ndarray) -> Pair:
    file = io.BytesIO()
    torch.onnx.export(module, (torch.from_numpy(x),), file, input_names=["x"], dynamo=False)
    ours = tw.onnx.load(onnx.load_from_string(file.getvalue()))
    theirs = onnxruntime.InferenceSession(file.getvalue())
    return lambda: ours.run(None, {"x": x})[0], lambda: theirs.run(None, {"x": x})[0]


def _forward(module: nn.Module, x: np.ndarray) -> Pair:
    compiled = torch.compile(module, backend="tilework", dynamic=False)
    return tuple(partial(torch.no_grad()(m), torch.from_numpy(x)) for m in (compiled, module))


def _training(module: nn.Module, x: np.ndarray) -> Pair:
    def step(run: nn.Module) -> torch.Tensor:
        module.zero_grad()
        run(torch.from_numpy(x)).square().mean().backward()
        return next(module.parameters()).grad

    compiled = torch.compile(module, backend="tilework", dynamic=False)
    return partial(step, compiled), partial(step, module)


def cases() -> Iterator[tuple[str, Callable[[np.ndarray], Pair], tuple[int, ...]]]:
    for program, shapes in PROGRAMS.items():
        for interface, wrap in {"plain": lambda function: function, "jit": tw.jit}.items():
            build = partial(_program, program, wrap)
            yield from ((f"{interface} {program.__name__}", build, shape) for shape in shapes)
    for name, (layers, shapes) in NETWORKS.items():
        module = nn.Sequential(*layers()).eval()
        # PyTorch does not hand its recurrent layers to a back end.
        for build in (_onnx,) if name == "lstm" else (_onnx, _forward, _training):
            yield from ((f"{build.__name__[1:]} {name}", partial(build, module), x) for x in shapes)


def measure(title: str, pair: Pair) -> tuple[float, str]:
    ours, theirs = (np.array(call()) for call in pair)
    assert np.abs(ours - theirs).max() <= 5e-3 * np.abs(theirs).max(), f"{title} is wrong."
    seconds = []
    for call in pair:
        # The last engine's threads spin for a while before they sleep.
        time.sleep(0.12)
        seconds.append(best_seconds(call, budget=0.02))
    ratio = seconds[1] / seconds[0]
    return ratio, f"{ratio:6.2f}x {seconds[0] * 1e3:9.3f} {seconds[1] * 1e3:9.3f}  {title}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases")
    pattern, rows = parser.parse_args().pattern, []
    for name, build, shape in cases():
        if re.search(pattern, title := f"{name} {'x'.join(map(str, shape))}"):
            torch.compiler.reset()
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            rows.append(measure(title, build(x)))
    print(f"{'ratio':>7} {'ours, ms':>9} {'peer, ms':>9}")
    print(*(line for _, line in sorted(rows)), sep="\n")


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    main()

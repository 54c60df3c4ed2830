"""Fused work on 16M elements, casts, and the costs of a call, beside NumPy and PyTorch.

`torch.compile` needs a C++ compiler. Each ratio is to the best of the peers.
"""

import argparse
import math
import os
import re
import tempfile
import time
from collections.abc import Callable
from functools import cache

import numpy as np
import torch
from timing import best_seconds

import tilework as tw

SIDE = 4096


def gelu_chain(xp, x, w):
    y = x * w + 0.5
    return 0.5 * y * (1 + xp.tanh(math.sqrt(2 / math.pi) * (y + 0.044715 * y * y * y)))


def plain_softmax(xp, x, w):
    weights = xp.exp(x - (torch.amax if xp is torch else xp.max)(x, axis=-1, keepdims=True))
    return weights / xp.sum(weights, axis=-1, keepdims=True)


def plain_rms_norm(xp, x, w):
    return x / xp.sqrt(xp.mean(x * x, axis=-1, keepdims=True) + 1e-5) * w


def layer(ours, theirs):
    return lambda xp, x, w: None if xp is np else (ours if xp is tw else theirs)(x, w)


def reduction(name, axis):
    def reduce(xp, x, w):
        function = torch.amax if (xp, name) == (torch, "max") else getattr(xp, name)
        return function(x) if axis is None else function(x, axis=axis)

    return reduce


F = torch.nn.functional
CASES = {
    "x * w + x": lambda xp, x, w: x * w + x,
    "GELU chain": gelu_chain,
    "softmax, as plain code": plain_softmax,
    "RMS norm, as plain code": plain_rms_norm,
    "softmax, axis 1": layer(lambda x, w: tw.nn.softmax(x, 1), lambda x, w: F.softmax(x, 1)),
    "softmax, axis 0": layer(lambda x, w: tw.nn.softmax(x, 0), lambda x, w: F.softmax(x, 0)),
    "rms_norm": layer(tw.nn.rms_norm, lambda x, w: F.rms_norm(x, w.shape, w, 1e-5)),
    "layer_norm": layer(
        lambda x, w: tw.nn.layer_norm(x, w, w), lambda x, w: F.layer_norm(x, w.shape, w, w)
    ),
    **{
        f"{name}, axis {axis}": reduction(name, axis)
        for name in ("sum", "max", "argmax")
        for axis in (None, 0, 1)
    },
}


def seconds_of(run) -> float:
    # The threads of whatever ran last may still be spinning.
    time.sleep(0.05)
    return best_seconds(run, least=6)


@cache
def probes() -> list[tuple[int, Callable[[], object]]]:
    """Each library's read and copy of far more than any cache holds, after the bytes it moves."""
    array = np.ones(8 * SIDE * SIDE, np.float32)
    ours, theirs, target = tw.asarray(array), torch.from_numpy(array), torch.empty(array.size)
    reads = (lambda: tw.evaluate(tw.sum(ours))), theirs.sum
    copies = (lambda: tw.evaluate(-ours)), (lambda: target.copy_(theirs))
    return [(array.nbytes, run) for run in reads] + [(2 * array.nbytes, run) for run in copies]


def timed(run: Callable[[], object], nbytes: int) -> tuple[float, str]:
    """A virtual machine's bandwidth can halve within a minute, so each case measures its own."""
    peak = max(moved / seconds_of(probe) for moved, probe in probes())
    seconds = seconds_of(run)
    share = nbytes / seconds / peak
    return seconds, f"{seconds * 1e3:6.2f} ms {share:5.0%} of {peak / 1e9:3.0f} GB/s"


def fused(name, case) -> None:
    rng = np.random.default_rng(0)
    arrays = rng.standard_normal((SIDE, SIDE), np.float32), rng.random(SIDE, np.float32)
    ours, theirs = list(map(tw.asarray, arrays)), list(map(torch.from_numpy, arrays))
    torch.compiler.reset()
    compiled = torch.compile(lambda x, w: case(torch, x, w))

    start = time.perf_counter()
    result = case(tw, *ours)
    tw.evaluate(result)
    first = time.perf_counter() - start
    expected = compiled(*theirs)
    their_first = time.perf_counter() - start - first
    np.testing.assert_allclose(result.numpy(), expected.numpy(), rtol=1e-3, atol=1e-3)

    peers = {"PyTorch": lambda: case(torch, *theirs), "torch.compile": lambda: compiled(*theirs)}
    if case(np, *(x[..., :1] for x in arrays)) is not None:
        peers["NumPy"] = lambda: case(np, *arrays)
    best, peer = min((seconds_of(run), peer) for peer, run in peers.items())
    seconds, share = timed(lambda: tw.evaluate(case(tw, *ours)), arrays[0].nbytes + result.nbytes)
    print(
        f"{name:24} {share} {best / seconds:5.1f}x {peer:13} "
        f"first call {first:.3f} s, 1/{their_first / first:.0f} of torch.compile's"
    )


def casts() -> None:
    wide = tw.asarray(np.random.default_rng(0).standard_normal(SIDE * SIDE, np.float32))
    for dtype in (tw.float8_e4m3, tw.float8_e5m2, tw.float4_e2m1, tw.float4_e3m0):
        narrow = tw.astype(wide, dtype)
        tw.evaluate(narrow)
        for x, y in ((wide, narrow), (narrow, wide)):
            _, share = timed(lambda x=x, y=y: tw.evaluate(x.astype(y.dtype)), x.nbytes + y.nbytes)
            print(f"{f'{x.dtype} to {y.dtype}':24} {share}")


def overheads() -> None:
    x, function = tw.asarray(np.ones(16, np.float32)), tw.jit(lambda x: x * 2 + 1)
    for name, run in {
        "a small jit call": lambda: function(x),
        "recording x + x": lambda: x + x,
    }.items():
        seconds = seconds_of(lambda run=run: [run() for _ in range(100)])
        print(f"{name:24} {seconds * 1e4:6.2f} us")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--match", default="", help="only the cases with this pattern")
    pattern = parser.parse_args().match

    for name, case in CASES.items():
        if re.search(pattern, name):
            fused(name, case)
    if re.search(pattern, "casts"):
        casts()
    if re.search(pattern, "overheads"):
        overheads()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as empty:
        # First calls are timed with nothing cached.
        os.environ["TILEWORK_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = empty
        main()

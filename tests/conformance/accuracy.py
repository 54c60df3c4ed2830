"""The errors of the maths functions, against outside references."""

import re
from functools import cache
from pathlib import Path

import mpmath
import numpy as np
import torch

import tilework as tw
from conformance import run
from tilework.runtime import DeviceType
from tilework.tile.ir import BINARY_FUNCTIONS

MANUAL = (Path(__file__).parents[2] / "docs" / "numerics.md").read_text()
# The manual's table is the only place that holds the bounds, in ULPs.
BOUNDS = {
    name: {np.float32: float(single), np.float64: float(double)}
    for names, single, double in re.findall(r"^\| (`.*`) \| ([\d.]+) \| ([\d.]+) \|$", MANUAL, re.M)
    for name in re.findall(r"`(\w+)`", names)
}
SPECIALS = [0.0, -0.0, np.inf, -np.inf, np.nan, 1, -1, 0.5, -0.5, 2, -2, 3, -3]
COUNTS = {np.float32: 3000, np.float64: 80}


def in_fp64(name, *operands):
    x = torch.from_numpy(operands[0].astype(float))
    if name in ("gelu", "silu"):
        share = torch.erfc(-x / 2**0.5) / 2 if name == "gelu" else torch.sigmoid(x)
        return (x.clamp(min=-1e4) * share).numpy()
    if hasattr(np, name):
        return getattr(np, name)(*(each.astype(float) for each in operands))
    return getattr(torch, name)(x).numpy()


IN_MPMATH = {
    "log2": lambda x: mpmath.log(x, 2),
    "pow": mpmath.power,
    "logaddexp": lambda a, b: max(a, b) + mpmath.log1p(mpmath.exp(-abs(a - b))),
    "rsqrt": lambda x: 1 / mpmath.sqrt(x),
    "gelu": lambda x: x * mpmath.ncdf(x),
    "silu": lambda x: x * mpmath.sigmoid(x),
}


def sample(dtype, count, seed):
    """Any bits at all, usual sizes, and the places where functions vanish or overflow."""
    random, info = np.random.default_rng(seed), np.finfo(dtype)
    anywhere = np.frombuffer(random.bytes(2 * count * info.bits // 8), dtype)
    reaches = [info.smallest_normal * 2, 0.01, 1, 1, 3, 10, 40, 1.2 * np.log(info.max), 1e4, 1e7]
    usual = random.uniform(-1, 1, (len(reaches), count)) * np.array(reaches)[:, None]
    small = np.exp(random.uniform(np.log(info.eps) - 3, 0, count)) * random.choice([-1, 1], count)
    ends = np.log([info.max, info.smallest_normal, info.smallest_subnormal], dtype=float)
    edges = random.choice([*ends, -np.sqrt(-2 * ends[2])], count) + random.uniform(-5, 1, count)
    right_angles = random.integers(1, 2 ** random.integers(1, 24, count)) * np.pi / 2
    # The number of each type that is nearest to a multiple of pi / 2.
    nearest = {np.float32: 16367173 * 2.0**72, np.float64: 6381956970095103 * 2.0**797}[dtype]
    hard = [nearest, info.max, -info.max, info.smallest_subnormal, -info.smallest_subnormal]
    rest = np.array([*usual.flat, *small, *(1 + small), *edges, *right_angles, *hard], dtype)
    return np.concatenate([anywhere, rest])


@cache
@np.errstate(all="ignore")
def operands(dtype, count):
    """Pairs of like size, of any sizes, with powers anywhere in range, and of special values."""
    x, alike = sample(dtype, count, seed=0), sample(dtype, count, seed=1)
    random = np.random.default_rng(2)
    in_range = random.uniform(-1.2, 1, len(x)) * np.log(np.finfo(dtype).max) / np.log(abs(x))
    kinds = [alike, random.permutation(alike), in_range, np.round(in_range)]
    y = np.choose(random.integers(0, len(kinds), len(x)), kinds)
    edges = [*SPECIALS, 2**24 - 1, *x[-4:]]
    return np.concatenate([[x, y], np.reshape(np.meshgrid(edges, edges), (2, -1))], 1).astype(dtype)


@cache
@np.errstate(all="ignore")
def reference(name, dtype, count):
    """The result in FP64, and what that lacks, in ULPs."""
    inputs = operands(dtype, count)[: 1 + (name in BINARY_FUNCTIONS)]
    rounded, lacking = in_fp64(name, *inputs), np.zeros(inputs.shape[1])
    if dtype is np.float64:
        function = IN_MPMATH.get(name) or getattr(mpmath, name)
        is_ordinary = np.isfinite([rounded, *inputs]).all(0) & inputs.all(0)
        # Far enough out, an exponential is exactly its limit, and mpmath would take for ever.
        if name in ("exp", "expm1", "erf", "gelu", "silu", "sigmoid", "tanh"):
            is_ordinary &= abs(inputs[0]) < 1e4
        with mpmath.workprec(100):
            for i in np.flatnonzero(is_ordinary):
                exact = function(*map(mpmath.mpf, inputs[:, i]))
                rounded[i] = float(exact) or rounded[i] * 0
                lacking[i] = (exact - rounded[i]) / ulp(rounded[i])
    return rounded, lacking


def ulp(x):
    return np.spacing(np.minimum(abs(x), np.finfo(x.dtype).max * 0.75))


@np.errstate(all="ignore")
def errors(name, actual, count):
    """In ULPs. A wrong infinity, NaN or sign counts as infinitely many."""
    dtype = actual.dtype.type
    exact, lacking = reference(name, dtype, count)
    rounded = size = exact.astype(dtype)
    if name == "logaddexp":
        size = np.maximum(abs(rounded), abs(operands(dtype, count).max(0)))
    error = abs((actual - exact) / ulp(size) - lacking)
    error[(actual == rounded) & np.isinf(actual) | np.isnan(actual) & np.isnan(exact)] = 0
    error[np.isnan(error) | (exact == 0) & (np.signbit(actual) != np.signbit(exact))] = np.inf
    return error


def evaluate(device, names, x, y):
    def program(*inputs):
        functions = (getattr(tw, name, None) or getattr(tw.nn, name) for name in names)
        arities = (1 + (name in BINARY_FUNCTIONS or name not in BOUNDS) for name in names)
        return [function(*inputs[:n]) for function, n in zip(functions, arities, strict=True)]

    return dict(zip(names, run(device, program, x, y), strict=True))


def is_promised(device, *values):
    """WGSL lets arithmetic flush subnormals, and the manual says which functions that touches."""
    may_flush = device.id.type in (DeviceType.WEBGPU, DeviceType.METAL)
    info = np.finfo(values[0].dtype)
    with np.errstate(invalid="ignore"):
        is_tiny = [(x != 0) & (abs(x) < info.smallest_normal / info.eps) for x in values]
    return ~(np.any(is_tiny, axis=0) & may_flush)


def beyond_bounds(device, dtype, bounds):
    """The worst case of each function that breaks its bound."""
    x, y = operands(dtype, COUNTS[dtype])
    faults = []
    for name, actual in evaluate(device, list(bounds), x, y).items():
        error = errors(name, actual, COUNTS[dtype])
        if name in {*BINARY_FUNCTIONS, "sigmoid", "silu", "gelu"}:
            error[~is_promised(device, x, y, reference(name, dtype, COUNTS[dtype])[0])] = 0
        if error[worst := error.argmax()] > bounds[name]:
            faults.append((name, x[worst], y[worst], actual[worst], error[worst]))
    return faults

"""Seeded random programs give the same results fused, an operation at a time, and in NumPy."""

import math
import random
from functools import partial

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import dtypes

SHAPES = [(), (1,), (7,), (1, 5), (6, 6), (3, 1, 4), (2, 32), (33, 64), (2, 3, 32), (0, 3), (4, 70)]
FLOATS = [tw.float32, tw.float32, tw.bfloat16, tw.float16, tw.float64]


class NumPy:
    """NumPy, with the functions that `tw` has and it lacks."""

    def __getattr__(self, name):
        return getattr(np, name)

    def astype(self, x, dtype):
        return dtypes.cast(x, dtype)

    def dequantize(self, x):
        return x

    def quantize(self, x, format, axis):
        blocked = tw.Quantized(format, axis - x.ndim)
        return dtypes.dequantize(dtypes.quantize(x, blocked), blocked, x.shape)


def wide(xp, x):
    return xp.astype(x, tw.float32)


def counted(xp, x):
    """Small whole numbers, whose sums are exact in any order."""
    return xp.round(xp.clip(wide(xp, x), -8.0, 8.0))


def random_view(rng, shape):
    axis = rng.randrange(len(shape)) if shape else None
    match rng.randrange(6) if shape else 0:
        case 0 | 1:
            count, sizes = math.prod(shape), []
            for _ in range(rng.randrange(3)):
                sizes.append(rng.choice([n for n in (1, 2, 3, 4, 32) if count % n == 0]))
                count //= sizes[-1]
            sizes = rng.sample([*sizes, count], len(sizes) + 1)
            return lambda xp, x: xp.reshape(x, tuple(sizes))
        case 2:
            axes = tuple(rng.sample(range(len(shape)), len(shape)))
            return lambda xp, x: xp.permute_dims(x, axes)
        case 3:
            return lambda xp, x: xp.flip(x, axis=axis)
        case 4:
            cut = slice(rng.choice([None, 1, -2]), None, rng.choice([1, 2, -1]))
            return lambda xp, x: x[(slice(None),) * axis + (cut,)]
    return lambda xp, x: xp.broadcast_to(x, (2, *shape)[-4:])


def random_pointwise(rng):
    dtype, scalar = rng.choice(FLOATS), rng.choice([0.5, -1.25, 3.0])

    def binary(name, xp, a, b):
        return getattr(xp, name)(xp.astype(a, dtype), xp.astype(b, dtype))

    return rng.choice(
        [
            *(partial(binary, name) for name in ("add", "add", "subtract", "multiply", "maximum")),
            lambda xp, a, b: wide(xp, a) * scalar,
            lambda xp, a, b: xp.where(wide(xp, a) < wide(xp, b), -wide(xp, a), wide(xp, b)),
            lambda xp, a, b: xp.astype(counted(xp, a), tw.int32) % 3,
            lambda xp, a, b: xp.astype(a, tw.float8_e4m3),
            lambda xp, a, b: xp.astype(a, tw.float4_e2m1),
        ]
    )


def random_step(rng, shapes):
    """A function of a namespace and two values, and which of the values so far it takes."""
    first = rng.choice([len(shapes) - 1, rng.randrange(len(shapes))])
    second, shape = rng.randrange(len(shapes)), shapes[first]
    axis, kind = rng.randrange(len(shape)) if shape else None, rng.randrange(12)
    if kind < 3:
        view = random_view(rng, shape)
        return (lambda xp, a, b: view(xp, a)), first, first
    if kind == 3:
        name = rng.choice(["sum", "max"]) if 0 not in shape else "sum"
        how = {"axis": rng.choice([axis, None]), "keepdims": rng.random() < 0.5}
        return (lambda xp, a, b: getattr(xp, name)(counted(xp, a), **how)), first, first
    if kind == 4 and len(shape) > 1:
        partners = [i for i, other in enumerate(shapes) if other[1:] == shape[-1:]] or [first]
        return (lambda xp, a, b: counted(xp, a) @ counted(xp, b).mT), first, rng.choice(partners)
    if kind == 5 and shape and 0 not in shape and shape[axis] % 32 == 0:
        format = rng.choice([dtypes.INT8_BLOCKS, dtypes.INT8_ACTIVATIONS])

        def requantize(xp, a, b):
            return xp.dequantize(xp.quantize(counted(xp, a), format, axis=axis))

        return requantize, first, first
    if kind == 6 and shape:
        return (lambda xp, a, b: xp.concat([a, xp.flip(a, axis=0)], axis=axis)), first, first
    if kind == 7 and shape and shape[axis]:
        indices = [rng.randrange(-shape[axis], shape[axis]) for _ in range(3)]
        return (lambda xp, a, b: xp.take(a, xp.asarray(indices), axis=axis)), first, first
    pairs = zip(shape[::-1], shapes[second][::-1], strict=False)
    broadcasts = all(1 in pair or pair[0] == pair[1] for pair in pairs)
    return random_pointwise(rng), first, second if broadcasts else first


def run(xp, steps, values, after=lambda x: None):
    values = list(values)
    for function, first, second in steps:
        values.append(function(xp, values[first], values[second]))
        after(values[-1])
    return values


def random_program(seed, length):
    rng, numbers = random.Random(seed), np.random.default_rng(seed)
    shape = rng.choice(SHAPES)
    shapes = [shape, shape, shape[rng.randrange(len(shape) + 1) :]]
    values = [np.asarray(numbers.standard_normal(shape) * 3, np.float32) for shape in shapes]
    steps = []
    while len(steps) < length:
        step = random_step(rng, [x.shape for x in values])
        with np.errstate(all="ignore"):
            value = np.asarray(run(NumPy(), [step], values)[-1])
        if value.size < 20_000 and np.isfinite(value.astype(np.float64)).all():
            steps.append(step)
            values.append(value)
    return steps, values, [len(values) - 1, *rng.choices(range(len(values)), k=rng.randrange(4))]


def assert_same(actual, expected):
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert_array_equal(actual.astype(np.float64), expected.astype(np.float64))


@pytest.mark.parametrize("seed", range(24))
def test_a_fused_program_equals_numpy(seed):
    check_against_numpy(seed, "cpu")


@pytest.mark.parametrize("seed", range(300, 304))
def test_a_fused_program_equals_numpy_on_every_device(device, seed):
    check_against_numpy(seed, device)


def check_against_numpy(seed, device):
    steps, values, outputs = random_program(seed, length=12)
    function = tw.jit(lambda *inputs: [run(tw, steps, inputs)[i] for i in outputs])
    inputs = [tw.asarray(x, device=device) for x in values[:3]]
    for actual, i in zip([*function(*inputs), *inputs], [*outputs, 0, 1, 2], strict=True):
        assert_same(actual.numpy(), values[i])


@pytest.mark.parametrize("seed", range(100, 104))
def test_fusing_changes_no_bit(seed):
    steps, values, _ = random_program(seed, length=6)
    steps += [(lambda xp, a, b: tw.nn.gelu(wide(xp, a) / 3) * xp.sin(wide(xp, a)), -1, -1)]
    inputs = [tw.asarray(x) for x in values[:3]]
    fused, stepwise = run(tw, steps, inputs)[-1], run(tw, steps, inputs, after=tw.evaluate)[-1]
    assert fused.numpy().tobytes() == stepwise.numpy().tobytes()


@pytest.mark.parametrize("seed", range(200, 212))
def test_donated_state_is_read_before_it_is_overwritten(seed):
    steps, values, outputs = random_program(seed, length=10)

    def function(*inputs):
        early = inputs[0] * 2 + inputs[2]
        results = run(tw, steps, inputs)
        late = inputs[1] + tw.sum(counted(tw, results[-1]))
        return [early, late, *(results[i] for i in outputs)]

    early, late, *rest = tw.jit(function, donate={0: 0, 1: 1})(*map(tw.asarray, values[:3]))
    assert_array_equal(early, values[0] * 2 + values[2])
    assert_array_equal(late, values[1] + np.sum(counted(NumPy(), values[-1])))
    for actual, i in zip(rest, outputs, strict=True):
        assert_same(actual.numpy(), values[i])

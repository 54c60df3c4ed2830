"""Random scripts, with writes and mixed dtypes, agree fused, unfused, compiled and in NumPy.

Every value is a small whole number, so results are exact in any order of summation. A statement
takes its axes and bounds modulo the shapes that it meets, so one script runs at several sizes.
"""

import os
from typing import NamedTuple

import numpy as np
import pytest
from hypothesis import HealthCheck, given, seed, settings
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

import tilework as tw
from tilework.tensor.lazy import donation, plans, stream

# For a longer search, raise the first and vary the second.
EXAMPLES = int(os.environ.get("SCRIPT_EXAMPLES", "14"))
SEED = int(os.environ.get("SCRIPT_SEED", "0"))
DTYPES = ["float32", "int32", "int8", "float64", "int64", "float16", "int16"]
LARGEST = 20_000


class Statement(NamedTuple):
    kind: str
    # Both count back from the latest variable.
    first: int
    second: int
    choices: tuple[int, ...]


def cast(xp, x, name):
    return xp.astype(x, getattr(xp, name))


def like(xp, x, model):
    return xp.astype(x, model.dtype)


def small(xp, x):
    return xp.remainder(x, 7)


def broadcasts(shape, target):
    pairs = zip(shape[::-1], target[::-1], strict=False)
    return len(shape) <= len(target) and all(size in (1, wanted) for size, wanted in pairs)


def basic_key(shape, choices):
    parts = [
        slice(None),
        slice(1, None),
        slice(None, -1),
        slice(None, None, 2),
        slice(None, None, -1),
    ]
    return tuple(
        choice % size if choice > 6 and size else parts[choice % len(parts)]
        for size, choice in zip(shape, choices, strict=False)
    )


def index_key(xp, x, choices):
    axis = choices[0] % x.ndim
    places = sorted({choice % x.shape[axis] for choice in choices})
    return (*[slice(None)] * axis, xp.asarray(places))


def view(xp, a, b, choices):
    match choices[-1] % 7 if a.ndim else 0:
        case 0:
            return xp.broadcast_to(a, (2, *a.shape)[-4:])
        case 1:
            return xp.reshape(a, (a.size,))
        case 2:
            return xp.reshape(a, a.shape[::-1])
        case 3:
            return xp.moveaxis(a, choices[0] % a.ndim, choices[1] % a.ndim)
        case 4:
            return xp.flip(a, axis=choices[0] % a.ndim)
    return a[basic_key(a.shape, choices)]


def pointwise(xp, a, b, choices):
    b = b if broadcasts(b.shape, a.shape) or broadcasts(a.shape, b.shape) else a
    # The standard leaves the common type of an integer and a float open.
    if ("int" in str(a.dtype).lower()) != ("int" in str(b.dtype).lower()):
        b = like(xp, b, a)
    match choices[0] % 5:
        case 0:
            return xp.where(a < b, a, choices[1])
        case 1:
            return cast(xp, a, DTYPES[choices[1] % len(DTYPES)])
    return small(xp, [xp.add, xp.subtract, xp.multiply, xp.maximum][choices[1] % 4](a, b))


def reduce(xp, a, b, choices):
    axis = choices[0] % a.ndim if a.ndim and choices[0] else None
    if choices[1] % 4 == 0 and axis is not None:
        return small(xp, xp.cumulative_sum(cast(xp, a, "int32"), axis=axis))
    function = [xp.sum, xp.sum, xp.max, xp.argmin][choices[1] % 4 if a.size else 0]
    wide = cast(xp, a, "float32") if choices[3] % 2 else cast(xp, a, "int32")
    return small(xp, function(wide, axis=axis, keepdims=choices[2] % 2 == 1))


def combine(xp, a, b, choices):
    if not a.ndim or not a.size:
        return a + 0
    match choices[1] % 3:
        case 0:
            return xp.concat(
                [a, like(xp, b, a) if b.shape == a.shape else a], axis=choices[0] % a.ndim
            )
        case 1 if a.ndim > 1:
            return small(xp, cast(xp, a, "float32") @ cast(xp, a, "float32").mT)
    return a[index_key(xp, a, choices)]


def write(xp, a, b, choices):
    match choices[-1] % 6 if a.ndim and a.size else 0:
        case 0:
            a += like(xp, b, a) if broadcasts(b.shape, a.shape) else 1
            a %= 7
        case 1:
            a[1:] = a[:-1]
        case 2:
            a[a > choices[0] % 7] = choices[1] % 7
        case 3:
            a[index_key(xp, a, choices)] //= 2
        case _:
            key = basic_key(a.shape, choices)
            a[key] = like(xp, b, a) if broadcasts(b.shape, a[key].shape) else small(xp, a[key] + 1)


KINDS = {each.__name__: each for each in (pointwise, view, write, reduce, combine)}
STATEMENTS = st.builds(
    Statement,
    st.sampled_from([*KINDS, "write", "view", "pointwise", "drop"]),
    st.integers(0, 3),
    st.integers(0, 5),
    st.tuples(*[st.integers(0, 11)] * 4),
)
SIZES = st.tuples(*[st.sampled_from([3, 2, 5, 1, 8, 17, 33, 0])] * 2)


def run(xp, script, variables, after=lambda variables: None):
    """Takes over the list `variables`, so that what the script drops is really gone."""
    for kind, first, second, choices in script:
        a, b = (variables[-1 - place % len(variables)] for place in (first, second))
        if kind == "drop":
            variables[:] = [x for x in variables if x is not a] or variables
        elif (result := KINDS[kind](xp, a, b, choices)) is not None and result.size < LARGEST:
            # NumPy's views and scalars are no tensors: a write must reach one variable only.
            variables.append(np.array(result) if xp is np else result)
        a = b = result = None
        after(variables)
    return variables


def fused(script, inputs):
    return run(tw, script, inputs)


def unfused(script, inputs):
    return run(tw, script, inputs, after=lambda variables: tw.evaluate(*variables))


def compiled(script, inputs):
    return tw.jit(lambda *given: run(tw, script, [x.copy() for x in given]))(*inputs)


def check(script, sizes, dtypes, device):
    """The later sizes meet Programs with symbols."""
    plans.forget()
    rng = np.random.default_rng(0)
    for index, (rows, columns) in enumerate(sizes):
        shapes = [(columns,), (rows, columns), (rows, columns)]
        arrays = [rng.integers(7, size=s).astype(t) for s, t in zip(shapes, dtypes, strict=True)]
        expected = run(np, script, [x.copy() for x in arrays])
        for way in (fused,) if index else (fused, unfused, compiled):
            with tw.runtime.default_device(device):
                actual = way(script, [tw.asarray(x) for x in arrays])
                tw.evaluate(*actual[::-2])
            for result, wanted in zip(actual, expected, strict=True):
                assert_array_equal(result.numpy(), wanted, way.__name__, strict=True)


def search(examples):
    def decorate(test):
        options = settings(
            max_examples=examples,
            deadline=None,
            database=None,
            suppress_health_check=list(HealthCheck),
        )
        return seed(SEED)(options(test))

    return decorate


@pytest.fixture(autouse=True)
def eager_to_donate_and_drain(monkeypatch):
    monkeypatch.setattr(donation, "_SMALLEST_DONATION", 1)
    monkeypatch.setattr(stream, "LEAST_PENDING", 12)
    monkeypatch.setattr(stream, "MOST_PENDING", 24)


@pytest.mark.slow
@search(EXAMPLES)
@given(
    st.lists(STATEMENTS, min_size=4, max_size=10),
    st.lists(SIZES, min_size=3, max_size=3, unique=True),
    st.tuples(*[st.sampled_from(DTYPES)] * 3),
)
def test_a_script_agrees_with_numpy_however_it_runs(script, sizes, dtypes):
    check(script, sizes, dtypes, "cpu")


@search(max(EXAMPLES // 7, 2))
@given(
    st.lists(STATEMENTS, min_size=3, max_size=4),
    st.lists(SIZES, min_size=2, max_size=2, unique=True),
)
def test_a_script_agrees_with_numpy_on_every_device(device, script, sizes):
    check(script, sizes, ["float32", "int32", "float32"], device)

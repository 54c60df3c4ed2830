"""Every tensor operation beside NumPy, at a million elements, the worst ratio first.

Each case is one expression that both libraries evaluate, as plain code with no `jit`.
"""

import argparse
import re
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace

import numpy as np
from timing import best_seconds

import tilework as tw

SIDE = 1000

UNARY = (
    "abs negative sign square sqrt reciprocal exp expm1 log log1p log2 log10 sin cos tan asin acos "
    "atan sinh cosh tanh asinh atanh ceil floor round trunc isnan isinf isfinite signbit"
)
BINARY = (
    "add subtract multiply divide floor_divide remainder pow maximum minimum atan2 hypot logaddexp "
    "copysign nextafter less equal"
)
INTEGER = (
    "add multiply floor_divide remainder pow maximum less bitwise_and bitwise_xor "
    "bitwise_left_shift bitwise_right_shift"
)
REDUCTIONS = "sum prod mean max min var std argmax argmin count_nonzero"

# `x` and `y` are square, `v` is flat, `tall` has three columns, and `i` indexes `v`.
ANY_TYPE = [
    *("xp.where(mask, x, y)", "xp.clip(x, 1, 2)", "x + y[0]", "x + y[:, :1]", "tall + tall[0]"),
    *("copy(x.T)", "x + y.T", "copy(xp.flip(x))", "copy(v[::2])", "copy(x[1:-1, 1:-1])"),
    *("copy(tall.T)", "copy(xp.permute_dims(x.reshape(100, 100, 100), (2, 0, 1)))"),
    *("xp.concat([x, y])", "xp.concat([x, y], axis=1)", "xp.stack([v, v], axis=1)"),
    *(
        "xp.roll(v, 7)",
        "xp.tile(x[:100], (10, 1))",
        "xp.repeat(v, 2)",
        "xp.tril(x)",
        "xp.pad(x, 3)",
    ),
    *("v[i]", "x[rows]", "x[:, rows]", "x[mask]", "xp.take_along_axis(x, columns, axis=1)"),
    *("put(v, i, v)", "put(x, rows, y)", "put(x, mask, 0)", "put(v, slice(None, None, 2), 1)"),
    *("xp.cumulative_sum(v)", "xp.cumulative_sum(x, axis=0)", "xp.cumulative_sum(x, axis=1)"),
    *("xp.sort(v)", "xp.sort(x, axis=0)", "xp.sort(x, axis=1)", "xp.sort(tall, axis=1)"),
    *("xp.argsort(v)", "xp.argsort(x, axis=1)", "xp.unique_values(v)", "top(v, 10)", "top(x, 10)"),
    *("xp.searchsorted(ordered, v)", "xp.isin(v, x[0])", "xp.diff(v)", "xp.nonzero(x)[0]"),
    *("xp.vecdot(x, y)", "xp.einsum('ij,ij->j', x, y)", "x @ y[0]", "v @ v"),
    *("xp.full_like(x, 2)", "xp.astype(x, xp.float64)", "xp.astype(x, xp.int16)"),
    *(
        f"xp.{name}({arguments})"
        for name in REDUCTIONS.split()
        for arguments in ("x", "x, axis=0", "x, axis=1")
    ),
    *(f"xp.{name}(tall, axis={axis})" for name in ("sum", "max", "argmax") for axis in (0, 1)),
]
FLOATS = [
    *(f"xp.{name}(x)" for name in UNARY.split()),
    *(f"xp.{name}(x, y)" for name in BINARY.split()),
    *("xp.acosh(x + 1)", "x ** 3", "x ** 0.5", "xp.cumulative_prod(x, axis=1)"),
]
INTEGERS = [*(f"xp.{name}(x, y)" for name in INTEGER.split()), "x // 7", "x % 7", "~x"]
OTHERS = [
    *("mask & ~mask.T", "xp.logical_not(mask)", "xp.any(mask, axis=0)", "xp.all(mask | True)"),
    *("xp.sum(mask)", "xp.nonzero(mask.reshape(-1))[0]", "xp.arange(10**6)", "xp.eye(1000)"),
    *("xp.linspace(0, 1, 10**6)", "rng.random(10**6)", "rng.normal(size=10**6)"),
    *("rng.integers(0, 1000, 10**6)", "rng.permutation(10**6)"),
]


def cases(dtypes: list[str]) -> Iterator[tuple[str, str]]:
    yield from (("float32", expression) for expression in OTHERS)
    for dtype in dtypes:
        for expression in [*(FLOATS if "float" in dtype else INTEGERS), *ANY_TYPE]:
            yield dtype, expression


def put(x, key, value):
    written = x.copy()
    written[key] = value
    return written


def namespaces(dtype: str) -> tuple[dict, dict]:
    rng = np.random.default_rng(0)
    draw = (
        rng.random
        if "float" in dtype
        else partial(rng.integers, 1, min(np.iinfo(dtype).max, 10**6))
    )
    x, y = (draw(size=(SIDE, SIDE)).astype(dtype) for _ in range(2))
    v = x.reshape(-1)
    arrays = SimpleNamespace(
        x=x, y=y, v=v, tall=v[: v.size // 3 * 3].reshape(-1, 3), ordered=np.sort(v)
    )
    arrays.mask, arrays.i = rng.random(x.shape) < 0.5, rng.permutation(v.size)
    arrays.rows, arrays.columns = rng.permutation(SIDE), rng.integers(0, SIDE, x.shape)
    theirs = {"xp": np, "rng": rng, "copy": np.ndarray.copy, **vars(arrays)}
    theirs["top"] = lambda x, k: np.argpartition(x, -k)[..., -k:]
    ours = {name: tw.asarray(array) for name, array in vars(arrays).items()}
    ours |= {"xp": tw, "rng": tw.random.default_rng(0), "copy": lambda x: x}
    ours["top"] = lambda x, k: tw.top_k(x, k)[1]
    return ours | {"put": put}, theirs | {"put": put}


def agrees(expression: str, ours: np.ndarray, theirs: np.ndarray) -> bool:
    if re.search("rng|argsort|top|unique", expression):
        # NumPy leaves these in no particular order.
        return ours.shape == theirs.shape
    return np.allclose(ours, theirs, rtol=5e-2 if ours.itemsize == 2 else 1e-2, equal_nan=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--dtypes", nargs="+", default=["float32", "float64", "int32", "uint8"])
    parser.add_argument("--match", default="", help="only expressions with this pattern")
    options = parser.parse_args()

    rows, inputs = [], {dtype: namespaces(dtype) for dtype in {"float32", *options.dtypes}}
    for dtype, expression in cases(options.dtypes):
        if re.search(options.match, expression):
            ours, theirs = (eval(f"lambda: {expression}", names) for names in inputs[dtype])
            note = "" if agrees(expression, ours().numpy(), np.asarray(theirs())) else "DIFFERS"
            seconds = best_seconds(lambda ours=ours: tw.evaluate(ours())), best_seconds(theirs)
            rows.append((seconds[1] / seconds[0], *seconds, dtype, expression, note))
    print(f"{'ratio':>6} {'ours us':>9} {'NumPy us':>9}")
    for ratio, ours, theirs, dtype, expression, note in sorted(rows):
        print(f"{ratio:6.2f} {ours * 1e6:9.0f} {theirs * 1e6:9.0f}  {dtype:8} {expression} {note}")
    ratios = np.array([row[0] for row in rows])
    print(f"{(ratios >= 1).sum()} of {len(rows)} at NumPy's speed; median {np.median(ratios):.2f}x")


if __name__ == "__main__":
    with np.errstate(all="ignore"):
        main()

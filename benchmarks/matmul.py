"""Matrix products and attention beside NumPy and PyTorch, worst ratio first.

    python benchmarks/matmul.py [PATTERN] [--plain] [--rounds N]

Operands are ordinary tensors, so nothing is packed beforehand. Engines take turns, each result is
checked against NumPy's, and a ratio above 1 means that Tilework is the fastest.
"""

import argparse
import math
import re
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np
import torch

import tilework as tw

# The idle threads of OpenBLAS and of PyTorch spin for a while, and would slow whoever runs next.
SETTLING_SECONDS = {"tilework": 0.002, "numpy": 0.12, "torch": 0.02}
TURN_SECONDS = 0.05
# NumPy has no BLAS for other types, and takes minutes.
BLAS_TYPES = {"float32", "float64"}
TOLERANCES = {"float64": 1e-12, "float32": 1e-5, "float16": 2e-3, "bfloat16": 2e-2}


@dataclass(frozen=True)
class Case:
    form: str
    dtypes: tuple[str, ...]
    shapes: tuple[tuple[int, ...], ...]

    def __str__(self) -> str:
        shapes = " ".join("x".join(map(str, shape)) for shape in self.shapes)
        return f"{'/'.join(dict.fromkeys(self.dtypes))} {self.form} {shapes}"


def _attend(q: Any, k: Any, v: Any, causal: bool) -> Any:
    if isinstance(q, tw.Tensor):
        return tw.nn.attention(q, k, v, causal=causal)
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=causal)


def _multiply_bytes(a: Any, b: Any) -> Any:
    return tw.matmul(a, b, dtype=tw.int32) if isinstance(a, tw.Tensor) else torch._int_mm(a, b)


FORMS: dict[str, Callable[..., Any]] = {
    "a@b": lambda a, b: a @ b,
    "a.T@b": lambda a, b: a.mT @ b,
    "a@b.T": lambda a, b: a @ b.mT,
    "symbolic": lambda a, b: a @ b,
    "linear": lambda x, w: tw.nn.linear(x, w) if isinstance(x, tw.Tensor) else x @ w.T,
    "bytes": _multiply_bytes,
    "attention": partial(_attend, causal=False),
    "causal": partial(_attend, causal=True),
}
EVERY_SIZE_SYMBOLIC = {0: {0: "m", 1: "k"}, 1: {0: "k", 1: "n"}}


def cases() -> Iterator[Case]:
    def case(form: str, dtype: str, *shapes: tuple[int, ...]) -> Case:
        return Case(form, (dtype,) * len(shapes), shapes)

    for dtype in ("float32", "bfloat16"):
        for n in (256, 512, 1024, 2048, 4096, 257, 1031):
            yield case("a@b", dtype, (n, n), (n, n))
        for form in ("a.T@b", "a@b.T", "symbolic"):
            yield from (case(form, dtype, (n, n), (n, n)) for n in (256, 1024, 2048))
        yield case("a@b", dtype, (701, 1999), (1999, 337))
        yield case("a@b", dtype, (16, 256, 256), (16, 256, 256))
        yield case("a@b.T", dtype, (48, 512, 64), (48, 512, 64))
        yield case("a@b", dtype, (64, 50, 512), (512, 512))
        yield from (case("linear", dtype, (m, 2048), (4096, 2048)) for m in (1, 16, 128))
        for form in ("attention", "causal"):
            yield case(form, dtype, *[(2, 8, 1024, 64)] * 3)
        yield case("attention", dtype, (1, 32, 1, 128), *[(1, 32, 2048, 128)] * 2)
    for n in (512, 1024, 2048, 4096, 1031):
        for left in ("int8", "uint8"):
            yield Case("bytes", (left, "int8"), ((n, n), (n, n)))
    for dtype in ("float64", "float16"):
        yield from (case("a@b", dtype, (n, n), (n, n)) for n in (256, 1024))
    for n in (1000, 4096):
        yield case("a@b", "float32", (n, n), (n,))
        yield case("a.T@b", "float32", (n, n), (n,))
        yield case("a@b", "float32", (n,), (n, n))
    for shapes in (
        ((1 << 20,), (1 << 20,)),
        ((2048, 1), (1, 2048)),
        ((2048, 16), (16, 2048)),
        ((100_000, 64), (64, 16)),
        ((300_000, 3), (3, 3)),
        ((4096, 4096), (4096, 4)),
        ((32, 100_000), (100_000, 32)),
        ((100_000, 3, 3), (100_000, 3, 3)),
        ((4096, 16, 16), (4096, 16, 16)),
    ):
        yield case("a@b", "float32", *shapes)


def _operand(shape: tuple[int, ...], dtype: str, seed: int) -> torch.Tensor:
    random = np.random.default_rng(seed)
    if "int" in dtype:
        return torch.from_numpy(random.integers(0, 256, shape, np.uint8).view(dtype))
    return torch.from_numpy(random.standard_normal(shape, np.float32)).to(getattr(torch, dtype))


def _engines(case: Case, is_plain: bool) -> tuple[dict[str, Callable[[], Any]], float]:
    """A call for each engine that can run the case, and the operations that it takes."""
    form, is_bytes = FORMS[case.form], case.form == "bytes"
    theirs = list(map(_operand, case.shapes, case.dtypes, range(3)))
    wide = [x.double() if is_bytes or x.itemsize == 8 else x.float() for x in theirs]
    ours = [
        tw.asarray(x.numpy(), dtype=getattr(tw, dtype))
        for x, dtype in zip(wide, case.dtypes, strict=True)
    ]
    symbolic = EVERY_SIZE_SYMBOLIC if case.form == "symbolic" else {}
    function = form if is_plain else tw.jit(form, symbolic=symbolic)

    def tilework() -> tw.Tensor:
        result = function(*ours)
        tw.evaluate(result)
        return result

    engines: dict[str, Callable[[], Any]] = {"tilework": tilework}
    # PyTorch has no product of unsigned bytes, and takes seconds for a large one in FP16.
    if case.dtypes[0] not in ("uint8", "float16") or case.shapes[0] == (256, 256):
        engines["torch"] = partial(form, *theirs)
    if len(wide) == 3:
        expected, depth = form(*wide).numpy(), 2 * case.shapes[1][-2]
    else:
        arrays = [x.numpy() for x in wide]
        expected = np.matmul(*arrays) if is_bytes else form(*arrays)
        depth = case.shapes[0][-2 if case.form == "a.T@b" else -1]
        if case.dtypes[0] in BLAS_TYPES:
            engines["numpy"] = partial(form, *arrays)
    error = np.abs(tilework().numpy().astype(expected.dtype) - expected).max()
    allowed = TOLERANCES.get(case.dtypes[0], 0) * max(np.abs(expected).max(), math.sqrt(depth))
    assert error <= allowed, f"{case} is wrong by {error}"
    return engines, 2 * depth * expected.size


def _turn(call: Callable[[], Any]) -> float:
    """The shortest of as many calls as fit in a turn."""
    best, end = math.inf, time.perf_counter() + TURN_SECONDS
    while (start := time.perf_counter()) < end:
        call()
        best = min(best, time.perf_counter() - start)
    return best


def measure(case: Case, is_plain: bool, rounds: int) -> tuple[float, str]:
    """The ratio to the best peer, and a line of the table."""
    engines, operations = _engines(case, is_plain)
    seconds = dict.fromkeys(engines, math.inf)
    time.sleep(max(SETTLING_SECONDS.values()))
    for _ in range(rounds):
        for name, call in engines.items():
            seconds[name] = min(seconds[name], _turn(call))
            time.sleep(SETTLING_SECONDS[name])
    ours = seconds["tilework"]
    ratio = min((t for name, t in seconds.items() if name != "tilework"), default=math.inf) / ours
    rates = "  ".join(f"{name} {operations / t / 1e9:.4g}" for name, t in seconds.items())
    shown = f"{ratio:6.2f}x" if len(seconds) > 1 else " " * 7
    return ratio, f"{shown}  {case!s:<52} {ours * 1e3:8.3f} ms  GOP/s: {rates}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pattern", nargs="?", default="", help="a regular expression for the cases")
    parser.add_argument("--plain", action="store_true", help="run without `tw.jit`")
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    chosen = (case for case in cases() if re.search(options.pattern, str(case)))
    for _, line in sorted(measure(case, options.plain, options.rounds) for case in chosen):
        print(line)


if __name__ == "__main__":
    main()

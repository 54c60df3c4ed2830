"""Functions beside PyTorch's, with inputs that have broadcasts, repeats, ties and boundaries."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
import torch
from torch.nn import functional

import tilework as tw
from tilework import nn
from tilework.tensor.tensor import apply


class Case(NamedTuple):
    ours: Callable
    theirs: Callable
    inputs: list
    # Whether PyTorch's second order is defined at these inputs.
    has_second_order: bool = True


def normal(*shape):
    return np.random.default_rng(shape).standard_normal(shape).astype(np.float32)


def floats(*values):
    return np.array(values, np.float32)


def both(function, *inputs):
    """For what the two libraries spell alike."""
    return Case(function, function, [*inputs])


def of(name, *inputs, theirs=None, **options):
    ours = getattr(tw, name, None) or getattr(nn, name)
    theirs = theirs or getattr(torch, name, None) or getattr(functional, name)
    return Case(ours, theirs, [*inputs], **options)


def each(names, *inputs):
    return {name: of(name, *inputs) for name in names.split()}


ANY, UNIT = floats(-30, -2.5, -1, -0.3, 0, 0.4, 1, 3, 25), floats(-0.9, -0.5, 0, 0.2, 0.99)
SMALL, POSITIVE = ANY[1:-1], floats(0.01, 0.5, 1, 2, 70)
COLUMN, ROW = floats(-2, 0, 0.5, 1)[:, None], floats(-2, 0, 1, 3)
TIES = floats(1, 3, 3, 0, -3, 2, 2, 2, -1, -1, 0, 5).reshape(3, 4)
ZEROS = floats(2, 0, 3, 4, 0, 5, 0, -1, 2, -3, 0.5, 4).reshape(3, 4)
REPEATS, LINES = np.array([2, 0, 2, -1, 0]), np.array([[1, 1, 0], [3, 0, 3], [2, 2, 2]])

# fmt: off
ELEMENTWISE = {
    **each("exp expm1 erf sin cos tan sinh cosh", SMALL),
    **each("negative abs atan tanh asinh sigmoid silu relu", ANY),
    **each("log log1p log2 log10 sqrt rsqrt reciprocal", POSITIVE),
    **each("asin acos atanh", UNIT),
    **each("add subtract multiply maximum minimum", COLUMN, ROW),
    "acosh": of("acosh", POSITIVE + 1),
    "gelu": of("gelu", ANY),
    "tanh gelu": Case(lambda x: nn.gelu(x, "tanh"),
                      lambda x: functional.gelu(x, approximate="tanh"), [ANY]),
    "divide": of("divide", COLUMN, POSITIVE),
    "remainder": of("remainder", ANY[:, None], floats(-2, 0.7)),
    "logaddexp": of("logaddexp", COLUMN, ROW),
    "copysign": of("copysign", COLUMN, floats(-1, 2), has_second_order=False),
    "nextafter": Case(lambda x: tw.nextafter(x, 9.0), lambda x: x, [SMALL]),
    "atan2": of("atan2", COLUMN, POSITIVE),
    "atan2 at the origin": of("atan2", COLUMN, ROW, has_second_order=False),
    "hypot": of("hypot", COLUMN, POSITIVE),
    "hypot at the origin": of("hypot", COLUMN, ROW, has_second_order=False),
    "pow": of("pow", POSITIVE[:-1, None], ROW),
    "pow at zero": of("pow", floats(0, 2)[:, None], floats(0, 1, 2.5), has_second_order=False),
    "powers": both(lambda x: x**0 + x**1 + x**2 + x**2.0 + x**3 + x**4 + 2**x, SMALL),
    "numbers": both(lambda x: (3 - x) / 2 + 1 / (x * x + 1), SMALL),
    "clip": Case(lambda x: tw.clip(x, -1, 1) + tw.clip(x, 0) + tw.clip(x, max=3),
                 lambda x: x.clip(-1, 1) + x.clip(0) + x.clip(max=3), [ANY]),
    "clip by tensors": of("clip", ANY[:, None, None], COLUMN, ROW,
                          theirs=lambda *x: torch.clip(*torch.broadcast_tensors(*x))),
    "where": Case(lambda x, y: tw.where(x > y, x, y * y) + tw.where(x < 0, 1.0, y),
                  lambda x, y: torch.where(x > y, x, y * y) + torch.where(x < 0, 1.0, y),
                  [COLUMN, ROW]),
    "steps": Case(lambda x: x * (tw.floor(x) + tw.ceil(x) + tw.trunc(x) + tw.sign(x) + x // 2),
                  lambda x: x * (x.floor() + x.ceil() + x.trunc() + x.sign() + x.detach() // 2),
                  [ANY]),
    "stop_gradient": Case(lambda x: x * x * tw.stop_gradient(x), lambda x: x * x * x.detach(),
                          [SMALL]),
}

VIEWS = {
    "reshape": both(lambda x: x.reshape(4, 6).T.reshape(-1), normal(2, 3, 4)),
    "permute_dims": Case(lambda x: tw.permute_dims(x, (2, 0, 1)), lambda x: x.permute(2, 0, 1),
                         [normal(2, 3, 4)]),
    "swap and flip": Case(lambda x: tw.flip(tw.swap_dims(x, 0, 2), axis=(0, 1)),
                          lambda x: x.swapdims(0, 2).flip(0, 1), [normal(2, 3, 4)]),
    "broadcast_to": Case(lambda x: tw.broadcast_to(x, (2, 3, 4)), lambda x: x.expand(2, 3, 4),
                         [normal(3, 1)]),
    "tile": Case(lambda x: apply("tile", x, repetitions=(2, 3)), lambda x: x.tile(2, 3),
                 [normal(3, 2)]),
    "unfold": Case(lambda x: tw.unfold(x, 3, 2, axis=1), lambda x: x.unfold(1, 3, 2),
                   [normal(2, 8, 3)]),
    "slices side by side": both(lambda x: x[:, 7:9] * x[:, 1:3] + x[:, 3:5] * x[:, 1:3],
                                normal(3, 10)),
    "slices that overlap": both(lambda x: x[1:, ::2] * x[:-1, 1::2] + x[0, :3] * x.sum(),
                                normal(3, 6)),
    "reversed slice": Case(lambda x: x[::-2], lambda x: x.flip(0)[::2], [normal(5)]),
    "concat": Case(lambda x, y: tw.concat([x, y, x, y[:, :0]], axis=1),
                   lambda x, y: torch.cat([x, y, x], 1), [normal(2, 3), normal(2, 1)]),
    "pad": Case(lambda x, fill: tw.pad(x, ((1, 0), (2, 1)), constant_values=fill),
                lambda x, fill: functional.pad(x - fill, (2, 1, 1, 0)) + fill,
                [normal(2, 3), floats(2)[0]]),
    "reflected pad": Case(lambda x: tw.pad(x, ((0, 0), (2, 1)), "reflect"),
                          lambda x: functional.pad(x, (2, 1), "reflect"), [normal(2, 3)]),
    "take": both(lambda x, i: x[:, i] * x[i[:3], :1], normal(3, 4), REPEATS),
    "take_along_axis": Case(lambda x, i: tw.take_along_axis(x, i, axis=1),
                            lambda x, i: x.gather(1, i), [normal(3, 4), LINES]),
    "broadcast take_along_axis": Case(lambda x, i: tw.take_along_axis(x, i, axis=1),
                                      lambda x, i: x[0][i], [normal(1, 4), LINES]),
}
# fmt: on


def assigned(x, values):
    x = x * 1
    x[1:, ::2] = values
    x[0] += x[1] * 2
    return x


def written_in_turn(x, indices, values):
    """PyTorch's own gradient counts values that were overwritten."""
    for turn, index in enumerate(indices):
        x = torch.where(torch.arange(x.shape[1]) == index % x.shape[1], values[:, turn, None], x)
    return x


def lines_written_in_turn(x, indices, values):
    for turn in range(indices.shape[1]):
        x = x.scatter(1, indices[:, turn, None], values[:, turn, None])
    return x


def reduced_into(accumulate, reduction, x, values, **options):
    return Case(
        lambda x, i, v: apply("put_along_axis", x, i, v, axis=1, accumulate=accumulate),
        lambda x, i, v: x.scatter_reduce(1, i, v, reduction),
        [x, LINES, values],
        **options,
    )


def over_segments(name, reduce):
    return Case(
        lambda x, firsts, ends: apply(name, x, firsts, ends),
        lambda x, firsts, ends: torch.stack([reduce(x[a:b], 0) for a, b in zip(firsts, ends)]),  # noqa: B905
        [TIES.T.repeat(2, 0), np.int32([0, 2, 7]), np.int32([4, 5, 8])],
    )


def rotated(x, cos, sin):
    pairs, cos, sin = cos.shape[1], cos[:, None], sin[:, None]
    low, high, rest = x[..., :pairs], x[..., pairs : 2 * pairs], x[..., 2 * pairs :]
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)


# fmt: off
WRITES = {
    "slice_assign": both(assigned, normal(3, 4), normal(2)),
    "put": Case(lambda x, i, v: tw.put(x, i, v, axis=1), written_in_turn,
                [normal(3, 4), REPEATS, normal(3, 5)]),
    "put that adds": Case(lambda x, i, v: tw.put(x, i, v, axis=1, accumulate=True),
                          lambda x, i, v: x.index_add(1, i % 4, v.expand(3, 5)),
                          [normal(3, 4), REPEATS, normal(5)]),
    "put_along_axis": Case(lambda x, i, v: tw.put_along_axis(x, i, v, axis=1),
                           lines_written_in_turn, [normal(3, 4), LINES, normal(3, 3)]),
    "scattered sums": reduced_into(True, "sum", TIES, normal(3, 3)),
    "scattered maxima": reduced_into("maximum", "amax", TIES, TIES[:, 1:]),
    "scattered minima": reduced_into("minimum", "amin", TIES, TIES[:, 1:]),
    "scattered products": reduced_into("multiply", "prod", ZEROS, ZEROS[:, :3],
                                       has_second_order=False),
}

REDUCTIONS = {
    "sum and mean": Case(lambda x: tw.sum(x, axis=(0, 2)) * tw.mean(x, axis=-1, keepdims=True),
                         lambda x: x.sum((0, 2)) * x.mean(-1, keepdim=True), [normal(2, 3, 4)]),
    "variance": Case(lambda x: tw.std(x, axis=0, correction=1), lambda x: x.std(0), [normal(4, 3)]),
    "no variance": Case(lambda x: tw.std(x, correction=1), torch.std, [floats(2, 2)], False),
    "prod": Case(lambda x: tw.prod(x, axis=1), lambda x: x.prod(1), [ZEROS]),
    "prod of two axes": Case(lambda x: tw.prod(x, axis=(0, 2)), lambda x: x.prod(2).prod(0),
                             [normal(2, 3, 2)]),
    "max": Case(lambda x: tw.max(x, axis=1) * tw.max(x), lambda x: x.amax(1) * x.max(), [TIES]),
    "min": Case(lambda x: tw.min(x, axis=1), lambda x: x.amin(1), [TIES]),
    "max_abs": Case(lambda x: tw.max_abs(x), lambda x: x.abs().max(), [TIES[:2]]),
    "max_with_indices": Case(lambda x: tw.max_with_indices(x, axis=1)[0], lambda x: x.max(1)[0],
                             [TIES]),
    "min_with_indices": Case(lambda x: tw.min_with_indices(x, axis=1)[0], lambda x: x.min(1)[0],
                             [TIES]),
    "cumulative_sum": both(lambda x: x.cumsum(0), normal(3, 4)),
    "cumulative_prod": both(lambda x: x.cumprod(1) + x.cumprod(0), ZEROS),
    "cumulative_max": Case(lambda x: tw.cumulative_max(x, axis=1), lambda x: x.cummax(1)[0],
                           [TIES]),
    "cumulative_min": Case(lambda x: tw.cumulative_min(x, axis=1), lambda x: x.cummin(1)[0],
                           [TIES]),
    "sort": Case(lambda x: tw.sort(x, descending=True),
                 lambda x: x.sort(descending=True, stable=True)[0], [TIES]),
    "top_k": Case(lambda x: tw.top_k(x, 2, axis=0)[0], lambda x: x.topk(2, 0)[0], [normal(4, 3)]),
    "sum_segments": over_segments("sum_segments", torch.sum),
    "max_segments": over_segments("max_segments", torch.amax),
}

PRODUCTS = {
    "batches that broadcast": of("matmul", normal(2, 1, 3, 4), normal(5, 4, 2)),
    "one matrix for a batch": of("matmul", normal(2, 3, 4), normal(4, 5)),
    "vector and matrices": of("matmul", normal(4), normal(2, 4, 3)),
    "matrix and vector": of("matmul", normal(3, 4), normal(4)),
    "two vectors": of("matmul", normal(4), normal(4) + 1),
    "cross": of("cross", normal(4, 3), normal(1, 3), theirs=torch.linalg.cross),
    "linear": of("linear", normal(2, 3, 4), normal(5, 4), normal(5)),
    "embedding": Case(nn.embedding, lambda table, ids: table[ids], [normal(4, 3), LINES]),
}

LAYERS = {
    "rms_norm": Case(nn.rms_norm, lambda x, w: functional.rms_norm(x, (19,), w, 1e-5),
                     [normal(2, 21, 19), normal(19)]),
    "layer_norm": Case(nn.layer_norm, lambda x, w, b: functional.layer_norm(x, (19,), w, b),
                       [normal(2, 21, 19) + 3, normal(19), normal(19) + 1]),
    "softmax": Case(lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), [normal(5, 19)]),
    "log_softmax": Case(nn.log_softmax, lambda x: x.log_softmax(-1), [normal(5, 19) * 5]),
    "cross_entropy": of("cross_entropy", normal(4, 19) * 5, np.array([3, -100, 0, 18])),
    "rope": Case(nn.rope, rotated, [normal(3, 2, 6), normal(3, 2), normal(3, 2) + 1]),
}

# Its rows would not fit in a GPU's shared memory.
WIDE_NORM = Case(nn.rms_norm, lambda x, w: functional.rms_norm(x, w.shape, w, 1e-5),
                 [normal(2, 20000), normal(20000)])

LONG_ROWS = {
    "softmax": Case(lambda x: nn.softmax(x, 0), lambda x: x.softmax(0), [normal(200, 2)]),
    "log_softmax": Case(lambda x: nn.log_softmax(x, 0), lambda x: x.log_softmax(0),
                        [normal(200, 2)]),
    "layer_norm": Case(nn.layer_norm, lambda x: functional.layer_norm(x, x.shape),
                       [normal(1 << 17)]),
}
# fmt: on


def attended(q, k, v, mask, bias, fill):
    """Library-neutral, as model code spells it."""
    library = tw if isinstance(q, tw.Tensor) else torch
    scores = q @ k.mT / math.sqrt(8)
    scores = library.where(mask, scores if bias is None else scores + bias, fill)
    return (nn.softmax(scores) if library is tw else scores.softmax(-1)) @ v


def spelled_gelu(x):
    tanh = tw.tanh if isinstance(x, tw.Tensor) else torch.tanh
    return 0.5 * x * (1 + tanh(math.sqrt(2 / math.pi) * (x + 0.044715 * x**3)))


HEADS = [normal(2, 5, 8), normal(2, 5, 8) + 1, normal(2, 5, 4)]
CAUSAL = np.tri(5, dtype=bool)
# fmt: off
SPELLED = {
    "attention": both(lambda *x: attended(*x, None, -math.inf), *HEADS, CAUSAL),
    "attention with a row hidden": both(lambda *x: attended(*x, -1e9), *HEADS,
                                        np.tri(5, k=-1, dtype=bool), normal(5, 5)),
    "gelu": both(spelled_gelu, ANY),
    "layer_norm": Case(lambda x: (c := x - x.mean(-1, keepdims=True))
                       * tw.rsqrt((c**2).mean(-1, keepdims=True) + 1e-5),
                       lambda x: functional.layer_norm(x, (7,)), [normal(3, 7)]),
    "rms_norm": Case(lambda x: x / tw.sqrt((x * x).mean(-1, keepdims=True) + 1e-5),
                     lambda x: functional.rms_norm(x, (7,), eps=1e-5), [normal(3, 7)]),
}
# fmt: on

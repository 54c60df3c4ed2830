"""PyTorch's initializers. Each writes to its tensor and returns it, and `tw.manual_seed` seeds it.

Nothing is computed until it is needed, so weights that a checkpoint replaces cost no memory.
"""

import math
from collections.abc import Callable

import numpy as np

import tilework.tensor as tw
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import evaluate, plain_dtype
from tilework.tensor import Tensor
from tilework.tensor.namespace.deferring import deferred
from tilework.tensor.tensor import expect_tensor

_GAINS = {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4, "linear": 1, "sigmoid": 1} | {
    f"{kind}{rank}d": 1 for kind in ("conv", "conv_transpose") for rank in (1, 2, 3)
}


def constant_(x: Tensor, val: float) -> Tensor:
    """Fill with `val`."""
    return _fill(x, lambda: tw.full(x.shape, val, dtype=plain_dtype(x.dtype)))


def zeros_(x: Tensor) -> Tensor:
    """Fill with zeros."""
    return constant_(x, 0)


def ones_(x: Tensor) -> Tensor:
    """Fill with ones."""
    return constant_(x, 1)


def uniform_(x: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draw uniformly between `a` and `b`."""
    return _fill(x, lambda: tw.random.random(x.shape) * float(b - a) + float(a))


def normal_(x: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draw from a normal distribution."""
    return _fill(x, lambda: tw.random.standard_normal(x.shape) * float(std) + float(mean))


def trunc_normal_(
    x: Tensor, mean: float = 0.0, std: float = 1.0, a: float = -2.0, b: float = 2.0
) -> Tensor:
    """Normal, but only between `a` and `b`."""
    spread = std * math.sqrt(2)
    low, high = (math.erf((bound - mean) / spread) for bound in (a, b))

    def draw() -> Tensor:
        share = tw.clip(tw.random.random(x.shape) * (high - low) + low, 2**-23 - 1, 1 - 2**-23)
        return tw.clip(_inverse_erf(share) * spread + mean, a, b)

    return _fill(x, draw)


def xavier_uniform_(x: Tensor, gain: float = 1.0) -> Tensor:
    """Draw uniformly, within `gain * sqrt(6 / (fan_in + fan_out))` of zero."""
    bound = gain * math.sqrt(6 / sum(fans(x)))
    return uniform_(x, -bound, bound)


def xavier_normal_(x: Tensor, gain: float = 1.0) -> Tensor:
    """Draw normally, with a deviation of `gain * sqrt(2 / (fan_in + fan_out))`."""
    return normal_(x, std=gain * math.sqrt(2 / sum(fans(x))))


def kaiming_uniform_(
    x: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Draw uniformly, within `gain * sqrt(3 / fan)` of zero."""
    bound = calculate_gain(nonlinearity, a) * math.sqrt(3 / _fan(x, mode))
    return uniform_(x, -bound, bound)


def kaiming_normal_(
    x: Tensor, a: float = 0.0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Draw normally, with a deviation of `gain / sqrt(fan)`."""
    return normal_(x, std=calculate_gain(nonlinearity, a) / math.sqrt(_fan(x, mode)))


def orthogonal_(x: Tensor, gain: float = 1.0) -> Tensor:
    """As a matrix whose rows are its first axis, the fewer of its rows and columns are orthonormal.

    This one is computed at once, on the host.
    """
    inputs, dtype = fans(x)[0], plain_dtype(x.dtype)
    if x.size == 0:
        return x
    normal = tw.random.standard_normal((x.shape[0], inputs)).numpy().astype(np.float64)
    is_wide = len(normal) < inputs
    q, r = np.linalg.qr(normal.T if is_wide else normal)
    # Without this, some signs would be likelier than others.
    q *= np.copysign(1, np.diagonal(r)) * gain
    x.rebind(tw.asarray(q.T if is_wide else q, dtype=dtype, device=x.device).reshape(x.shape))
    return x


def calculate_gain(nonlinearity: str, param: float = 0.01) -> float:
    """`param` is the slope of "leaky_relu"."""
    gains = _GAINS | {"leaky_relu": math.sqrt(2 / (1 + param**2))}
    if nonlinearity not in gains:
        raise ArgumentError(f"{nonlinearity!r} has no known gain. Use one of {[*gains]}.")
    return gains[nonlinearity]


def fans(x: Tensor) -> tuple[int, int]:
    """How many inputs and outputs a weight[outputs, inputs, *window] connects, or else 1."""
    if expect_tensor(x).ndim < 2:
        raise ShapeError(f"{x.type} has no inputs and outputs. Use `uniform_` or `normal_`.")
    outputs, inputs, *window = (evaluate(size, {}) for size in x.shape)
    return max(inputs * math.prod(window), 1), max(outputs * math.prod(window), 1)


def _fan(x: Tensor, mode: str) -> int:
    if mode not in ("fan_in", "fan_out"):
        raise ArgumentError(f'mode cannot be {mode!r}. Use "fan_in" or "fan_out".')
    return fans(x)[mode == "fan_out"]


def _fill(x: Tensor, make: Callable[[], Tensor]) -> Tensor:
    dtype = plain_dtype(expect_tensor(x).dtype)
    x.rebind(deferred(lambda: make().astype(dtype), x.device))
    return x


def _inverse_erf(y: Tensor) -> Tensor:
    """Winitzki's approximation, which is within 0.2%, and one step of Newton's method."""
    logarithm = tw.log1p(-y * y)
    middle = 2 / (math.pi * 0.147) + logarithm / 2
    x = tw.sign(y) * tw.sqrt(tw.maximum(tw.sqrt(middle * middle - logarithm / 0.147) - middle, 0))
    return x - (tw.erf(x) - y) * tw.exp(x * x) * (math.sqrt(math.pi) / 2)

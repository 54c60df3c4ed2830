"""`tw.random`: seeded random numbers in NumPy's manner, which are the same on every device."""

import secrets
import threading
import weakref
from collections.abc import Callable
from typing import Any, TypeAlias

import numpy as np

from tilework.dtypes import DType
from tilework.errors import ArgumentError, DTypeError, ShapeError, TraceError
from tilework.ir import Dim, as_dtype, as_shape, broadcast_shapes, element_count, normalize_axis
from tilework.runtime import default_device, get_device
from tilework.tensor.compiling.state import journal
from tilework.tensor.lazy import stream
from tilework.tensor.namespace.arguments import dtype_of, integer
from tilework.tensor.namespace.creation import Sizes, arange, asarray, beside
from tilework.tensor.namespace.elementwise import Operand, log1p, minimum, nextafter, where
from tilework.tensor.namespace.reductions import cumulative_sum
from tilework.tensor.namespace.sorting import argsort, searchsorted, sort
from tilework.tensor.tensor import DeviceLike, Tensor, apply, expect_tensor

__all__ = [
    "Generator",
    "choice",
    "default_rng",
    "exponential",
    "get_state",
    "integers",
    "manual_seed",
    "normal",
    "permutation",
    "random",
    "set_state",
    "standard_normal",
    "uniform",
]

Seed: TypeAlias = int | Tensor | None
FP32, INT64 = DType.FP32, DType.INT64

_COUNTING = threading.Lock()

_MOST_PACKED = 1 << 21


class Generator:
    """A seed and a count of draws. Both are bound at run time, so a new draw compiles nothing.

    Draws are made on `device`, or beside a seed that is a tensor. To a jitted function that
    captures it, it is state: each call draws the numbers that it would without `jit`.
    """

    def __init__(self, seed: Seed = None, *, device: DeviceLike = None) -> None:
        # The trace that made it, which draws from it in the same way at every call.
        self._maker = (trace := journal.get()) and weakref.ref(trace)
        if seed is None and stream.tracing.get():
            raise TraceError(
                "In a traced function, a new generator without a seed would give the same numbers "
                "on every call. Make it outside, or pass in `rng.next_seed()` as its seed."
            )
        self._key = asarray(seed, device=device).copy() if isinstance(seed, Tensor) else None
        self._device = device
        # The seed and the count, which move to a tensor once a jitted function has drawn.
        self._position = 0 if isinstance(seed, Tensor) else _seed_bits(seed), 0
        self._state: Tensor | None = None

    def _where(self) -> tuple[int, int]:
        return self._position if self._state is None else tuple(self._state.tolist())

    def _move_to(self, position: tuple[int, int]) -> None:
        if self._state is None:
            self._position = position
        else:
            self._state.rebind(_stored(position, self._state.device))

    def _advance(self) -> tuple[Operand, Operand]:
        """The seed, and the number of a new draw."""
        trace = journal.get()
        if trace is None or (self._maker and self._maker() is trace):
            with _COUNTING:
                seed, draw = self._where()
                self._move_to((seed, draw + 1))
            return seed, draw
        if self._state is None:
            self._state = _stored(self._position, None)
        if self._key is not None:
            trace.adopt(self._key)
        state = trace.adopt(self._state)
        # The seed stays, and the count rises.
        state += arange(2)
        return state[0], state[1] - 1

    def _draw(self, name: str, size: Sizes | None, *operands: Operand, **attributes: Any) -> Tensor:
        attributes |= {"shape": _shape(size), "device": self._device}
        seed, draw = self._advance()
        return apply(name, seed if self._key is None else self._key, draw, *operands, **attributes)

    def _bits(self, size: Sizes | None) -> Tensor:
        return self._draw("random_integers", size, 0, -1, dtype=INT64)

    def next_seed(self) -> Tensor:
        """A fresh seed to pass to a compiled function, which makes its own generator from it."""
        return self._bits(None)

    def random(self, size: Sizes | None = None, dtype: DType = FP32) -> Tensor:
        """Uniform from 0 up to, and never, 1."""
        return self._draw("random", size, dtype=as_dtype(dtype))

    def standard_normal(self, size: Sizes | None = None, dtype: DType = FP32) -> Tensor:
        """Normal numbers with a mean of 0 and a deviation of 1."""
        return self._draw("random", size, dtype=as_dtype(dtype), distribution="normal")

    def uniform(
        self,
        low: Operand = 0.0,
        high: Operand = 1.0,
        size: Sizes | None = None,
        dtype: DType = FP32,
    ) -> Tensor:
        """From `low` up to, and never, `high`."""
        share = self.random(_shape(size, low, high), _wide(dtype))
        first, end = (beside(share, x, dtype) for x in (low, high))
        x = (first + share * (end.astype(_wide(dtype)) - first)).astype(dtype)
        return where(x == end, nextafter(end, first), x)

    def normal(
        self,
        loc: Operand = 0.0,
        scale: Operand = 1.0,
        size: Sizes | None = None,
        dtype: DType = FP32,
    ) -> Tensor:
        """Normal numbers with a mean of `loc` and a deviation of `scale`."""
        x = self.standard_normal(_shape(size, loc, scale), _wide(dtype))
        return (x * _scale(x, scale) + beside(x, loc, dtype_of(x))).astype(dtype)

    def exponential(
        self, scale: Operand = 1.0, size: Sizes | None = None, dtype: DType = FP32
    ) -> Tensor:
        """Waiting times with a mean of `scale`."""
        share = self.random(_shape(size, scale), _wide(dtype))
        return (-log1p(-share) * _scale(share, scale)).astype(dtype)

    def integers(
        self,
        low: int,
        high: int | None = None,
        size: Sizes | None = None,
        dtype: DType = INT64,
        endpoint: bool = False,
    ) -> Tensor:
        """From `low` up to `high`, or from 0 up to `low`. `endpoint` includes the upper end."""
        least, end = (integer(x, "bound") for x in ((0, low) if high is None else (low, high)))
        greatest = end if endpoint else end - 1
        if (dtype := as_dtype(dtype)).is_float:
            raise DTypeError(f"`integers` cannot give {dtype}. Use `uniform` for floats.")
        if not dtype.min <= least <= greatest <= dtype.max:
            raise ArgumentError(
                f"The range from {least} to {greatest} is empty or does not fit in {dtype}. "
                "Raise `high`, or use a wider type."
            )
        bounds = _signed(least), _signed(greatest)
        return self._draw("random_integers", size, *bounds, dtype=INT64).astype(dtype)

    def permutation(self, x: int | Tensor, axis: int = 0) -> Tensor:
        """`x` shuffled along `axis`, or the numbers below `x` in a random order."""
        return _pick(x, self._order(_population(x, axis)), axis)

    def _order(self, count: Dim) -> Tensor:
        keys = self._bits(count)
        if not isinstance(count, int) or count > _MOST_PACKED:
            return argsort(keys)
        # Sorting is quicker if each key holds its own position. Ties stay too rare to matter.
        mask = _MOST_PACKED - 1
        return sort(keys.astype(DType.INT64) & ~mask | arange(count, device=keys.device)) & mask

    def shuffle(self, x: Tensor, axis: int = 0) -> None:
        """Put `x` in a random order along `axis`, in place."""
        x[...] = self.permutation(x, axis)

    def choice(
        self,
        a: int | Tensor,
        size: Sizes | None = None,
        replace: bool = True,
        p: Tensor | None = None,
        axis: int = 0,
    ) -> Tensor:
        """Slices of `a`, or numbers below it, with chances in proportion to `p`."""
        count, shape = integer(_population(a, axis), "population"), _shape(size)
        wanted = integer(element_count(shape), "size")
        if count < (min(wanted, 1) if replace else wanted):
            raise ArgumentError(f"Cannot choose {wanted} of {count}. Give a larger population.")
        if p is None:
            chosen = self.integers(max(count, 1), size=shape) if replace else self._order(count)
        else:
            weights = _weights(p, count, min(wanted, 1) if replace else wanted, self._device)
            dtype = dtype_of(weights)
            if replace:
                edges = cumulative_sum(weights)
                points = self.uniform(0.0, edges[-1], shape, dtype)
                chosen = minimum(searchsorted(edges, points, side="right"), count - 1)
            else:
                # The order in which clocks ring, each at the rate of its weight.
                chosen = argsort(self.exponential(size=count, dtype=dtype) / weights)
        return _pick(a, chosen if replace else chosen[:wanted].reshape(shape), axis)


def default_rng(seed: "Seed | Generator" = None, *, device: DeviceLike = None) -> Generator:
    """Without a seed, it takes one from the operating system."""
    return seed if isinstance(seed, Generator) else Generator(seed, device=device)


def manual_seed(seed: int) -> None:
    """Seed all that has no seed of its own: initialization, dropout and this module's functions."""
    with _COUNTING:
        _GLOBAL._move_to((_seed_bits(integer(seed, "seed")), 0))


def get_state() -> Tensor:
    """The global generator's seed and count of draws, to save with a checkpoint."""
    with _COUNTING:
        return _stored(_GLOBAL._where(), None)


def set_state(state: Tensor) -> None:
    """Put the global generator back where `get_state` found it."""
    if expect_tensor(state).type != ((2,), INT64):
        raise ArgumentError(f"{state.type} is not a random state. Give what `get_state` gave.")
    with _COUNTING:
        _GLOBAL._move_to(tuple(state.tolist()))


def _first_draw(method: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def function(
        *arguments: Any, seed: Seed | Generator = None, device: DeviceLike = None, **options: Any
    ) -> Tensor:
        if seed is not None:
            return method(default_rng(seed, device=device), *arguments, **options)
        with default_device(get_device(device)):
            return method(_GLOBAL, *arguments, **options)

    function.__name__ = function.__qualname__ = method.__name__
    function.__doc__ = f"`Generator.{method.__name__}`, of `seed` or else of the global generator."
    return function


random = _first_draw(Generator.random)
standard_normal = _first_draw(Generator.standard_normal)
uniform = _first_draw(Generator.uniform)
normal = _first_draw(Generator.normal)
exponential = _first_draw(Generator.exponential)
integers = _first_draw(Generator.integers)
permutation = _first_draw(Generator.permutation)
choice = _first_draw(Generator.choice)


def _seed_bits(seed: int | None) -> int:
    number = secrets.randbits(64) if seed is None else integer(seed, "seed")
    if not INT64.min <= number <= DType.UINT64.max:
        raise ArgumentError(f"The seed {number} has more than 64 bits. Use a smaller one.")
    return _signed(number)


def _stored(position: tuple[int, int], device: DeviceLike) -> Tensor:
    return Tensor.from_storage(np.array(position, np.int64), (2,), INT64, device)


def _signed(number: int) -> int:
    return number - (1 << 64) if number > INT64.max else number


def _wide(dtype: DType) -> DType:
    """The type to compute in, so that a narrow result is rounded once."""
    return as_dtype(dtype).compute


def _scale(x: Tensor, scale: Operand) -> Tensor:
    if isinstance(scale, int | float) and scale < 0:
        raise ArgumentError(f"The scale cannot be {scale}. Give one that is not negative.")
    return beside(x, scale, dtype_of(x))


def _shape(size: Sizes | None, *parameters: Operand) -> tuple[Dim, ...]:
    """`size`, or else the shape to which the parameters broadcast."""
    own = () if size is None else as_shape(size)
    shape = broadcast_shapes(own, *(np.shape(x) for x in parameters))
    if size is not None and shape != own:
        raise ShapeError(f"The parameters do not broadcast to {list(own)}. Leave out `size`.")
    return shape


def _weights(p: Any, count: int, needed: int, device: DeviceLike) -> Tensor:
    """The values of a tensor may not exist yet, so only those of a list or an array are checked."""
    weights = asarray(p, device=device)
    if weights.shape != (count,):
        raise ShapeError(f"`p` is {weights.type}. Give one chance for each of {count}.")
    if not isinstance(p, Tensor) and not (np.min(p) >= 0 and np.count_nonzero(p) >= needed):
        raise ArgumentError(f"`p` needs {needed} or more chances above zero, and none below.")
    return weights if weights.dtype is DType.FP64 else weights.astype(FP32)


def _population(x: int | Tensor, axis: int) -> Dim:
    shape = np.shape(x)
    return shape[normalize_axis(axis, len(shape))] if shape else integer(x, "population")


def _pick(x: int | Tensor, indices: Tensor, axis: int) -> Tensor:
    return apply("take", beside(indices, x), indices, axis=axis) if np.shape(x) else indices


_GLOBAL = Generator()

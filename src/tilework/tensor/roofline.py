"""What a device can do at best, measured with Tilework's own kernels and kept on disk."""

import struct
from collections.abc import Callable
from contextvars import ContextVar
from functools import cache, partial

from tilework.dtypes import DType
from tilework.errors import UnsupportedError
from tilework.ir import evaluate
from tilework.runtime import Device, DiskCache, source_fingerprint
from tilework.runtime.binding import KernelRun, observers
from tilework.tensor.compiling.jitted import jit
from tilework.tensor.tensor import Tensor, apply
from tilework.tensor.tensor import evaluate as compute

# True while peaks are being measured, which is no part of any profile.
measuring = ContextVar("measuring", default=False)

# Bandwidth depends on the cache that the data fits in, so it is measured for several amounts.
_AMOUNTS = tuple(1 << power for power in range(20, 29))
_MOST_RUNS, _ENOUGH_SECONDS = 20, 0.1
_DOUBLE = struct.Struct("<d")


def least_seconds(run: KernelRun) -> tuple[float, float]:
    """What a kernel's traffic would take at the peak, and what its arithmetic would."""
    nbytes, operations = run.cost.nbytes(run.sizes), evaluate(run.cost.operations, run.sizes)
    amount = max(size for size in _AMOUNTS if size <= max(nbytes, _AMOUNTS[0]))
    # A GPU needs more than the smaller amounts to get going, and a CPU's caches favour them.
    bandwidth = max(_peak(_bandwidth, run.device, size) for size in {amount, _AMOUNTS[-1]})
    rate = max(_peak(_arithmetic, run.device, x) for x in {DType.FP32, run.cost.factors})
    return nbytes / bandwidth, operations / rate


@cache
def _peak(measure: Callable[..., float], device: Device, case: object) -> float:
    def build() -> bytes:
        token = measuring.set(True)
        try:
            return _DOUBLE.pack(measure(device, case))
        finally:
            measuring.reset(token)

    machine = device.identity, device.properties.name, device.properties.compute_units
    key = DiskCache.key(measure.__name__, source_fingerprint(), machine, case)
    return float(_DOUBLE.unpack(DiskCache.instance().get_or_build(key, build))[0])


def _bandwidth(device: Device, nbytes: int) -> float:
    """The better of reading alone and of reading and writing."""
    rows = min(nbytes, device.properties.memory_bytes // 16) // (2 * 4096 * 4)
    x, y = _ones(device, DType.FP32, rows, 4096), _ones(device, DType.FP32, rows, 4096)
    runs = _fastest(lambda x, y: apply("sum", x + y, axes=(1,)), x, y), _fastest(abs, x)
    return max(run.cost.nbytes({}) / run.seconds for run in runs)


def _arithmetic(device: Device, dtype: DType) -> float:
    """Products grow until one takes long enough to show the rate."""
    best = 0.0
    for size in (256, 512, 1024, 2048, 4096):
        x, weight = _ones(device, dtype, size, size), _ones(device, dtype, size, size)
        try:
            run = _fastest(partial(_product, weight=weight), x)
        except UnsupportedError:
            break
        best = max(best, 2 * size**3 / run.seconds)
        if run.seconds > _ENOUGH_SECONDS / _MOST_RUNS:
            break
    return best


def _product(x: Tensor, weight: Tensor) -> Tensor:
    return x @ weight if x.dtype is DType.INT8 else apply("linear", x, weight)


def _ones(device: Device, dtype: DType, *shape: int) -> Tensor:
    x = apply("full", 1, shape=shape, dtype=dtype, device=device)
    compute(x)
    return x


def _fastest(function: Callable[..., Tensor], *arguments: Tensor) -> KernelRun:
    """The best run of the function's longest kernel."""
    runs: list[KernelRun] = []
    longest: list[KernelRun] = []

    def observe(run: KernelRun) -> None:
        if measuring.get():
            runs.append(run)

    compiled = jit(function)
    compiled(*arguments)
    observers.append(observe)
    try:
        while len(longest) < _MOST_RUNS and sum(x.seconds for x in longest[1:]) < _ENOUGH_SECONDS:
            runs.clear()
            compiled(*arguments)
            longest.append(max(runs, key=lambda run: run.seconds))
    finally:
        observers.remove(observe)
    return min(longest, key=lambda run: run.seconds)

"""Every kernel of two small models and of a sweep of the library, for a compiler to be tried on.

A test takes each name in `WORKLOADS`, and compiles what `kernels_of` gives for it.
"""

import tempfile
from functools import cache, partial
from pathlib import Path

import numpy as np
from backends.simulated import NotingDevice
from checkpoints import save_gpt2, save_llama

import tilework as tw
from tilework.dtypes import DType
from tilework.ops import DEFAULT_VARIANT, Precision

_SAVERS = {"llama": save_llama, "gpt2": save_gpt2}
# Heads of 64, as real models have.
_SIZES = {
    "llama": {"hidden_size": 256, "intermediate_size": 384, "num_hidden_layers": 1},
    "gpt2": {"n_embd": 256, "n_layer": 1},
}
_FLOAT_FUNCTIONS = (tw.exp, tw.log, tw.sqrt, tw.round, tw.floor)
_INTEGER_FUNCTIONS = (tw.floor_divide, tw.remainder, tw.bitwise_left_shift, tw.bitwise_right_shift)


def kernels_of(workload, target):
    """The lowered kernels. `target.value` must be one that no unlike target has in this process."""
    device = NotingDevice.build(target)
    WORKLOADS[workload](device)
    assert device.functions
    return device.functions


@cache
def _checkpoint(family):
    folder = tempfile.TemporaryDirectory()
    return _SAVERS[family](Path(folder.name), **_SIZES[family]), folder


def _model(family, weights, variant, device):
    model = tw.llm.load(_checkpoint(family)[0], weights=weights, variant=variant, device=device)
    model.generate([1, 2, 3], max_tokens=1, temperature=0.5)


def _compile(device, function, *types, **options):
    inputs = [tw.asarray(np.zeros(shape), dtype=dtype, device=device) for shape, dtype in types]
    tw.jit(function, **options)(*inputs)


def _operations(dtype, device):
    def moves(x, y, index):
        chosen = tw.where(x == y, x, y)
        return tw.take(chosen, index, axis=0), tw.concat([x, y]), tw.matrix_transpose(x)

    def arithmetic(x, y):
        z = tw.maximum(x * y - tw.abs(x), -y) + 1
        if dtype.is_float:
            for function in _FLOAT_FUNCTIONS:
                z = function(z)
            z = tw.pow(tw.sin(z), tw.cos(tw.erf(tw.tanh(y)))) / x
        else:
            for function in _INTEGER_FUNCTIONS:
                z = function(z, y)
        return z, tw.sum(x, axis=1), tw.max(x, axis=0), tw.argmax(x, axis=1)

    def layers(x, y):
        return tw.nn.softmax(x), tw.nn.layer_norm(x, y[0], y[1]), tw.nn.attention(x, y, y)

    def casts(x, y):
        return tw.astype(x, tw.float32), tw.astype(y, dtype)

    matrix = (70, 96), dtype
    _compile(device, casts, matrix, ((70, 96), DType.FP32))
    _compile(device, moves, matrix, matrix, ((5,), DType.INT32))
    if dtype is not DType.BOOL:
        _compile(device, arithmetic, matrix, matrix)
    if dtype.is_float:
        _compile(device, layers, matrix, matrix)


def _products(dtype, device):
    options = {"variant": "matrix", "precision": Precision.SPEED, "symbolic": {0: {0: "rows"}}}
    _compile(device, tw.matmul, ((70, 96), dtype), ((96, 80), dtype), **options)
    if dtype.is_float:
        _compile(device, tw.nn.linear, ((70, 96), dtype), ((80, 96), dtype), **options)


WORKLOADS = {
    **{
        f"{family}-{weights}-{variant}": partial(_model, family, weights, variant)
        for family in _SAVERS
        for weights in ("fp32", "bf16", "int8", "int4")
        for variant in (DEFAULT_VARIANT, "matrix")
    },
    **{f"operations-{dtype}": partial(_operations, dtype) for dtype in DType},
    **{
        f"products-{dtype}": partial(_products, dtype) for dtype in DType if dtype is not DType.BOOL
    },
}

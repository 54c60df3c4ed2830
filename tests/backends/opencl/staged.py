"""Small runs of each kernel whose threads share memory, as a program for Oclgrind to watch.

Its arguments are a name in `CASES`, one in `DEVICES`, and the file to save the results in.
"""

import sys
from dataclasses import replace
from functools import partial

import numpy as np
from conformance import normal, run, stored_as

import tilework as tw
from tilework.dtypes import INT4_BLOCKS, INT8_ACTIVATIONS, DType
from tilework.lower.loops import CHUNK_BYTES, Copy, walk
from tilework.runtime import DeviceId, DeviceRegistry, DeviceType, memory


def linear(rows, depth, dtype, device):
    weight, _ = stored_as(dtype, normal(66, depth, seed=1), device)
    return [run(device, lambda x: tw.nn.linear(x, weight), normal(rows, depth))]


def gated_linear(rows, device):
    def gated(x, gate, up):
        return tw.nn.silu(tw.nn.linear(x, gate)) * tw.nn.linear(x, up)

    return [run(device, gated, *(normal(n, 104, seed=i) for i, n in enumerate([rows, 9, 9])))]


def matmul(device):
    return [run(device, tw.matmul, normal(2, 17, 132), normal(132, 20, seed=1))]


def attention(device):
    q, k, v = (normal(1, rows, 8, seed=i) for i, rows in enumerate([9, 200, 200]))
    return [run(device, tw.nn.attention, q, k, v)]


def paged_attention(device):
    # A later chunk of a prompt, and one new token.
    keys, values = (normal(4, 1, *shape, seed=i) for i, shape in enumerate([(8, 16), (16, 8)]))
    indices = [35, 36, 37, 38, 39, 3], [0, 5, 6], [[2, 0, 3], [1, -1, -1]]
    inputs = normal(6, 2, 8, seed=2), keys, values, *(np.array(x, np.int32) for x in indices)
    return [run(device, tw.nn.paged_attention, *inputs)]


def reductions(device):
    def reduce(x):
        return tw.sum(x), tw.sum(x, axis=0), tw.max(x, axis=1), tw.argmax(x, axis=1)

    return run(device, reduce, normal(3, 1100))


def norms(device):
    def normalize(x, weight):
        return tw.nn.rms_norm(x, weight), tw.nn.layer_norm(x, weight, weight), tw.nn.softmax(x)

    return run(device, normalize, normal(5, 300), normal(300, seed=1))


def quantize(device):
    x = tw.asarray(normal(9, 160), device=device)
    return [tw.quantize(x, format).numpy() for format in (INT8_ACTIVATIONS, INT4_BLOCKS)]


# Each has more tiles of depth than there are stages, or more pages, so that a stage is reused.
COPIED = {
    "wide_linear": partial(linear, 9, 136, DType.BF16),
    "wide_gated_linear": partial(gated_linear, 9),
    "matmul": matmul,
    "attention": attention,
    "paged_attention": paged_attention,
}
CASES = COPIED | {
    "wide_int4_linear": partial(linear, 9, 128, INT4_BLOCKS),
    "thin_linear": partial(linear, 2, 301, DType.FP32),
    "thin_int4_linear": partial(linear, 1, 320, INT4_BLOCKS),
    "thin_gated_linear": partial(gated_linear, 2),
    "reductions": reductions,
    "norms": norms,
    "quantize": quantize,
}

# A copy that ends as soon as it starts overwrites a stage at the earliest moment that any could.
_COPY = (
    f"for (int i = 0; i < {CHUNK_BYTES}; i++) {{target}}[i] = i < {{nbytes}} ? {{source}}[i] : 0"
)
_BATCHES = {"commit_copies": "", "await_copies": ""}
# What each changes in the target, in the dialect, and in the dialect's effects.
DEVICES = {
    "plain": ({}, {}, {}),
    "pipelined": ({"stages": 3}, {"copy": _COPY}, _BATCHES),
    "without_barriers": ({}, {}, {"barrier": ""}),
    "pipelined_without_barriers": ({"stages": 3}, {"copy": _COPY}, _BATCHES | {"barrier": ""}),
    "off_by_one": ({}, {"pointer": "{name} + {name}_offset + 4"}, {}),
}


def main(case, kind, path):
    import pyopencl as cl

    from tilework.backends.opencl.device import OpenClDevice, target_of

    (simulator,) = cl.get_platforms()[0].get_devices()
    assert simulator.platform.name == "Oclgrind"
    target_changes, changes, effects = DEVICES[kind]
    target, statements = replace(target_of(simulator, kind), **target_changes), []

    class Watched(OpenClDevice):
        dialect = replace(
            OpenClDevice.dialect, effects=OpenClDevice.dialect.effects | effects, **changes
        )

        def emit(self, function):
            statements.extend(walk(function.body))
            return super().emit(function)

    # Rounding a size up for the pool would hide an access just past a buffer's end.
    memory._size_class = lambda nbytes: max(nbytes, 1)
    id, registry = DeviceId(DeviceType.OPENCL), DeviceRegistry()
    registry.register_device(id, lambda key: Watched(key, id, simulator, target))
    np.savez(path, *CASES[case](registry.get_device(id)))
    assert any(isinstance(x, Copy) for x in statements) == (target.stages > 1)


if __name__ == "__main__":
    main(*sys.argv[1:])

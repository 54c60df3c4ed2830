"""Models of one ONNX node with symbolic sizes, and their comparison with ONNX Runtime."""

from dataclasses import dataclass
from typing import Any

import numpy as np
from onnx import helper, numpy_helper
from onnx_models import reference

MICROSOFT = "com.microsoft"
# The values of the symbols in each run.
SIZES = {"b": 2, "n": 7, "m": 10}, {"b": 3, "n": 12, "m": 9}

_CONSTANTS = np.random.default_rng(0)


@dataclass
class Fed:
    """A graph input. `make` takes a generator, the shape, and the symbols' values."""

    shape: tuple
    dtype: Any
    make: Any

    def sample(self, rng, sizes):
        shape = tuple(eval(str(size), {}, sizes) for size in self.shape)
        return np.asarray(self.make(rng, shape, sizes)).astype(self.dtype).reshape(shape)


def floats(*shape, scale=1.0, dtype=np.float32):
    return Fed(shape, dtype, lambda rng, shape, _: rng.standard_normal(shape) * scale)


def integers(*shape, low=0, high=256, dtype=np.uint8):
    """A bound may be a formula in the symbols."""

    def make(rng, shape, sizes):
        return rng.integers(*(eval(str(end), {}, sizes) for end in (low, high)), shape)

    return Fed(shape, dtype, make)


def constant(fed):
    return fed.sample(_CONSTANTS, {})


def weights(*shape, scale=0.3):
    return constant(floats(*shape, scale=scale))


class Case:
    """An input is `Fed`, a constant or None. `outputs` has a 1 for each output that is wanted."""

    def __init__(self, operator, *inputs, outputs=(1,), version=22, tolerance=2e-5, **attributes):
        self.operator, self.inputs, self.outputs = operator, inputs, outputs
        self.version, self.tolerance, self.attributes = version, tolerance, attributes

    def __str__(self):
        return "-".join([self.operator, *(x for x in self.attributes if x != "domain")])

    def model(self):
        given = {f"x{place}": x for place, x in enumerate(self.inputs) if x is not None}
        inputs = [f"x{place}" * (x is not None) for place, x in enumerate(self.inputs)]
        outputs = [f"y{place}" * wanted for place, wanted in enumerate(self.outputs)]
        graph = helper.make_graph(
            [helper.make_node(self.operator, inputs, outputs, **self.attributes)],
            "case",
            [
                helper.make_tensor_value_info(
                    name, helper.np_dtype_to_tensor_dtype(np.dtype(x.dtype)), x.shape
                )
                for name, x in given.items()
                if isinstance(x, Fed)
            ],
            [helper.make_empty_tensor_value_info(name) for name in outputs if name],
            [
                numpy_helper.from_array(np.asarray(x), name)
                for name, x in given.items()
                if not isinstance(x, Fed)
            ],
        )
        opsets = [helper.make_opsetid("", self.version), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=11)

    def feed(self, sizes):
        rng, places = np.random.default_rng(1), enumerate(self.inputs)
        return {f"x{place}": x.sample(rng, sizes) for place, x in places if isinstance(x, Fed)}

    def check(self, session, sizes):
        feed = self.feed(sizes)
        expected = reference(self.model()).run(None, feed)
        for ours, theirs in zip(session.run(None, feed), expected, strict=True):
            assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
            ours, theirs = ours.astype(np.float64), theirs.astype(np.float64)
            relative = min(self.tolerance, 1e-3) * (expected[0].dtype.kind == "f")
            np.testing.assert_allclose(ours, theirs, rtol=relative, atol=self.tolerance)

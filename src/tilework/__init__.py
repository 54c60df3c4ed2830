"""Tilework: a tensor compiler and runtime in pure Python.

Subpackages and the tensor namespace load on first use, so importing this costs next to nothing.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from tilework.errors import *  # noqa: F403

if TYPE_CHECKING:
    from tilework import cluster as cluster
    from tilework import ir as ir
    from tilework import llm as llm
    from tilework import nn as nn
    from tilework import onnx as onnx
    from tilework import ops as ops
    from tilework import optim as optim
    from tilework import runtime as runtime
    from tilework import tile as tile
    from tilework import train as train
    from tilework.tensor import *  # type: ignore[no-redef]  # noqa: F403
else:
    # NumPy's and PyTorch's names for what the Array API calls something else.
    _STANDARD_NAMES = {
        "array": "asarray", "from_numpy": "asarray", "concatenate": "concat",
        "cat": "concat", "transpose": "permute_dims", "swapaxes": "swap_dims", "dot": "matmul",
        "cumsum": "cumulative_sum", "cumprod": "cumulative_prod", "unique": "unique_values",
        "power": "pow", "mod": "remainder", "absolute": "abs", "clamp": "clip", "topk": "top_k",
        "unsqueeze": "expand_dims", "ndarray": "Tensor", "softmax": "nn.softmax",
        "rand": "random.random", "randn": "random.standard_normal",
    }  # fmt: skip

    def __getattr__(name):
        if name.startswith("__array_") or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return importlib.import_module(f"{__name__}.{name}")
            namespace = importlib.import_module(f"{__name__}.tensor")
            if name in namespace.__all__:
                return globals().setdefault(name, getattr(namespace, name))
        if name == "__version__":
            return importlib.import_module("importlib.metadata").version(__name__)
        remedy = f". Use `{_STANDARD_NAMES[name]}`." if name in _STANDARD_NAMES else ""
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}{remedy}")

    def __dir__():
        return sorted({*globals(), *importlib.import_module(f"{__name__}.tensor").__all__})

"""Tilework: a tensor compiler and runtime in pure Python.

Subpackages and the tensor namespace load on first use, so importing this costs next to nothing.
"""

import importlib
import importlib.util
from typing import TYPE_CHECKING

from tilework.errors import *  # noqa: F403

if TYPE_CHECKING:
    from tilework import ir as ir
    from tilework import llm as llm
    from tilework import nn as nn
    from tilework import ops as ops
    from tilework import runtime as runtime
    from tilework import tile as tile
    from tilework.tensor import *  # type: ignore[no-redef]  # noqa: F403
else:

    def __getattr__(name):
        if name.startswith("__array_") or (name.isidentifier() and not name.startswith("_")):
            if importlib.util.find_spec(f"{__name__}.{name}"):
                return importlib.import_module(f"{__name__}.{name}")
            namespace = importlib.import_module(f"{__name__}.tensor")
            if name in namespace.__all__:
                return globals().setdefault(name, getattr(namespace, name))
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__():
        return sorted({*globals(), *importlib.import_module(f"{__name__}.tensor").__all__})

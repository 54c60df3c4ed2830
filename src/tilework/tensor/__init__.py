"""The lazy `Tensor`, `jit`, and the functions of the `tw` namespace.

A module's `__all__` lists the names that it gives to the namespace.
"""

# ruff: noqa: F403

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from tilework.ir import symbol as symbol
from tilework.tensor import random as random
from tilework.tensor.creation import *
from tilework.tensor.custom import custom_op as custom_op
from tilework.tensor.data_types import *
from tilework.tensor.elementwise import *
from tilework.tensor.exchange import *
from tilework.tensor.files import *
from tilework.tensor.grids import *
from tilework.tensor.indexing import *
from tilework.tensor.inspection import *
from tilework.tensor.jitted import jit as jit
from tilework.tensor.manipulation import *
from tilework.tensor.manipulation import tile
from tilework.tensor.padding import *
from tilework.tensor.products import *
from tilework.tensor.profiling import profile as profile
from tilework.tensor.quantization import *
from tilework.tensor.reductions import *
from tilework.tensor.sorting import *
from tilework.tensor.subscripts import *
from tilework.tensor.tensor import Tensor as Tensor
from tilework.tensor.tensor import TensorSpec as TensorSpec
from tilework.tensor.tensor import evaluate as evaluate
from tilework.tensor.tracing import trace as trace

if not TYPE_CHECKING:

    class _TilePackage(ModuleType):
        """`tw.tile` names both the kernel language and a function of the Array API."""

        def __call__(self, x, repetitions, /):
            return tile(x, repetitions)

    sys.modules["tilework.tile"].__class__ = _TilePackage

    def _is_public(name, value):
        if isinstance(value, ModuleType) or value is ModuleType:
            return value is random
        return name.startswith("__array_") or not (name.startswith("_") or name.isupper())

    __all__ = [name for name, value in globals().items() if _is_public(name, value)]

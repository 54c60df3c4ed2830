"""The lazy `Tensor`, `jit`, and the functions of the `tw` namespace."""

# ruff: noqa: F403

import sys
from types import ModuleType
from typing import TYPE_CHECKING

from tilework.ir import symbol as symbol
from tilework.tensor.compiling.custom import custom_op as custom_op
from tilework.tensor.compiling.jitted import jit as jit
from tilework.tensor.exchange import *
from tilework.tensor.files import *
from tilework.tensor.gradients import *
from tilework.tensor.lazy import stream as stream
from tilework.tensor.namespace import random as random
from tilework.tensor.namespace.creation import *
from tilework.tensor.namespace.data_types import *
from tilework.tensor.namespace.elementwise import *
from tilework.tensor.namespace.grids import *
from tilework.tensor.namespace.indexing import *
from tilework.tensor.namespace.inspection import *
from tilework.tensor.namespace.manipulation import *
from tilework.tensor.namespace.manipulation import tile
from tilework.tensor.namespace.padding import *
from tilework.tensor.namespace.products import *
from tilework.tensor.namespace.quantization import *
from tilework.tensor.namespace.random import manual_seed as manual_seed
from tilework.tensor.namespace.reductions import *
from tilework.tensor.namespace.sorting import *
from tilework.tensor.namespace.subscripts import *
from tilework.tensor.profiling import profile as profile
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

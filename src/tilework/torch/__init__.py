"""The back end for `torch.compile`."""

import importlib.util

from tilework.errors import MissingPackageError

if importlib.util.find_spec("torch") is None:
    raise MissingPackageError(f"PyTorch is not installed. {MissingPackageError.remedy('torch')}")

from tilework.torch.compiling import FallbackWarning, backend

__all__ = ["FallbackWarning", "backend"]

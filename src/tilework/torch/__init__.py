"""The back end for `torch.compile`."""

from tilework.torch.compiling import FallbackWarning, backend

__all__ = ["FallbackWarning", "backend"]

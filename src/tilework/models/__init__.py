"""Model architectures. To add one, write its file and list it in `catalog`."""

from tilework.models.base import LanguageModel
from tilework.models.catalog import build_model, read_model

__all__ = ["LanguageModel", "build_model", "read_model"]

"""Model architectures. To add one, write a file whose class names its `model_types`."""

from tilework.models.base import LanguageModel
from tilework.models.catalog import build_model, read_model

__all__ = ["LanguageModel", "build_model", "read_model"]

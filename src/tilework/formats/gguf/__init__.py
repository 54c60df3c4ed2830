"""GGUF files, presented as the checkpoints that they were converted from."""

from tilework.formats.gguf.checkpoint import GgufCheckpoint
from tilework.formats.gguf.names import SUFFIX, choose, is_gguf, models_among, parts_of

__all__ = ["SUFFIX", "GgufCheckpoint", "choose", "is_gguf", "models_among", "parts_of"]

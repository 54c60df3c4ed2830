"""Language models: `load` one, then `generate`, `stream` or ask for `logits`.

`load_embedder` gives a model that turns texts into vectors.
"""

from tilework.llm.embedding.embedder import Embedder, load_embedder
from tilework.llm.generation import Completion, Stream, Timings
from tilework.llm.loading import load
from tilework.llm.model import Model, Prompt
from tilework.llm.options import GenerationOptions
from tilework.llm.quantizing import QuantizationReport, quantize
from tilework.llm.request import TokenLogprobs
from tilework.llm.tools import ToolCall

__all__ = [
    "Completion",
    "Embedder",
    "GenerationOptions",
    "Model",
    "Prompt",
    "QuantizationReport",
    "Stream",
    "Timings",
    "TokenLogprobs",
    "ToolCall",
    "load",
    "load_embedder",
    "quantize",
]

"""Fine-tuning language models: `finetune` does it all, or `load` and `pack` feed your own loop."""

from tilework.train.batches import Batch, pack
from tilework.train.examples import Example
from tilework.train.finetuning import finetune
from tilework.train.folder import Report
from tilework.train.loading import load
from tilework.train.model import Trainable
from tilework.train.settings import Settings

__all__ = ["Batch", "Example", "Report", "Settings", "Trainable", "finetune", "load", "pack"]

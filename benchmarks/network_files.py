"""The networks that `networks.py` times: each as a PyTorch module, an ONNX file and inputs."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import numpy as np

Inputs = dict[str, np.ndarray]
_TEXT = Path(__file__).parents[1] / "docs" / "architecture.md"


@dataclass(frozen=True)
class Network:
    checkpoint: str
    # The class in transformers.
    kind: str
    # From the checkpoint's name and a size, such as (batch, length).
    make_inputs: Callable[..., Inputs]
    sizes: tuple[tuple[int, ...], ...]
    # A hub repository whose `onnx/model.onnx` is this network. Without one, it is exported.
    published: str | None = None

    def inputs(self, size: tuple[int, ...]) -> Inputs:
        return self.make_inputs(self.checkpoint, *size)

    def module(self):
        """A function of the inputs, in order, that gives the network's first output."""
        import torch
        import transformers

        names = list(self.inputs(self.sizes[0]))

        class FirstOutput(torch.nn.Module):
            def __init__(self, network):
                super().__init__()
                self.network = network

            def forward(self, *inputs):
                return self.network(**dict(zip(names, inputs, strict=True)))[0]

        network = getattr(transformers, self.kind).from_pretrained(self.checkpoint)
        return FirstOutput(network.get_encoder() if self.kind == "WhisperModel" else network).eval()

    def onnx_file(self, folder: Path) -> Path:
        if self.published:
            from huggingface_hub import hf_hub_download

            return Path(hf_hub_download(self.published, "onnx/model.onnx"))
        path = folder / f"{self.checkpoint.rpartition('/')[2]}.onnx"
        if not path.exists():
            import torch

            inputs = self.inputs((2, *self.sizes[0][1:]))
            axes = dict(enumerate(("batch", "length")[: len(self.sizes[0])]))
            with warnings.catch_warnings(action="ignore"):
                torch.onnx.export(
                    *(self.module(), tuple(map(torch.from_numpy, inputs.values())), path),
                    input_names=list(inputs),
                    dynamic_axes=dict.fromkeys(inputs, axes),
                    opset_version=17,
                    dynamo=False,
                )
        return path


def _tokens(checkpoint: str, batch: int, length: int) -> Inputs:
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    words = _TEXT.read_text().split()
    texts = [" ".join(words[20 * i :][:length]) for i in range(batch)]
    encoded = tokenizer(texts, truncation=True, padding="max_length", max_length=length)
    # DistilBERT's tokenizer gives token types, which its network does not take.
    names = [name for name in encoded if "distil" not in checkpoint or "type" not in name]
    return {name: np.array(encoded[name], np.int64) for name in names}


def _blotches(*shape: int) -> np.ndarray:
    """Noise with structure at several scales, as photographs and spectrograms have."""
    rng, total = np.random.default_rng(0), np.zeros(shape, np.float32)
    for side in (1, 4, 16, 64):
        coarse = rng.standard_normal((*shape[:-2], *(-(-n // side) for n in shape[-2:])))
        total += coarse.repeat(side, -1).repeat(side, -2)[..., : shape[-2], : shape[-1]] / 2
    return total


def _images(checkpoint: str, batch: int) -> Inputs:
    return {"pixel_values": _blotches(batch, 3, 224, 224)}


def _spectrograms(checkpoint: str, batch: int) -> Inputs:
    return {"input_features": _blotches(batch, 80, 3000) / 2}


def _sounds(checkpoint: str, batch: int, length: int) -> Inputs:
    return {"input_values": _blotches(batch, length)}


NETWORKS = {
    "minilm": Network(
        *("sentence-transformers/all-MiniLM-L6-v2", "AutoModel", _tokens),
        sizes=((1, 16), (32, 128)),
        published="Xenova/all-MiniLM-L6-v2",
    ),
    "resnet-50": Network(
        "microsoft/resnet-50", "AutoModelForImageClassification", _images, ((1,), (8,))
    ),
    "vit-base": Network(
        "google/vit-base-patch16-224", "AutoModelForImageClassification", _images, ((1,),)
    ),
    "distilbert": Network("distilbert/distilbert-base-uncased", "AutoModel", _tokens, ((3, 77),)),
    "dinov2-small": Network("facebook/dinov2-small", "AutoModel", _images, ((2,),)),
    "whisper-encoder": Network("openai/whisper-tiny", "WhisperModel", _spectrograms, ((1,),)),
    "wav2vec2": Network("facebook/wav2vec2-base-960h", "AutoModel", _sounds, ((1, 48000),)),
}

"""Published models, with no operator left to PyTorch."""

import pytest
import torch
import transformers
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error::tilework.torch.FallbackWarning")


def tokens(*shape):
    return torch.randint(5, 1000, shape)


def sentences():
    mask = (torch.arange(16) < torch.tensor([[16], [9]])).long()
    return {"input_ids": tokens(2, 16), "attention_mask": mask}


def image():
    return {"pixel_values": torch.randn(1, 3, 224, 224)}


def speech():
    return {"input_features": torch.randn(1, 80, 3000), "decoder_input_ids": tokens(1, 5)}


MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": ("AutoModel", sentences),
    "microsoft/resnet-50": ("AutoModelForImageClassification", image),
    "google/vit-base-patch16-224": ("AutoModelForImageClassification", image),
    "google-t5/t5-small": (
        "AutoModelForSeq2SeqLM",
        lambda: sentences() | {"decoder_input_ids": tokens(2, 5)},
    ),
    "openai/whisper-tiny": ("AutoModelForSpeechSeq2Seq", speech),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
@torch.no_grad()
def test_a_model_agrees_with_pytorch_as_one_program(name, programs):
    kind, make_inputs = MODELS[name]
    model, inputs = getattr(transformers, kind).from_pretrained(name), make_inputs()
    got, expected = torch.compile(model, backend="tilework")(**inputs)[0], model(**inputs)[0]
    assert_close(got, expected, rtol=0, atol=2e-5 * expected.abs().max().item(), check_stride=True)
    assert len(programs) == 1


@pytest.mark.slow
def test_generation_compiles_nothing_as_its_cache_grows(programs):
    config = transformers.T5Config(
        vocab_size=100, d_model=32, d_kv=8, d_ff=64, num_layers=1, decoder_start_token_id=0
    )
    model = transformers.T5ForConditionalGeneration(config).eval()
    settings = {"input_ids": tokens(1, 6) % 100, "min_new_tokens": 12, "max_new_tokens": 12}
    settings |= {"output_logits": True, "return_dict_in_generate": True}
    expected = model.generate(**settings)
    model.forward = torch.compile(model.forward, backend="tilework")
    assert_close(model.generate(**settings).logits, expected.logits, rtol=1e-4, atol=1e-4)
    assert len(programs) <= 3

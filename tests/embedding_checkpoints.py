"""Tiny random embedding models, as transformers and sentence-transformers save them."""

import string

import numpy as np
import torch
import transformers
from sentence_transformers import SentenceTransformer
from sentence_transformers.base.modules import Transformer
from sentence_transformers.sentence_transformer.modules import Pooling
from tokenizers.pre_tokenizers import ByteLevel

MINILM = "sentence-transformers/all-MiniLM-L6-v2"

WIDTH, POSITIONS = 32, 160
TEXTS = [
    "The cat sat on the mat.",
    "",
    "a",
    "  Spaces   and\ttabs,\nlines ",
    "Café naïve ÉCOLE 東京 🙂 \x00",
    "special [CLS] tokens <pad> spelled </s> out [PAD] here <mask>",
    " ".join(f"Word{number}" for number in range(400)),
    "Short again",
]

_CHARACTERS = string.ascii_letters + string.digits + ".,é東"
_SPECIAL = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]


def _tokenizer(model_type):
    def numbered(tokens):
        return {token: index for index, token in enumerate(tokens)}

    pieces = [*_CHARACTERS, *(f"##{character}" for character in _CHARACTERS)]
    match model_type:
        case "roberta":
            vocabulary = numbered([*_SPECIAL, *sorted(ByteLevel.alphabet())])
            return transformers.RobertaTokenizer(vocabulary, merges=[])
        case "xlm-roberta":
            scores = [(token, -1.0) for token in (*_SPECIAL, "▁", *_CHARACTERS)]
            return transformers.XLMRobertaTokenizer(scores)
        case "mpnet":
            return transformers.MPNetTokenizer(numbered([*_SPECIAL, "[UNK]", *pieces]))
    special = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"]
    return transformers.BertTokenizer(numbered([*special, *pieces]))


def _disturbed(module):
    """Fresh biases are 0, norms 1 and attention all but uniform, which would hide mistakes."""
    for parameter in module.parameters():
        parameter.data += 0.2 * torch.randn_like(parameter)
    return module


def save_encoder(folder, model_type="bert", model_class=transformers.AutoModel, **settings):
    """With no file of sentence-transformers' own."""
    torch.manual_seed(0)
    tokenizer = _tokenizer(model_type)
    tokenizer.model_max_length = POSITIONS - 2
    config = transformers.AutoConfig.for_model(
        model_type,
        vocab_size=len(tokenizer),
        hidden_size=WIDTH,
        num_hidden_layers=2,
        num_attention_heads=2,
        max_position_embeddings=POSITIONS,
        **{"hidden_dim" if model_type == "distilbert" else "intermediate_size": 48},
        **settings,
    )
    _disturbed(model_class.from_config(config)).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def save_embedder(folder, model_type="bert", pooling=None, steps=(), **settings):
    encoder = Transformer(str(save_encoder(folder, model_type)))
    modules = [encoder, pooling or Pooling(WIDTH), *map(_disturbed, steps)]
    model = SentenceTransformer(modules=modules, device="cpu", **settings)
    model.save(str(folder), create_model_card=False)
    return folder


def reference_embedder(name):
    return SentenceTransformer(str(name), device="cpu", model_kwargs={"dtype": torch.float32})


def assert_same_vectors(embedder, name, texts=TEXTS, **options):
    expected = reference_embedder(name).encode(texts, **options)
    np.testing.assert_allclose(embedder.embed(texts, **options), expected, rtol=1e-4, atol=2e-5)

import json
import shutil

import numpy as np
import pytest
import torch
import transformers
from checkpoints import edit_json, edit_tensors
from embedding_checkpoints import (
    MINILM,
    POSITIONS,
    TEXTS,
    WIDTH,
    assert_same_vectors,
    reference_embedder,
    save_embedder,
    save_encoder,
)
from sentence_transformers.base.modules import Dense, Normalize
from sentence_transformers.sentence_transformer.modules import Dropout, LayerNorm, Pooling

from tilework.formats.checkpoint import Checkpoint
from tilework.formats.pipeline import read_pipeline
from tilework.llm import load_embedder
from tilework.llm.embedding.tokenizer import TextTokenizer


def test_minilm_gives_the_same_vectors_and_counts():
    embedder, reference = load_embedder(MINILM), reference_embedder(MINILM)
    np.testing.assert_allclose(embedder.embed(TEXTS), reference.encode(TEXTS), atol=1e-6)
    assert (embedder.dimension, embedder.max_tokens) == (384, 256)
    counts = reference.preprocess(TEXTS)["attention_mask"].sum(1)
    assert embedder.count_tokens(TEXTS) == counts.tolist()


@pytest.mark.parametrize(("precision", "least"), [("bf16", 0.9999), ("int8", 0.99)])
def test_narrow_precisions_keep_minilms_directions(precision, least):
    vectors = load_embedder(MINILM, precision=precision).embed(TEXTS)
    exact = load_embedder(MINILM).embed(TEXTS)
    assert vectors.dtype == np.float32
    assert not np.array_equal(vectors, exact)
    assert (vectors * exact).sum(1).min() > least


@pytest.mark.parametrize("model_type", ["bert", "roberta", "xlm-roberta", "distilbert", "mpnet"])
def test_a_plain_encoder_with_a_head_gets_mean_pooling(tmp_path, model_type):
    save_encoder(tmp_path, model_type, transformers.AutoModelForMaskedLM)
    assert_same_vectors(load_embedder(tmp_path), tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("model_type", "include_prompt"),
    [("bert", True), ("distilbert", True), ("mpnet", True), ("mpnet", False)],
)
def test_cls_pooling_takes_the_first_token_that_is_pooled(tmp_path, model_type, include_prompt):
    save_embedder(tmp_path, model_type, Pooling(WIDTH, "cls", include_prompt))
    assert_same_vectors(load_embedder(tmp_path), tmp_path, prompt="Find: ")


def test_every_device_embeds(tmp_path, device):
    save_embedder(tmp_path, "mpnet", Pooling(WIDTH, ["mean", "max"]), [Normalize()])
    assert_same_vectors(load_embedder(tmp_path, device=device), tmp_path, TEXTS[:4])


@pytest.mark.parametrize("include_prompt", [True, False])
def test_pooling_modes_are_joined_in_order_with_or_without_the_prompt(tmp_path, include_prompt):
    pooling = Pooling(WIDTH, Pooling.POOLING_MODES[::-1], include_prompt)
    prompts = {"query": "Ask: ", "passage": "Some text: "}
    save_embedder(tmp_path, pooling=pooling, prompts=prompts, default_prompt_name="passage")
    embedder = load_embedder(tmp_path)
    assert embedder.dimension == 6 * WIDTH
    for options in ({}, {"prompt_name": "query"}, {"prompt_name": "document"}, {"prompt": ""}):
        assert_same_vectors(embedder, tmp_path, **options)


def test_the_steps_after_pooling_run_in_order(tmp_path):
    steps = [
        Dense(WIDTH, 24),
        Dropout(),
        Dense(24, 24, bias=False, activation_function=torch.nn.GELU(), use_residual=True),
        LayerNorm(24),
        Dense(24, 20, activation_function=None, use_residual=True),
        Normalize(),
    ]
    embedder = load_embedder(save_embedder(tmp_path, steps=steps, truncate_dim=12))
    assert embedder.dimension == 12
    assert_same_vectors(embedder, tmp_path)


def test_a_folder_from_an_early_version_loads(tmp_path):
    def old_names(tensors):
        ends = {"Norm.weight": "Norm.gamma", "Norm.bias": "Norm.beta"}
        for new, old in ends.items():
            tensors = {key.replace(new, old): x.half() for key, x in tensors.items()}
        return tensors

    encoder, pooling = save_encoder(tmp_path / "0_Transformer"), tmp_path / "1_Pooling"
    edit_tensors(encoder, old_names)
    (encoder / "sentence_distilbert_config.json").write_text('{"max_seq_length": 20}')
    pooling.mkdir()
    flags = {f"pooling_mode_{mode}": True for mode in ("mean_tokens", "max_tokens", "cls_token")}
    (pooling / "config.json").write_text(json.dumps({"word_embedding_dimension": WIDTH, **flags}))
    modules = [
        {"name": path.name, "path": path.name, "type": f"sentence_transformers.models.{kind}"}
        for path, kind in ((encoder, "Transformer"), (pooling, "Pooling"))
    ]
    (tmp_path / "modules.json").write_text(json.dumps(modules))
    assert_same_vectors(load_embedder(tmp_path), tmp_path)


SAVED_CUT = {"max_length": 5, "strategy": "LongestFirst", "stride": 0, "direction": "Left"}
SPACES = {"type": "Metaspace", "replacement": "▁", "prepend_scheme": "always"}
CONFIG, TEXT = "tokenizer_config.json", "sentence_bert_config.json"


@pytest.mark.parametrize(
    ("model_type", "edits"),
    [
        ("bert", {TEXT: {"max_seq_length": 9}}),
        ("bert", {TEXT: {"max_seq_length": 90}, CONFIG: {"model_max_length": 11}}),
        ("bert", {CONFIG: {"model_max_length": 10**30}}),
        ("bert", {CONFIG: {"truncation_side": "left"}}),
        ("bert", {"tokenizer.json": {"truncation": SAVED_CUT}}),
        ("bert", {CONFIG: {"do_lower_case": False, "tokenize_chinese_chars": False}}),
        ("bert", {CONFIG: {"do_lower_case": False}, TEXT: {"do_lower_case": True}}),
        ("bert", {CONFIG: {"do_lower_case": False, "tokenizer_class": "PreTrainedTokenizerFast"}}),
        ("mpnet", {CONFIG: {"strip_accents": False, "tokenizer_class": ...}}),
        ("roberta", {CONFIG: {"add_prefix_space": True}, TEXT: {"do_lower_case": True}}),
        ("xlm-roberta", {"tokenizer.json": {"pre_tokenizer": SPACES}}),
    ],
)
def test_texts_become_the_same_tokens(tmp_path, model_type, edits):
    save_embedder(tmp_path, model_type)
    for file, changes in edits.items():
        edit_json(tmp_path / file, **changes)
    tokenizer = TextTokenizer(read_pipeline(Checkpoint(tmp_path)), POSITIONS)
    reference = reference_embedder(tmp_path)
    assert tokenizer.max_tokens == reference.max_seq_length
    for text in TEXTS:
        assert tokenizer.encode(text) == reference.preprocess([text])["input_ids"][0].tolist()


def test_the_limit_never_passes_the_positions_that_the_model_has(tmp_path):
    unlimited = shutil.copytree(save_encoder(tmp_path / "limited", "roberta"), tmp_path / "other")
    edit_json(unlimited / CONFIG, model_max_length=...)
    embedder = load_embedder(unlimited)
    assert embedder.max_tokens == POSITIONS - 2
    assert_same_vectors(embedder, tmp_path / "limited")

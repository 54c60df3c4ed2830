import json
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import edit_json, edit_tensors, save_llama
from embedding_checkpoints import MINILM, TEXTS, WIDTH, assert_same_vectors, save_embedder
from sentence_transformers.base.modules import Dense, Normalize

import tilework as tw
from tilework.compiler import compilation_count
from tilework.errors import ArgumentError, FormatError, NotFoundError, UnsupportedError
from tilework.llm import load_embedder
from tilework.llm.embedding.embedder import CHUNK_TOKENS
from tilework.llm.embedding.network import Network

START = """
import json, sys

def refuse_network(event, arguments):
    assert not event.startswith(("socket.connect", "socket.getaddrinfo")), event

sys.addaudithook(refuse_network)
import tilework as tw

vector = tw.llm.load_embedder(sys.argv[1]).embed("A warm start")
print(json.dumps([vector.tolist(), list(sys.modules)]))
"""


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"), steps=[Dense(WIDTH, 16), Normalize()])


@pytest.fixture(scope="module")
def embedder(saved):
    return load_embedder(saved)


@pytest.fixture
def copy(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "copy")


@pytest.fixture
def chunks(monkeypatch):
    """For each run from now on, the number of tokens in each of its texts."""
    seen, run = [], Network.__call__

    def record(network, texts, skipped):
        seen.append([len(tokens) for tokens in texts])
        return run(network, texts, skipped)

    monkeypatch.setattr(Network, "__call__", record)
    return seen


def test_a_warm_start_needs_no_network_or_compiler():
    expected = load_embedder(MINILM).embed("A warm start")
    vector, modules = json.loads(subprocess.check_output([sys.executable, "-c", START, MINILM]))
    assert vector == expected.tolist()
    assert not {"tilework.compiler", "huggingface_hub", "ml_dtypes", "torch"}.intersection(modules)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "int8"])
def test_a_vector_depends_on_neither_its_neighbours_nor_the_threads(precision):
    embedder = load_embedder(MINILM, precision=precision)
    together = embedder.embed(TEXTS)
    np.testing.assert_array_equal([embedder.embed(text) for text in TEXTS], together)
    alone = load_embedder(MINILM, precision=precision, threads=1)
    np.testing.assert_array_equal(alone.embed(TEXTS[::-1])[::-1], together)


def test_no_length_compiles_pads_or_outgrows_a_chunk(embedder, chunks):
    texts, before = ["a " * count for count in range(200)], compilation_count()
    vectors = embedder.embed(texts)
    assert compilation_count() == before
    lengths = [min(count + 2, embedder.max_tokens) for count in range(200)]
    assert [length for chunk in chunks for length in chunk] == lengths
    assert embedder.count_tokens(texts) == lengths
    assert max(map(sum, chunks)) < CHUNK_TOKENS + embedder.max_tokens
    np.testing.assert_array_equal(vectors[::37], embedder.embed(texts[::37]))


def test_threads_may_share_an_embedder(embedder):
    batches = [[f"text {thread} " * count for count in range(30)] for thread in range(8)]
    with ThreadPoolExecutor(4) as pool:
        vectors = list(pool.map(embedder.embed, batches))
    np.testing.assert_array_equal(vectors, [embedder.embed(texts) for texts in batches])


def test_texts_may_be_one_none_or_any_ordered_iterable(embedder):
    expected = embedder.embed(["one", "two"])
    assert (expected.shape, expected.dtype) == ((2, 16), np.float32)
    np.testing.assert_array_equal(embedder.embed("one"), expected[0], strict=True)
    np.testing.assert_array_equal(embedder.embed([]), expected[:0], strict=True)
    for texts in (("one", "two"), iter(["one", "two"]), np.array(["one", "two"])):
        np.testing.assert_array_equal(embedder.embed(texts), expected)


@pytest.mark.parametrize(
    ("texts", "options", "cause"),
    [
        (None, {}, "texts is None"),
        (b"bytes", {}, "texts is b'bytes'"),
        ({"a", "b"}, {}, "a list"),
        (np.array("a"), {}, "a list"),
        (["a"] * 2000 + [None], {}, "Text 2000 is None"),
        ([["a", "b"]], {}, "Text 0 is"),
        (["a", "caf\udce9"], {}, "Text 1 is not valid Unicode at character 3"),
        ("a", {"prompt": 1}, "prompt is 1"),
        ("a", {"prompt": "\ud800"}, "prompt is not valid"),
        ("a", {"prompt_name": "title"}, "'title'.*query, document"),
        ("a", {"prompt": "b", "prompt_name": "query"}, "Both"),
    ],
)
def test_bad_input_is_refused_before_any_work(embedder, chunks, texts, options, cause):
    for method in (embedder.embed, embedder.count_tokens):
        with pytest.raises(ArgumentError, match=cause):
            method(texts, **options)
    assert not chunks


def test_a_text_of_no_tokens_is_an_error(copy):
    edit_json(copy / "tokenizer.json", post_processor=None)
    with pytest.raises(ArgumentError, match="Text 1 has no tokens"):
        load_embedder(copy).embed(["a", ""])


def test_changed_weights_are_never_served_from_the_cache(copy):
    load_embedder(copy)
    for folder in (copy, copy / "2_Dense"):
        edit_tensors(folder, lambda tensors: {key: x.flip(0) for key, x in tensors.items()})
        assert_same_vectors(load_embedder(copy), copy)


@pytest.mark.parametrize("options", [{"precision": "int4"}, {"threads": 0}, {"revision": "main"}])
def test_a_bad_option_is_named(saved, options):
    with pytest.raises(ArgumentError, match=next(iter(options))):
        load_embedder(saved, **options)


def test_each_loader_names_the_other(saved, tmp_path):
    with pytest.raises(UnsupportedError, match=r"`tw\.llm\.load_embedder`"):
        tw.llm.load(saved)
    with pytest.raises(UnsupportedError, match=r"`tw\.llm\.load`"):
        load_embedder(save_llama(tmp_path))


@pytest.mark.parametrize(
    ("file", "name", "value", "error"),
    [
        ("config.json", "model_type", "t5", UnsupportedError),
        ("config.json", "position_embedding_type", "alibi", UnsupportedError),
        ("config.json", "is_decoder", True, UnsupportedError),
        ("config.json", "hidden_act", "mish", UnsupportedError),
        ("config.json", "intermediate_size", 47, FormatError),
        ("tokenizer_config.json", "split_special_tokens", True, UnsupportedError),
        ("sentence_bert_config.json", "transformer_task", "fill-mask", UnsupportedError),
        ("sentence_bert_config.json", "config_args", {"num_hidden_layers": 1}, UnsupportedError),
        ("config_sentence_transformers.json", "model_type", "SparseEncoder", UnsupportedError),
        ("config_sentence_transformers.json", "default_prompt_name", "title", FormatError),
        ("1_Pooling/config.json", "pooling_mode", ["median"], FormatError),
        ("2_Dense/config.json", "activation_function", "mine.Tanh", UnsupportedError),
        ("2_Dense/config.json", "in_features", 33, FormatError),
        ("3_Normalize/config.json", "module_input_name", "token_embeddings", UnsupportedError),
    ],
)
def test_a_setting_that_would_change_the_result_is_never_ignored(copy, file, name, value, error):
    edit_json(copy / file, **{name: value})
    with pytest.raises(error, match=str(value).strip("[]")):
        load_embedder(copy)


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"type": "sentence_transformers.models.LSTM"}, UnsupportedError),
        ({"type": "custom.Dense"}, UnsupportedError),
        ({"path": "../2_Dense"}, FormatError),
    ],
)
def test_a_module_that_cannot_be_followed_is_named(copy, change, error):
    modules = json.loads((copy / "modules.json").read_text())
    modules[2] |= change
    (copy / "modules.json").write_text(json.dumps(modules))
    with pytest.raises(error, match=next(iter(change.values())).rpartition("models.")[2]):
        load_embedder(copy)


@pytest.mark.parametrize(
    "file", ["tokenizer.json", "1_Pooling/config.json", "2_Dense/model.safetensors"]
)
def test_a_missing_or_damaged_file_is_named(copy, file):
    (copy / file).write_text("[")
    with pytest.raises(FormatError, match=file):
        load_embedder(copy)
    (copy / file).unlink()
    with pytest.raises(NotFoundError, match=file.rpartition("/")[2]):
        load_embedder(copy)

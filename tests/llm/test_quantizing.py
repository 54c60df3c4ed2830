import errno
import gzip
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from checkpoints import (
    edit_tensors,
    mean_kl,
    random_tokens,
    reference_logits,
    reference_model,
    save_decoder,
    save_gpt2,
    save_llama,
)

import tilework as tw
from tilework import dtypes, errors, settings
from tilework.cli import main
from tilework.llm.calibration.rounding import GRIDS, round_rows
from tilework.llm.calibration.statistics import measure
from tilework.llm.calibration.text import Turn, hold_out, read_documents

TOKENS = random_tokens(40)
DOWN = "model.layers.1.mlp.down_proj.weight"


@pytest.fixture(scope="module")
def quantized(folder, tmp_path_factory):
    out = tmp_path_factory.mktemp("quantized") / "new" / "model"
    return out, tw.llm.quantize(folder, out, tokens=1024)


def rounded(weight, inputs, format, window=128):
    data = round_rows(tw.asarray(weight), format, measure(tw.asarray(inputs), window), 8)
    return dtypes.dequantize(data, format, weight.shape)


def correlated(random, tokens, width):
    common = random.normal(size=(tokens, 8)) @ random.normal(size=(8, width))
    return (common + random.normal(size=(tokens, width))).astype(np.float32)


@pytest.mark.parametrize("format", GRIDS, ids=lambda format: format.name)
def test_feedback_halves_the_error_on_correlated_inputs_that_it_has_not_seen(format):
    random = np.random.default_rng(0)
    seen, unseen = np.split(correlated(random, 4096, 256), 2)
    weight = random.normal(size=(37, 256)).astype(np.float32)
    weight[3] = 0
    plain = dtypes.dequantize(dtypes.quantize(weight, format), format, weight.shape)
    values = rounded(weight, seen, format)
    ours, theirs = (np.square(unseen @ (x - weight).T).mean() for x in (values, plain))
    assert ours < theirs / 2
    assert not values[3].any()


@pytest.mark.parametrize("spoiler", [0.0, 1e4, 1e30, np.inf, np.nan])
def test_wild_tokens_and_dead_inputs_do_not_spoil_the_rounding(spoiler):
    random = np.random.default_rng(0)
    inputs, weight = correlated(random, 2048, 256), random.normal(size=(37, 256)).astype("f")
    inputs[:, 64:128] = 0
    inputs[0, :40] = spoiler
    for x in (inputs, np.full_like(inputs, spoiler)):
        error = rounded(weight, x, dtypes.INT4_BLOCKS) - weight
        assert np.sqrt(np.square(error).mean()) < 0.15


@pytest.mark.slow
def test_the_command_writes_the_same_bytes_at_another_thread_count(folder, quantized, tmp_path):
    command = [Path(sys.executable).with_name("tilework"), "quantize", folder, tmp_path / "out"]
    environment = os.environ | {"TILEWORK_THREADS": "1" if settings.threads() > 1 else "3"}
    output = subprocess.check_output([*command, "--tokens=1024"], env=environment, text=True)
    assert f"{quantized[1].kl_divergence:.4f}" in output
    ours, theirs = (x / "model.safetensors" for x in (tmp_path / "out", quantized[0]))
    assert ours.read_bytes() == theirs.read_bytes()


def test_a_load_calibrates_unless_there_is_no_tokenizer(folder, tmp_path):
    bare = shutil.copytree(folder, tmp_path / "bare", ignore=shutil.ignore_patterns("tokenizer*"))
    tokens = tw.llm.load(folder).tokenizer.encode(
        "The weather was fine, so we walked to town. " * 4
    )
    expected = reference_logits(reference_model(folder), tokens)
    calibrated, plain = (
        mean_kl(expected, tw.llm.load(x, weights="int4").logits(tokens)) for x in (folder, bare)
    )
    assert calibrated < 0.8 * plain


def decode_version_1(data, format):
    """As docs/quantization.md describes the blocks."""
    levels = [-127, -97, -76, -59, -45, -33, -21, -10, 0, 10, 21, 33, 47, 62, 80, 104]
    blocks = data.reshape(-1, {"int4": 18, "int6": 26}[format])
    nibbles = (blocks[:, :16, None] >> np.uint8([0, 4]) & 15).reshape(-1, 32)
    if format == "int4":
        values = np.take(levels, nibbles)
    else:
        pairs = (blocks[:, 16:24, None] >> np.uint8([0, 2, 4, 6]) & 3).reshape(-1, 32)
        values = (nibbles << 4 | pairs << 2).view(np.int8)
    return values.astype(np.float32) * blocks[:, -2:].copy().view("<f2")


def test_the_folder_is_in_format_version_1(quantized, tmp_path):
    out, _ = quantized
    with safetensors.safe_open(out / "model.safetensors", "numpy") as file:
        notes = json.loads(file.metadata()["tilework"])
    tensors = safetensors.numpy.load_file(out / "model.safetensors")
    assert notes["version"] == 1
    assert notes["types"][DOWN] == {"shape": [64, 96], "dtype": {"format": "int4", "axis": -1}}
    for name, noted in notes["types"].items():
        tensors[name] = decode_version_1(tensors[name], noted["dtype"]["format"]).reshape(
            noted["shape"]
        )
    decoded = shutil.copytree(out, tmp_path / "decoded")
    safetensors.numpy.save_file(tensors, decoded / "model.safetensors", {"format": "pt"})
    expected = reference_logits(reference_model(decoded), TOKENS)
    np.testing.assert_allclose(tw.llm.load(out, weights="fp32").logits(TOKENS), expected, atol=1e-4)


@pytest.mark.slow
def test_the_folder_keeps_its_values_on_every_device(quantized, device):
    out, _ = quantized
    exact = tw.llm.load(out, weights="fp32").logits(TOKENS)
    assert mean_kl(exact, tw.llm.load(out, device=device).logits(TOKENS)) < 1e-3


def test_the_folder_chats_and_is_not_quantized_again(folder, quantized):
    out, report = quantized
    kept, again = tw.llm.load(out), tw.llm.load(out, weights="int4")
    np.testing.assert_array_equal(kept.logits(TOKENS), again.logits(TOKENS))
    assert kept.weight_bytes == report.weight_bytes < report.original_bytes / 4
    assert kept.generate([{"role": "user", "content": "Hi"}], max_tokens=2).token_ids
    assert [path.name for path in out.parent.iterdir()] == ["model"]


@pytest.mark.slow
def test_the_report_is_measured_on_held_out_text(folder, tmp_path, monkeypatch, capsys):
    text = "A short text, of which the second half is held out from calibration."
    (tmp_path / "text.txt").write_text(text)
    (out := tmp_path / "out").mkdir()
    flags = ["--calibration", tmp_path / "text.txt", "--tokens", 1024, "--json"]
    monkeypatch.setattr(sys, "argv", ["tilework", *map(str, ["quantize", folder, out, *flags])])
    with pytest.raises(SystemExit) as exit:
        main()
    assert exit.value.code == 0
    report, model = json.loads(capsys.readouterr().out), tw.llm.load(out)
    tokens = model.tokenizer.encode(text + "\n\n")[-report["held_out_tokens"] :]
    logits = reference_logits(reference_model(folder), tokens[:-1]), model.logits(tokens[:-1])
    assert report["kl_divergence"] == pytest.approx(mean_kl(*logits), rel=1e-3)
    for key, x in zip(("original_perplexity", "perplexity"), logits, strict=True):
        loss = torch.nn.functional.cross_entropy(torch.tensor(x), torch.tensor(tokens[1:]))
        assert report[key] == pytest.approx(float(loss.exp()), rel=1e-4)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["gpt2", "gemma3_text", "qwen3_moe"])
def test_other_architectures_are_quantized(kind, tmp_path):
    experts = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
    options = experts if kind == "qwen3_moe" else {"head_dim": 16}
    source = tmp_path / "source"
    save_gpt2(source) if kind == "gpt2" else save_decoder(source, kind, **options)
    assert 0 < tw.llm.quantize(source, tmp_path / "out", tokens=512).kl_divergence < 0.03


@pytest.mark.slow
@pytest.mark.parametrize(("weights", "bound"), [("fp16", 1e-5), ("fp8", 0.01), ("fp4", 0.15)])
def test_float_weights_stay_close(folder, weights, bound):
    expected = reference_logits(reference_model(folder), TOKENS)
    assert 0 < mean_kl(expected, tw.llm.load(folder, weights=weights).logits(TOKENS)) < bound


@pytest.mark.slow
def test_rows_that_do_not_divide_into_blocks_keep_their_values(tmp_path):
    source = save_llama(tmp_path / "source", intermediate_size=50)
    assert tw.llm.quantize(source, tmp_path / "out", tokens=512).kl_divergence < 0.03
    before, after = (tw.load(x / "model.safetensors") for x in (source, tmp_path / "out"))
    np.testing.assert_array_equal(after[DOWN], before[DOWN])
    assert isinstance(after[DOWN.replace("down", "up")].dtype, dtypes.Quantized)


@pytest.mark.parametrize(
    ("weights", "value"), [("int4", np.nan), ("int4", 1e12), ("fp4", np.inf), ("fp16", 1e6)]
)
def test_a_weight_that_cannot_be_held_is_named_and_leaves_nothing(folder, tmp_path, weights, value):
    source = shutil.copytree(folder, tmp_path / "source")
    edit_tensors(source, lambda x: x | {DOWN: x[DOWN].index_fill(1, torch.tensor([5]), value)})
    with pytest.raises(errors.FormatError, match=DOWN):
        tw.llm.quantize(source, tmp_path / "out", weights=weights, tokens=1024)
    assert list(tmp_path.iterdir()) == [source]


def test_nothing_is_written_over(folder, tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    (tmp_path / "link").symlink_to(folder)
    for out in (folder, tmp_path, tmp_path / "notes.txt", tmp_path / "link"):
        with pytest.raises(errors.FileError, match="already exists"):
            tw.llm.quantize(folder, out)
    with pytest.raises(errors.FileError, match="Cannot write"):
        tw.llm.quantize(folder, tmp_path / "notes.txt" / "out")

    def intrude(stage, fraction):
        (tmp_path / "late").mkdir(exist_ok=True)
        (tmp_path / "late" / "config.json").write_text("mine")

    with pytest.raises(errors.FileError, match="Cannot write"):
        tw.llm.quantize(folder, tmp_path / "late", weights="bf16", progress=intrude)
    assert [x.read_text() for x in tmp_path.glob("late/*")] == ["mine"]
    assert {path.name for path in tmp_path.iterdir()} == {"notes.txt", "link", "late"}

    (tmp_path / "late" / "config.json").unlink()
    with pytest.raises(errors.FileError, match="no longer empty"):
        tw.llm.quantize(folder, tmp_path / "late", weights="bf16", progress=intrude)
    assert [x.read_text() for x in tmp_path.glob("late/*")] == ["mine"]


@pytest.mark.parametrize("out", [".", "~/new"])
def test_the_folder_may_be_the_working_directory_or_under_home(folder, tmp_path, monkeypatch, out):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    tw.llm.quantize(folder, out, weights="bf16", tokens=64)
    assert sorted(os.listdir(os.path.expanduser(out))) == sorted(os.listdir(folder))


def test_a_full_disk_is_named_and_leaves_nothing(folder, tmp_path, monkeypatch):
    def fail(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", fail)
    for out in (tmp_path, tmp_path / "new"):
        with pytest.raises(errors.FileError, match=r"No space left.*Free some space"):
            tw.llm.quantize(folder, out, weights="bf16", tokens=64)
        assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("a.txt", "café\r\nau lait".encode("utf-8-sig")),
        ("a.txt", "café\nau lait".encode("utf-16")),
        ("a", "café\rau lait".encode()),
        ("a.txt.gz", gzip.compress("café\nau lait".encode(), mtime=0)),
        ("a.JSON", b'[\n "caf\\u00e9\\nau lait"\n]'),
        ("a.jsonl", '\n{"id": 1, "text": "café\\nau lait"}\r\n\r\n'.encode()),
    ],
    ids=range(6),
)
def test_text_is_read_as_people_save_it(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_documents(tmp_path / name) == ["café\nau lait"]


def test_conversations_are_read(tmp_path):
    lines = '{"messages": [{"role": "user", "content": "Hi"}]}\n{"text": "Bye"}'
    (tmp_path / "a.json").write_text(lines)
    assert read_documents(tmp_path / "a.json") == [[Turn("user", "Hi")], "Bye"]


@pytest.mark.parametrize(
    ("name", "data", "message"),
    [
        ("a.txt", None, "a.txt"),
        ("a.txt", b" \n", "has 0 tokens"),
        ("a.parquet", b"PAR1\0\0", "not Unicode text"),
        ("a.txt", "Привет".encode("cp1251"), "Save it as UTF-8"),
        ("a.jsonl", b'{"prompt": "Hi"}', "record 1 has no text"),
        ("a.json", b"[1, 2", "Cannot read"),
        ("a.jsonl", b'"one"\n\n"two"\n{"text": "three",}', "line 4"),
    ],
)
def test_unusable_text_is_refused(folder, tmp_path, name, data, message):
    if data is not None:
        (tmp_path / name).write_bytes(data)
    with pytest.raises(errors.TileworkError, match=message):
        tw.llm.quantize(folder, tmp_path / "out", calibration=tmp_path / name)
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("count", [2, 3, 11, 70])
def test_no_sequence_both_calibrates_and_measures(count):
    sequences = [[number] * 40 for number in range(count)]
    used, held = hold_out(sequences)
    assert used
    assert held
    assert sorted(used + held) == sequences

import json
import os
import shutil

import pytest
import safetensors.torch
import torch
from checkpoints import END, edit_json, reference_model, save_llama

import tilework as tw
from tilework.dtypes import DType
from tilework.errors import FormatError, NotFoundError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.safetensors import read_header


def raw_bytes(tensor):
    return tensor.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        (torch.float32, DType.FP32),
        (torch.float16, DType.FP16),
        (torch.bfloat16, DType.BF16),
        (torch.float8_e4m3fn, DType.FP8_E4M3),
        (torch.int64, DType.INT64),
    ],
)
def test_tensors_read_back_as_safetensors_wrote_them(tmp_path, theirs, ours):
    shapes = {"matrix": (3, 5), "scalar": (), "empty": (0, 4)}
    torch.manual_seed(0)
    tensors = {name: (9 * torch.randn(shape)).to(theirs) for name, shape in shapes.items()}
    safetensors.torch.save_file(tensors, tmp_path / "file", metadata={"format": "pt"})
    stored = read_header(tmp_path / "file").tensors
    assert {name: (t.dtype, t.shape, bytes(t.read())) for name, t in stored.items()} == {
        name: (ours, shapes[name], raw_bytes(t)) for name, t in tensors.items()
    }


def test_a_file_cut_anywhere_is_an_error(tmp_path):
    data = safetensors.torch.save({"weight": torch.ones(4, 4)})
    for length in range(len(data)):
        (tmp_path / "file").write_bytes(data[:length])
        with pytest.raises(FormatError, match="cut short"):
            read_header(tmp_path / "file")


@pytest.mark.parametrize(
    "header",
    [
        b"{not json",
        b"[1, 2]",
        b'{"w": {"dtype": "F32", "shape": [3], "data_offsets": [0, 16]}}',
        b'{"w": {"dtype": "F32", "shape": [-2, -2], "data_offsets": [0, 16]}}',
        b'{"w": {"dtype": "F32", "shape": [4]}}',
    ],
)
def test_a_damaged_header_is_an_error(tmp_path, header):
    (tmp_path / "file").write_bytes(len(header).to_bytes(8, "little") + header + bytes(16))
    with pytest.raises(FormatError, match="damaged header"):
        read_header(tmp_path / "file")


def test_shards_hold_the_whole_model(tmp_path):
    checkpoint = Checkpoint(save_llama(tmp_path, shard_size="100KB"))
    assert len(checkpoint.weight_files()) > 1
    assert {name: bytes(t.read()) for name, t in checkpoint.tensors().items()} == {
        name: raw_bytes(t) for name, t in reference_model(tmp_path).state_dict().items()
    }


def test_a_missing_shard_is_named(tmp_path):
    checkpoint = Checkpoint(save_llama(tmp_path, shard_size="100KB"))
    shard = checkpoint.weight_files()[1]
    shard.unlink()
    with pytest.raises(NotFoundError, match=shard.name):
        checkpoint.tensors()


def test_the_index_says_which_shard_has_a_key(tmp_path):
    safetensors.torch.save_file({"x": torch.ones(1)}, tmp_path / "a")
    safetensors.torch.save_file({"x": torch.zeros(1), "y": torch.zeros(1)}, tmp_path / "b")
    (tmp_path / "model.safetensors.index.json").write_text('{"weight_map": {"x": "a", "y": "b"}}')
    (tmp_path / "config.json").write_text("{}")
    assert Checkpoint(tmp_path).tensors()["x"].values() == 1


def test_tensors_that_tilework_saved_keep_their_types(tmp_path):
    x = tw.quantize(tw.ones((2, 32)), "int8")
    tw.save(tmp_path / "model.safetensors", {"x": x})
    (tmp_path / "config.json").write_text("{}")
    stored = Checkpoint(tmp_path).tensors()["x"]
    assert (stored.dtype, stored.shape, stored.nbytes) == (x.dtype, x.shape, x.nbytes)


@pytest.mark.parametrize("name", ["../model.safetensors", "/model.safetensors", "..", ""])
def test_an_index_cannot_lead_out_of_its_folder(tmp_path, name):
    index = {"weight_map": {"weight": name}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(FormatError, match="next to their index"):
        Checkpoint(tmp_path).tensors()


def test_identity_follows_the_weights_and_not_their_place_or_times(tmp_path):
    checkpoint = Checkpoint(save_llama(tmp_path / "model"))
    before = checkpoint.weights_identity()
    copy = shutil.copytree(checkpoint.folder, tmp_path / "copy", copy_function=shutil.copyfile)
    assert Checkpoint(copy).weights_identity() == before

    path = checkpoint.folder / "model.safetensors"
    status, data = path.stat(), bytearray(path.read_bytes())
    data[len(data) // 2] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert checkpoint.weights_identity() != before


def test_weights_that_cannot_be_read_are_named(tmp_path):
    (tmp_path / "model.safetensors").mkdir()
    with pytest.raises(NotFoundError, match=r"Cannot read .*model\.safetensors"):
        Checkpoint(tmp_path).weights_identity()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le"])
def test_a_config_reads_as_any_editor_saves_it(tmp_path, encoding):
    text = '{\r\n"name": "café", "limit": Infinity}\r\n'
    (tmp_path / "config.json").write_bytes(text.encode(encoding))
    assert Checkpoint(tmp_path).config(dict) == {"name": "café", "limit": float("inf")}


@pytest.mark.parametrize("data", [b"", b'{"a": 1', b"[]", b'{"a": "\xff"}'])
def test_a_damaged_config_is_named(tmp_path, data):
    (tmp_path / "config.json").write_bytes(data)
    with pytest.raises(FormatError, match=r"config\.json"):
        Checkpoint(tmp_path).config(dict)


def test_end_tokens_come_from_the_generation_config_first(tmp_path):
    checkpoint = Checkpoint(save_llama(tmp_path))
    edit_json(tmp_path / "generation_config.json", eos_token_id=[3, 4])
    assert checkpoint.end_tokens() == {3, 4}
    (tmp_path / "generation_config.json").unlink()
    assert checkpoint.end_tokens() == {END}

import contextlib
import json
import os

import numpy as np
import pytest
import safetensors
import safetensors.torch
import torch
from conformance import assert_same, normal

import tilework as tw
from tilework.dtypes import DType, Quantized, quantize


def quantized(format, device=None, axis=-1):
    dtype = Quantized(tw.dtypes.BlockFormat.named(format), axis)
    return tw.Tensor.from_storage(quantize(normal(3, 32), dtype), (3, 32), dtype, device)


def every_kind(device=None):
    tensors = {
        f"{dtype}{shape}": tw.asarray(np.abs(normal(*shape)) * 3, dtype=dtype, device=device)
        for dtype in DType
        for shape in [(3, 5), (2, 4), (), (0, 2)]
    }
    names = ("int4", "mxfp4", "nvfp4", "fp8_e4m3_per_tensor")
    tensors["channels"] = quantized("int4_per_channel", device, axis=-2)
    return tensors | {name: quantized(name, device) for name in names}


def test_every_type_and_shape_comes_back(tmp_path, device):
    tensors = every_kind(device)
    tw.save(tmp_path / "file", tensors)
    loaded = tw.load(str(tmp_path / "file"), device=device)
    assert list(loaded) == list(tensors)
    for x, y in zip(tensors.values(), loaded.values(), strict=True):
        assert (y.type, y.device) == (x.type, device)
        assert_same(y.buffer.read(y.nbytes), x.buffer.read(x.nbytes))


def test_one_tensor_comes_back_as_one(tmp_path):
    tw.save(tmp_path / "file", tw.asarray(normal(3, 5)).T, metadata={"step": "7"})
    assert_same(tw.load(tmp_path / "file").numpy(), normal(3, 5).T)
    assert tw.load_metadata(tmp_path / "file") == {"step": "7"}
    tw.save(tmp_path / "file", {})
    assert tw.load(tmp_path / "file") == {}


def test_the_safetensors_library_reads_and_writes_the_same_files(tmp_path):
    tensors = every_kind()
    tw.save(tmp_path / "ours", tensors, metadata={"format": "pt"})
    with safetensors.safe_open(tmp_path / "ours", "pt") as file:
        assert file.metadata()["format"] == "pt"
    theirs = safetensors.torch.load_file(tmp_path / "ours")
    assert theirs["FP4_E2M1(2, 4)"].dtype == torch.float4_e2m1fn_x2
    assert theirs["nvfp4"].shape == (tensors["nvfp4"].nbytes,)

    safetensors.torch.save_file(theirs, tmp_path / "theirs")
    for name, y in tw.load(tmp_path / "theirs").items():
        if theirs[name].dtype != torch.uint8 or name.startswith("UINT8"):
            assert_same(tw.from_dlpack(theirs[name]).numpy(), tensors[name].numpy())
            assert_same(y.numpy(), tensors[name].numpy())


def test_a_loaded_tensor_outlives_its_file(tmp_path):
    x = normal(1 << 16)
    tw.save(tmp_path / "file", tw.asarray(x))
    loaded = tw.load(tmp_path / "file")
    (tmp_path / "file").write_bytes(b"")
    assert_same(loaded.numpy(), x)


@pytest.mark.skipif(os.name != "posix", reason="Permissions are POSIX's.")
def test_a_file_gets_ordinary_permissions_and_keeps_those_it_has(tmp_path):
    path, link = tmp_path / "file", tmp_path / "link"
    (tmp_path / "plain").touch()
    tw.save(path, {})
    assert path.stat().st_mode == (tmp_path / "plain").stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    tw.save(link, tw.asarray(1))
    assert (path.stat().st_mode & 0o777, tw.load(path).item()) == (0o600, 1)


def test_an_interrupted_save_leaves_the_old_file(tmp_path, monkeypatch):
    def interrupt(x):
        raise KeyboardInterrupt

    tw.save(tmp_path / "file", tw.asarray(1))
    monkeypatch.setattr("os.fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        tw.save(tmp_path / "file", tw.asarray(2))
    assert os.listdir(tmp_path) == ["file"]
    assert tw.load(tmp_path / "file").item() == 1


def test_damage_anywhere_is_a_format_error_or_harmless(tmp_path):
    path = tmp_path / "file"
    tw.save(path, {"a": quantized("nvfp4"), "b": tw.asarray([1, 2])})
    data = path.read_bytes()
    for place in range(len(data)):
        path.write_bytes(data[:place])
        with pytest.raises(tw.FormatError, match="file"):
            tw.load(path)
        path.write_bytes(data[:place] + b"9" + data[place + 1 :])
        with contextlib.suppress(tw.FormatError):
            tw.load(path)


def test_a_later_version_is_refused(tmp_path):
    metadata = {"tilework": json.dumps({"version": 2, "types": []})}
    safetensors.torch.save_file({}, tmp_path / "file", metadata)
    with pytest.raises(tw.FormatError, match="version 2"):
        tw.load(tmp_path / "file")


def test_a_mistake_is_explained(tmp_path):
    x, path = tw.asarray(1), tmp_path / "file"
    for arguments, options, error, message in [
        ((x, path), {}, tw.ArgumentError, "path comes first"),
        ((path, [x]), {}, tw.ArgumentError, "dictionary"),
        ((path, {"a": np.ones(2)}), {}, tw.ArgumentError, "'a' to a ndarray"),
        ((path, {"__metadata__": x}), {}, tw.ArgumentError, "reserved"),
        ((path, x), {"metadata": {"step": 7}}, tw.ArgumentError, "to a str"),
        ((path / "inside", x), {}, tw.NotFoundError, "Cannot write"),
        ((tmp_path, x), {}, tw.FileError, "ordinary file"),
    ]:
        with pytest.raises(error, match=message):
            tw.save(*arguments, **options)
    with pytest.raises(tw.NotFoundError, match="Cannot read"):
        tw.load(path)


def test_a_tensor_that_was_saved_is_still_updated_in_place(tmp_path):
    tw.save(tmp_path / "x", x := tw.arange(4) + 1)
    assert x.value.owns_buffer

"""Models on disk: external data, damage, and the cache."""

import os
import subprocess
import sys

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from onnx_models import floats, integers, parse

import tilework as tw

# Large enough that its file is known by its status, and not by its contents.
WEIGHT = floats(600, 512)
IDS = {"i": integers(1, 599)}


def lookup(weight=WEIGHT):
    return parse("(int64[n] i) => (float[n, 512] y) { y = Gather(w, i) }", w=weight)


def save_external(folder, **entries):
    model = lookup()
    (tensor,) = model.graph.initializer
    (folder / "weights").write_bytes(bytes(8) + tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "weights", "offset": "8", **entries}.items():
        tensor.external_data.add(key=key, value=value)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def assert_looks_up(path, weight=WEIGHT):
    np.testing.assert_array_equal(tw.onnx.load(path).run(None, IDS)[0], weight[IDS["i"]])


def overwrite_unnoticeably(path, data):
    status = path.stat()
    path.write_bytes(data)
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))


def test_a_changed_model_or_data_file_is_never_stale(tmp_path):
    onnx.save(lookup(), whole := tmp_path / "whole.onnx")
    split = save_external(tmp_path)
    for path in (whole, str(split)):
        assert_looks_up(path)
    overwrite_unnoticeably(whole, lookup(-WEIGHT).SerializeToString())
    overwrite_unnoticeably(tmp_path / "weights", bytes(8) + (-WEIGHT).tobytes())
    for path in (whole, split):
        assert_looks_up(path, -WEIGHT)


def test_a_session_outlives_its_file_but_never_mixes_two_versions(tmp_path):
    model = parse(
        "(float[n, 512] x, float[m, 512] y) => (z) { a = Add(x, y) z = Gemm<transB = 1>(a, w) }",
        w=WEIGHT,
    )
    sessions = []
    for path in (deleted := tmp_path / "deleted.onnx", changed := tmp_path / "changed.onnx"):
        onnx.save(model, path)
        sessions.append(tw.onnx.load(path))
    deleted.unlink()
    onnx.save(lookup(), changed)
    feed = {"x": floats(2, 512), "y": floats(1, 512)}
    expected = (feed["x"] + feed["y"]) @ WEIGHT.T
    np.testing.assert_allclose(sessions[0].run(None, feed)[0], expected, atol=1e-3)
    with pytest.raises(tw.FormatError, match="has changed since it was loaded"):
        sessions[1].run(None, feed)


def test_a_warm_load_needs_neither_onnx_nor_the_compiler(tmp_path):
    model = parse("(float[n] x) => (y) { i = NonZero(x) y = Gather(w, i) }", w=WEIGHT)
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True)
    code = """
import sys, tilework as tw
print(tw.onnx.load(sys.argv[1]).run(None, {"x": list(map(int, sys.argv[2]))})[0].item(0))
print(*{"onnx", "google.protobuf", "ml_dtypes", "tilework.compiler"} & set(sys.modules))
"""
    # This process may hold the thread pool's code from another cache, so it cannot fill this one.
    cold, warm = (
        subprocess.check_output([sys.executable, "-c", code, path, x], text=True).split()
        for x in ("10", "001")
    )
    assert "tilework.compiler" in cold
    assert warm == [str(WEIGHT[2, 0].item())]


def test_the_links_of_a_hub_snapshot_are_followed(tmp_path):
    blobs, snapshot = tmp_path / "blobs", tmp_path / "snapshots" / "main"
    blobs.mkdir()
    snapshot.mkdir(parents=True)
    save_external(blobs)
    for number, name in enumerate(["model.onnx", "weights"]):
        (blobs / name).rename(blobs / str(number))
        (snapshot / name).symlink_to(f"../../blobs/{number}")
    assert_looks_up(snapshot / "model.onnx")


@pytest.mark.parametrize("shared", [["model.onnx", "weights"], ["weights"], ["model.onnx"]])
def test_links_into_the_blobs_that_a_hub_cache_shares_are_followed(tmp_path, shared):
    repository = tmp_path / "models--owner--name"
    (blobs := repository / "blobs").mkdir(parents=True)
    (snapshot := repository / "snapshots" / "main" / "onnx").mkdir(parents=True)
    save_external(blobs)
    for number, name in enumerate(["model.onnx", "weights"]):
        (snapshot / name).symlink_to(f"../../../blobs/{name}")
        if name in shared:
            (tmp_path / "blobs" / f"0{number}").mkdir(parents=True)
            (blobs / name).rename(tmp_path / "blobs" / f"0{number}" / "hash")
            (blobs / name).symlink_to(f"../../blobs/0{number}/hash")
    assert_looks_up(snapshot / "model.onnx")

    (blobs / "weights").resolve().rename(tmp_path / "elsewhere")
    (blobs / "weights").unlink(missing_ok=True)
    (blobs / "weights").symlink_to(tmp_path / "elsewhere")
    with pytest.raises(tw.FormatError, match="outside its folder"):
        tw.onnx.load(snapshot / "model.onnx")


def test_a_model_may_have_more_small_files_than_a_process_may_open(tmp_path):
    resource = pytest.importorskip("resource")
    limits = resource.getrlimit(resource.RLIMIT_NOFILE)
    spare = max(map(int, os.listdir("/dev/fd"))) + 32
    parts = {f"w{i}": np.float32([i]) for i in range(spare)}
    model = parse(f"() => (y) {{ y = Concat<axis = 0>({', '.join(parts)}) }}", **parts)
    options = {"all_tensors_to_one_file": False, "size_threshold": 0}
    onnx.save(model, path := tmp_path / "model.onnx", save_as_external_data=True, **options)
    resource.setrlimit(resource.RLIMIT_NOFILE, (spare, limits[1]))
    try:
        (y,) = tw.onnx.load(path).run(None, {})
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, limits)
    assert y.tolist() == [*range(spare)]


@pytest.mark.parametrize("location", ["{}/weights", "../weights", "a/../weights", "..\\w", "link"])
def test_external_data_cannot_leave_the_models_folder(tmp_path, location):
    save_external(tmp_path)
    (folder := tmp_path / "model").mkdir()
    (folder / "link").symlink_to(tmp_path / "weights")
    with pytest.raises(tw.FormatError, match="outside its folder"):
        tw.onnx.load(save_external(folder, location=location.format(tmp_path)))


@pytest.mark.parametrize(
    "entries", [{"offset": "9"}, {"offset": "-8"}, {"length": "16"}, {"length": "1" * 30}]
)
def test_external_offsets_and_lengths_are_checked(tmp_path, entries):
    with pytest.raises(tw.FormatError, match="'w' is damaged"):
        tw.onnx.load(save_external(tmp_path, **entries))


def test_what_is_missing_is_named(tmp_path):
    path = save_external(tmp_path, location="elsewhere")
    for source, name in (
        (path, "elsewhere"),
        (tmp_path / "none.onnx", "none"),
        (tmp_path, "regular"),
    ):
        with pytest.raises(tw.NotFoundError, match=name):
            tw.onnx.load(source)
    with pytest.raises(tw.ArgumentError, match="Load it by path"):
        tw.onnx.load(path.read_bytes())


def test_a_damaged_model_is_a_clear_error():
    whole, short = lookup().SerializeToString(), lookup()
    short.graph.initializer[0].dims[0] += 1
    damaged = [
        *(b"", b"version https://git-lfs", whole[: len(whole) // 2], short),
        parse("(float[2] x) => (y) { y = Add(x, nothing) }"),
        parse("(float[2] x) => (y) { a = Neg(y) y = Add(x, a) }"),
        parse("(float[n] x) => (y) { y = Concat(x, x) }"),
        parse("(float[2] x) => (y) { y = If(x) }"),
        parse("(float[2] x) => (y) { y = other.Neg(x) }"),
    ]
    for model in damaged:
        with pytest.raises(tw.FormatError):
            tw.onnx.load(model)


def test_sparse_constants_are_filled_with_zeros():
    def sparse(name, indices):
        values = numpy_helper.from_array(np.float32([5, 7]), name)
        return helper.make_sparse_tensor(values, numpy_helper.from_array(np.array(indices)), [2, 2])

    model = parse("() => (y) { y = Add(stored, given) }")
    model.graph.sparse_initializer.append(sparse("stored", [0, 3]))
    constant = helper.make_node(
        "Constant", [], ["given"], sparse_value=sparse("", [[0, 1], [1, 1]])
    )
    model.graph.node.append(constant)
    assert tw.onnx.load(model).run(None, {})[0].tolist() == [[5, 5], [0, 14]]

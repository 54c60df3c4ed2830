import os
import subprocess
import sys

import pytest

from tilework.errors import FileError
from tilework.llm.quantizing import _new_folder
from tilework.writing import replacing


def run(source, folder):
    command = [sys.executable, "-c", f"import os, pathlib\nhere = pathlib.Path.cwd()\n{source}"]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, timeout=300)


def test_the_next_writer_removes_what_a_killed_one_left(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    source = "from tilework.writing import *\nwith replacing(here / 'file'): os._exit(9)"
    assert run(source, tmp_path).returncode == 9
    assert len(os.listdir(tmp_path)) > 1 and (tmp_path / "file").read_bytes() == b"old"
    with replacing(tmp_path / "file") as file:
        file.write(b"new")
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"new"


def test_writers_of_one_file_spare_each_other(tmp_path):
    path = tmp_path / "file"
    with replacing(path) as first:
        first.write(b"first")
        with replacing(path) as second:
            second.write(b"second")
        assert path.read_bytes() == b"second"
    assert os.listdir(tmp_path) == ["file"] and path.read_bytes() == b"first"


@pytest.mark.skipif(sys.platform == "win32", reason="It limits the size of files.")
def test_a_full_disk_is_named_and_keeps_the_old_file(tmp_path):
    (tmp_path / "file").write_bytes(b"old")
    source = """if True:
        import resource, tilework as tw
        x = tw.asarray([0.5] * 1000)
        graph = tw.trace(lambda y: x + y, x)
        resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
        for save in (graph.save, lambda path: tw.save(path, x)):
            try: save("file")
            except tw.FileError as error: print(error)
    """
    assert run(source, tmp_path).stdout.count("Free some space") == 2
    assert os.listdir(tmp_path) == ["file"] and (tmp_path / "file").read_bytes() == b"old"


@pytest.mark.parametrize("exists", [False, True])
def test_a_killed_quantization_neither_stops_the_next_nor_stays(tmp_path, exists):
    if exists:
        (tmp_path / "out").mkdir()
    source = """if True:
        from tilework.llm.quantizing import _new_folder
        with _new_folder(here / "out") as folder: (folder / "half").touch(), os._exit(9)
    """
    assert run(source, tmp_path).returncode == 9 and list(tmp_path.rglob("half"))
    with _new_folder(tmp_path / "out") as folder:
        (folder / "config.json").touch()
    assert {path.name for path in tmp_path.rglob("*")} == {"out", "config.json"}


def test_a_model_that_was_stopped_while_it_moved_in_is_completed(tmp_path, monkeypatch):
    def rename(path, target):
        if path.name == "config.json":
            raise KeyboardInterrupt
        os.rename(path, target)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(type(tmp_path), "rename", rename)
        with _new_folder(tmp_path) as folder:
            (folder / "config.json").touch()
            (folder / "weights").touch()
    with pytest.raises(FileError, match="already exists"), _new_folder(tmp_path):
        pass
    assert sorted(os.listdir(tmp_path)) == ["config.json", "weights"]

import pytest

from tilework.cli.cache import cache
from tilework.errors import FileError
from tilework.runtime import DiskCache


def test_the_cache_is_shown_and_cleared_unless_it_is_sealed(monkeypatch, tmp_path, capsys):
    def shown(**options):
        cache(**options)
        return capsys.readouterr().out.splitlines()[1].removeprefix(str(tmp_path)).split()

    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    monkeypatch.setenv("TILEWORK_CACHE_SIZE", "5MB")
    DiskCache.instance().get_or_build("key", lambda: bytes(300_000))
    (tmp_path / "notes.txt").write_text("Not an entry")
    with monkeypatch.context() as patch, pytest.raises(FileError, match="sealed"):
        patch.setenv("TILEWORK_CACHE_SEALED", "1")
        cache(clear=True)
    assert shown() == ["1", "0.3", "MB", "5.0", "MB"]
    assert shown(clear=True) == ["0", "0.0", "MB", "5.0", "MB"]
    assert (tmp_path / "notes.txt").exists()

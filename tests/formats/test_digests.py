import os

from tilework.formats import digests


def test_a_cache_that_cannot_be_written_still_knows_a_file_that_was_unpacked(tmp_path, monkeypatch):
    def unpack(data):
        path.unlink(missing_ok=True)
        path.write_bytes(data)
        os.utime(path, (10**9, 10**9))
        digests._digest.cache_clear()
        return digests.file_digest(path)

    path, data = tmp_path / "weights", bytes(1 << 20)
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    # A cache that can be written trusts no sample, and this byte is in none.
    earlier = unpack(data[:-1] + b"x")
    assert (digest := unpack(data)) != earlier

    monkeypatch.setenv("TILEWORK_CACHE_SEALED", "1")
    assert unpack(b"x" + data[1:]) not in (digest, earlier)
    monkeypatch.setattr(digests, "ThreadPoolExecutor", None)
    assert unpack(data) == digest

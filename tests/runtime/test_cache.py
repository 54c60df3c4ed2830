import errno
import io
import itertools
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from fuzzing import campaign, damaged_bytes

from tilework.errors import NotFoundError
from tilework.runtime import DiskCache
from tilework.runtime import cache as cache_module

PAYLOAD = bytes(range(256)) * 40


@pytest.fixture
def cache(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    return DiskCache.instance()


def write(file):
    file.write(PAYLOAD)
    return b"header"


def never(*_):
    pytest.fail("the entry was built again")


def assert_whole(entry):
    header, payload = entry
    assert (header, payload.tobytes()) == (b"header", PAYLOAD)
    assert payload.ctypes.data % 4096 == 0
    assert not payload.flags.writeable


def start(script):
    prelude = "from tilework.runtime import DiskCache\ncache = DiskCache.instance()\n"
    return subprocess.Popen([sys.executable, "-c", prelude + script], stdout=subprocess.PIPE)


def test_keys_tell_apart_what_differs_and_nothing_else():
    parts = [("ab", "c"), ("a", "bc"), (b"ab", "c"), (1,), (1.0,), (True,), ("1",), (None,), ()]
    assert len({DiskCache.key(*each) for each in parts}) == len(parts)
    assert DiskCache.key({"a": 1, "b": 2}) == DiskCache.key({"b": 2, "a": 1})


@pytest.mark.parametrize("data", [b"", b"code"])
def test_a_small_entry_is_built_once(cache, tmp_path, data):
    assert cache.get("key") is None
    assert cache.get_or_build("key", lambda: data) == data
    assert cache.get_or_build("key", never) == cache.get("key") == data
    assert [path.name for path in tmp_path.rglob("*.*")] == ["key.entry"]


def test_a_large_entry_is_mapped_and_outlives_its_file(cache):
    assert_whole(cache.map_or_build("key", write))
    entry = cache.map_or_build("key", never)
    assert cache.clear() == len(cache.entries()) == (sys.platform == "win32")
    assert_whole(entry)


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: b"",
        lambda data: data[:-1],
        lambda data: data[:100],
        lambda data: data[1:],
        lambda data: data + b"\0",
        lambda data: data.replace(b"header", b"hexder"),
    ],
)
def test_a_damaged_entry_is_a_miss_and_is_rebuilt(cache, damage):
    cache.map_or_build("key", write)
    path = cache.folder / "key.entry"
    path.write_bytes(damage(path.read_bytes()))
    assert cache.map("key") is None
    assert_whole(cache.map_or_build("key", write))
    assert_whole(cache.map("key"))


@pytest.mark.parametrize("payload", [b"", PAYLOAD[:64]], ids=["code", "weights"])
def test_fuzzed_entries_are_misses_unless_only_the_payload_changed(tmp_path, payload):
    cache, path = DiskCache(tmp_path, limit=10**6), tmp_path / "key.entry"

    def write(file):
        file.write(payload)
        return b"header" * 8

    cache.map_or_build("key", write)
    original = path.read_bytes()

    def attempt(rng):
        damaged = damaged_bytes(original, rng)
        path.write_bytes(damaged)
        is_whole = damaged[len(payload) :] == original[len(payload) :]
        assert (cache.map("key") is not None) == is_whole
        assert cache.map_or_build("key", write)[0] == cache.get("key") == b"header" * 8

    outcome = campaign(attempt, range(300), memory=1 << 28)
    assert not outcome.faults and outcome.accepted >= 300


def test_an_entry_under_another_key_is_a_miss(cache):
    cache.get_or_build("one", lambda: b"code")
    (cache.folder / "one.entry").rename(cache.folder / "other.entry")
    assert cache.get("other") is None


def press_ctrl_c():
    raise KeyboardInterrupt


@pytest.mark.slow
@pytest.mark.skipif(sys.platform == "win32", reason="It forks.")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
@pytest.mark.parametrize("stop", [press_ctrl_c, lambda: os._exit(1)], ids=["Ctrl-C", "kill"])
def test_a_build_stopped_at_any_line_spoils_nothing(tmp_path, stop):
    def build_until(line, folder):
        lines = itertools.count()

        def trace(frame, event, _):
            if frame.f_code.co_filename != cache_module.__file__:
                return None
            if event == "line" and next(lines) == line:
                stop()
            return trace

        status = 1
        try:
            sys.settrace(trace)
            DiskCache(folder, 10**6).map_or_build("key", write)
            status = 0
        finally:
            os._exit(status)

    for line in itertools.count():
        folder = tmp_path / str(line)
        DiskCache(folder, 10**6).get_or_build("before", lambda: b"code")
        _, status = os.waitpid(os.fork() or build_until(line, folder), 0)
        cache = DiskCache(folder, 10**6)
        assert_whole(cache.map_or_build("key", write))
        cache.get_or_build("after", lambda: b"code")
        assert cache.get("before") == b"code"
        assert sorted(os.listdir(folder)) == ["after.entry", "before.entry", "key.entry"]
        if status == 0:
            break
    assert line > 30


def test_of_eight_processes_one_builds_and_the_others_wait(cache):
    script = """
import time
def build():
    print("built")
    time.sleep(0.5)
    return b"code"
assert cache.get_or_build("key", build) == b"code"
"""
    processes = [start(script) for _ in range(8)]
    assert (
        b"".join(process.communicate()[0] for process in processes) == f"built{os.linesep}".encode()
    )
    assert not any(process.returncode for process in processes)


def test_threads_share_a_build_which_may_use_the_cache_itself(cache):
    builds = []

    def build():
        builds.append(1)
        return cache.get_or_build("inner", lambda: b"code")

    with ThreadPoolExecutor(4) as pool:
        assert set(pool.map(lambda _: cache.get_or_build("outer", build), range(4))) == {b"code"}
    assert len(builds) == 1


def test_building_one_entry_inside_another_keeps_both(cache):
    def write_around(file):
        cache.get_or_build("inner", lambda: b"code")
        return write(file)

    cache.map_or_build("outer", write_around)
    assert_whole(cache.map("outer"))
    assert cache.get("inner") == b"code"


@pytest.mark.parametrize("error", [ValueError, NotFoundError, KeyboardInterrupt])
def test_a_builders_error_reaches_the_caller_and_leaves_nothing_behind(cache, error):
    def fail():
        raise error

    with pytest.raises(error):
        cache.get_or_build("key", fail)
    assert not list(cache.folder.iterdir())


def test_what_a_killed_builder_leaves_is_cleaned_up(cache):
    start("import os; cache.map_or_build('lost', lambda file: os._exit(1))").communicate()
    assert list(cache.folder.glob("lost.*"))
    cache.get_or_build("key", lambda: b"code")
    assert [path.name for path in cache.folder.iterdir()] == ["key.entry"]


def test_builders_that_are_killed_in_turn_do_not_fill_the_disk(cache):
    for _ in range(2):
        start("import os; cache.map_or_build('key', lambda file: os._exit(1))").communicate()
    assert len(list(cache.folder.glob("*.partial"))) == 1


def test_the_least_recently_used_entries_go_first(tmp_path):
    cache = DiskCache(tmp_path, limit=10_000)
    for age, key in enumerate("abcdefghi"):
        cache.get_or_build(key, lambda: bytes(1000))
        os.utime(tmp_path / f"{key}.entry", (age, age))
    cache.get("a")
    for key in "jkl":
        cache.get_or_build(key, lambda: bytes(1000))
        assert sum(path.stat().st_size for path in tmp_path.iterdir()) <= cache.limit
    assert "".join(sorted(path.stem for path in tmp_path.iterdir())) == "afghijkl"


def test_an_entry_over_the_limit_is_returned_and_evicts_nothing(tmp_path):
    cache = DiskCache(tmp_path, limit=1000)
    cache.get_or_build("small", lambda: b"code")
    assert_whole(cache.map_or_build("large", write))
    # On Windows its file stays while it is mapped, and then until a process next builds something.
    if sys.platform == "win32":
        cache._remove_leftovers()
    assert [path.name for path in tmp_path.iterdir()] == ["small.entry"]


def test_a_cache_that_cannot_be_created_is_no_error(tmp_path):
    (tmp_path / "file").touch()
    cache = DiskCache(tmp_path / "file" / "cache", limit=10**6)
    assert cache.get("key") is None
    assert cache.get_or_build("key", lambda: b"code") == b"code"
    assert_whole(cache.map_or_build("key", write))


def test_a_full_disk_is_no_error(cache):
    def write_until_full(file):
        if not isinstance(file, io.BytesIO):
            file.write(PAYLOAD[:100])
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(file)

    assert_whole(cache.map_or_build("key", write_until_full))
    assert not list(cache.folder.iterdir())


def test_a_read_only_cache_is_read_without_locks(cache, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.EROFS, "Read-only file system")

    cache.map_or_build("key", write)
    # Permission bits would not hold back root, who often runs the tests.
    monkeypatch.setattr(os, "utime", refuse)
    monkeypatch.setattr(Path, "mkdir", refuse)
    monkeypatch.setitem(sys.modules, "filelock", None)
    assert_whole(cache.map_or_build("key", never))

import os
import subprocess
import sys

import pytest

from tilework import settings
from tilework.errors import ArgumentError


def test_the_cache_moves_with_its_variable(monkeypatch, tmp_path):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    assert settings.cache_folder() == tmp_path
    monkeypatch.setenv("TILEWORK_CACHE", "")
    assert "tilework" in settings.cache_folder().parts


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("0", 0), ("123", 123), ("500MB", 500 * 10**6), ("1.5 gb", 15 * 10**8), ("8GiB", 8 << 30)],
)
def test_sizes_are_read_with_their_units(monkeypatch, text, nbytes):
    monkeypatch.setenv("TILEWORK_CACHE_SIZE", text)
    assert settings.cache_bytes() == nbytes


@pytest.mark.parametrize(
    ("name", "read"),
    [("TILEWORK_THREADS", settings.threads), ("TILEWORK_CACHE_SIZE", settings.cache_bytes)],
)
@pytest.mark.parametrize("text", ["many", "-1", "2,5"])
def test_a_bad_value_is_an_error_that_names_its_variable(monkeypatch, name, read, text):
    monkeypatch.setenv(name, text)
    with pytest.raises(ArgumentError, match=name):
        read()


def test_the_thread_count_can_be_overridden_but_not_with_zero(monkeypatch):
    monkeypatch.setenv("TILEWORK_THREADS", "37")
    assert settings.threads() == 37
    monkeypatch.setenv("TILEWORK_THREADS", "0")
    with pytest.raises(ArgumentError):
        settings.threads()


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="affinity is a Linux feature")
def test_threads_default_to_the_cores_that_the_process_may_use():
    script = (
        "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))]);"
        "from tilework import settings; print(settings.threads())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "1\n"


@pytest.mark.skipif(sys.platform != "linux", reason="cgroups are a Linux feature")
def test_threads_keep_to_a_containers_quota():
    script = """
import os, loky.backend.context as context
from unittest import mock
from tilework import settings

os.cpu_count, os.sched_getaffinity = lambda: 64, lambda process: set(range(64))
context._count_physical_cores = lambda *cores: (64, None)
context.open = mock.mock_open(read_data="200000 100000")
with mock.patch("os.path.exists", lambda path: path == "/sys/fs/cgroup/cpu.max"):
    print(settings.threads())
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "2\n"

"""What compiles anew, and what does not."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework.compiler import compilation_count

SCRIPT = """
import tilework as tw
from tilework.compiler import compilation_count
assert (tw.asarray([1.0, 2.0]) * 3).tolist() == [3, 6]
print(compilation_count())
"""


def compilations_in(processes):
    command = [sys.executable, "-c", SCRIPT]
    running = [subprocess.Popen(command, stdout=subprocess.PIPE) for _ in range(processes)]
    return sum(int(process.communicate()[0]) for process in running)


def test_a_new_scalar_compiles_nothing():
    x = np.float32([1, -2, 3])
    tw.evaluate(tw.asarray(x) * 5.0 + 5.0)
    before = compilation_count()
    for scalar in (0.0, 1.0, 1 / 3, 2, np.inf):
        assert_array_equal(tw.asarray(x) * scalar + 1.0, x * scalar + 1)
    assert compilation_count() == before


def test_a_new_length_compiles_nothing():
    def function(x):
        return (x.T @ x + 1).reshape(-1), x.T.reshape(-1, 3)[::-1] * 2

    jitted = tw.jit(function, symbolic={0: {0: "n"}})
    jitted(tw.asarray(np.ones((4, 6), np.float32)))
    before = compilation_count()
    for rows in (0, 1, 2, 131):
        x = np.arange(rows * 6, dtype=np.float32).reshape(rows, 6) % 7
        for actual, expected in zip(jitted(tw.asarray(x)), function(x), strict=True):
            assert_array_equal(actual, expected)
    assert compilation_count() == before


@pytest.mark.slow
def test_one_of_eight_processes_compiles_and_a_cut_entry_is_rebuilt(tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    assert compilations_in(8) == 1
    for entry in tmp_path.rglob("*.entry"):
        entry.write_bytes(entry.read_bytes()[:-9])
    assert [compilations_in(1), compilations_in(1)] == [1, 0]

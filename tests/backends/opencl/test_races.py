"""Oclgrind sees races and stray accesses that a CPU's driver, running threads in turn, hides."""

import os
import shutil
import subprocess
import sys
from importlib.util import find_spec

import numpy as np
import pytest
from backends.opencl import staged
from conformance import assert_close, missing

from tilework.runtime import get_device


@pytest.fixture
def watch(tmp_path):
    """Runs a case under Oclgrind. Gives the log, since it exits with 0 whatever it has seen."""
    if not (shutil.which("oclgrind") and find_spec("pyopencl")):
        missing("Install oclgrind, and the `opencl` extra.")
    log, saved = tmp_path / "log", tmp_path / "results.npz"
    checks = ["--data-races", "--max-errors", "5"]
    settings = {"PYTHONPATH": os.pathsep.join(sys.path), "TILEWORK_CACHE": str(tmp_path)}

    def watch(case, kind, *limits):
        program = [sys.executable, "-m", staged.__name__, case, kind, saved]
        command = ["oclgrind", *checks, *limits, "--log", log, *program]
        subprocess.run(command, env=os.environ | settings, check=True, timeout=300)
        with np.load(saved) as results:
            return log.read_text(), list(results.values())

    return watch


def assert_clean_and_right(case, log, results):
    assert log == ""
    for actual, expected in zip(results, staged.CASES[case](get_device("cpu")), strict=True):
        assert_close(actual, expected)


@pytest.mark.slow
@pytest.mark.parametrize("case", staged.CASES)
def test_a_staged_kernel_has_no_race_or_stray_access(watch, case):
    assert_clean_and_right(case, *watch(case, "plain"))


@pytest.mark.parametrize("case", staged.COPIED)
def test_a_pipelined_kernel_has_no_race_or_stray_access(watch, case):
    assert_clean_and_right(case, *watch(case, "pipelined"))


@pytest.mark.parametrize("case", ["wide_linear", "attention", "norms"])
def test_kernels_keep_within_a_small_devices_limits(watch, case):
    limits = "--max-wgsize", "48", "--local-mem-size", "4096"
    assert_clean_and_right(case, *watch(case, "plain", *limits))


@pytest.mark.parametrize(
    ("kind", "complaint"),
    [
        ("without_barriers", "data race at local memory"),
        ("pipelined_without_barriers", "data race at local memory"),
        ("off_by_one", "Invalid read"),
    ],
)
def test_a_planted_fault_is_noticed(watch, kind, complaint):
    assert complaint in watch("matmul", kind)[0]

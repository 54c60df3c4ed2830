import json

import numpy as np
import pytest
from conformance import normal
from numpy.testing import assert_allclose

import tilework as tw
from tilework.runtime.binding import observers
from tilework.tensor import roofline

X, WEIGHT = normal(16, 64), normal(48, 64, seed=1)


@pytest.fixture
def known_peaks(monkeypatch):
    peaks = {roofline._bandwidth: 1e9, roofline._arithmetic: 4e9}
    monkeypatch.setattr(roofline, "_peak", lambda measure, device, case: peaks[measure])


def test_kernels_are_timed_and_counted(device, known_peaks, tmp_path):
    x, weight = tw.asarray(X, device=device), tw.asarray(WEIGHT, device=device)
    function = tw.jit(lambda x, weight: (tw.nn.linear(x, weight), x + x), symbolic={0: {0: "n"}})
    with tw.profile() as profile:
        for _ in range(3):
            product, _ = function(x, weight)
    function(x, weight)
    assert_allclose(product.numpy(), X @ WEIGHT.T, atol=1e-4)
    assert not observers

    add, linear = sorted(profile.kernels, key=lambda kernel: kernel.operations)
    assert (add.calls, add.operations, add.nbytes) == (3, 3 * X.size, 3 * 2 * X.nbytes)
    assert linear.operations == pytest.approx(3 * 2 * 16 * 48 * 64, rel=0.02)
    assert linear.nbytes == 3 * (X.nbytes + WEIGHT.nbytes + product.nbytes)
    assert (add.bound, linear.bound) == ("memory", "compute")
    assert add.roofline == pytest.approx(add.nbytes / 1e9 / add.seconds)
    assert add.name in str(profile) and "Roofline" in str(profile)

    profile.save(tmp_path / "trace.json")
    events = json.loads((tmp_path / "trace.json").read_text())["traceEvents"]
    slices = [event for event in events if event["ph"] == "X"]
    assert len(slices) == 6 and all({"name", "ts", "dur", "pid", "tid"} <= set(x) for x in slices)


def test_a_gather_counts_the_rows_that_it_reads_and_strays_still_raise(known_peaks):
    table = tw.asarray(np.zeros((1000, 8), np.float32))
    with tw.profile() as profile, pytest.raises(tw.IndexOutOfRangeError):
        tw.nn.embedding(table, tw.asarray([1, 1000])).numpy()
    assert [kernel.nbytes for kernel in profile.kernels] == [2 * (8 + 32 + 32)]


def test_peaks_are_measured_outside_any_profile(monkeypatch):
    monkeypatch.setattr(roofline, "_AMOUNTS", (1 << 16,))
    monkeypatch.setattr(roofline, "_ENOUGH_SECONDS", 1e-9)
    monkeypatch.setattr(roofline, "source_fingerprint", lambda: "brief measurements")
    with tw.profile() as profile:
        tw.evaluate(tw.asarray(X) + 1)
        assert profile.kernels[0].roofline > 0
    roofline._peak.cache_clear()
    assert len(profile.runs) == 1

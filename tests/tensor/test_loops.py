"""Loops neither grow nor recompile, and threads and processes share tensors."""

import gc
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.errors import CompileError
from tilework.tensor.lazy import plans, stream

LENGTHS = [3, 4, 9, 17, 8, 30, 2, 41]
# Each takes a namespace, a vector of 12 * n elements, and n.
RESIZED = {
    "scalar": lambda xp, x, n: x[:5] * n,
    "index": lambda xp, x, n: x[n] * 2 + x[-2 * n],
    "prefix": lambda xp, x, n: x[:n].sum(),
    "difference": lambda xp, x, n: x[1:] - x[:-1],
    "step": lambda xp, x, n: x[::-5] * 3,
    "rows": lambda xp, x, n: (x.reshape(n, 12) * 2).max(axis=1),
    "transposed": lambda xp, x, n: x.reshape(-1, 4, 3).T.reshape(-1) + x,
    "concat": lambda xp, x, n: xp.concat([x, x[:n]]) + xp.arange(13 * n, dtype=xp.float32),
    "product": lambda xp, x, n: x.reshape(n, 12) @ x.reshape(12, n),
    "tile": lambda xp, x, n: xp.tile(x.reshape(n, 12)[:, : n % 5 + 2], (2, 2)),
    "mask": lambda xp, x, n: x[x > 5] + 1,
}


@pytest.fixture(autouse=True)
def fresh_stream(monkeypatch):
    monkeypatch.setattr(stream._local, "stream", stream._Stream())


@pytest.fixture
def short_streams(monkeypatch):
    monkeypatch.setattr(stream, "LEAST_PENDING", 6)
    monkeypatch.setattr(stream, "MOST_PENDING", 20)


def used_bytes():
    return tw.runtime.get_device().device_memory.usage.used_bytes


def check_sizes(name, lengths):
    for n in lengths:
        x = np.arange(12 * n, dtype=np.float32) % 17
        assert_array_equal(RESIZED[name](tw, tw.asarray(x), n), RESIZED[name](np, x, n))


@pytest.mark.parametrize("name", RESIZED)
def test_a_changing_size_stops_compiling(name, graphs):
    check_sizes(name, LENGTHS[:2])
    graphs.clear()
    check_sizes(name, LENGTHS[2:])
    assert not graphs


def test_sizes_change_on_every_device(device, graphs):
    with tw.runtime.default_device(device):
        check_sizes("concat", LENGTHS[:4])
    assert len(graphs) == 2


def test_sizes_that_agreed_by_chance_may_part(graphs):
    for rows, columns in [(2, 2), (3, 3), (4, 5), (7, 2), (6, 6)]:
        x = np.arange(rows * columns).reshape(rows, columns)
        assert_array_equal(tw.asarray(x).T.reshape(-1) * 2, x.T.reshape(-1) * 2)
    assert len(graphs) == 3


def test_a_size_of_one_broadcasts_only_where_it_did():
    for a, b in [(3, 3), (4, 4), (1, 5), (1, 6), (6, 1), (1, 1), (0, 1), (7, 7)]:
        assert_array_equal(tw.arange(a) - tw.arange(b), np.arange(a) - np.arange(b))


def test_sizes_stay_constant_where_symbols_are_refused(graphs, monkeypatch):
    compile_program = plans.compile_program

    def refuse(graph, device):
        if not isinstance(graph.inputs[0].shape[0], int):
            raise CompileError("No symbols.")
        return compile_program(graph, device)

    monkeypatch.setattr(plans, "compile_program", refuse)
    check_sizes("difference", LENGTHS[:3])


def test_large_work_that_recurs_gets_a_program_of_its_own(graphs):
    for length, repeats in [(10, 1), (11, 300), (1 << 20, 2)]:
        x = tw.asarray(np.ones(length, np.float32))
        for _ in range(repeats):
            tw.evaluate(-x)
    assert [isinstance(graph.inputs[0].shape[0], int) for graph in graphs] == [True, False, True]


@pytest.mark.usefixtures("short_streams")
@pytest.mark.parametrize("period", [1, 7, 31])
def test_a_loop_that_never_reads_settles_into_repeating_graphs(period, graphs):
    body = np.random.default_rng(period).choice(["add", "subtract", "bitwise_xor"], period)

    def loop(xp, x, steps):
        for step in range(steps):
            for name in body:
                x = getattr(xp, name)(x, step)
        return x

    steps = 4000 // period
    assert_array_equal(loop(tw, tw.asarray([1, 2]), steps), loop(np, np.array([1, 2]), steps))
    assert len(graphs) <= 8
    assert max(len(graph.operations) for graph in graphs) <= stream.MOST_PENDING


@pytest.mark.usefixtures("short_streams")
def test_a_long_loop_holds_no_more_than_a_short_one():
    def live_objects(x, steps):
        for step in range(steps):
            x = (x.T * 0.5 + x.T[step % 3]).T
        gc.collect()
        return len(gc.get_objects())

    x = tw.ones((3, 3))
    few = live_objects(x, 300)
    assert live_objects(x, 3000) < few + 500


@pytest.mark.usefixtures("short_streams")
def test_a_sum_over_indices_compiles_a_few_programs(graphs):
    x, total = tw.asarray(np.arange(500)), tw.asarray(0)
    order = np.random.default_rng(0).permutation(500).tolist()
    for i in order:
        total += x[i]
    assert total.item() == sum(order)
    assert len(graphs) <= 8


@pytest.mark.parametrize("is_computed", [False, True])
@pytest.mark.parametrize("is_deep", [False, True])
def test_pending_work_pins_few_large_buffers(is_deep, is_computed, monkeypatch):
    monkeypatch.setattr(stream, "MOST_PINNED_BYTES", 4 << 20)
    batch, results = np.ones(1 << 18, np.float32), [tw.asarray(0.0)]
    start, peak = used_bytes(), 0
    source = tw.asarray(batch)
    for _ in range(40):
        x = abs(source) if is_computed else tw.asarray(batch)
        tw.evaluate(x)
        results.append(x.sum() + (results.pop() if is_deep else 0))
        peak = max(peak, used_bytes() - start)
    assert peak < 10 << 20
    assert sum(map(float, results)) == 40 << 18


@pytest.mark.usefixtures("short_streams")
def test_a_bad_index_fails_only_what_follows_from_it():
    x = tw.asarray([1, 2, 3])
    good, bad = x + 0, tw.take(x, tw.asarray([3]))
    for _ in range(100):
        good, bad = good + 1, bad + 1
    assert good.tolist() == [101, 102, 103]
    for _ in range(2):
        with pytest.raises(tw.IndexOutOfRangeError):
            bad.numpy()


def test_threads_share_a_pending_tensor_and_write_to_their_own_copies():
    start = np.arange(1 << 15, dtype=np.float32)
    shared = tw.asarray(start)
    shared += 1

    def work(place):
        mine = shared.copy()
        for _ in range(10):
            mine[place] += 1
        return mine

    with ThreadPoolExecutor(4) as pool:
        for place, result in enumerate(pool.map(work, range(16))):
            assert_array_equal(result, start + 1 + 10 * (start == place))
    assert_array_equal(shared, start + 1)


def test_a_chain_that_passes_between_threads_stays_short(graphs):
    x = tw.asarray([0])
    for _ in range(30):
        with ThreadPoolExecutor(1) as pool:
            x = pool.submit(lambda x: x + 1, x).result()
    assert x.item() == 30
    assert max(len(graph.operations) for graph in graphs) <= 2


@pytest.mark.filterwarnings("ignore:.*fork")
def test_a_forked_child_computes_what_was_pending():
    x = tw.asarray([1.0, 2.0]) * 2
    if (child := os.fork()) == 0:
        try:
            x[0] = 5
            os._exit(x.tolist() != [5, 4])
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert_allclose(x, [2, 4])

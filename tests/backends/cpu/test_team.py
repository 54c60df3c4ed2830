import os
import subprocess
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from conformance import assert_same, normal

import tilework as tw

CROWD = min(4 * os.cpu_count(), 64) + 1


def network(x, weight):
    """Several phases, with launches of different sizes side by side in some."""
    for _ in range(3):
        y = tw.nn.linear(x, weight)
        x = tw.nn.softmax(y) + tw.nn.rms_norm(x, weight[0]) + tw.mean(y * y) / 1000
    return x


def on_threads(count, function, monkeypatch):
    """The count is read when a Program is loaded, so this loads it afresh."""
    monkeypatch.setenv("TILEWORK_THREADS", str(count))
    return tw.jit(function, symbolic={0: {0: "rows"}})


def run_script(source, threads):
    """In a process of its own, where a hang ends in a failure."""
    command = [sys.executable, "-c", "import tilework as tw\n" + textwrap.dedent(source)]
    environment = {**os.environ, "TILEWORK_THREADS": str(threads)}
    subprocess.run(command, env=environment, check=True, timeout=60)


@pytest.fixture(scope="module")
def inputs():
    return tw.asarray(normal(211, 150)), tw.asarray(normal(150, 150, seed=1))


@pytest.mark.parametrize("threads", [2, 3, CROWD])
def test_any_number_of_threads_gives_the_same_bits(inputs, threads, monkeypatch):
    expected = on_threads(1, network, monkeypatch)(*inputs).numpy()
    shared = on_threads(threads, network, monkeypatch)
    for _ in range(50):
        assert_same(shared(*inputs).numpy(), expected)


def test_concurrent_callers_each_get_their_own_result(inputs, monkeypatch):
    x, weight = inputs
    function = on_threads(3, network, monkeypatch)
    parts = [tw.asarray(x.numpy()[:rows]) for rows in range(1, 200, 5)]
    expected = [function(part, weight).numpy() for part in parts]
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda part: function(part, weight).numpy(), parts * 5))
    for result, alone in zip(results, expected * 5, strict=True):
        assert_same(result, alone)


@pytest.mark.parametrize("threads", [1, 3])
def test_launches_without_tasks_are_passed_over(threads, monkeypatch):
    function = on_threads(threads, lambda x: tw.sum(tw.nn.softmax(x), axis=0) + 1, monkeypatch)
    assert [function(tw.ones((rows, 2))).tolist() for rows in (0, 4, 0)] == [[1, 1], [3, 3], [1, 1]]
    assert on_threads(threads, tw.exp, monkeypatch)(tw.ones((0,))).tolist() == []
    assert on_threads(threads, lambda x: x, monkeypatch)(tw.ones((1,))).tolist() == [1]


def test_a_stray_index_is_reported_from_any_thread_and_then_forgotten(monkeypatch):
    take = on_threads(3, lambda indices, x: tw.take(x, indices), monkeypatch)
    x, indices = tw.ones((5,)), np.zeros(100_000, np.int64)
    for place in (0, 50_000, -1):
        indices[place] = 5
        with pytest.raises(tw.IndexOutOfRangeError):
            take(tw.asarray(indices), x)
        indices[place] = 4
        assert take(tw.asarray(indices), x).numpy().all()


@pytest.mark.parametrize("neighbour", ["total()", "compile_object(walker, host)"])
def test_both_sides_of_a_fork_compute_whatever_another_thread_was_doing(neighbour):
    source = f"""
        import os, signal, threading, time
        from tilework.backends.cpu.llvm import compile_object, host_processor
        from tilework.backends.cpu.walker import emit_walker

        def total(columns=1000):
            return tw.sum(tw.ones((1000, columns)), axis=1).tolist() == [columns] * 1000

        def keep_busy():
            while not is_done:
                {neighbour}

        assert total()
        host, is_done = host_processor(), False
        walker, thread = emit_walker(host), threading.Thread(target=keep_busy, daemon=True)
        thread.start()
        for columns in range(1, 5):
            time.sleep(0.01)
            if os.fork() == 0:
                signal.alarm(20)
                os._exit(not (total() and total(columns)))
            assert total() and os.wait()[1] == 0
        is_done = True
        thread.join()
    """
    run_script(source, threads=2)


@pytest.mark.parametrize(("threads", "presses"), [(1, 1), (3, 1), (CROWD, 3)])
def test_ctrl_c_ends_a_run_of_hours_and_the_next_run_works(threads, presses):
    source = f"""
        import signal
        from tilework.backends.cpu.job import WORD
        from tilework.backends.cpu.team import team_of
        from tilework.backends.cpu.walker import State

        def is_running():
            return team_of({threads})._state[State.IS_RUNNING // WORD]

        def press(*_):
            if is_running() and presses:
                signal.setitimer(signal.ITIMER_REAL, 0.001)
                raise presses.pop()

        def outer_sum(a, b):
            return tw.sum(tw.exp(tw.expand_dims(a, 1) * b), axis=1)

        outer_sum = tw.jit(outer_sum, symbolic={{0: {{0: "m"}}, 1: {{0: "n"}}}})
        small, a, b = tw.zeros(3), tw.zeros(2**24), tw.zeros(2**18)
        tw.evaluate(a, b)
        assert outer_sum(small, small).tolist() == [3] * 3
        presses = [KeyboardInterrupt] * {presses}
        signal.signal(signal.SIGALRM, press)
        signal.setitimer(signal.ITIMER_REAL, 0.1, 0.1)
        try:
            outer_sum(a, b)
        except KeyboardInterrupt:
            # The run's buffers are free from here on.
            presses.clear()
            assert not is_running()
        assert not presses and outer_sum(small, small).tolist() == [3] * 3
    """
    run_script(source, threads)


def test_a_small_program_starts_no_thread_and_a_large_one_does():
    source = """
        import threading

        double = tw.jit(lambda x: x + x, symbolic={0: {0: "n"}})
        assert double(tw.ones(100)).numpy().sum() == 200 and threading.active_count() == 1
        assert double(tw.ones(2**20)).numpy().sum() == 2**21 and threading.active_count() == 2
    """
    run_script(source, threads=2)

"""What only a remote device promises. `pytest --device ray` checks its results."""

import textwrap

import pytest
from clusters import COMMAND, finish

OPENING = """
import os, numpy as np, pytest, tilework as tw
device = tw.runtime.get_device("ray:0")
X = np.random.default_rng(0).standard_normal((512, 512), np.float32)
x = tw.asarray(X, device=device)
"""


def check(cluster, script):
    return cluster.python(OPENING + textwrap.dedent(script))


@pytest.mark.slow
def test_the_clusters_devices_are_listed_once_its_address_is_given(cluster):
    assert "(cpu:0 of 127.0.0.1)" in finish(cluster.start(COMMAND, "devices"))[0].split("ray:0")[1]


@pytest.mark.slow
def test_each_graph_is_sent_once_and_dropped_tensors_free_their_memory(cluster):
    check(
        cluster,
        """
        import time

        def step(x, scale):
            return tw.tanh(x @ x.T * scale)

        for function in (step, tw.jit(lambda x, scale: step(x, scale) + 0)):
            graphs = device.traffic.graphs
            for turn in range(1, 6):
                sent = device.traffic.sent_bytes
                y = function(x, tw.asarray(turn / 512, device=device))
                np.testing.assert_allclose(y, np.tanh(X @ X.T * turn / 512), atol=1e-5)
                assert device.traffic.graphs == graphs + 1
                assert turn == 1 or device.traffic.sent_bytes - sent < 1000

        used = device.device_memory.usage.used_bytes
        row = y[:400].reshape(-1)
        tw.evaluate(row)
        del y
        assert device.device_memory.usage.used_bytes == used
        messages = device.traffic.messages
        del row
        while device.traffic.messages == messages:
            time.sleep(0.05)
        assert device.device_memory.usage.used_bytes == used - X.nbytes
        """,
    )


def test_errors_come_back_as_themselves_and_a_lost_actor_is_one(cluster):
    check(
        cluster,
        """
        with pytest.raises(tw.IndexOutOfRangeError):
            tw.jit(tw.take)(x[0], tw.asarray([512], device=device)).numpy()
        with pytest.raises(tw.OutOfMemoryError):
            device.device_memory.allocate(1 << 50)
        np.testing.assert_array_equal(x, X)

        if (child := os.fork()) == 0:
            try:
                x.numpy()
            except tw.ClusterError as error:
                os._exit("fork" not in str(error))
            os._exit(1)
        assert os.waitpid(child, 0)[1] == 0

        import ray
        os.kill(ray.get(device.actor.__ray_call__.remote(lambda host: os.getpid())), 9)
        for use in (x.numpy, lambda: (x + 1).numpy(), lambda: tw.ones(3, device=device).numpy()):
            with pytest.raises(tw.ClusterError, match="ray:0 has been lost"):
                use()
        assert float(tw.ones(3).sum()) == 3
        """,
    )


@pytest.mark.slow
def test_a_language_model_and_a_scripts_own_operation_run_there(cluster, llama):
    check(
        cluster,
        f"""
        here, there = (tw.llm.load("{llama}", device=name) for name in ("cpu", device))
        options = dict(max_tokens=70, temperature=1, seed=0, ignore_eos=True)
        assert there.generate("Hi", **options).token_ids == here.generate("Hi", **options).token_ids

        softsign = tw.custom_op(name="softsign")(lambda x: x / (1 + tw.tile.abs(x)))
        np.testing.assert_allclose(softsign(x), X / (1 + abs(X)), rtol=1e-6)
        """,
    )

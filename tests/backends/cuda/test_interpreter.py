"""The interpreter vouches for pipelined kernels, so it must notice one that is broken."""

from dataclasses import replace

import numpy as np
import pytest
from backends.cuda.gpus import H100, target_of
from backends.simulated import InterpretingDevice
from conformance import normal, run

import tilework as tw
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.tile.ir import INDEX


def rewritten(body, change):
    """`change` gives what replaces a statement, or `None` to drop it."""
    inner = (replace(x, body=rewritten(x.body, change)) if hasattr(x, "body") else x for x in body)
    return [x for x in map(change, inner) if x is not None]


def product_with(change):
    class Tampering(InterpretingDevice):
        def emit(self, function):
            return super().emit(replace(function, body=rewritten(function.body, change)))

    x = normal(64, 160, dtype=DType.BF16)
    y = run(Tampering.build(target_of(H100)), tw.nn.linear, x, x, variant="matrix")
    return y.astype(np.float32)


def without(name):
    return lambda x: None if getattr(x, "name", None) == name else x


@pytest.mark.parametrize(
    ("name", "fault"), [("barrier", "another thread"), ("publish", "unpublished")]
)
def test_missing_synchronization_is_a_fault(name, fault):
    with pytest.raises(tw.DeviceError, match=fault):
        product_with(without(name))


@pytest.mark.parametrize("name", ["commit_copies", "await_copies"])
def test_a_copy_is_not_seen_until_it_is_awaited(name):
    assert np.isnan(product_with(without(name))).all()


def test_waiting_for_one_batch_too_few_is_noticed():
    def hasten(x):
        is_wait = getattr(x, "name", None) == "await_copies"
        return replace(x, operands=(x.operands[0] + 1,)) if is_wait else x

    with pytest.raises(tw.DeviceError, match="another thread"):
        product_with(hasten)


def test_shared_memory_that_nothing_wrote_is_poison():
    assert np.isnan(product_with(lambda x: None if isinstance(x, loops.Copy) else x)).all()


@pytest.mark.parametrize("shift", [-16, 2, 1 << 20])
def test_a_stray_or_unaligned_access_is_a_fault(shift):
    def move(x):
        is_copy = isinstance(x, loops.Copy)
        return replace(x, target_offset=x.target_offset + shift) if is_copy else x

    with pytest.raises(tw.DeviceError, match="strays"):
        product_with(move)


def test_a_barrier_that_only_some_threads_reach_is_a_fault():
    def guard(x):
        is_early = ex.operation("thread_index", INDEX) < 5
        return loops.If(is_early, [x]) if getattr(x, "name", None) == "barrier" else x

    with pytest.raises(tw.DeviceError, match="diverges"):
        product_with(guard)

import gc
import os
import subprocess
import sys
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import nn
from tilework.compiler import compilation_count


def address(x):
    return x.value.buffer.address


def test_a_captured_tensor_that_is_written_is_updated_in_place_with_one_trace(device):
    total, count = tw.asarray([1.0, 2.0], device=device), tw.asarray(0, device=device)
    traces = []

    @tw.jit
    def add(x):
        nonlocal total, count
        traces.append(1)
        count += 1
        total *= 2
        total[0] += x * count.astype(tw.float32)
        return total + 1

    buffer, x = total.value.buffer, tw.asarray(10.0, device=device)
    assert [add(x).tolist() for _ in range(3)] == [[13, 5], [45, 9], [119, 17]]
    assert total.value.buffer is buffer and count.item() == 3 and len(traces) == 1


def test_state_keeps_value_semantics_and_takes_writes_between_calls():
    w, traces = tw.asarray([0.0, 0.0]), []
    twin = w.copy()

    @tw.jit
    def bump():
        traces.append(1)
        w[...] = w + 1 + twin

    held = []
    for hold in (tw.asarray, lambda w: w * 1, lambda w: w.reshape(2, 1), np.from_dlpack):
        bump()
        held.append(hold(w))
    bump()
    assert [x.flatten().tolist()[0] for x in held] == [1, 2, 3, 4]
    w[1] = 50
    bump()
    assert (w.tolist(), twin.tolist(), len(traces)) == ([6, 51], [0, 0], 1)


def test_a_long_or_wide_computation_on_state_alone_stays_in_the_program():
    w = tw.asarray([1])

    @tw.jit
    def grow():
        for _ in range(200):
            w[...] = w + 1
        return tw.concat([w] * 20).sum()

    assert [grow().item() for _ in range(2)] == [201 * 20, 401 * 20]


def test_state_that_python_reads_is_never_stale():
    count = tw.asarray(0)

    @tw.jit
    def scaled(x):
        count[...] = count + 1
        return x * int(count)

    reader, x = tw.jit(lambda x: x * int(count)), tw.asarray(1)
    assert [(scaled(x).item(), reader(x).item()) for _ in range(3)] == [(1, 1), (2, 2), (3, 3)]


def test_a_function_that_rebinds_its_state_is_right_and_says_that_it_is_slow():
    state = {"w": tw.zeros(3)}

    @tw.jit
    def step(x):
        state["w"] = state["w"] + x

    with pytest.warns(tw.RetraceWarning, match="`step` .*`w -= g") as caught:
        for _ in range(9):
            step(tw.ones(3))
    assert [warning.filename for warning in caught] == [__file__]
    assert state["w"].tolist() == [9, 9, 9]


def test_state_may_be_transposed_swapped_and_returned_as_it_was():
    a, b = tw.asarray([[1, 2], [3, 4]]), tw.asarray([[0, 0], [0, 0]])

    @tw.jit
    def shuffle():
        old = a.copy()
        a[...], b[...] = b.T, a.T
        return old

    assert [shuffle().tolist() for _ in range(3)] == [
        [[1, 2], [3, 4]],
        [[0, 0], [0, 0]],
        [[1, 2], [3, 4]],
    ]
    assert b.tolist() == [[1, 3], [2, 4]]


def test_state_that_cannot_be_updated_in_place_leaves_the_rest_in_place():
    a, b, c = (tw.asarray([[1, 2], [3, 4]]) for _ in range(3))

    @tw.jit
    def step():
        a[...], b[...], c[...] = a + a.T, b + 1, c.T

    step()
    before = address(b)
    step()
    assert address(b) == before and b.tolist() == [[3, 4], [5, 6]]
    assert (a.tolist(), c.tolist()) == ([[4, 10], [10, 16]], [[1, 2], [3, 4]])


def test_a_step_holds_the_temporaries_of_one_shape_at_a_time():
    total, memory = tw.asarray(0.0), tw.runtime.get_device().device_memory

    @tw.jit
    def step(x):
        total[...] += nn.softmax(x[:, None] * x).max()

    used = []
    for length in (3000, 3001, 3000):
        step(tw.asarray(np.zeros(length, np.float32)))
        used.append(memory.usage.used_bytes)
    assert max(used) - used[0] < 1 << 20 and total.item() == pytest.approx(1e-3, rel=1e-3)


def test_a_symbolic_batch_of_one_leaves_running_statistics_alone():
    layer = nn.BatchNorm1d(2)
    tw.jit(layer, symbolic={0: {0: "n"}})(tw.ones((1, 2)))
    assert (layer.running_mean.tolist(), layer.running_var.tolist()) == ([0, 0], [1, 1])


@pytest.mark.parametrize("reads_first", [False, True])
def test_a_function_that_only_reads_state_is_fresh_and_compiles_once(reads_first):
    w, x, traces = tw.asarray(np.eye(32, dtype=np.float32)), tw.asarray(np.ones((1, 32), "f")), []
    step = tw.jit(lambda: w.__imul__(2) is None)
    evaluate = tw.jit(lambda x: traces.append(1) or nn.linear(x, w)[0, 0])
    if reads_first:
        evaluate(x)
    step(), evaluate(x)
    before = compilation_count()
    assert [step() or evaluate(x).item() for _ in range(3)] == [4, 8, 16]
    assert compilation_count() == before and (reads_first or len(traces) == 1)


def test_a_constant_that_keeps_changing_stops_being_traced_for():
    w, traces = tw.asarray(0), []
    read = tw.jit(lambda: traces.append(1) or w + tw.arange(1))
    for value in range(40):
        w.rebind(tw.asarray(value))
        assert read().item() == value
    assert len(traces) < 20


@pytest.mark.parametrize("how", ["captured", "argument", "self"])
def test_a_module_is_state_however_it_arrives_and_modes_keep_their_traces(how):
    traces = []

    class Counter(nn.Module):
        def __init__(self):
            self.total = tw.asarray(0.0)

        def __call__(self, x):
            traces.append(1)
            if self.training:
                self.total += x
            return self.total * 1

        fast = tw.jit(__call__)

    model, x, takes = Counter(), tw.asarray(1.0), tw.jit(lambda model, x: model(x))
    run = {"captured": tw.jit(model), "argument": lambda x: takes(model, x), "self": model.fast}[
        how
    ]
    totals = []
    for mode in (True, True, False, True, False):
        model.train(mode)
        totals.append(run(x).item())
    model.load_state_dict({"total": tw.asarray(10.0)})
    assert [*totals, run(x).item(), len(traces)] == [1, 2, 2, 3, 3, 10, 2]
    model.load_parameters({"total": tw.asarray(20.0)})
    model.train()
    assert run(x).item() == model.total.item() == 21


def test_a_written_argument_is_updated_in_place_and_no_copy_changes():
    bump, x = tw.jit(lambda x, y: x.__iadd__(y) is None), tw.asarray([1.0])
    bump(x, x.copy())
    before = address(x)
    bump(x, tw.asarray([1.0]))
    assert x.item() == 3 and address(x) == before


def test_threads_take_turns_with_state():
    total = tw.asarray(np.zeros(10_000, np.float32))
    add = tw.jit(lambda: total.__iadd__(1) is None)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: add(), range(100)))
    assert_array_equal(total, 100)


@pytest.mark.parametrize("is_method", [True, False])
def test_a_function_does_not_keep_an_object_or_its_state_alive(is_method):
    class Model:
        def __init__(self):
            self.w = tw.asarray([1.0])

        @tw.jit
        def step(self):
            self.w += 1

    model = Model()
    model.step() if is_method else Model.step(model)
    assert model.w.item() == 2
    weight = weakref.ref(model.w)
    del model
    gc.collect()
    assert weight() is None


def test_state_does_not_leave_its_device_unasked(device):
    if device is tw.runtime.get_device():
        pytest.skip("It takes two devices.")
    w = tw.zeros(8, device=device)
    with pytest.raises(tw.DeviceError, match="state is on"):
        tw.jit(lambda x: w.__iadd__(x))(tw.ones(8))
    tw.jit(lambda: w.__iadd__(1))()
    assert w.device is device and w.tolist() == [1] * 8


def test_a_captured_generator_goes_on_where_it_was():
    rng, plain = tw.random.default_rng(5), tw.random.default_rng(5)
    draw = tw.jit(lambda: (rng.random(3), rng.random(3)))
    drawn = [rng.random(3), *draw(), *draw(), rng.random(3)]
    assert [x.tolist() for x in drawn] == [plain.random(3).tolist() for _ in drawn]


def test_the_global_random_state_can_be_saved_and_restored():
    draw = tw.jit(lambda: tw.random.random(3))
    draw()
    state, expected = tw.random.get_state(), draw().tolist()
    tw.random.set_state(state)
    assert draw().tolist() == expected != draw().tolist()


def test_a_second_process_finds_the_same_program():
    script = """
import types, tilework as tw
from tilework.compiler import compilation_count
s = types.SimpleNamespace(**{name: tw.asarray(1.0) for name in "abcdef"})
@tw.jit
def step():
    s.a += s.b; s.b *= s.c; s.c -= s.d; s.d /= s.e; s.e += s.f
step()
print(compilation_count())
"""
    command, environments = [sys.executable, "-c", script], [{"PYTHONHASHSEED": x} for x in "12"]
    counts = [int(subprocess.check_output(command, env=os.environ | x)) for x in environments]
    assert counts == [1, 0]


@pytest.mark.parametrize("classes", [5, 5000])
def test_a_label_or_a_token_out_of_range_changes_nothing(device, classes):
    if classes > 5 and device is not tw.runtime.get_device():
        pytest.skip("The loss in chunks is checked alike on every device.")
    model = nn.Sequential(nn.Embedding(7, 4), nn.Linear(4, classes)).to(device)
    optimizer, table = tw.optim.SGD(model), tw.asarray([0, -100, classes, -1], device=device)

    @tw.jit(symbolic={0: {0: "n"}, 1: {0: "n"}})
    def step(ids, places):
        optimizer.step(tw.grad(lambda model: nn.cross_entropy(model(ids), table[places]))(model))

    def run(*lists):
        step(*(tw.asarray(x, device=device) for x in lists))

    def state():
        return [x.tolist() for part in (model, optimizer) for x in part.state_dict().values()]

    run([0, 6], [-4, 1])
    before = state()
    for *bad, name in [
        ([0, 7], [0, 0], "embedding"),
        ([0, 1], [0, 2], "cross_entropy"),
        ([0, 1], [3, 0], "cross_entropy"),
        ([0, 1], [0, 4], "out of range"),
    ]:
        with pytest.raises(tw.IndexOutOfRangeError, match=name):
            run(*bad)
    assert state() == before
    run([1, 2, 3], [0, 0, 0])
    assert optimizer.steps == 2


def test_an_unknown_precision_is_refused_at_once():
    with pytest.raises(tw.ArgumentError, match="bf16"):
        tw.jit(precision="half")

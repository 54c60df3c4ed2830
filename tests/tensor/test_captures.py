import array
import collections
import contextvars
import functools
import gc
import threading
import types
import weakref
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose

import tilework as tw
from tilework.compiler import compilation_count

GLOBAL = None
HIDDEN = contextvars.ContextVar("hidden")


def read_global():
    return GLOBAL


@dataclass(slots=True)
class Slotted:
    w: object = None

    @property
    def weight(self):
        return self.w


def in_global():
    return lambda: read_global(), lambda w: globals().update(GLOBAL=w)


def in_cell():
    w = None

    def put(new):
        nonlocal w
        w = new

    return lambda: w, put


def in_attribute():
    outer = types.SimpleNamespace()
    return lambda: outer.inner.w, lambda w: setattr(outer, "inner", types.SimpleNamespace(w=w))


def in_slot():
    holder = Slotted()
    return lambda: holder.weight, functools.partial(setattr, holder, "w")


def in_class():
    class Holder:
        def __call__(self):
            return self.w

    return Holder(), functools.partial(setattr, Holder, "w")


def in_module():
    module = types.ModuleType("settings")
    return lambda: module.w, functools.partial(setattr, module, "w")


def in_list():
    items = []
    return lambda: items[-1], items.append


def in_dict():
    nested = ({},)
    return functools.partial(nested[0].get, "w"), lambda w: nested[0].update(w=w)


def by_reflection():
    holder, name = types.SimpleNamespace(), "".join(["w", "1"])
    return lambda: getattr(holder, name), functools.partial(setattr, holder, name)


def in_wrapped_dicts():
    settings = collections.ChainMap(collections.UserDict())
    return lambda: settings["w"], lambda w: settings.update(w=w)


def first_in_order():
    choices = collections.OrderedDict()

    def put(w):
        choices[len(choices)] = w
        choices.move_to_end(len(choices) - 1, last=False)

    return lambda: next(iter(choices.values())), put


def in_thread_local():
    local = threading.local()
    return lambda: local.w, functools.partial(setattr, local, "w")


def behind_weak_reference():
    holder = type("Holder", (), {})()
    reference = weakref.ref(holder)
    return lambda: reference().w, functools.partial(setattr, holder, "w")


def in_default():
    def get(w=None):
        return w

    return get, lambda w: setattr(get, "__defaults__", (w,))


def out_of_sight():
    return HIDDEN.get, HIDDEN.set


PLACES = [
    *(in_global, in_cell, in_attribute, in_slot, in_class, in_module, in_list, in_dict),
    *(by_reflection, in_wrapped_dicts, first_in_order, in_thread_local, behind_weak_reference),
    in_default,
]


@pytest.mark.parametrize("place", [*PLACES, out_of_sight])
@pytest.mark.filterwarnings("ignore::tilework.RetraceWarning")
def test_a_captured_tensor_that_is_rebound_or_written_is_seen(place):
    get, put = place()
    function, x = tw.jit(lambda x: x + get() * 2), tw.asarray([1.0])
    for value in (1.0, 2.0):
        put(tw.asarray([value]))
        assert function(x).item() == function(x).item() == 1 + 2 * value
    get()[0] = 7
    assert function(x).item() == 15


@pytest.mark.parametrize("place", PLACES)
def test_a_captured_number_is_seen_and_only_a_change_traces_again(place):
    get, put = place()
    traces = []
    function, x = tw.jit(lambda x: traces.append(1) or x + get()), tw.asarray([1.0])
    for value in (1.0, 2.0):
        put(value)
        assert function(x).item() == function(x).item() == 1 + value
    assert len(traces) == 2


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.ones(2, np.float32),
        lambda: np.ones(200_000, np.float32)[::2],
        lambda: np.ones(2, tw.ones(1, dtype=tw.bfloat16).numpy().dtype),
        lambda: torch.ones(2, dtype=torch.bfloat16),
        lambda: array.array("f", [1, 1]),
        lambda: bytearray([1, 1]),
    ],
)
def test_a_write_to_a_captured_array_of_any_kind_is_seen(make):
    table, traces = make(), []
    function = tw.jit(lambda x: traces.append(1) or x + tw.asarray(table)[:2])
    assert function(tw.zeros(2)).tolist() == function(tw.zeros(2)).tolist() == [1, 1]
    table[1] = 5
    assert function(tw.zeros(2)).tolist() == [1, 5]
    assert len(traces) == 2


def test_a_read_only_view_changes_with_its_base():
    base = np.ones(1, np.float32)
    view = np.broadcast_to(base, (2,))
    function = tw.jit(lambda x: x + view)
    function(tw.zeros(2))
    base[0] = 5
    assert function(tw.zeros(2)).tolist() == [5, 5]


def test_a_list_or_an_array_that_is_changed_and_used_is_no_log():
    history, count = [], np.zeros(1, np.float32)

    @tw.jit
    def logged(x):
        history.append(1)
        return x + len(history)

    @tw.jit
    def counted(x):
        count[:] += 1
        return x + count

    assert [logged(tw.zeros(1)).item() for _ in range(3)] == [1, 2, 3]
    assert [counted(tw.zeros(1)).item() for _ in range(3)] == [1, 2, 3]


def test_new_weights_are_repacked_but_not_compiled_for_and_the_old_are_freed():
    rng = np.random.default_rng(0)
    x, first, second = rng.standard_normal((3, 32, 32), dtype=np.float32)
    layer = tw.nn.Linear(32, 32, bias=False)
    layer.load_parameters({"weight": tw.asarray(first)})
    function = tw.jit(layer)
    assert_allclose(function(tw.asarray(x)), x @ first.T, atol=1e-4)
    before, old = compilation_count(), weakref.ref(layer.weight.buffer)
    layer.load_parameters({"weight": tw.asarray(second)})
    assert_allclose(function(tw.asarray(x)), x @ second.T, atol=1e-4)
    gc.collect()
    assert compilation_count() == before and old() is None


def test_what_is_derived_from_a_capture_is_computed_once_for_all_traces():
    weight = tw.asarray(np.eye(4, dtype=np.float32))
    function = tw.jit(lambda x, scale: x @ tw.exp(weight) * scale)
    x = tw.ones((1, 4))
    function(x, 1.0)
    with tw.profile() as profile:
        function(x, 2.0)
    assert not any("exp" in run.cost.name for run in profile.runs)


def test_constants_that_follow_from_one_another_take_one_program():
    start = tw.asarray([1.0, 3.0])

    def series(x, ratio):
        term = start
        for _ in range(30):
            term = term * ratio
            x = x + term
        return x

    function, x = tw.jit(series), tw.asarray([0.0, 0.0])
    for ratio in (0.5, 0.25, 0.5):
        before = compilation_count()
        assert_allclose(function(x, ratio), start * (ratio / (1 - ratio)), rtol=1e-6)
        assert compilation_count() - before <= 3


@dataclass
class Optimizer:
    w: tw.Tensor
    total: tw.Tensor
    steps: int = 0

    def step(self, gradient):
        self.steps += 1
        self.total += gradient
        self.w = self.w - gradient / self.steps
        return self.w * 2

    fast_step = tw.jit(step)


@pytest.mark.filterwarnings("ignore::tilework.RetraceWarning")
def test_a_method_that_changes_its_object_behaves_as_without_jit():
    plain, fast, other = (Optimizer(tw.ones(2), tw.zeros(2)) for _ in range(3))
    for value in (1.0, 2.0, 4.0):
        gradient = tw.asarray([value, -value])
        assert fast.fast_step(gradient).tolist() == plain.step(gradient).tolist()
        other.fast_step(gradient * 3)
    assert (fast.w.tolist(), fast.total.tolist()) == (plain.w.tolist(), [7, -7])
    assert fast.steps == 3


def test_a_count_of_traces_causes_none_but_a_count_that_is_used_does():
    traces = steps = 0

    @tw.jit
    def counted(x):
        nonlocal traces
        traces += 1
        return x + 1

    @tw.jit
    def stepped(x):
        nonlocal steps
        steps += 1
        return x + steps

    x = tw.asarray(0.0)
    assert [stepped(counted(x)).item() for _ in range(3)] == [2, 3, 4]
    assert traces == 1


def test_a_count_in_a_container_follows_the_same_rule():
    traces, steps, state = [0], [0], {"traces": 0, "steps": 0}

    @tw.jit
    def counted(x):
        traces[0] += 1
        state["traces"] += 1
        return x + 1

    @tw.jit
    def stepped(x):
        step = steps[0]
        steps[0] = step + 1
        return x + step

    x = tw.asarray(0.0)
    assert [stepped(counted(x)).item() for _ in range(3)] == [1, 2, 3]
    assert traces == [1] and state["traces"] == 1


def test_a_failed_trace_leaves_captured_tensors_as_they_were():
    total = tw.asarray([1.0])

    def add(x):
        total[:] = total + x
        return total

    with pytest.raises(tw.ShapeError):
        tw.jit(lambda x: add(x).reshape(5))(tw.ones(1))
    with pytest.raises(tw.TraceError, match="captures"):
        tw.trace(add, tw.ones(1))
    assert total.item() == 1


def test_a_methods_traces_do_not_keep_its_object_alive():
    class Model:
        def __init__(self, w):
            self.w = tw.asarray([w])

        @tw.jit
        def forward(self, x):
            return x * self.w

    x, model = tw.ones(1), Model(2.0)
    assert model.forward.__name__ == "forward"
    assert [Model(w).forward(x).item() for w in (3.0, 4.0)] == [3, 4]
    outer = tw.jit(functools.partial(lambda method, x: method(x) + 1, model.forward))
    assert (model.forward(x).item(), outer(x).item()) == (2, 3)
    model.w += 1
    assert (model.forward(x).item(), outer(x).item()) == (3, 4)
    weight = weakref.ref(model.w)
    del model, outer
    gc.collect()
    assert weight() is None and not Model.forward.compiled


def test_equal_numbers_of_two_types_differ_inside_a_frozen_dataclass():
    @dataclass(frozen=True)
    class Options:
        scale: float

    function, x = tw.jit(lambda x, options: x * options.scale), tw.arange(2)
    assert [function(x, Options(scale)).dtype for scale in (1, 1.0)] == [tw.int64, tw.float32]

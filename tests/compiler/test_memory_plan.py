"""Where tensors lie, which launches wait, and state that is updated in place."""

import functools
import random

import numpy as np
import pytest
import torch
from conformance import assert_close
from numpy.testing import assert_array_equal

import tilework as tw
from tilework import nn
from tilework.compiler import vacancies

SQUARE = (8, 8)
X = np.arange(64, dtype=np.float32).reshape(SQUARE)


def test_a_chain_of_any_length_takes_turns_in_two_temporaries(plan):
    def power(x):
        for _ in range(9):
            x = x @ x
        return x

    assert plan(power, SQUARE).memory.temporaries == [(256,), (256,)]


def test_a_residual_is_added_in_place_at_its_last_use(plan):
    def residual(x, weight):
        stream = x @ weight
        return (stream + nn.softmax(stream) @ weight) @ weight

    compilation = plan(residual, SQUARE, SQUARE)
    stream, _, added, _ = (compilation.memory.slots[g.result.id] for g in compilation.groups)
    assert added == stream


def test_independent_launches_do_not_wait(plan):
    compilation = plan(lambda x, a, b: (x @ a) @ (x @ b), SQUARE, SQUARE, SQUARE)
    assert compilation.memory.waits == [False, False, True]


@pytest.mark.parametrize("seed", range(30))
def test_each_launch_finds_its_inputs_and_waits_exactly_when_it_must(plan, seed):
    rng = random.Random(seed)
    steps = [tw.matmul, tw.add, lambda a, b: a - b.T, lambda a, b: a * tw.sum(b, axis=0)]

    def function(*values):
        for _ in range(25):
            values += (rng.choice(steps)(*rng.choices(values[-5:], k=2)),)
        return [values[0] * 2, *values[-3:]]

    compilation = plan(function, SQUARE, SQUARE, donate={0: 0})
    slots, read, written = compilation.memory.slots, set(), set()
    contents = {slots[x.id]: x.id for x in compilation.graph.inputs[:2]}
    for group, waits in zip(compilation.groups, compilation.memory.waits, strict=True):
        sources = {slots[x.id]: x.id for x in group.inputs if x.id in slots}
        target = slots[group.result.id]
        assert sources.items() <= contents.items()
        assert target not in sources or sources[target] in group.aligned
        assert waits == bool(sources.keys() & written or target in read | written)
        read, written = (set(), set()) if waits else (read, written)
        read, written = read | sources.keys(), written | {target}
        contents[target] = group.result.id
    assert all(contents[slots[x.id]] == x.id for x in compilation.graph.outputs)


@pytest.mark.parametrize(
    "step",
    [
        lambda s: (s + 1, s * 2),
        lambda s: (s + 1, s),
        lambda s: [(old := s * 2, new := s + 1), (new, old - new)][1],
        lambda s: [(product := s @ s, new := s + 1), (new, product - new)][1],
        lambda s: (s - s @ s, s.T),
    ],
    ids=["read later", "returned", "fused past the write", "epilogue past the write", "own input"],
)
def test_state_is_overwritten_only_after_its_readers(step):
    state = tw.asarray(X)
    address = state.value.buffer.address
    results = tw.jit(step, donate={0: 0})(state)
    assert results[0].buffer.address == address
    assert_array_equal([x.numpy() for x in results], step(X))


def test_a_product_with_a_donated_weight_keeps_its_epilogue(plan):
    compilation = plan(lambda w, x: [(y := -(x @ w)), w - y], SQUARE, SQUARE, donate={0: 1})
    assert len(compilation.groups) == 2


def write(pages):
    return nn.write_pages(pages, tw.ones((1, 1, 8)), tw.zeros(1, dtype=tw.int32))


@pytest.mark.parametrize(
    ("step", "donate"),
    [
        (lambda s: s.mT, {0: 0}),
        (lambda s: s @ s, {0: 0}),
        (lambda s: [(new := s + 1), new @ s], {0: 0}),
        (write, {}),
        (lambda s: [(new := write(s)), new + s], {0: 0}),
    ],
    ids=["transposed", "a factor", "old meets new", "not donated", "old pages meet new"],
)
def test_having_to_copy_state_is_a_compile_error(plan, step, donate):
    with pytest.raises(tw.CompileError, match="cannot update state in place"):
        plan(step, (2, 1, 8, 8), donate=donate)


def test_a_steady_state_run_allocates_nothing(monkeypatch):
    step = tw.jit(lambda s: s + nn.softmax(s) @ (s.T @ s), donate={0: 0}, symbolic={0: {0: "n"}})
    long, short = step(tw.asarray(X)), tw.asarray(X[:3])
    monkeypatch.setattr(long.device.device_memory, "allocate", None)
    step(step(long))
    step(short)


def peak_bytes(compilation):
    return sum(max(sizes) for sizes in compilation.memory.temporaries)


def test_state_takes_each_large_update_before_the_next_is_made(plan):
    def step(x, *states):
        updates = [(x * (i + 2)) @ x for i in range(len(states) // 2)]
        pairs = zip(updates, states[::2], states[1::2], strict=True)
        return [y for update, a, b in pairs for y in (a + update, b + update * update)]

    square = (256, 256)
    compilation = plan(step, *[square] * 17, donate={i + 1: i for i in range(16)})
    assert peak_bytes(compilation) <= 3 * 4 * 256 * 256


def test_a_sum_of_many_products_stores_none_of_them(plan):
    compilation = plan(lambda x, *weights: sum((x @ w for w in weights), x), *[SQUARE] * 9)
    assert [group.anchor is not None for group in compilation.groups] == [True] * 8
    assert peak_bytes(compilation) <= 2 * 256


def test_an_activation_is_computed_again_rather_than_kept(plan):
    def loss(weights, x):
        for weight in weights:
            x = nn.gelu(nn.linear(x, weight))
        return tw.sum(x)

    def gradients(x, *weights):
        return tw.grad(loss)(weights, x)

    compilation = plan(gradients, (8192, 64), *[(64, 64)] * 24)
    assert peak_bytes(compilation) <= (24 + 10) * 4 * 8192 * 64

    x, *weights = (np.float32(np.random.default_rng(n).normal(size=(n, 64))) for n in (8192, 64))
    weights = [np.roll(weights[0], i, 0) / 6 for i in range(24)]
    actual = tw.jit(gradients)(*map(tw.asarray, (x, *weights)))
    y, *leaves = (torch.tensor(each).double().requires_grad_() for each in (x, *weights))
    for weight in leaves:
        y = torch.nn.functional.gelu(y @ weight.T)
    for found, expected in zip(actual, torch.autograd.grad(y.sum(), leaves), strict=True):
        assert_close(found.numpy(), expected.numpy(), 64 * float(expected.abs().max()))


def test_the_work_of_planning_grows_no_faster_than_the_graph(plan, monkeypatch):
    def work(count):
        def keep_all(x):
            parts = [x]
            for _ in range(count):
                parts.append(parts[-1] @ x)
            return functools.reduce(tw.matmul, parts[::-1])

        calls = []
        monkeypatch.setattr(vacancies, "_misfit", lambda *given: calls.append(0) or misfit(*given))
        plan(keep_all, SQUARE)
        return len(calls)

    misfit = vacancies._misfit
    assert 0 < work(200) < 12 * work(20)

import copy
import itertools
import math
import pickle

import numpy as np
import pytest
import torch
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework import nn, optim
from tilework.compiler import compilation_count

SHAPES = {"weight": (3, 5), "bias": (3,)}


def arrays(seed):
    rng = np.random.default_rng(seed)
    return {name: rng.standard_normal(shape, np.float32) for name, shape in SHAPES.items()}


def tensors(seed, **options):
    return {name: tw.asarray(x, **options) for name, x in arrays(seed).items()}


def torch_parameters(seed):
    """With the next seed's numbers as their gradients."""
    parameters = {name: torch.tensor(x, requires_grad=True) for name, x in arrays(seed).items()}
    give_gradients(parameters, seed + 1)
    return parameters


def give_gradients(parameters, seed):
    for name, x in arrays(seed).items():
        parameters[name].grad = torch.tensor(x)


def assert_follows(ours, theirs, tolerance=2e-6):
    for name, x in theirs.items():
        assert_allclose(ours[name], x.detach(), rtol=tolerance, atol=tolerance, err_msg=name)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("SGD", {}),
        ("SGD", {"momentum": 0.9, "dampening": 0.3}),
        ("SGD", {"momentum": 0.8, "nesterov": True, "weight_decay": 0.1}),
        ("Adam", {"weight_decay": 0.1, "betas": (0.0, 0.5), "amsgrad": True}),
        ("AdamW", {"eps": 0.01}),
        ("RMSprop", {"alpha": 0.5, "momentum": 0.5, "centered": True, "weight_decay": 0.1}),
    ],
)
def test_an_optimizer_follows_pytorch_through_groups_and_new_rates(name, options):
    ours, theirs, plain = tensors(0), torch_parameters(0), {"lr": 0.02, "weight_decay": 0}
    own = getattr(optim, name)(ours, 0.1, groups=[{"params": [ours["bias"]], **plain}], **options)
    groups = [{"params": [theirs["bias"]], **plain}, {"params": [theirs["weight"]]}]
    other = getattr(torch.optim, name)(groups, 0.1, **options)
    counts = set()
    for seed in range(1, 13):
        give_gradients(theirs, seed)
        own.step(tensors(seed)), other.step()
        assert_follows(ours, theirs)
        own.lr = other.param_groups[1]["lr"] = 0.1 / seed
        own.groups[0].lr = other.param_groups[0]["lr"] = 0.01 * seed
        counts.add(compilation_count())
    assert len(counts) == 1 and own.steps == 12


def test_schedules_give_their_rates():
    schedules = [
        optim.linear(2.0, 4, 1.0),
        optim.cosine(2.0, 4, 1.0),
        optim.step_decay(8.0, 2, 0.5),
        optim.warmup(optim.linear(4.0, 2), 2),
        optim.warmup(3.0, 3),
        optim.warmup(3.0, 0),
    ]
    rates = tw.jit(lambda steps: [f(steps) for f in schedules])(tw.arange(6, dtype=tw.int32))
    expected = [
        [2, 1.75, 1.5, 1.25, 1, 1],
        [1.5 + math.cos(math.pi * min(step, 4) / 4) / 2 for step in range(6)],
        [8, 8, 4, 4, 2, 2],
        [2, 4, 4, 2, 0, 0],
        [1, 2, 3, 3, 3, 3],
        [3] * 6,
    ]
    assert_allclose([x.numpy() for x in rates], expected, atol=1e-6)


def test_clipping_matches_pytorch():
    gradients = tensors(1)
    cases = [
        ("norm", 0.5),
        ("norm", 50.0),
        ("norm", 0.5, 1),
        ("norm", 0.5, math.inf),
        ("value", 0.5),
    ]
    clip = tw.jit(lambda g: [getattr(optim, f"clip_grad_{kind}")(g, *x) for kind, *x in cases])
    for (kind, *limit), clipped in zip(cases, clip(gradients), strict=True):
        theirs = torch_parameters(0)
        getattr(torch.nn.utils, f"clip_grad_{kind}_")(theirs.values(), *limit)
        assert_follows(clipped, {name: x.grad for name, x in theirs.items()})


def test_an_accumulator_gives_the_weighted_mean_and_starts_again():
    accumulator = optim.Accumulator(tensors(0))
    for first in (1, 3):
        accumulator.add(tensors(first)), accumulator.add(tensors(first + 1), weight=3)
        for name, mean in accumulator.take().items():
            assert_allclose(
                mean, (arrays(first)[name] + 3 * arrays(first + 1)[name]) / 4, atol=1e-6
            )


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float16])
def test_steps_too_small_for_a_narrow_parameter_add_up_in_its_master(dtype):
    w, gradient = tw.asarray([1.0], dtype=dtype), tw.asarray([1.0], dtype=dtype)
    optimizer = optim.Adam(w, lr=2**-13, eps=0)
    for _ in range(64):
        optimizer.step(gradient)
    assert (w.dtype, w.item()) == (dtype, 1 - 2**-7)
    assert {x.dtype for x in optimizer.state[""].values()} == {tw.float32}
    w[0] = 4
    optimizer.step(gradient)
    assert w.item() == 4


def test_parameters_may_be_captured_by_the_optimizer_and_passed_too():
    parameters = {"layers": [tw.asarray([4.0])]}
    optimizer = optim.SGD(parameters, lr=0.25)

    @tw.jit
    def step(p):
        optimizer.step(tw.grad(lambda p: (p["layers"][0] ** 2).sum())(p))
        return p["layers"][0]

    assert [step(parameters).item() for _ in range(2)] == [2, 1]


def network(library):
    return library.Sequential(
        library.Linear(5, 8, bias=False),
        library.BatchNorm1d(8),
        library.Tanh(),
        library.Linear(8, 3),
    )


def batch(seed):
    rng = np.random.default_rng(seed)
    return rng.standard_normal((16, 5), np.float32), rng.integers(0, 3, 16)


def training_step(model, optimizer, traces):
    @tw.jit
    def step(x, y):
        traces.append(1)
        loss, gradients = tw.value_and_grad(lambda model: nn.cross_entropy(model(x), y))(model)
        optimizer.step(optim.clip_grad_norm(gradients, 0.5))
        return loss

    return step


def test_a_whole_step_is_one_program_that_updates_in_place_and_follows_pytorch(device):
    torch.manual_seed(0)
    ours, theirs, traces = network(nn).to(device), network(torch.nn), []
    ours.load_state_dict(theirs.state_dict())
    own, other = (
        optim.AdamW(ours, optim.cosine(0.05, 10)),
        torch.optim.AdamW(theirs.parameters(), 0.05),
    )
    schedule = torch.optim.lr_scheduler.CosineAnnealingLR(other, 10)
    step = training_step(ours, own, traces)
    state = [
        *ours.parameters(),
        *ours.buffers(),
        *(x for s in own.state.values() for x in s.values()),
    ]
    tw.evaluate(state)
    buffers, before = [x.value.buffer for x in state], compilation_count()
    for seed in range(8):
        x, y = batch(seed)
        loss = step(tw.asarray(x, device=device), tw.asarray(y, device=device))
        expected = torch.nn.functional.cross_entropy(theirs(torch.tensor(x)), torch.tensor(y))
        other.zero_grad(), expected.backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), 0.5)
        other.step(), schedule.step()
        assert loss.item() == pytest.approx(expected.item(), abs=1e-4)
    # The other Program checks the labels.
    assert compilation_count() <= before + 2 and len(traces) == 1
    assert all(x.value.buffer is buffer for x, buffer in zip(state, buffers, strict=True))
    assert_follows(ours.state_dict(), theirs.state_dict(), 1e-4)
    assert own.lr == pytest.approx(schedule.get_last_lr()[0], rel=1e-4)


def test_training_without_jit_and_by_accumulation_takes_the_same_steps():
    def gradients(model, x, y):
        return tw.grad(lambda model: nn.cross_entropy(model(x), y))(model)

    plain, traces = nn.Linear(5, 3), []
    halved = copy.deepcopy(plain)
    first, second, total = (
        optim.Adam(plain, 0.1),
        optim.Adam(halved, 0.1),
        optim.Accumulator(halved),
    )

    @tw.jit
    def step(x, y, updates):
        traces.append(1)
        total.add(gradients(halved, x, y))
        if updates:
            second.step(total.take())

    for seed in range(3):
        x, y = batch(seed)
        first.step(gradients(plain, tw.asarray(x), tw.asarray(y)))
        for half in (0, 1):
            step(tw.asarray(x[half::2]), tw.asarray(y[half::2]), updates=half == 1)
    assert_allclose(halved.weight, plain.weight, atol=1e-5)
    assert len(traces) == 2


def test_a_run_resumes_from_files_to_the_same_bits(tmp_path):
    def start():
        model = network(nn)
        optimizer = optim.AdamW(model.parameters(), optim.cosine(0.05, 10))
        step = training_step(model, optimizer, [])
        return model, optimizer, lambda seed: step(*map(tw.asarray, batch(seed)))

    (model, optimizer, step), (resumed, resumed_optimizer, resumed_step) = start(), start()
    step(0), step(1), resumed_step(5)
    for source, target in (model, resumed), (optimizer, resumed_optimizer):
        tw.save(tmp_path / "state", source.state_dict())
        target.load_state_dict(tw.load(tmp_path / "state"))
    step(2), resumed_step(2)
    for name, x in model.state_dict().items():
        assert_array_equal(resumed.state_dict()[name], x)


def test_a_list_of_parameters_gets_a_modules_gradients_whatever_its_order():
    model = nn.Sequential(*(nn.Linear(2, 2, bias=False) for _ in range(3))).freeze("1.*")
    optimizer = optim.SGD(itertools.chain(*(x.parameters() for x in model[::-1])), lr=1.0)
    before, gradients = model.state_dict(), tw.grad(lambda model: model(tw.ones(2)).sum())(model)
    optimizer.step(gradients)
    for name, x in model.state_dict().items():
        assert_array_equal(x, before[name] - gradients.get(name, 0))


def test_an_optimizer_pickles_with_its_model_and_its_schedule():
    model = nn.Linear(5, 3)
    optimizer = optim.Adam(model, optim.warmup(optim.cosine(0.1, 4), 2))
    optimizer.step(tensors(0))
    twin, other = pickle.loads(pickle.dumps((model, optimizer)))
    optimizer.step(tensors(1)), other.step(tensors(1))
    assert_array_equal(twin.weight, model.weight)


def test_a_parameter_of_a_new_shape_needs_a_new_optimizer():
    model = nn.Linear(5, 4)
    optimizer = optim.Adam(model)
    model.weight, model.bias = tensors(0).values()
    with pytest.raises(tw.ShapeError, match="after replacing"):
        optimizer.step(tensors(1))


def test_frozen_and_replaced_parameters_are_respected():
    model = nn.Linear(5, 3)
    optimizer = optim.SGD(model, lr=1.0)
    model.load_parameters(tensors(0))
    model.freeze("bias")
    optimizer.step(tw.grad(lambda model: model(tw.ones(5)).sum())(model))
    assert_allclose(model.weight, arrays(0)["weight"] - 1)
    assert_array_equal(model.bias, arrays(0)["bias"])


@pytest.mark.parametrize(
    ("mistake", "error", "message"),
    [
        (lambda p: optim.SGD(nn.ReLU()), tw.ArgumentError, "nothing to train"),
        (lambda p: optim.SGD([p, p]), tw.ArgumentError, "twice"),
        (lambda p: optim.SGD(p, lr=-1), tw.ArgumentError, "lr"),
        (lambda p: optim.Adam(p, betas=(0.9, 1)), tw.ArgumentError, "betas"),
        (lambda p: optim.Adam(p, groups=[{"params": p, "decay": 0}]), tw.ArgumentError, "decay"),
        (lambda p: optim.Adam([{"params": [p["bias"]], "lr": 1}]), tw.ArgumentError, "groups="),
        (lambda p: optim.SGD(p).step({"other": p["bias"]}), tw.ArgumentError, "'other'"),
        (lambda p: optim.SGD(p).step({"weight": p["bias"]}), tw.ShapeError, "'weight'"),
        (lambda p: optim.SGD(p).load_state_dict({}), tw.ArgumentError, "lacks 'step'"),
        (lambda p: optim.cosine(1.0, 0), tw.ArgumentError, "0 steps"),
    ],
)
def test_a_mistake_is_explained(mistake, error, message):
    with pytest.raises(error, match=message):
        mistake(tensors(0))

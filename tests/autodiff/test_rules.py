"""Each rule, against PyTorch in FP64."""

import gradient_cases as cases
import numpy as np
import pytest
import torch
from gradient_cases import normal

import tilework as tw
from tilework import nn
from tilework.autodiff.table import ENTRIES
from tilework.ir import OPERATIONS
from tilework.ops import Decomposition, OperationRegistry
from tilework.runtime import get_device

GROUPS = [
    "ELEMENTWISE",
    "VIEWS",
    "WRITES",
    "REDUCTIONS",
    "PRODUCTS",
    "LAYERS",
    "LONG_ROWS",
    "SPELLED",
]


def places_of_floats(case):
    return tuple(i for i, x in enumerate(case.inputs) if x.dtype == np.float32)


def waves(shape, like):
    """Weights for a result's elements, from which a misplaced gradient would show."""
    values = np.cos(np.arange(np.prod(shape)) * 1.7).reshape(shape).astype(np.float32)
    return (
        tw.asarray(values, device=like.device)
        if isinstance(like, tw.Tensor)
        else torch.tensor(values)
    )


def weighed(y):
    """The square makes each second order depend on the rule's result."""
    return (y * waves(y.shape, y) + y * y / 8).sum()


def our_gradients(case, order, device):
    places = places_of_floats(case)
    gradients = tw.grad(lambda *x: weighed(case.ours(*x)), places)
    if order == 2:
        first = gradients
        gradients = tw.grad(
            lambda *x: sum((g * waves(g.shape, g)).sum() for g in first(*x)), places
        )
    return gradients(*(tw.asarray(x, device=device) for x in case.inputs))


def their_gradients(case, order):
    inputs = [torch.tensor(x) for x in case.inputs]
    inputs = [x.double().requires_grad_() if x.is_floating_point() else x for x in inputs]
    subjects = [x for x in inputs if x.requires_grad]
    total = weighed(case.theirs(*inputs))
    for _ in range(order):
        gradients = torch.autograd.grad(total, subjects, create_graph=True, materialize_grads=True)
        total = sum((g * waves(g.shape, g)).sum() for g in gradients)
    return [g.detach().numpy() for g in gradients]


def faults(group, order, device=None):
    chosen = {name: x for name, x in group.items() if order == 1 or x.has_second_order}
    found = []
    for name, case in chosen.items():
        pairs = zip(our_gradients(case, order, device), their_gradients(case, order), strict=True)
        for ours, theirs in pairs:
            assert ours.type == (theirs.shape, tw.float32)
            scale = 1e-5 * max(1, np.median(abs(theirs)))
            if not np.allclose(ours.numpy(), theirs, rtol=2e-4, atol=scale, equal_nan=True):
                found.append(f"{name}: {ours.numpy()} is not {theirs}")
    return found


@pytest.mark.slow
@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("group", GROUPS)
def test_gradients_are_pytorchs(group, order):
    assert not (found := faults(getattr(cases, group), order)), "\n".join(found)


def test_backward_kernels_and_scatters_give_the_same_on_every_device(device):
    chosen = {name: cases.LAYERS[name] for name in ("layer_norm", "softmax", "cross_entropy")}
    chosen |= {"take": cases.VIEWS["take"], "products": cases.REDUCTIONS["cumulative_prod"]}
    chosen["wide rows"] = cases.WIDE_NORM
    chosen["recomputed"] = cases.LAYERS["rms_norm"]._replace(ours=tw.recompute(nn.rms_norm))
    assert not (found := faults(chosen, 1, device)), "\n".join(found)


def test_every_operation_has_a_gradient_or_says_that_it_has_none():
    registry, context = OperationRegistry.instance(), get_device("cpu").context

    def decomposes(name):
        exists = registry.has(name, [], context.device_type)
        return exists and isinstance(registry.create(name, [], context), Decomposition)

    covered = {x for x in OPERATIONS if x in ENTRIES or f"{x}_backward" in OPERATIONS}
    assert [name for name in OPERATIONS if name not in covered and not decomposes(name)] == []


def count_of(name, function, *arrays):
    graph = tw.trace(tw.grad(lambda *x: function(*x).sum()), *map(tw.asarray, arrays))
    return sum(op.name == name for op in graph.operations)


@pytest.mark.parametrize(
    ("spelling", "form"),
    [
        ("attention", "attention_backward"),
        ("attention with a row hidden", "attention_backward"),
        ("gelu", "sigmoid"),
        ("layer_norm", "layer_norm_backward"),
        ("rms_norm", "rms_norm_backward"),
    ],
)
def test_a_layer_that_is_spelled_out_gets_its_own_backward_form(spelling, form):
    case = cases.SPELLED[spelling]
    assert count_of(form, case.ours, *case.inputs) == 1


def test_a_mask_that_gives_scores_is_not_taken_for_one_that_hides():
    case = cases.both(lambda *x: cases.attended(*x, None, -1.0), *cases.HEADS, cases.CAUSAL)
    assert not faults({"mild mask": case}, 1)


def test_the_gradients_of_neighbouring_slices_are_joined_in_one_pass():
    def projected(x):
        return x[:, 8:] * x[:, :4] * x[:, 4:8]

    counts = [count_of(name, projected, normal(3, 12)) for name in ("concat", "add", "zeros")]
    assert counts == [1, 0, 0]


@pytest.mark.parametrize("dtype", [tw.bfloat16, tw.float16, tw.float64])
def test_a_gradient_has_its_tensors_type(dtype):
    def loss(x, w, library, norm):
        return library.tanh(norm(x) @ w).sum()

    ours = [tw.asarray(normal(*shape), dtype=dtype) for shape in ((6, 8), (8, 3))]
    theirs = [torch.tensor(x.numpy().astype(float), requires_grad=True) for x in ours]
    loss(*theirs, torch, lambda x: torch.nn.functional.layer_norm(x, (8,))).backward()
    for gradient, x in zip(tw.grad(loss, (0, 1))(*ours, tw, nn.layer_norm), theirs, strict=True):
        assert gradient.dtype is dtype
        error = abs(gradient.numpy().astype(float) - x.grad.numpy()).max()
        assert error < 8 * tw.finfo(dtype).eps * x.grad.abs().max()


@pytest.mark.parametrize(
    "rounded",
    [
        lambda x: x.astype(tw.float8_e4m3).astype(tw.float32),
        lambda x: tw.dequantize(tw.quantize(x, "int4")),
    ],
)
def test_a_small_gradient_passes_straight_through_a_narrow_type(rounded):
    gradient = tw.grad(lambda x: rounded(x).sum() * 2**-20)(tw.asarray(normal(2, 32)))
    np.testing.assert_array_equal(gradient.numpy(), np.full((2, 32), 2**-20))


def test_a_product_with_quantized_weights_has_a_gradient_for_its_input():
    weight = tw.quantize(tw.asarray(normal(32, 32)), "int8")
    gradient = tw.grad(lambda x: (x @ weight).sum())(tw.ones((2, 32)))
    np.testing.assert_allclose(gradient.numpy()[0], weight.numpy().sum(1), atol=1e-5)


def test_symbolic_sizes_are_differentiated_once():
    def loss(x, w, norm, concat):
        y = concat([norm(x, w)[1:] * x[:-1], x[-1:]]).cumsum(0)
        return (y[:, :2] * y[:, 2:]).mean() + x.cumprod(0).mean() + x[::2].max() + x[:, 0].prod()

    ours = tw.grad(lambda x, w: loss(x, w, nn.layer_norm, tw.concat), (0, 1))
    compiled = tw.jit(ours, symbolic={0: {0: "n"}})
    for length in (1, 5, 37):
        arrays = np.tanh(normal(length, 4)), normal(4)
        theirs = [torch.tensor(x, requires_grad=True) for x in arrays]
        loss(*theirs, lambda x, w: torch.nn.functional.layer_norm(x, (4,), w), torch.cat).backward()
        for gradient, x in zip(compiled(*map(tw.asarray, arrays)), theirs, strict=True):
            np.testing.assert_allclose(gradient.numpy(), x.grad, rtol=1e-4, atol=1e-5)
    assert len(compiled.compiled) == 1


def test_empty_tensors_have_empty_or_zero_gradients():
    def loss(x, w):
        return (nn.softmax(nn.layer_norm(x, w)) @ w).sum() + tw.prod(x) + x[:, :1].sum()

    of_x, of_w = tw.grad(loss, (0, 1))(tw.ones((0, 3)), tw.ones(3))
    assert (of_x.numpy().shape, of_w.tolist()) == ((0, 3), [0, 0, 0])

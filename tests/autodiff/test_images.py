"""Each test puts the gradients of many layers into one Program, against PyTorch's in FP64."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, normal, run
from conformance.devices import DEVICES
from image_layers import TORCH

import tilework as tw
from tilework import nn
from tilework.compiler.context import Context
from tilework.compiler.pipeline import Compilation
from tilework.runtime import get_device


@pytest.fixture
def one_of_a_kind(request):
    if request.node.callspec.params["device"] in DEVICES.keys() - {"host", "webgpu"}:
        pytest.skip("It lowers layers as the host or WebGPU does.")


sweep = pytest.mark.usefixtures("one_of_a_kind")


def case(layer, *arrays):
    """`layer(library, *tensors)` and its operands, of which tuples are shapes."""
    return layer, [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(arrays)]


def torch_gradients(function):
    def gradients(*xs):
        found = torch.autograd.grad(function(*xs), xs, create_graph=True, materialize_grads=True)
        return [x + 0 * xs[0].sum() for x in found]

    return gradients


def loss_of(library, layer, order):
    """Each element of the result has a pull of its own, which depends on its value."""

    def first(*xs):
        y = layer(library, *xs)
        return ((torch if library is TORCH else tw).sin(y + 1)).sum()

    def second(*xs):
        return sum((x * x).sum() for x in gradients_of(library, first, len(xs))(*xs))

    return first if order == 1 else second


def gradients_of(library, loss, count):
    return torch_gradients(loss) if library is TORCH else tw.grad(loss, tuple(range(count)))


def compute(library, cases, order, *tensors):
    remaining, results = iter(tensors), []
    for layer, arrays in cases:
        gradients = gradients_of(library, loss_of(library, layer, order), len(arrays))
        results += gradients(*(next(remaining) for _ in arrays))
    return results


def check(device, cases, order=1, roundings=16, **options):
    arrays = [x for _, each in cases for x in each]
    actual = run(device, partial(compute, nn, cases, order), *arrays, **options)
    tensors = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in arrays]
    for ours, theirs in zip(actual, compute(TORCH, cases, order, *tensors), strict=True):
        expected = theirs.detach().numpy()
        assert_close(ours, expected, roundings * np.abs(expected).max(initial=0))


def conv(name, x, weight, *arguments, **options):
    filter = normal(*weight, seed=1) / np.float32(np.prod(weight[1:]) ** 0.5)
    return case(lambda F, x, w: getattr(F, name)(x, w, None, *arguments, **options), x, filter)


def of_one(name, x, *arguments, **options):
    return case(lambda F, x: getattr(F, name)(x, *arguments, **options), x)


def uneven(F, x, w):
    if F is nn:
        return nn.conv2d(x, w, stride=2, padding=[(0, 1), (4, 1)])
    return F.conv2d(F.pad(x, (4, 1, 0, 1)), w, None, 2)


def normed(F, x):
    return F.batch_norm(x, None, None, training=True)


def network(F, x, first, scale, second, depthwise, last):
    x = F.conv2d(x, first * 0.2, None, 1, 1)
    x = F.max_pool2d(F.relu(F.batch_norm(x, None, None, scale, scale, training=True)), 2)
    y = F.relu(normed(F, F.conv2d(x, second, None, 2, 1)))
    y = F.conv2d(F.interpolate(y, scale_factor=2), depthwise, None, 1, 1, 1, 16)
    x = F.adaptive_avg_pool2d(F.relu(x + y), 2)
    return F.linear(x.reshape(x.shape[0], 64), last * 0.1)


def small_network(batch, side=8):
    return case(
        network,
        (batch, 3, side, side),
        (16, 3, 3, 3),
        (16,),
        (16, 16, 3, 3),
        (16, 1, 3, 3),
        (5, 64),
    )


@pytest.mark.slow
def test_a_network_has_the_gradients_that_torch_gives(device):
    check(device, [small_network(6)])


@pytest.mark.slow
@sweep
def test_convolutions_have_the_gradients_that_torch_gives(device):
    cases = [
        conv("conv2d", (2, 6, 9, 11), (7, 6, 3, 2), (2, 3), (2, 1), (1, 2)),
        conv("conv2d", (2, 6, 7, 8), (6, 1, 3, 3), 2, 1, groups=6),
        conv("conv2d", (2, 4, 5, 6), (6, 2, 2, 3), 1, 1, groups=2),
        conv("conv1d", (3, 32, 14), (32, 16, 3), 2, 3, 2, 2),
        conv("conv3d", (1, 5, 3, 4, 5), (2, 5, 2, 1, 3), (1, 2, 1), (1, 0, 1)),
        conv("conv2d", (2, 1, 6, 9), (18, 1, 3, 3), (1, 2), 1),
        case(uneven, (1, 5, 6, 5), normal(6, 5, 3, 3) / 6),
    ]
    check(device, cases)


def test_transposed_convolutions_have_the_gradients_that_torch_gives():
    cases = [
        conv("conv_transpose2d", (2, 5, 4, 3), (5, 6, 4, 3), 2, (1, 0), (1, 0)),
        conv("conv_transpose2d", (1, 2, 8, 9), (2, 5, 2, 3), 1, 3),
        conv("conv_transpose1d", (2, 4, 5), (4, 3, 3), 4, 3, 5, 2, dilation=6),
        conv("conv_transpose3d", (1, 2, 2, 3, 2), (2, 5, 2, 1, 2), (2, 1, 2)),
    ]
    check("cpu", cases)


def test_an_images_gradient_takes_any_stride_padding_and_dilation():
    settings = [(5, 3, 0, 2), (1, 2, 0, 1), (2, 2, 3, 4), (4, 4, 1, 1), (8, 3, 7, 1), (2, 5, 2, 1)]
    check("cpu", [conv("conv1d", (1, 5, 13), (5, 5, taps), *rest) for taps, *rest in settings])


def test_wide_convolutions_have_the_gradients_that_torch_gives():
    # The first two take Winograd's squares of 4 and of 2.
    cases = [conv("conv2d", (20, 64, 15, 12), (128, 64, 3, 3), 1, (1, 0))]
    cases += [conv("conv2d", (300, 64, 2, 2), (128, 64, 3, 3), 1, 1)]
    check("cpu", cases, roundings=64)
    check("cpu", [conv("conv2d", (3, 16, 5, 6), (52, 16, 2, 3), 2, 1, (1, 2))])


# Rounding makes ties.
TIED = normal(2, 3, 7, 10).round()


@sweep
def test_pools_have_the_gradients_that_torch_gives(device):
    cases = [
        of_one("max_pool2d", TIED, 2),
        of_one("max_pool2d", TIED, (3, 2), 2, 1, (2, 3), ceil_mode=True),
        case(lambda F, x: F.max_pool1d(x, 2, 3, 1, return_indices=True)[0], TIED[0]),
        of_one("max_pool3d", TIED, 2, 1),
        of_one("avg_pool2d", TIED, 3, 2, 1, ceil_mode=True),
        of_one("avg_pool2d", TIED, 9, 1, 4, count_include_pad=False),
        of_one("avg_pool2d", TIED, (2, 5), divisor_override=3),
        of_one("adaptive_avg_pool2d", TIED, (3, 13)),
        of_one("adaptive_avg_pool1d", TIED[0], 1),
    ]
    check(device, cases)


def test_a_windows_last_nan_gets_its_gradient_and_padding_never_does():
    x = np.array([[[-np.inf, -np.inf, 1, np.nan, np.nan, 2, np.inf, np.inf]]], np.float32)
    ours, theirs = tw.asarray(x), torch.tensor(x, requires_grad=True)
    TORCH.max_pool1d(theirs, 3, 2, 1).sum().backward()
    gradient = tw.grad(lambda x: nn.max_pool1d(x, 3, 2, 1).sum())(ours)
    assert_same(gradient.numpy(), theirs.grad.numpy())


@sweep
def test_interpolation_has_the_gradients_that_torch_gives(device):
    x = normal(1, 2, 5, 9)
    cases = [
        of_one("interpolate", x, scale_factor=(2, 3)),
        of_one("interpolate", x, (3, 20), mode="nearest-exact"),
        of_one("interpolate", x, scale_factor=1.7, mode="bilinear"),
        of_one("interpolate", x, (1, 4), mode="bilinear", align_corners=True),
        of_one("interpolate", x, (2, 23), mode="bicubic"),
        of_one("interpolate", x[0], scale_factor=0.3, mode="linear"),
        of_one("interpolate", x[None], (3, 5, 4), mode="trilinear"),
        of_one("interpolate", x, 3, mode="area"),
    ]
    check(device, cases)


def sampling(mode, padding, align_corners):
    grid = normal(2, 2, 5, 2)
    if align_corners and mode != "nearest":
        # On the border, and on an element.
        grid[0, 0, :3] = [[-1, 1], [1, 0], [0.5, -1]]
    return case(
        lambda F, x, g: F.grid_sample(x, g, mode, padding, align_corners), (2, 2, 3, 5), grid
    )


DEFORMED = case(
    lambda F, x, offset, w, b, mask: F.deform_conv2d(x, offset * 2, w * 0.2, b, 2, 1, 2, mask),
    *[(2, 6, 7, 6), (2, 36, 3, 3), (4, 3, 3, 2), (4,), (2, 18, 3, 3)],
)


@sweep
def test_warping_has_the_gradients_that_torch_gives(device):
    check(device, [sampling("bilinear", "zeros", False), DEFORMED])


def test_each_way_of_sampling_has_the_gradients_that_torch_gives():
    ways = [
        ("nearest", "reflection", False),
        ("bilinear", "border", True),
        ("bilinear", "reflection", True),
        ("bicubic", "zeros", True),
        ("bicubic", "reflection", False),
    ]
    check("cpu", [sampling(*way) for way in ways])


def test_batch_norm_has_the_gradients_that_torch_gives():
    def running(F, x, weight, bias):
        mean, variance = (
            (tw.asarray if F is nn else partial(torch.tensor, dtype=torch.float64))(each)
            for each in (normal(3), abs(normal(3, seed=5)))
        )
        return F.batch_norm(x, mean, variance, weight, bias)

    check("cpu", [case(running, (4, 3, 5), (3,), (3,)), case(normed, (7, 4))])


def test_second_orders_match_torch():
    cases = [
        conv("conv2d", (2, 5, 5, 4), (6, 5, 3, 2), (2, 1), 1),
        conv("conv_transpose1d", (2, 2, 4), (2, 3, 3), 2, 1, 1),
        of_one("max_pool2d", TIED, 3, 2),
        of_one("avg_pool2d", TIED, 2, 2, 1),
        of_one("interpolate", TIED[0], 13, mode="linear"),
        case(normed, (4, 3, 5)),
    ]
    check("cpu", cases, order=2)


def test_the_second_order_of_sampling_is_the_slope_of_the_first():
    layer, (x, grid) = sampling("bicubic", "zeros", False)
    x, grid, step = (
        tw.asarray(y, dtype=tw.float64) for y in (x, grid, normal(*grid.shape, seed=3))
    )
    loss = tw.jit(loss_of(nn, layer, order=2))
    slope = (loss(x, grid + 1e-6 * step) - loss(x, grid - 1e-6 * step)) / 2e-6
    assert float((tw.jit(tw.grad(loss, 1))(x, grid) * step).sum()) == pytest.approx(float(slope))


@pytest.mark.slow
def test_one_program_trains_on_any_batch_and_image_size():
    def layers(F, x, first, second):
        x = F.max_pool2d(F.relu(F.conv2d(x, first * 0.2, None, 1, 1)), 3, 2, 1)
        x = F.conv2d(F.interpolate(x, scale_factor=2, mode="bilinear"), second * 0.1, None, 2, 1)
        return F.adaptive_avg_pool2d(x, 1)

    for shape in [(3, 2, 9, 12), (1, 2, 2, 1), (0, 2, 4, 4)]:
        cases = [case(layers, shape, (8, 2, 3, 3), (8, 8, 3, 3))]
        check("cpu", cases, symbolic={0: {0: "batch", 2: "height", 3: "width"}})


def test_rounded_factors_stay_close():
    cases = [conv("conv2d", (5, 16, 9, 7), (24, 16, 3, 3), stride, 1) for stride in (1, 2)]
    cases += [conv("conv2d", (3, 3, 8, 8), (9, 3, 3, 3)), conv("conv1d", (3, 9, 7), (9, 9, 1))]
    # BF16 has 16 bits fewer, and `check` counts in sixteens.
    check("cpu", cases, roundings=1 << 14, precision="bf16")


def test_gradients_have_the_same_bits_on_any_number_of_threads(monkeypatch):
    cases, results = [small_network(40)], []
    for threads in ("1", "5"):
        monkeypatch.setenv("TILEWORK_THREADS", threads)
        results.append(run("cpu", partial(compute, nn, cases, 1), *cases[0][1]))
    for one, several in zip(*results, strict=True):
        assert_same(one, several)


def test_a_block_stores_its_image_once_and_transposes_none():
    def loss(x, weight):
        return (nn.max_pool2d(nn.relu(normed(nn, nn.conv2d(x, weight, padding=1))), 2) ** 2).sum()

    graph = tw.trace(tw.grad(loss, 1), tw.ones((32, 1, 16, 16)), tw.ones((32, 1, 3, 3)))
    groups = Compilation(graph, frozenset(), Context(get_device("cpu"))).groups
    large = [x.result.shape for x in groups if math.prod(x.result.shape) >= 32 * 32 * 16 * 16]
    assert large == [(32, 16, 16, 32)]


def test_the_variance_survives_a_large_mean_and_an_outlier():
    x = normal(9, 16, 4, 4) + np.float32(1000)
    x[0, 0, 0, 0] = 3000
    expected = normed(TORCH, torch.tensor(x).double()).numpy()
    assert_close(run("cpu", partial(normed, nn), x), expected, scale=100)

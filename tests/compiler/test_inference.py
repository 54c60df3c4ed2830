"""Networks with constant weights, against PyTorch in FP64."""

import operator
from collections import Counter

import numpy as np
import pytest
import torch
from conformance import assert_close, normal
from conformance.devices import DEVICES
from torch.nn import functional

import tilework as tw
from tilework import nn
from tilework.compiler import compilation_count, setup
from tilework.errors import ArgumentError, ShapeError
from tilework.tensor.compiling.frozen import Frozen


class Network:
    """`layers(library, x, weight)` for either library. `weight(*shape)` gives the next one."""

    def __init__(self, layers, *shape):
        self.layers, self.shape, self.arrays = layers, shape, []
        self.expected(normal(*shape))

    def expected(self, x):
        self.arrays.clear()

        def weight(*shape, positive=False):
            array = normal(*shape, seed=len(self.arrays) + 1) / np.float32(
                np.prod(shape[1:]) ** 0.5
            )
            self.arrays.append(abs(array) + 0.5 if positive else array)
            return torch.tensor(self.arrays[-1]).double()

        return [y.numpy() for y in self.layers(functional, torch.tensor(x).double(), weight)]

    def freeze(self, device="cpu", symbolic=(), weights=None, **options):
        def function(inputs, weights):
            remaining = iter(weights)
            return self.layers(nn, *inputs, lambda *shape, positive=False: next(remaining))

        shape = [tw.symbol(f"n{i}") if i in symbolic else n for i, n in enumerate(self.shape)]
        weights = weights or [tw.asarray(each) for each in self.arrays]
        spec = tw.TensorSpec(tuple(shape), tw.float32)
        return Frozen.compile(function, [spec], weights, device=device, **options)

    def check(self, frozen, *shape, least_cosine=None):
        x = normal(*shape or self.shape, seed=99)
        for actual, expected in zip(frozen(tw.asarray(x)), self.expected(x), strict=True):
            if least_cosine is None:
                # Winograd's larger squares multiply by up to 8 on each axis.
                assert_close(actual.numpy(), expected, 8 * abs(expected).max())
            else:
                assert actual.shape == expected.shape
                a, b = actual.numpy().ravel(), expected.ravel()
                assert a @ b / np.linalg.norm(a) / np.linalg.norm(b) > least_cosine


def kernels(frozen):
    return Counter(cost.name for cost in frozen.program.costs)


def normed(F, x, weight):
    mean, variance, scale, shift = (weight(x.shape[1], positive=i == 1) for i in range(4))
    return F.batch_norm(x, mean, variance, scale, shift)


def residual(F, x, weight):
    x = F.relu(normed(F, F.conv2d(x, weight(64, 3, 7, 7), None, 2, 3), weight))
    x = F.max_pool2d(x, 3, 2, 1)
    y = F.relu(normed(F, F.conv2d(x, weight(128, 64, 1, 1), weight(128)), weight))
    y = F.relu(normed(F, F.conv2d(y, weight(128, 128, 3, 3), None, 1, 1), weight))
    x = F.relu(x + normed(F, F.conv2d(y, weight(64, 128, 1, 1)), weight))
    x = F.adaptive_avg_pool2d(F.conv2d(x, weight(32, 64, 3, 3), weight(32), 2, 1), 1)
    return [F.linear(x.reshape(x.shape[0], 32), weight(10, 32), weight(10))]


def assorted(F, x, weight):
    cat = torch.cat if F is functional else tw.concat
    y = F.conv2d(x, weight(64, 5, 3, 2), weight(64), (2, 1), (1, 2), (1, 2))
    gate = F.sigmoid(F.conv2d(F.adaptive_avg_pool2d(y, 1), weight(64, 64, 1, 1)))
    return [
        F.conv2d(y * gate, weight(64, 1, 3, 3), weight(64), 2, 1, 1, 64),
        F.conv2d(y, weight(64, 1, 5, 5), None, 1, 2, 1, 64),
        F.conv2d(y, weight(64, 16, 3, 3), None, 1, 1, 1, 4),
        F.conv2d(y, weight(24, 8, 3, 3), None, 1, 0, 1, 8),
        F.conv2d(cat([y, -y], axis=1)[:, 3:40, 1:], weight(1, 37, 1, 1), None, 2),
        F.conv_transpose2d(y, weight(64, 6, 3, 2), weight(6), 2),
        F.conv1d(F.linear(y, weight(9, y.shape[-1])).reshape(2, 64, -1), weight(8, 64, 2)),
        F.softmax(F.interpolate(F.avg_pool2d(y, 2), scale_factor=2.0, mode="bilinear"), 1),
    ]


def along_a_line(F, x, weight):
    y = F.conv1d(x, weight(32, 7, 5), weight(32), 1, 4, 2)
    up = F.conv_transpose1d(y, weight(32, 16, 8), weight(16), 4, 2)
    return [up + F.conv1d(F.relu(up), weight(16, 16, 3), None, 1, 1), y.sum(axis=1)]


def in_a_volume(F, x, weight):
    y = F.conv3d(x, weight(8, 2, 2, 3, 3), weight(8), (1, 2, 1), 1)
    return [F.max_pool3d(y, 2), F.conv3d(y, weight(8, 1, 3, 3, 3), None, 1, 1, 1, 8)]


def test_a_residual_network_is_right_on_every_device(device):
    network = Network(residual, 1, 3, 24, 28)
    network.check(network.freeze(device))


@pytest.mark.parametrize("name", ["host", "avx2", "opencl"])
@pytest.mark.parametrize(
    ("layers", "shape"),
    [(assorted, (2, 5, 11, 12)), (along_a_line, (2, 7, 29)), (in_a_volume, (1, 2, 4, 7, 5))],
    ids=lambda x: getattr(x, "__name__", ""),
)
def test_each_kind_of_convolution_is_right(name, layers, shape):
    network = Network(layers, *shape)
    network.check(network.freeze(DEVICES[name]()))


@pytest.mark.parametrize("name", ["host", "avx2", "opencl"])
@pytest.mark.parametrize(("precision", "least_cosine"), [("bf16", 0.9999), ("int8", 0.999)])
def test_a_lower_precision_stays_close(name, precision, least_cosine):
    network = Network(residual, 2, 3, 40, 40)
    frozen = network.freeze(DEVICES[name](), precision=precision)
    network.check(frozen, least_cosine=least_cosine)
    assert frozen.program.buffers[1:] != network.freeze(DEVICES[name]()).program.buffers[1:]


@pytest.mark.parametrize(("precision", "least_cosine"), [("fp32", None), ("int8", 0.999)])
def test_one_program_takes_any_batch_and_image(precision, least_cosine):
    network = Network(residual, 1, 3, 32, 32)
    frozen = network.freeze(symbolic=(0, 2, 3), precision=precision)
    before = compilation_count()
    for shape in [(1, 3, 1, 1), (3, 3, 37, 19), (1, 3, 64, 90)]:
        network.check(frozen, *shape, least_cosine=least_cosine)
    assert compilation_count() == before
    assert frozen(tw.ones((0, 3, 8, 8)))[0].shape == (0, 10)


def test_batch_norm_folds_away_and_only_the_input_is_transposed():
    names = kernels(Network(residual, 1, 3, 64, 64).freeze())
    assert not [name for name in names if "multiply" in name or "sqrt" in name]
    assert names["winograd_results_add_relu"] == 1
    assert names["linear_add_relu"] == 2
    assert not {"permute_dims", "relu", "add_relu"} & names.keys()


@pytest.mark.parametrize(("side", "channels"), [(9, 256), (30, 64), (57, 64)])
def test_winograd_is_right_where_squares_overhang(side, channels):
    def layers(F, x, weight):
        return [F.conv2d(x, weight(channels, channels, 3, 3), weight(channels), 1, (1, 0))]

    network = Network(layers, 1, channels, side, side)
    frozen = network.freeze()
    assert kernels(frozen)["winograd_inputs"] == 1
    network.check(frozen)


def test_what_depends_on_weights_alone_is_computed_once():
    def layers(F, x, weight):
        table = F.softmax(weight(40, 24) @ weight(24, 48) * 3, -1)
        return [x @ table + 1, table.T[2]]

    network = Network(layers, 5, 40)
    frozen = network.freeze()
    assert kernels(frozen) == {"linear_add": 1, "copy": 1}
    network.check(frozen)
    # A result that is a constant is still the caller's own.
    frozen(tw.ones((5, 40)))[1].buffer.array[:] = 0
    network.check(frozen)


def test_constants_that_follow_from_one_another_share_a_program(monkeypatch):
    def series(F, x, weight):
        term = weight(8)
        for _ in range(30):
            term = term * 0.9
            x = x + term
        return [x]

    monkeypatch.setattr(setup, "_MOST_REPEATED", 2)
    network, before = Network(series, 8), compilation_count()
    network.check(network.freeze())
    assert compilation_count() - before <= 6


def test_numbers_are_part_of_the_program():
    spec = [tw.TensorSpec((3,), tw.float32)]
    for factor in (2.0, 3.0):
        frozen = Frozen.compile(lambda x, _, factor=factor: [x[0] * factor], spec, [])
        assert frozen(tw.ones(3))[0].numpy().tolist() == [factor] * 3


def test_networks_share_packed_weights_until_one_is_written():
    network = Network(lambda F, x, weight: [x @ weight(512, 512)], 2, 512)
    weights, usage = [tw.asarray(network.arrays[0])], tw.runtime.get_device().device_memory
    first = network.freeze(weights=weights)
    before = usage.usage.used_bytes
    second = network.freeze(symbolic=(0,), weights=weights)
    assert usage.usage.used_bytes < before + weights[0].nbytes // 2
    weights[0][:] = 1
    third = second.recipe.bind(weights, second.device, None)
    assert third(tw.ones((1, 512)))[0].numpy().tolist() == [[512] * 512]
    network.check(first)


def test_a_written_network_opens_again(tmp_path):
    network = Network(along_a_line, 2, 7, 29)
    with (tmp_path / "weights").open("wb") as file:
        header = network.freeze(symbolic=(2,)).write(file)
    opened = Frozen.open(header, np.fromfile(tmp_path / "weights", np.uint8))
    network.check(opened, 2, 7, 50)
    with pytest.raises(ShapeError, match="must be FP32"):
        opened(tw.ones((2, 8, 50)))
    with pytest.raises(ArgumentError, match="'fp32', 'bf16', 'int8'"):
        network.freeze(precision="half")


def test_a_scale_that_broadcasts_one_channel_to_many_is_not_folded():
    def spread(F, x, weight):
        return [F.conv2d(x, weight(1, 3, 3, 3)) * weight(1, 6, 1, 1)]

    network = Network(spread, 1, 3, 8, 8)
    network.check(network.freeze())


@pytest.mark.parametrize(("scaled", "spoiler"), [(operator.truediv, 0), (operator.mul, -np.inf)])
def test_an_infinite_gain_gives_infinities_and_not_nan(scaled, spoiler):
    def layers(F, x, weight):
        return [scaled(F.conv2d(x, weight(4, 3, 3, 3)), weight(1, 4, 1, 1))]

    network, x = Network(layers, 1, 3, 6, 6), normal(1, 3, 6, 6)
    folded, (filters, scales) = network.freeze(), network.arrays
    scales[0, 1] = spoiler
    weights = [tw.asarray(filters), tw.asarray(scales)]
    expected = scaled(functional.conv2d(*map(torch.tensor, (x, filters))), torch.tensor(scales))
    assert expected[0, 1].isinf().all()
    for frozen in (network.freeze(), folded.recipe.bind(weights, folded.device, None)):
        np.testing.assert_allclose(frozen(tw.asarray(x))[0].numpy(), expected, atol=1e-4)


@pytest.mark.parametrize("spoiler", [np.inf, np.nan, 1e30])
@pytest.mark.parametrize(("name", "window"), [("linear", ()), ("conv2d", (3, 3))])
def test_a_weight_that_int8_cannot_hold_is_an_error(name, window, spoiler):
    def layers(F, x, weight):
        return [getattr(F, name)(x, weight(16, 32, *window))]

    network = Network(layers, 1, 32, *window)
    network.arrays[0][5, 7] = spoiler
    with pytest.raises(ArgumentError, match="NaN, infinity"):
        network.freeze(precision="int8")


def test_an_outlier_does_not_coarsen_a_residual_stream():
    def block(F, x, weight):
        stream = F.relu(x)
        return [F.linear(stream, weight(256, 256)) * 1e-4 + stream]

    network, x = Network(block, 8, 256), normal(8, 256)
    x[:, 0] = 1000
    (actual,) = network.freeze(precision="int8")(tw.asarray(x))
    np.testing.assert_allclose(actual.numpy(), network.expected(x)[0], atol=1e-3)

"""Each test puts many layers into one Program, and compares them with PyTorch's in FP64."""

import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, name_of, normal, run
from conformance.devices import DEVICES
from image_layers import TORCH
from torch.nn import functional

import tilework as tw
from tilework import nn
from tilework.compiler.context import Context
from tilework.compiler.pipeline import Compilation
from tilework.dtypes import DType, cast
from tilework.errors import ArgumentError, DTypeError, IndexOutOfRangeError, ShapeError
from tilework.runtime import DeviceType, get_device


def with_torch(layers, arrays):
    wide = (x if x.dtype.kind == "i" else x.astype(np.float64) for x in arrays)
    return [y.numpy() for y in layers(TORCH, *map(torch.tensor, wide))]


def check(device, layers, *arrays, scale=None, **options):
    """`layers(library, *tensors)` gives the same with `nn` as with PyTorch. Tuples are shapes."""
    arrays = [normal(*x, seed=i) if isinstance(x, tuple) else x for i, x in enumerate(arrays)]
    results = run(device, lambda *tensors: tuple(layers(nn, *tensors)), *arrays, **options)
    for actual, expected in zip(results, with_torch(layers, arrays), strict=True):
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(actual[~finite], expected[~finite])
        assert_close(np.where(finite, actual, 0), np.where(finite, expected, 0), scale)


@pytest.fixture
def one_of_a_kind(request):
    """Sweeps of options take long to compile, so of each kind of simulated device one runs them."""
    if request.node.callspec.params["device"] in DEVICES.keys() - {"host", "webgpu"}:
        pytest.skip("It lowers layers as the host or WebGPU does.")


sweep = pytest.mark.usefixtures("one_of_a_kind")


def needs_infinity(device):
    if device.id.type == DeviceType.WEBGPU:
        pytest.skip("WebGPU may assume that there is no NaN or infinity.")


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@sweep
def test_convolutions_match_torch(device):
    def layers(F, x, w, b, wide):
        yield F.relu(F.conv2d(x, w, b, padding=1))
        yield F.conv2d(x, w[:, :3], None, (2, 3), (2, 3), (1, 2), groups=2)
        yield F.conv2d(x[0], w[..., :1, :1], b, stride=2)
        yield F.conv2d(x, w[:6, :1], None, 2, 1, groups=6)
        yield F.conv2d(x, w[:, :1, :2], padding="same", groups=6)
        yield F.conv1d(x[:, :, 0], w[:, :, 0], b, 2, "valid", 3)
        yield F.conv1d(x.reshape(2, 6, -1), wide, groups=6)
        yield F.conv3d(x[:, None], w[:5, None, :2], None, (1, 2, 1), (1, 0, 1))

    check(device, layers, (2, 6, 11, 19), (12, 6, 3, 3), (12,), (6, 1, 67))


@sweep
def test_padding_may_differ_between_the_ends_of_an_axis(device):
    x, w = normal(1, 2, 5, 6), normal(3, 2, 3, 3)
    y = run(device, lambda x, w: nn.conv2d(x, w, stride=2, padding=[(0, 1), (2, 1)]), x, w)
    (expected,) = with_torch(lambda F, x, w: [F.conv2d(F.pad(x, (2, 1, 0, 1)), w, None, 2)], [x, w])
    assert_close(y, expected)


@sweep
def test_transposed_convolutions_match_torch(device):
    def layers(F, x, w, b):
        yield F.conv_transpose2d(x, w, b, 2, (1, 0), (1, 0))
        yield F.conv_transpose2d(x[0], w[:, :1, :2], None, (3, 1), 0, 0, groups=4)
        yield F.conv_transpose1d(x[:, :, 0], w[:, :, 0], None, 4, 3, 5, 2, dilation=6)
        yield F.conv_transpose3d(x[:, None], w[:1, None, :2], stride=(2, 1, 1), padding=1)

    check(device, layers, (2, 4, 5, 7), (4, 3, 3, 4), (3,))


def test_transposed_convolution_takes_any_stride_and_dilation():
    def layers(F, x, w):
        for taps, stride, dilation in [(5, 3, 2), (1, 2, 1), (2, 2, 4), (5, 4, 3), (4, 2, 3)]:
            yield F.conv_transpose1d(x, w[..., :taps], None, stride, 1, stride - 1, 1, dilation)

    check("cpu", layers, (1, 2, 6), (2, 3, 5))


@sweep
def test_deformable_convolution_matches_its_definition(device):
    def layers(F, x, offset, w, b, mask):
        yield F.deform_conv2d(x, offset * 2, w, b, 2, 1, 2, mask)

    check(device, layers, (2, 6, 9, 8), (2, 36, 4, 4), (4, 3, 3, 2), (4,), (2, 18, 4, 4))


@sweep
def test_pooling_matches_torch(device):
    def layers(F, x):
        yield F.max_pool2d(x, 2)
        yield from F.max_pool2d(x, (3, 2), 2, 1, (2, 3), ceil_mode=True, return_indices=True)
        yield from F.max_pool1d(x[0, 0], 7, 6, 3, return_indices=True)
        yield F.max_pool3d(x, 2, padding=1, ceil_mode=True)
        yield F.avg_pool2d(x, 3, 2, 1, ceil_mode=True)
        yield F.avg_pool2d(x, 9, 1, 4, count_include_pad=False)
        yield F.avg_pool2d(x[0], (2, 5), divisor_override=3)
        yield F.avg_pool1d(x[0], 4, 3, 2, True, False)
        yield F.adaptive_avg_pool2d(x, (5, 40))
        yield F.adaptive_avg_pool2d(x, (4, None))
        yield F.adaptive_avg_pool1d(x[0], 1)

    # Rounding makes ties.
    check(device, layers, normal(2, 3, 12, 37).round())


@sweep
def test_nan_and_infinity_reach_only_their_own_windows(device):
    def layers(F, x, w):
        yield from F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
        yield F.avg_pool2d(x, 2, 1, 1)
        yield F.adaptive_avg_pool2d(x, 3)
        yield F.conv2d(x, w, padding=1)
        yield F.conv_transpose2d(x, w, stride=2)
        yield F.interpolate(x, scale_factor=2)

    needs_infinity(device)
    x = normal(1, 2, 7, 8)
    x[0, 0, :2, :3], x[0, 0, 3, 7], x[0, 1, 6, :2] = -np.inf, np.inf, np.nan
    check(device, layers, x, (2, 2, 3, 3))


@sweep
def test_interpolation_matches_torch(device):
    def layers(F, x):
        yield F.interpolate(x, scale_factor=(2, 3))
        yield F.interpolate(x, (5, 31), mode="nearest-exact")
        yield F.interpolate(x, scale_factor=1.7, mode="bilinear")
        yield F.interpolate(x, scale_factor=2, mode="bilinear")
        yield F.interpolate(x, (1, 7), mode="bilinear", align_corners=True)
        yield F.interpolate(x, (4, 23), mode="bicubic")
        yield F.interpolate(x[0], scale_factor=0.6, mode="linear", recompute_scale_factor=True)
        yield F.interpolate(x[None], (4, 7, 5), mode="trilinear")
        yield F.interpolate(x, 3, mode="area")

    # A place is rounded to FP32, and then meets the slope between two elements.
    check(device, layers, (2, 3, 7, 18), scale=18)


@pytest.mark.parametrize("mode", ["nearest", "bilinear", "bicubic"])
@sweep
def test_grid_sample_matches_torch(device, mode):
    def layers(F, x, grid):
        for padding, align_corners in [("zeros", False), ("border", True), ("reflection", False)]:
            yield F.grid_sample(x, grid, mode, padding, align_corners ^ (mode == "bilinear"))

    check(device, layers, (2, 3, 5, 8), (2, 3, 19, 2), scale=16)


@sweep
def test_norms_and_cross_match_torch(device):
    def layers(F, x, mean, spread, weight, other):
        yield F.batch_norm(x, mean, spread * spread, weight, mean)
        yield F.batch_norm(x[:, :, 0], None, None, training=True)
        yield F.log_softmax(x * 30, 1)
        yield F.cross(x, other, 1)
        yield F.cross(x.reshape(-1, 3), weight[None], -1)

    check(device, layers, (5, 3, 19), (3,), (3,), (3,), (1, 3, 19))


def test_missing_norm_weights_are_ones_and_zeros():
    x = normal(3, 7)
    assert_close(nn.layer_norm(tw.asarray(x)).numpy(), functional.layer_norm(torch.tensor(x), [7]))
    assert_close(
        nn.rms_norm(tw.asarray(x), eps=0).numpy(), functional.rms_norm(torch.tensor(x), [7])
    )


def test_training_moves_the_running_statistics():
    def layers(F, x, mean, variance):
        return F.batch_norm(x, mean, variance, training=True, momentum=0.3), mean, variance

    arrays = normal(4, 3, 5), normal(3), np.ones(3, np.float32)
    ours = layers(nn, *map(tw.asarray, arrays))
    for actual, expected in zip(ours, with_torch(layers, arrays), strict=True):
        assert_close(actual.numpy(), expected)


@sweep
def test_cross_entropy_matches_torch(device):
    def layers(F, x, target, weight):
        yield F.cross_entropy(x * 100, target, ignore_index=-1, reduction="none")
        yield F.cross_entropy(x, target, abs(weight), ignore_index=-1, label_smoothing=0.2)
        yield F.cross_entropy(x[..., 0], F.softmax(x[..., 1], 1), label_smoothing=0.1)
        yield F.cross_entropy(x[0, :, 0], target[0, 0], reduction="sum")

    check(device, layers, (3, 21, 2), np.array([[20, -1], [0, 3], [-1, 7]]), (21,))


@pytest.mark.parametrize("target", [-1, 4])
@sweep
def test_a_class_out_of_range_raises(device, target):
    with pytest.raises(IndexOutOfRangeError):
        run(device, nn.cross_entropy, normal(2, 4), np.array([0, target]))


def one_of_each(F, x, w):
    yield F.conv2d(x, w.reshape(6, 2, 1, 3), None, 2, (0, 1))
    yield F.conv2d(x, w[:, :1], groups=2)
    yield F.conv_transpose2d(x, w[..., :2, :2], stride=2)
    yield from F.max_pool2d(x, 3, 2, 1, ceil_mode=True, return_indices=True)
    yield F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)
    yield F.adaptive_avg_pool2d(x, (2, 3))
    yield F.interpolate(x, scale_factor=2, mode="bilinear")
    yield F.grid_sample(x, x.reshape(x.shape[0], *x.shape[2:], 2), align_corners=True)
    yield F.batch_norm(x, w[0, :, 0, 0], abs(w[1, :, 0, 0]))
    yield F.log_softmax(x, 1)


def test_each_kernel_matches_torch(device):
    def layers(F, x, w):
        yield F.conv2d(x, w, None, 2, 1)
        yield F.conv2d(x, w[:2, :1], padding=1, groups=2)
        yield from F.max_pool2d(x, 2, return_indices=True)
        yield F.interpolate(x, (6, 9), mode="bilinear", align_corners=True)

    check(device, layers, (2, 2, 6, 38), (7, 2, 3, 3), scale=32)


@sweep
def test_one_program_serves_any_batch_and_image_size(device):
    symbolic = {0: {0: "batch", 2: "height", 3: "width"}}
    for shape in [(2, 2, 9, 22), (1, 2, 4, 3), (0, 2, 5, 5)]:
        check(device, one_of_each, shape, (2, 2, 3, 3), scale=32, symbolic=symbolic)


def test_a_symbolic_image_smaller_than_the_window_is_refused():
    with pytest.raises(ShapeError):
        run("cpu", nn.conv1d, normal(1, 2, 2), normal(2, 2, 5), symbolic={0: {2: "length"}})


@sweep
def test_an_empty_batch_gives_an_empty_result(device):
    check(device, one_of_each, (0, 2, 5, 5), (2, 2, 3, 3))


@pytest.mark.parametrize("dtype", [t for t in DType if t.is_float and t != DType.FP32], ids=name_of)
@sweep
def test_every_float_type_is_summed_wide_and_rounded_once(device, dtype):
    if dtype is not DType.FP4_E2M1 and device.id.type != DeviceType.CPU:
        pytest.skip("Elsewhere the narrowest type stands for all, as only the casts differ.")
    x, w = (
        tw.asarray(normal(*s), dtype=dtype, device=device) for s in [(1, 2, 5, 7), (2, 2, 3, 3)]
    )
    results = tw.jit(lambda x, w: tuple(one_of_each(nn, x, w)))(x, w)
    for actual, expected in zip(
        results, with_torch(one_of_each, [x.numpy(), w.numpy()]), strict=True
    ):
        if expected.dtype.kind == "i":
            assert_same(actual.numpy(), expected)
            continue
        assert actual.dtype is dtype
        slack = (2.0**-45 if dtype is DType.FP64 else 2.0**-17) * np.abs(expected).max()
        low, high = (cast(expected + error, dtype).astype(np.float64) for error in (-slack, slack))
        actual = actual.numpy().astype(np.float64)
        assert np.all((low <= actual) & (actual <= high))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x, w: nn.conv2d(x, w, stride=0), ArgumentError, "stride cannot be"),
        (lambda x, w: nn.conv2d(x, w, stride=1.5), ArgumentError, "integers"),
        (lambda x, w: nn.conv2d(x, w, padding=-1), ArgumentError, "padding cannot be"),
        (lambda x, w: nn.conv2d(x, w, dilation=(1, 1, 1)), ArgumentError, "2 of them"),
        (lambda x, w: nn.conv2d(x, w, None, 2, "same"), ArgumentError, "stride of 1"),
        (lambda x, w: nn.conv2d(x, w, groups=0), ShapeError, "divisor"),
        (lambda x, w: nn.conv2d(x, w[:, :3]), ShapeError, "takes 3 channels"),
        (lambda x, w: nn.conv2d(x, w, dilation=3), ShapeError, "empty"),
        (lambda x, w: nn.conv2d(x, w, w[0, 0, 0]), ShapeError, "bias"),
        (lambda x, w: nn.conv1d(x, w), ShapeError, "spatial axes"),
        (lambda x, w: nn.conv_transpose2d(x, w, output_padding=1), ArgumentError, "less than"),
        (lambda x, w: nn.conv_transpose2d(x, w, padding=4), ShapeError, "empty"),
        (lambda x, w: nn.max_pool2d(x, 2, padding=2), ArgumentError, "only padding"),
        (lambda x, w: nn.max_pool2d(x.astype(tw.int32), 2), DTypeError, "floating"),
        (lambda x, w: nn.avg_pool2d(x, 0), ArgumentError, "window cannot be"),
        (lambda x, w: nn.adaptive_avg_pool2d(x[:, :, :0], 1), ShapeError, "empty"),
        (lambda x, w: nn.interpolate(x), ArgumentError, "either"),
        (lambda x, w: nn.interpolate(x, scale_factor=0.1), ArgumentError, "size cannot be"),
        (lambda x, w: nn.interpolate(x, 3, mode="linear"), ShapeError, "bilinear"),
        (lambda x, w: nn.grid_sample(x, w), ShapeError, "grid"),
        (lambda x, w: nn.batch_norm(x, None, None), ArgumentError, "training"),
        (lambda x, w: nn.cross_entropy(x, x, reduction="max"), ArgumentError, "mean, sum"),
    ],
)
def test_a_mistake_raises_at_its_call(call, error, message):
    with pytest.raises(error, match=message):
        call(tw.ones((1, 4, 5, 5)), tw.ones((4, 4, 3, 3)))


@pytest.mark.parametrize("stride", [1, 2])
def test_bias_residual_and_activation_run_inside_the_convolution(stride):
    def block(x, w, b, residual):
        return nn.relu(nn.conv2d(x, w, b, stride, 1) + residual)

    shapes = (1, 3, 8, 8), (6, 3, 3, 3), (6,), (1, 6, 8 // stride, 8 // stride)
    graph = tw.trace(block, *map(tw.ones, shapes))
    last = Compilation(graph, frozenset(), Context(get_device("cpu"))).groups[-1]
    assert {"dense_conv", "add", "relu"} <= {step.op.name for step in last.steps}

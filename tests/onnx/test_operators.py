"""What the standard's node tests leave out: symbolic sizes, and ONNX Runtime's own operators."""

from functools import partial

import ml_dtypes
import numpy as np
import pytest
from onnx_models import nothing_is_compiled
from onnx_operator_cases import MICROSOFT, SIZES, Case, Fed, constant, floats, integers, weights

import tilework as tw
from tilework import compiler
from tilework.compiler import entry

Contrib = partial(Case, domain=MICROSOFT)
f32, u8, i8, i32, i64 = np.float32, np.uint8, np.int8, np.int32, np.int64

IMAGE, TOKENS, STEPS = floats("b", 4, "n", "m"), floats("b", "n", 16), floats("n", "b", 3)
LENGTHS = integers("b", low=1, high="n", dtype=i32)
SIGNED = integers("n", "m", low=-9, high=9, dtype=i32)


def given(formula, *shape, dtype=i32):
    """Each element is this formula in the symbols."""
    return integers(*shape, low=formula, high=f"{formula} + 1", dtype=dtype)


def scales(*shape):
    return abs(weights(*shape, scale=0.01)) + f32(0.005)


def signed_codes(*shape):
    """Of 7 bits, since without VNNI ONNX Runtime's products of whole bytes saturate."""
    return constant(integers(*shape, low=-64, high=64, dtype=i8))


def codes(*shape):
    return constant(integers(*shape))


MATHS = [
    Case("Div", SIGNED, i32(-4)),
    Case("Mod", SIGNED, i32(4), fmod=1),
    Case("Pow", IMAGE, f32(3)),
    Case("ReduceMean", SIGNED, i64([1]), keepdims=0),
    Case("ReduceLogSumExp", IMAGE, axes=[2], version=13),
    Case("ArgMax", SIGNED, axis=1, select_last_index=1),
    Case("TopK", TOKENS, i64([3]), axis=1, outputs=(1, 1)),
    Case("TopK", SIGNED, given("b", 1, dtype=i64), outputs=(1, 1), largest=0),
    Case("SoftmaxCrossEntropyLoss", IMAGE, integers("b", "n", "m", high=4, dtype=i64), weights(4),
         reduction="none", ignore_index=1),
    Case("CumSum", TOKENS, i64(1), exclusive=1, reverse=1),
    Case("Softmax", IMAGE, axis=2, version=11),
    Case("Det", floats("b", 5, 5)),
    Case("STFT", floats("b", "40*n", 1), i64(16), weights(64)),
    Case("InstanceNormalization", IMAGE, weights(4), weights(4)),
    Case("GroupNormalization", IMAGE, weights(4), weights(4), num_groups=2),
    Case("LRN", IMAGE, size=3),
]  # fmt: skip
WINDOWS = [
    Case("Conv", IMAGE, weights(6, 2, 3, 4), weights(6), auto_pad="SAME_UPPER", strides=[2, 3],
         group=2),
    Case("Conv", IMAGE, weights(6, 4, 1, 2), auto_pad="SAME_LOWER", strides=[2, 1]),
    Case("ConvTranspose", IMAGE, weights(4, 2, 3, 3), weights(2), auto_pad="SAME_UPPER",
         strides=[2, 2]),
    Case("MaxPool", IMAGE, kernel_shape=[3, 2], auto_pad="SAME_UPPER", strides=[2, 2]),
    Case("MaxPool", IMAGE, outputs=(1, 1), kernel_shape=[3, 2], strides=[2, 2], ceil_mode=1,
         storage_order=1),
    Case("AveragePool", IMAGE, kernel_shape=[3, 3], auto_pad="SAME_LOWER", strides=[2, 2]),
    Case("AveragePool", IMAGE, kernel_shape=[3, 2], pads=[1, 0, 1, 1], strides=[2, 2], ceil_mode=1),
    Case("Resize", IMAGE, None, f32([1, 1, 2, 2])),
    Case("Resize", IMAGE, None, f32([1, 1, 1.5, 3]), nearest_mode="floor",
         coordinate_transformation_mode="asymmetric"),
    Case("Resize", IMAGE, None, f32([1, 1, 2, 0.5]), mode="linear",
         coordinate_transformation_mode="pytorch_half_pixel"),
    Case("Resize", IMAGE, None, None, i64([5, 13]), axes=[2, 3], mode="cubic", exclude_outside=1),
    Case("GridSample", floats("b", 2, 3, "n", "m"), floats("b", 2, "n", 3, 3),
         padding_mode="reflection"),
    Case("AffineGrid", floats(2, 2, 3), i64([2, 1, 4, 5])),
]  # fmt: skip
RECURRENT = [
    Case("RNN", STEPS, weights(1, 5, 3), weights(1, 5, 5), hidden_size=5, direction="reverse",
         activations=["LeakyRelu"], activation_alpha=[0.3]),
    Case("GRU", STEPS, weights(1, 15, 3), weights(1, 15, 5), weights(1, 30), outputs=(1, 1),
         hidden_size=5, linear_before_reset=1, clip=0.5),
    Case("LSTM", STEPS, weights(2, 20, 3), weights(2, 20, 5), weights(2, 40), LENGTHS,
         floats(2, "b", 5), floats(2, "b", 5), weights(2, 15), outputs=(1, 1, 1), hidden_size=5,
         direction="bidirectional"),
]  # fmt: skip

HEADS, PAST = floats("b", 2, "n", 8), floats("b", 2, "m", 8)
PADDING = integers("b", "n", high=2, dtype=i32)
PROJECTION = weights(16, 48), weights(48)
ANGLES = np.cos(weights(40, 8, scale=3)), np.sin(weights(40, 8, scale=3))
IDS = integers("b", "n", high=2, dtype=i32)
TABLES = weights(2, 16), weights(20, 16), weights(2, 16), weights(16), weights(16)
BOUNDS = Fed(("2*b",), i32, lambda _, __, sizes: np.repeat([6, 2], sizes["b"]))
TRANSFORMERS = [
    Case("Attention", floats("b", 4, "n", 8), HEADS, HEADS, None, PAST, PAST, outputs=(1, 1, 1),
         version=23, is_causal=1),
    Contrib("Attention", TOKENS, *PROJECTION, LENGTHS, num_heads=2),
    Contrib("Attention", TOKENS, *PROJECTION, BOUNDS, num_heads=2, scale=0.2),
    Contrib("Attention", TOKENS, weights(16, 40), weights(40), PADDING, None,
            floats(1, 2, "n", "n"), num_heads=2, qkv_hidden_sizes=[16, 16, 8], tolerance=1e-3),
    Contrib("Attention", TOKENS, *PROJECTION, None, floats(2, "b", 2, "m", 8), outputs=(1, 1),
            num_heads=2, unidirectional=1),
    Contrib("MultiHeadAttention", TOKENS, TOKENS, TOKENS, weights(48), None, None, PAST, PAST,
            outputs=(1, 1, 1), num_heads=2, unidirectional=1),
    Contrib("MultiHeadAttention", TOKENS, PAST, PAST, weights(48),
            integers("b", "m", high=2, dtype=i32), num_heads=2),
    Contrib("GroupQueryAttention", floats("b", 1, 128), None, None, *[floats("b", 2, "m", 16)] * 2,
            given("m", "b"), given("m + 1"), *ANGLES, outputs=(1, 1, 1), num_heads=4,
            kv_num_heads=2, do_rotary=1, k_quant_type="NONE"),
    Contrib("RotaryEmbedding", floats("b", "n", 32), integers("b", "n", high=40, dtype=i64),
            *ANGLES),
    Contrib("RotaryEmbedding", floats("b", 2, "n", 32), i64([3]), *ANGLES, interleaved=1,
            num_heads=2, rotary_embedding_dim=16),
    Contrib("EmbedLayerNormalization", IDS, IDS, *TABLES, PADDING, outputs=(1, 1, 1), epsilon=1e-6),
    Contrib("SkipLayerNormalization", TOKENS, TOKENS, *map(weights, [16] * 3),
            outputs=(1, 0, 0, 1)),
    Contrib("SkipSimplifiedLayerNormalization", TOKENS, TOKENS, weights(16), outputs=(1, 0, 0, 1)),
    Case("SimplifiedLayerNormalization", TOKENS, weights(16), epsilon=1e-6),
    Contrib("BiasGelu", TOKENS, weights(16)),
    Contrib("FastGelu", TOKENS, weights(16)),
    Contrib("Gelu", TOKENS),
    Contrib("QuickGelu", TOKENS),
    Contrib("FusedMatMul", floats("n", "b", 16), floats("b", "m", 16), alpha=0.5, transB=1,
            transBatchA=1),
    Contrib("FusedGemm", floats("n", 16), *PROJECTION, activation="LeakyRelu",
            activation_alpha=0.2),
    Contrib("FusedConv", IMAGE, weights(4, 4, 3, 3), weights(4), IMAGE, pads=[1] * 4,
            activation="Clip", activation_params=[0.0, 2.0]),
]  # fmt: skip

# Each is codes, their scale and their zero point.
CODED_TOKENS = integers("b", "n", 16), f32(0.02), u8(120)
CODED_IMAGE = integers("b", 4, "n", "m"), f32(0.02), u8(120)
CODED_RESULT = f32(0.04), u8(110)
# A value on the edge between two codes may round either way.
Requantized = partial(Contrib, tolerance=1)
QUANTIZED = [
    Case("QuantizeLinear", TOKENS, scales(16), signed_codes(16), axis=-1),
    Case("DequantizeLinear", CODED_TOKENS[0], scales(16), codes(16), axis=2),
    Case("DynamicQuantizeLinear", TOKENS, outputs=(1, 1, 1)),
    Case("MatMulInteger", CODED_TOKENS[0], signed_codes(16, 24), integers(), signed_codes(24)),
    Case("ConvInteger", CODED_IMAGE[0], codes(6, 2, 3, 2), u8(120), u8(130), group=2,
         pads=[1, 0, 1, 1], dilations=[2, 1], strides=[1, 2]),
    Case("QLinearConv", *CODED_IMAGE, signed_codes(4, 1, 3, 3), scales(4), i8([0] * 4),
         *CODED_RESULT, i32([-900, 0, 40, 7]), group=4, auto_pad="SAME_UPPER", tolerance=1),
    Case("ConvInteger", integers("b", 90, "n"), codes(6, 90, 3), u8(9), u8(130), pads=[2, 1]),
    Case("ConvInteger", integers("b", 180, "n"), codes(6, 90, 3), u8(9), group=2, strides=[2]),
    # ONNX Runtime rounds the activations to 8 bits too.
    Contrib("DynamicQuantizeLSTM", STEPS, signed_codes(1, 3, 20), signed_codes(1, 5, 20),
            *[None] * 5, *[scales(1), i8([0])] * 2, hidden_size=5, tolerance=0.01),
    Case("QLinearMatMul", *CODED_TOKENS, signed_codes(16, 24), scales(24), i8([0] * 24),
         *CODED_RESULT, tolerance=1),
    Contrib("DynamicQuantizeMatMul", TOKENS, signed_codes(16, 24), scales(24), signed_codes(24),
            weights(24)),
    Contrib("MatMulIntegerToFloat", CODED_TOKENS[0], signed_codes(16, 24), f32(0.02), scales(24),
            u8(7)),
    Contrib("QAttention", CODED_TOKENS[0], signed_codes(16, 48), weights(48), f32(0.01), f32(0.01),
            LENGTHS, u8(120), i8(2), num_heads=2),
    Contrib("QEmbedLayerNormalization", IDS, IDS, *(codes(*x.shape) for x in TABLES), PADDING,
            *scales(5), *codes(5), outputs=(1, 1)),
    Requantized("QGemm", integers("n", 16), *CODED_TOKENS[1:], signed_codes(4, 16), scales(4),
                i8([0] * 4), i32([-900, 0, 40, 7]), *CODED_RESULT, transB=1, alpha=0.5),
    Requantized("QLinearAdd", *CODED_TOKENS, codes(16), f32(0.01), u8(3), *CODED_RESULT),
    Requantized("QLinearMul", *CODED_TOKENS, *CODED_TOKENS, *CODED_RESULT),
    Requantized("QLinearSigmoid", *CODED_TOKENS, f32(1 / 256), u8(0)),
    Requantized("QLinearSoftmax", *CODED_TOKENS, f32(1 / 256), u8(0), opset=13),
    Requantized("QLinearLeakyRelu", *CODED_TOKENS, *CODED_RESULT, alpha=0.3),
    Requantized("QLinearConcat", *CODED_RESULT, *CODED_TOKENS, *CODED_TOKENS, axis=1),
    Requantized("QLinearWhere", integers("b", "n", 16, high=2, dtype=bool), *CODED_TOKENS,
                *CODED_TOKENS, *CODED_RESULT),
    Requantized("QLinearAveragePool", *CODED_IMAGE, *CODED_RESULT, kernel_shape=[2, 2],
                channels_last=1),
    Requantized("QLinearGlobalAveragePool", *CODED_IMAGE, *CODED_RESULT, channels_last=0),
]  # fmt: skip


def n_bits(bits, block_size, depth, zeros=None, **attributes):
    blocks = -(-depth // block_size)
    weight = codes(24, blocks, block_size * bits // 8), scales(24, blocks)
    zero_points = {
        None: None,
        "packed": codes(24, -(-blocks * bits // 8)),
        "floats": 8 + weights(24, blocks, scale=2),
    }
    inputs = floats("b", "n", depth), *weight, zero_points[zeros], None, weights(24)
    sizes = {"K": depth, "N": 24, "bits": bits, "block_size": block_size}
    return Contrib("MatMulNBits", *inputs, **sizes, **{"tolerance": 1e-4} | attributes)


ROWS = integers("b", "n", low=-5, high=5, dtype=i64)
NIBBLES = constant(integers(5, 64, low=-8, high=8, dtype=ml_dtypes.int4))
BLOCKS = [
    n_bits(4, 32, 96),
    n_bits(4, 128, 300, "packed"),
    n_bits(4, 16, 48, "floats"),
    n_bits(8, 32, 96, "packed"),
    n_bits(2, 32, 96, "packed"),
    # Both sides round the activations to 8 bits, each in its own way.
    n_bits(4, 32, 96, "packed", accuracy_level=4, tolerance=0.02),
    Contrib("GatherBlockQuantized", NIBBLES, ROWS, scales(5, 2), NIBBLES[:, :2], block_size=32),
    Contrib("GatherBlockQuantized", codes(5, 48), ROWS, scales(5, 3), codes(5, 2), block_size=32),
    Contrib("GatherBlockQuantized", codes(5, 64), ROWS, scales(5, 2), block_size=32, bits=8),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [*MATHS, *WINDOWS, *RECURRENT, *TRANSFORMERS, *QUANTIZED, *BLOCKS], ids=str
)
def test_an_operator_agrees_with_onnx_runtime_at_new_sizes_without_compiling(case):
    session = tw.onnx.load(case.model())
    case.check(session, SIZES[0])
    with nothing_is_compiled():
        case.check(session, SIZES[1])


def grouped_attention(length, past, total, lengths, *inputs, **attributes):
    q, k = floats(2, length, 64), floats(2, length, 32)
    cache = floats(2, 2, past, 16)
    given = q, k, k, cache, cache, i32(lengths) - 1, i32(total), *inputs
    heads = {"num_heads": 4, "kv_num_heads": 2}
    return Contrib("GroupQueryAttention", *given, outputs=(1, 1, 1), **heads, **attributes)


BOXES = Fed(("b", "n", 4), f32, lambda rng, shape, _: rng.random(shape))
REGIONS = Fed(("m", 4), f32, lambda rng, shape, _: rng.random(shape) * 5 + [-2, -2, 3, 3])
OWNERS = integers("m", high="b", dtype=i64)
SIZED_BY_DATA = [
    grouped_attention(5, 0, 5, [5, 5], *ANGLES, do_rotary=1, local_window_size=3),
    grouped_attention(1, 6, 7, [7, 4], *ANGLES, do_rotary=1, rotary_interleaved=1, softcap=2.0),
    grouped_attention(1, 6, 7, [7, 7], None, None, None, floats(2, 1, 1, 7), weights(4), scale=0.1),
    Case("NonMaxSuppression", BOXES, floats("b", 3, "n"), i64([2**62]), f32([0.2]), f32([-1])),
    Case("RoiAlign", IMAGE, REGIONS, OWNERS, output_height=2, output_width=3, version=16),
    Case("RoiAlign", IMAGE, REGIONS, OWNERS, mode="max", sampling_ratio=2, version=13),
    Case("Resize", IMAGE, None, f32([1, 1, 0.7, 1.3]), mode="linear", antialias=1),
]


@pytest.mark.parametrize("case", SIZED_BY_DATA, ids=str)
def test_an_operator_whose_sizes_come_from_values_agrees_with_onnx_runtime(case):
    session = tw.onnx.load(case.model())
    for sizes in SIZES:
        case.check(session, sizes)


@pytest.mark.parametrize(
    ("case", "message"),
    [
        (Case("Resize", IMAGE, None, f32([1, 1, 2, 2]), mode="area"), "mode='area'"),
        (Case("MaxPool", IMAGE, kernel_shape=[2, 2], flavour=1), "flavour"),
        (Contrib("Attention", TOKENS, *PROJECTION, num_heads=2, do_rotary=1), "do_rotary=1"),
        (grouped_attention(1, 6, 7, [7, 7], sliding_window_cache=1), "sliding_window_cache"),
        (Contrib("FusedGemm", floats("n", 16), *PROJECTION, activation="Sine"), "'Sine'"),
        (n_bits(4, 32, 96, weight_prepacked=1), "weight_prepacked=1"),
    ],
    ids=str,
)
def test_an_unsupported_attribute_is_refused_by_name(case, message):
    with pytest.raises(tw.UnsupportedError, match=f"{case.operator}.*{message}"):
        tw.onnx.load(case.model()).run(None, case.feed(SIZES[0]))


@pytest.mark.parametrize("length", [1030, 521, 300_000])
def test_a_long_transform_agrees_with_numpy(length):
    case = Case("DFT", floats("b", length, 1), onesided=1)
    feed = case.feed(SIZES[0])
    (pairs,) = tw.onnx.load(case.model()).run(None, feed)
    expected = np.fft.rfft(feed["x0"].astype(np.float64), axis=1)
    np.testing.assert_allclose(pairs.view(np.complex64), expected, rtol=1e-6)


def test_filters_that_change_between_runs_get_their_channels_last(monkeypatch):
    names, specialize = set(), entry.specialize

    def record(*arguments):
        *_, main = graphs = specialize(*arguments)
        names.update(op.name for op in main.operations)
        return graphs

    monkeypatch.setattr(entry, "specialize", record)
    case = Case("Conv", floats("b", 16, "n", 9), floats(32, 16, 3, 3, scale=0.1), pads=[1] * 4)
    case.check(tw.onnx.load(case.model()), SIZES[0])
    assert "window_linear" in names


def test_four_bit_weights_stay_in_four_bits(monkeypatch):
    programs, compile_network = [], compiler.compile_network

    def record(*arguments):
        programs.append(compile_network(*arguments))
        return programs[-1]

    monkeypatch.setattr(compiler, "compile_network", record)
    tw.onnx.load(n_bits(4, 128, 4096).model())
    sizes = [buffer.nbytes for buffer in programs[0][0].buffers]
    # The 24 rows fill a panel of up to 64.
    assert sum(size for size in sizes if isinstance(size, int)) < 64 * 4096 * 0.6


@pytest.mark.parametrize(
    ("case", "mean", "deviation"),
    [
        (Case("RandomNormalLike", floats("3000*n"), mean=2.0, scale=3.0), 2, 3),
        (Case("RandomUniform", shape=[20000], low=1.0, high=4.0), 2.5, 3 / 12**0.5),
        (Case("Bernoulli", np.full(20000, 0.2, f32)), 0.2, 0.4),
        (Case("Multinomial", np.log(f32([[2, 1, 5]])), sample_size=20000), 11 / 8, 47**0.5 / 8),
        (Case("Dropout", np.ones(20000, f32), f32(0.2), np.True_), 1, 0.5),
    ],
    ids=str,
)
def test_random_operators_draw_afresh_from_their_distribution(case, mean, deviation):
    session, feed = tw.onnx.load(case.model()), case.feed(SIZES[0])
    (first,), (second,) = session.run(None, feed), session.run(None, feed)
    assert not np.array_equal(first, second)
    # Seven standard errors.
    assert (first.mean(), first.std()) == pytest.approx((mean, deviation), abs=deviation / 20)


def test_a_seed_decides_the_numbers():
    a, b = (tw.onnx.load(Case("RandomNormal", shape=[9], seed=x).model()) for x in (1.0, 1.5))
    assert a.run(None, {})[0].tolist() == a.run(None, {})[0].tolist() != b.run(None, {})[0].tolist()

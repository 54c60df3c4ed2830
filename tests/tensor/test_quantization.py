"""The references here follow the formats' specifications, and share no code with Tilework."""

import ml_dtypes
import numpy as np
import pytest
from conformance import assert_close, assert_same, normal

import tilework as tw
from tilework import dtypes
from tilework.compiler import compile_graph

E4M3, E5M2, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float8_e5m2, ml_dtypes.float4_e2m1fn
LARGEST = {E4M3: 448, E5M2: 57344, E2M1: 6, np.int8: 127, ml_dtypes.int4: 7}


def rounded(x, element):
    x = np.clip(x, -LARGEST[element], LARGEST[element])
    is_integer = element in (np.int8, ml_dtypes.int4)
    return (np.rint(x) if is_integer else x).astype(element).astype(np.float32)


def levels(x, element):
    """In blocks, an E2M1 zero has no sign."""
    return rounded(x, element) + 0 if element is E2M1 else rounded(x, element)


def scaled(element, axis=None):
    def reference(x):
        others = tuple(a for a in range(x.ndim) if axis is None or a != axis % x.ndim)
        scale = np.abs(x).max(others, keepdims=True) / np.float32(LARGEST[element])
        scale = np.where(scale == 0, np.float32(1), scale)
        return rounded(x / scale, element) * scale

    return reference


def microscaled(element):
    def reference(x):
        blocks = x.reshape(-1, 32).astype(np.float64)
        peak = np.maximum(np.abs(blocks).max(axis=1, keepdims=True), 1e-300)
        exponent = np.floor(np.log2(peak)) - np.floor(np.log2(LARGEST[element]))
        scale = 2 ** np.clip(exponent, -127, 127)
        return (levels(blocks / scale, element) * scale).astype(np.float32).reshape(x.shape)

    return reference


def nvfp4(x):
    outer = np.abs(x).max() / np.float32(6 * 448)
    blocks = x.reshape(-1, 16) / outer
    scale = rounded(np.abs(blocks).max(axis=1, keepdims=True) / 6, E4M3)
    return (levels(blocks / np.where(scale == 0, 1, scale), E2M1) * scale * outer).reshape(x.shape)


def by_channel(format, axis):
    return format, {"granularity": "channel", "axis": axis}


# The arguments, the reference, and the bytes that 6 rows of 64 take.
CASES = [
    ((tw.float8_e4m3, {}), scaled(E4M3), 4 + 384),
    ((tw.int4, {}), scaled(ml_dtypes.int4), 4 + 192),
    (by_channel("fp8", 0), scaled(E4M3, 0), 24 + 384),
    (by_channel(tw.float8_e5m2, 1), scaled(E5M2, 1), 256 + 384),
    (by_channel("int8", 0), scaled(np.int8, 0), 24 + 384),
    (by_channel("fp4", -1), scaled(E2M1, 1), 256 + 192),
    (("mxfp4", {}), microscaled(E2M1), 12 * 17),
    (("mxfp8", {}), microscaled(E4M3), 12 * 33),
    ((tw.float8_e5m2, {"granularity": "block"}), microscaled(E5M2), 12 * 33),
    (("nvfp4", {}), nvfp4, 4 + 24 * 9),
]
ARGUMENTS = [arguments for arguments, _, _ in CASES]


@tw.jit
def in_every_format(x):
    return [tw.quantize(x, format, **options) for format, options in ARGUMENTS]


@tw.jit
def decoded(*tensors):
    return [tw.dequantize(x) for x in tensors]


def weights():
    x = normal(6, 64) * np.float32(4) ** np.arange(-3, 3, dtype=np.float32)[:, None]
    x[1, :32] = x[2] = 0
    return x


def test_each_format_follows_its_specification(device):
    for factor in (1, 1e-25, 1e35):
        x = weights() * np.float32(factor)
        tensors = in_every_format(tw.asarray(x, device=device))
        for (_, reference, nbytes), q, y in zip(CASES, tensors, decoded(*tensors), strict=True):
            assert q.nbytes == nbytes
            assert_same(y.numpy(), reference(x))
            stored = q.buffer.read(nbytes)
            assert_same(stored, dtypes.quantize(x, q.dtype))
            assert_same(dtypes.dequantize(stored, q.dtype, x.shape), reference(x))


@pytest.mark.parametrize("peak", [0.0, 1e-39, float(np.finfo(np.float32).max)])
def test_the_ends_of_the_range_stay_finite_and_close(peak):
    x = np.broadcast_to(np.float32(peak), (6, 64)) * np.sign(normal(6, 64))
    for y in decoded(*in_every_format(tw.asarray(x))):
        # A microscaling format's least scale is 2**-127.
        np.testing.assert_allclose(y.numpy(), x, rtol=0.25, atol=2.0**-129 if peak else 0)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
def test_nan_and_infinity_are_refused(device, format):
    for value in (np.nan, -np.inf):
        x = weights()
        x[4, 37] = value
        with pytest.raises(tw.ArgumentError, match="NaN, infinity"):
            tw.quantize(tw.asarray(x, device=device), format)


def test_quantized_tensors_are_factors_of_products(device):
    x, tensors = normal(5, 64, seed=1), in_every_format(tw.asarray(weights(), device=device))
    values = [y.numpy().astype(np.float64) for y in decoded(*tensors)]
    chosen = [1, 2, 6, 9]

    @tw.jit
    def products(x, a, b, c, d):
        return tw.nn.linear(x, a), x @ b.T, c @ x.T, x[:, :6] @ d

    a, b, c, d = (values[i] for i in chosen)
    results = products(tw.asarray(x, device=device), *(tensors[i] for i in chosen))
    for y, expected in zip(results, (x @ a.T, x @ b.T, c @ x.T, x[:, :6] @ d), strict=True):
        assert_close(y.numpy(), expected)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
def test_a_product_makes_no_dequantized_copy(format):
    from tilework.compiler import compile_graph

    w, x = tw.quantize(tw.asarray(normal(256, 256)), format), tw.ones((2, 256))
    graph = tw.trace(lambda x, w: x @ w.T + x @ w, x, w)
    program = compile_graph(graph, x.device)
    assert all(nbytes < w.nbytes for sizes in program.temporaries for nbytes in sizes)


@pytest.mark.parametrize("format", ["fp8", "mxfp4", "nvfp4"])
def test_a_captured_weight_may_meet_8_bit_activations(format):
    x, w = normal(3, 64, seed=1), tw.quantize(tw.asarray(normal(6, 64)), format)
    layer = tw.jit(lambda x: tw.nn.linear(x, w), precision=tw.ops.Precision.SPEED)
    bound = np.abs(x).max() / 254 * np.abs(w.numpy()).sum(axis=1)
    assert (np.abs(layer(tw.asarray(x)).numpy() - x @ w.numpy().T) < bound).all()


def test_outer_scales_suit_any_shape(device):
    arrays = [normal(3, 5, 7), normal(), normal(0, 3)]

    @tw.jit
    def round_trips(odd, scalar, empty):
        tensors = (
            tw.quantize(odd, "int4", granularity="channel", axis=1),
            tw.quantize(scalar, tw.int4),
            tw.quantize(empty, "fp8", granularity="channel", axis=1),
        )
        return [tw.dequantize(q) for q in tensors]

    odd, scalar, empty = round_trips(*(tw.asarray(x, device=device) for x in arrays))
    assert_same(odd.numpy(), scaled(ml_dtypes.int4, 1)(arrays[0]))
    assert_same(scalar.numpy(), np.asarray(scaled(ml_dtypes.int4)(arrays[1])))
    assert empty.shape == (0, 3)


def test_an_empty_tensor_still_has_its_scale():
    q = tw.quantize(tw.ones((0, 32)), "fp8")
    assert q.buffer.read(q.nbytes).view(np.float32).tolist() == [1.0]


def test_blocks_run_along_any_axis(device):
    x = normal(32, 5)
    q = tw.quantize(tw.asarray(x, device=device), "nvfp4", axis=0)
    assert_same(q.numpy(), nvfp4(x.T).T)


@pytest.mark.parametrize("group", [128, 256])
def test_a_format_with_long_blocks_needs_only_its_definition(group, device, request):
    if isinstance(device, tw.runtime.GraphDevice):
        pytest.skip("A graph names its formats, so another process must define them too.")

    def encode(xp, x):
        scale = xp.block_max(xp.abs(x)) * 2.0**-6
        return {"codes": xp.astype(xp.round(x / scale), tw.int8), "scale": scale}

    format = dtypes.BlockFormat(
        request.node.name,
        group,
        (dtypes.Field("codes", tw.int8, group), dtypes.Field("scale", tw.float32)),
        decode=lambda xp, block, i: dtypes.Affine(block("codes", i), block("scale")),
        encode=encode,
    )
    codes = np.random.default_rng(0).integers(-63, 64, (3, 3, group))
    codes[..., 77] = 64
    x = (codes * 2.0 ** np.arange(9).reshape(3, 3, 1)).reshape(3, -1).astype(np.float32)
    assert_same(tw.quantize(tw.asarray(x, device=device), format).numpy(), x)


def test_the_number_of_channels_may_be_symbolic():
    def round_trip(x):
        return tw.dequantize(tw.quantize(x, "int4", granularity="channel"))

    function = tw.jit(round_trip, symbolic={0: {0: "rows"}})
    for x in (normal(3, 5), normal(8, 5)):
        assert_same(function(tw.asarray(x)).numpy(), scaled(ml_dtypes.int4, 0)(x))


def test_a_graph_keeps_its_quantized_constants():
    x, w = tw.asarray(normal(2, 64)), tw.quantize(tw.asarray(weights()), "nvfp4")
    graph = tw.trace(lambda x: tw.nn.linear(tw.quantize(x, "fp8"), w), x)
    assert_same(tw.ir.Graph.from_bytes(graph.to_bytes())(x).numpy(), graph(x).numpy())


@pytest.mark.parametrize(
    ("format", "options", "error", "message"),
    [
        ("mxfp4", {}, tw.ShapeError, "multiple of 32"),
        ("fp7", {}, tw.ArgumentError, "Unknown format"),
        (tw.float16, {}, tw.DTypeError, "float8_e4m3"),
        ("fp8", {"granularity": "row"}, tw.ArgumentError, "tensor, channel or block"),
        ("nvfp4", {"granularity": "tensor"}, tw.ArgumentError, "each block"),
        ("fp8", {"axis": 0}, tw.ArgumentError, "no axis"),
        ("fp8", {"granularity": "channel", "axis": 2}, tw.ShapeError, "does not exist"),
    ],
)
def test_a_mistake_is_explained(format, options, error, message):
    with pytest.raises(error, match=message):
        tw.quantize(tw.ones((2, 48)), format, **options)


def test_a_packed_weight_has_room_for_a_scale_in_every_row():
    weight, x = (
        tw.quantize(tw.asarray(normal(500, 32)), "fp8", granularity="channel", axis=0),
        normal(7, 32),
    )
    layer = tw.jit(lambda x: tw.nn.linear(x, weight))
    assert_close(layer(tw.asarray(x)).numpy(), x.astype(np.float64) @ weight.numpy().T)
    graph = tw.trace(tw.nn.linear, tw.asarray(x), weight)
    packed = compile_graph(graph, weight.device, constants=frozenset({1})).buffers[1]
    assert packed.packing and packed.nbytes >= weight.nbytes

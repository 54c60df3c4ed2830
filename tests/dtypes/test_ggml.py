import gguf
import numpy as np
import pytest
from conformance import assert_close, assert_same, has_identical_rows, normal

import tilework as tw
from tilework.dtypes import Quantized, dequantize, ggml
from tilework.ops import Precision


def random_weights(name, rows, depth):
    """Any bytes, apart from moderate scales, and the values that the gguf library reads in them."""
    format, rng = ggml.FORMATS[name], np.random.default_rng(0)
    blocks = rng.integers(0, 256, (rows * depth // format.group, format.block_bytes), np.uint8)
    for field in format.fields:
        if field.count == 1:
            is_float, start = field.dtype.is_float, format.offset(field.name)
            scales = normal(len(blocks), 1, seed=start).astype(np.float16).view(np.uint8)
            blocks[:, start : start + field.nbytes] = (
                scales if is_float else 120 + scales[:, :1] % 8
            )
    values = gguf.dequantize(blocks.reshape(rows, -1), gguf.GGMLQuantizationType[name])
    return blocks.reshape(-1), values


@pytest.mark.parametrize("name", ggml.FORMATS)
def test_a_format_has_the_values_that_gguf_gives_it(name):
    data, values = random_weights(name, 5, 512)
    np.testing.assert_array_equal(dequantize(data, ggml.FORMATS[name], values.shape), values)


@pytest.mark.parametrize("name", ["Q4_1", "Q5_0", "Q5_K", "Q6_K"])
def test_packed_weights_multiply_and_embed(device, name):
    check_packed(device, name, Precision.SPEED)


@pytest.mark.slow
@pytest.mark.parametrize("precision", Precision, ids=lambda precision: precision.value)
@pytest.mark.parametrize("name", ggml.FORMATS)
def test_every_format_can_be_packed(name, precision):
    check_packed(tw.runtime.get_device("cpu"), name, precision)


def check_packed(device, name, precision):
    data, values = random_weights(name, 37, 512)
    weight = tw.Tensor.from_storage(data, values.shape, Quantized(ggml.FORMATS[name]), device)
    # Every format for activations holds these exactly.
    x = np.random.default_rng(1).integers(-1, 2, (7, 512)).astype(np.float32)
    ids = np.array([36, 0, 17])

    def layer(x, ids):
        return tw.nn.linear(x, weight), tw.nn.embedding(weight, ids)

    layer = tw.jit(layer, precision=precision, symbolic={0: {0: "rows"}})
    product, rows = layer(tw.asarray(x, device=device), tw.asarray(ids, device=device))
    np.testing.assert_array_equal(rows.numpy(), values[ids])
    assert_close(product.numpy(), x.astype(np.float64) @ values.T, abs(x) @ abs(values).T)
    if has_identical_rows(device):
        alone, _ = layer(tw.asarray(x[:1], device=device), tw.asarray(ids, device=device))
        assert_same(alone.numpy(), product.numpy()[:1])

import numpy as np
import pytest
import safetensors.torch
import torch
from checkpoints import (
    edit_json,
    edit_tensors,
    mean_kl,
    random_tokens,
    reference_logits,
    reference_model,
    save_decoder,
)

import tilework as tw
from tilework.dtypes import Quantized, dequantize
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.checkpoint import Checkpoint

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])

# Each of these makes a layer's tensors at random, and gives them with the matrix that they mean.


def spread(grid, shape, span):
    full = grid.float().repeat_interleave(span[0], 0).repeat_interleave(span[1], 1)
    return full[: shape[0], : shape[1]]


def random_scales(shape, span, size, dtype):
    grid = [-(-whole // part) for whole, part in zip(shape, span, strict=True)]
    return (size * (1 + torch.rand(grid))).to(dtype)


def fp8(shape, span, name="weight_scale", scale_shape=None):
    codes = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
    scales = random_scales(shape, span, 1e-3, torch.float32)
    stored = scales if scale_shape is None else scales.reshape(scale_shape)
    return {"weight": codes, name: stored}, codes.float() * spread(scales, shape, span)


def words(codes, bits):
    """Along the last axis, the first code lowest, each raised to be unsigned."""
    raised = torch.nn.functional.pad(codes + 2 ** (bits - 1), (0, -codes.shape[1] % (32 // bits)))
    return (raised.unflatten(1, (-1, 32 // bits)) << torch.arange(0, 32, bits)).sum(-1).int()


def integers(shape, span, bits, is_packed=True, has_zeros=False):
    half = 2 ** (bits - 1)
    codes = torch.randint(-half, half, shape)
    scales = random_scales(shape, span, 0.1 / half, torch.bfloat16)
    zeros = torch.randint(-half, half, scales.shape) * has_zeros
    parts = {"weight": codes.to(torch.int8)}
    if is_packed:
        parts = {"weight_packed": words(codes, bits), "weight_shape": torch.tensor(shape)}
    if has_zeros:
        stored = words(zeros.T, bits).T.contiguous() if is_packed else zeros.to(torch.int8)
        parts["weight_zero_point"] = stored
    values = (codes - spread(zeros, shape, span)) * spread(scales, shape, span)
    return parts | {"weight_scale": scales}, values


def fp4(shape, group):
    codes = torch.randint(16, shape)
    parts = {"weight_packed": (codes[:, ::2] | codes[:, 1::2] << 4).to(torch.uint8)}
    if group == 32:
        exponents = torch.randint(120, 123, (shape[0], shape[1] // 32))
        parts["weight_scale"], scales = exponents.to(torch.uint8), 2.0 ** (exponents - 127)
    else:
        parts["weight_scale"] = random_scales(shape, (1, 16), 100, torch.float8_e4m3fn)
        parts["weight_global_scale"] = 2.0 ** torch.randint(12, 14, (1,))
        scales = parts["weight_scale"].float() / parts["weight_global_scale"]
    return parts, E2M1[codes] * spread(scales, shape, (1, group))


def mxfp8(shape):
    codes = (50 * torch.randn(shape)).to(torch.float8_e4m3fn)
    exponents = torch.randint(115, 120, (shape[0], shape[1] // 32))
    values = codes.float() * spread(2.0 ** (exponents - 127), shape, (1, 32))
    return {"weight": codes, "weight_scale": exponents.to(torch.uint8)}, values


def compressed(*weights, **settings):
    groups = {f"group_{i}": {"targets": ["Linear"], "weights": x} for i, x in enumerate(weights)}
    return {"quant_method": "compressed-tensors", "config_groups": groups, **settings}


def save_layer(folder, parts, scheme):
    tensors = {f"layer.{name}": x for name, x in parts.items()}
    safetensors.torch.save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text("{}")
    edit_json(folder / "config.json", quantization_config=scheme)
    return Checkpoint(folder)


FP8 = {"quant_method": "fp8", "activation_scheme": "dynamic", "weight_block_size": [128, 128]}
INT4 = {"num_bits": 4, "type": "int", "group_size": 128, "actorder": "weight"}
INT8, FLOAT8 = {"num_bits": 8, "type": "int"}, {"num_bits": 8, "type": "float"}
NVFP4, MXFP4 = ({"num_bits": 4, "type": "float", "group_size": group} for group in (16, 32))
ZEROS, SHAPE = {"symmetric": False}, (131, 384)

# The type that a layer should come as, how it is made, and its config.
LAYERS = [
    ("fp8_e4m3_by_128", lambda: fp8(SHAPE, (128, 128), "weight_scale_inv"), FP8),
    ("fp8_e4m3_by_64", lambda: fp8((200, 192), (128, 128), "weight_scale_inv"), FP8),
    ("fp8_e4m3_per_channel", lambda: fp8(SHAPE, SHAPE, scale_shape=()), {"quant_method": "fp8"}),
    ("fp8_e4m3_per_channel", lambda: fp8(SHAPE, (1, 384)), {"quant_method": "fbgemm_fp8"}),
    ("fp8_e4m3_per_channel", lambda: fp8(SHAPE, SHAPE, scale_shape=1), compressed(FLOAT8)),
    (
        "fp8_e4m3_by_32",
        lambda: fp8(SHAPE, (64, 32)),
        compressed(FLOAT8 | {"block_structure": [64, 32]}),
    ),
    ("mxfp8", lambda: mxfp8(SHAPE), compressed(FLOAT8 | {"group_size": 32})),
    ("int4_by_128", lambda: integers(SHAPE, (1, 128), 4), compressed(INT4, INT8)),
    ("int4_by_256", lambda: integers((3, 512), (1, 512), 4), compressed(INT4 | {"group_size": -1})),
    ("int8_by_128", lambda: integers(SHAPE, (1, 384), 8), compressed(INT4, INT8)),
    ("int8_by_128", lambda: integers(SHAPE, SHAPE, 8, is_packed=False), compressed(INT8)),
    (
        "int4_by_128_asymmetric",
        lambda: integers(SHAPE, (1, 128), 4, has_zeros=True),
        compressed(INT4 | ZEROS),
    ),
    (
        "int8_by_64_asymmetric",
        lambda: integers(SHAPE, (1, 64), 8, has_zeros=True),
        compressed(INT8 | ZEROS | {"group_size": 64}),
    ),
    (
        "int8_by_128_asymmetric",
        lambda: integers(SHAPE, (1, 384), 8, is_packed=False, has_zeros=True),
        compressed(INT8 | ZEROS),
    ),
    ("nvfp4", lambda: fp4(SHAPE, 16), compressed(NVFP4)),
    ("mxfp4", lambda: fp4(SHAPE, 32), compressed(MXFP4)),
    ("FP32", lambda: integers((5, 21), (1, 21), 4, has_zeros=True), compressed(INT4 | ZEROS)),
]


@pytest.mark.parametrize(("type", "make", "scheme"), LAYERS, ids=[name for name, *_ in LAYERS])
def test_codes_and_scales_become_one_tensor_of_the_same_values(tmp_path, type, make, scheme):
    torch.manual_seed(0)
    parts, expected = make()
    (key, x), *others = save_layer(tmp_path, parts, scheme).tensors().items()
    assert (key, others, len(x.read())) == ("layer.weight", [], x.nbytes)
    if isinstance(x.dtype, Quantized):
        name = x.dtype.format.name
        values = dequantize(np.frombuffer(x.read(), np.uint8), x.dtype, x.shape)
    else:
        name, values = str(x.dtype), x.values()
    assert name == type
    np.testing.assert_array_equal(values, expected)


def assert_runs_as_its_values(folder, makers, scheme):
    """Quantize each layer whose name has a maker, and leave the others, as `ignore` does."""
    stored = {}

    def quantize(tensors):
        for key, x in tensors.items():
            layer = key.removesuffix(".weight")
            if make := makers.get(layer.rpartition(".")[2]):
                parts, tensors[key] = make(tuple(x.shape))
                parts["input_scale"] = torch.ones(1)
                stored.update({f"{layer}.{name}": part for name, part in parts.items()})
            else:
                stored[key] = x
        return tensors

    edit_tensors(folder, quantize)
    tokens = random_tokens(40)
    expected = reference_logits(reference_model(folder), tokens)
    edit_tensors(folder, lambda _: stored)
    edit_json(folder / "config.json", quantization_config=scheme)
    exact, kept = tw.llm.load(folder, weights="fp32"), tw.llm.load(folder)
    np.testing.assert_allclose(exact.logits(tokens), expected, atol=1e-4)
    assert kept.weight_bytes < 0.6 * exact.weight_bytes
    assert mean_kl(expected, kept.logits(tokens)) < 2e-3


@pytest.mark.slow
def test_a_model_of_mixed_schemes_runs_as_its_values(tmp_path):
    makers = {
        "q_proj": lambda shape: integers(shape, (1, 128), 4),
        "k_proj": lambda shape: integers(shape, (1, 128), 4, has_zeros=True),
        "v_proj": lambda shape: integers(shape, (1, 128), 8, has_zeros=True),
        "o_proj": lambda shape: fp8(shape, shape),
        "gate_proj": lambda shape: fp4(shape, 16),
        "up_proj": lambda shape: fp4(shape, 32),
        "down_proj": lambda shape: integers(shape, (1, shape[1]), 8, is_packed=False),
    }
    save_decoder(tmp_path, "llama", num_hidden_layers=1, hidden_size=128, intermediate_size=512)
    scheme = compressed(INT4, INT8 | ZEROS, FLOAT8, NVFP4, MXFP4, ignore=["lm_head"])
    assert_runs_as_its_values(tmp_path, makers, scheme)


@pytest.mark.slow
def test_experts_keep_their_own_scales(tmp_path):
    makers = {
        "gate_proj": lambda shape: fp8(shape, (32, 32)),
        "up_proj": lambda shape: fp8(shape, shape),
        "down_proj": lambda shape: fp4(shape, 16),
    }
    experts = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
    save_decoder(tmp_path, "qwen3_moe", num_hidden_layers=1, **experts)
    scheme = compressed(FLOAT8 | {"block_structure": [32, 32]}, NVFP4)
    assert_runs_as_its_values(tmp_path, makers, scheme)


@pytest.mark.parametrize(
    ("scheme", "cause"),
    [
        ({"quant_method": "gptq", "bits": 4}, "GPTQ"),
        ({"quant_method": "awq"}, "AWQ"),
        ({"load_in_4bit": True}, "bitsandbytes"),
        (compressed(INT4 | {"actorder": "group"}), "activation ordering"),
        (compressed(INT4 | {"num_bits": 3}), "3-bit int"),
        (compressed(INT4, format="marlin-24"), "marlin-24"),
        (compressed(INT4, sparsity_config={"format": "sparse-24-bitmask"}), "sparsity"),
        (compressed(INT4, transform_config={"config_groups": {"u": {}}}), "transforms"),
    ],
)
def test_a_scheme_that_cannot_be_read_is_named_from_the_config_alone(tmp_path, scheme, cause):
    with pytest.raises(UnsupportedError, match=cause):
        save_layer(tmp_path, {}, scheme).config(dict)


@pytest.mark.parametrize(
    ("changes", "error", "cause"),
    [
        ({"weight_g_idx": torch.arange(384)}, UnsupportedError, "activation ordering"),
        ({"weight_packed": torch.ones(SHAPE)}, UnsupportedError, "scales on FP32"),
        ({"weight_scale": None}, FormatError, "lacks codes, scales or zero points"),
        ({"weight_zero_point": None}, FormatError, "lacks codes, scales or zero points"),
        ({"weight_shape": None}, FormatError, "lacks weight_shape"),
        ({"weight_shape": torch.tensor([131, 192])}, FormatError, "48 words for 192"),
        ({"weight_scale": torch.ones(131, 6)}, FormatError, r"weight_scale.*\[131, 6\]"),
        ({"weight_zero_point": torch.ones(2, 3).int()}, FormatError, r"zero_point.*\[2, 3\]"),
    ],
)
def test_tensors_that_do_not_fit_together_are_named(tmp_path, changes, error, cause):
    parts = integers(SHAPE, (1, 128), 4, has_zeros=True)[0] | changes
    parts = {name: x for name, x in parts.items() if x is not None}
    with pytest.raises(error, match=cause):
        save_layer(tmp_path, parts, compressed(INT4 | ZEROS)).tensors()

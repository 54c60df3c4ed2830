"""A parameter has the same values however its checkpoint cuts it up."""

import numpy as np
import pytest
import torch
from checkpoints import edit_tensors, reference_model, save_decoder

import tilework as tw
from tilework.dtypes import INT8_BLOCKS, NVFP4, PLAIN_FORMATS, DType, Quantized
from tilework.errors import FormatError, UnsupportedError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.stored import StoredTensor
from tilework.models import read_model
from tilework.models.sources import Source

EXPERTS = "model.layers.0.mlp.experts"
PROJECTIONS = ("gate_proj", "up_proj", "down_proj")


def save_experts(folder):
    settings = {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 10}
    return save_decoder(folder, "qwen3_moe", num_hidden_layers=1, **settings)


@pytest.mark.parametrize("layout", ["one each", "stacked", "stacked and fused"])
def test_experts_are_read_from_each_layout(tmp_path, layout):
    experts = reference_model(save_experts(tmp_path)).model.layers[0].mlp.experts.state_dict()
    stacks = [*experts["gate_up_proj"].chunk(2, dim=1), experts["down_proj"]]
    stacks = dict(zip(PROJECTIONS, stacks, strict=True))
    tensors = {
        "one each": {f"{e}.{name}.weight": x[e] for name, x in stacks.items() for e in range(3)},
        "stacked": {f"{name}.weight": x for name, x in stacks.items()},
        "stacked and fused": experts,
    }[layout]
    own = {f"{EXPERTS}.{key}": x.clone().contiguous() for key, x in tensors.items()}
    edit_tensors(tmp_path, lambda all: {k: x for k, x in all.items() if EXPERTS not in k} | own)
    _, stored = read_model(Checkpoint(tmp_path))
    for name, stack in stacks.items():
        values = stored[f"{EXPERTS}.{name}.weight"].values()
        np.testing.assert_array_equal(values, stack.flatten(0, 1))


def test_a_missing_or_mistyped_expert_is_named(tmp_path):
    key = f"{EXPERTS}.1.up_proj.weight"
    edit_tensors(save_experts(tmp_path), lambda all: all | {key: all[key].to(torch.bfloat16)})
    with pytest.raises(UnsupportedError, match=key):
        read_model(Checkpoint(tmp_path))
    edit_tensors(tmp_path, lambda all: {k: x for k, x in all.items() if k != key})
    with pytest.raises(FormatError, match=key):
        read_model(Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("dtype", "count"),
    [
        (Quantized(INT8_BLOCKS), 2),
        (Quantized(PLAIN_FORMATS[DType.FP8_E4M3, "channel"], axis=-2), 2),
        (Quantized(NVFP4), 1),
    ],
    ids=str,
)
def test_quantized_rows_keep_their_values(tmp_path, dtype, count):
    parts, expected = [], []
    for seed in range(count):
        x = tw.asarray(np.random.default_rng(seed).standard_normal((5, 64)), dtype=tw.float32)
        x, path = tw.quantize(x, dtype.format, axis=dtype.axis), tmp_path / str(seed)
        path.write_bytes(x.buffer.read(x.nbytes).tobytes())
        parts.append(StoredTensor(path.name, dtype, (5, 64), path, 0, x.nbytes))
        expected.append(tw.dequantize(x).numpy()[1:4])

    source = Source([part.key for part in parts], (5, 64), slice(1, 4))
    rows = source.gather(parts, (3 * count, 64))
    x = tw.Tensor.from_storage(np.frombuffer(rows.read(), np.uint8), rows.shape, rows.dtype, "cpu")
    np.testing.assert_array_equal(tw.dequantize(x).numpy(), np.concatenate(expected))

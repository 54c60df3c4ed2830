"""Each row against PyTorch, on cases drawn from PyTorch's own table of operators, `op_db`."""

import copy
import random
import warnings
from collections import defaultdict

import pytest
import torch
from torch.testing import assert_close
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils import _pytree as pytree

from tilework.torch import partition
from tilework.torch.operators import ROWS, elementwise, find_row

ENTRIES = defaultdict(list)
for entry in op_db:
    ENTRIES[entry.name.removeprefix("nn.functional.")].append(entry)

# The entries that lead to rows of other names.
OTHER_NAMES = {
    "__getitem__": "index",
    "adaptive_avg_pool2d": "_adaptive_avg_pool2d",
    "adaptive_avg_pool3d": "_adaptive_avg_pool3d",
    "batch_norm": "_native_batch_norm_legit_no_training",
    "cdist": "_cdist_forward",
    "conv1d": "convolution",
    "conv2d": "convolution",
    "conv_transpose2d": "convolution",
    "double": "_to_copy",
    "group_norm": "native_group_norm",
    "interpolate": "upsample_bicubic2d _unsafe_index",
    "log_softmax": "_log_softmax",
    "max_pool2d": "max_pool2d_with_indices",
    "max_pool3d": "max_pool3d_with_indices",
    "pad": "reflection_pad1d reflection_pad2d reflection_pad3d "
    "replication_pad1d replication_pad2d replication_pad3d",
    "scaled_dot_product_attention": "_scaled_dot_product_flash_attention_for_cpu",
    "softmax": "_softmax",
    "zero_": "zero",
}
# Rows without an entry, or whose values are undefined. The other test files reach these.
UNLISTED = """
    __lshift__ __rshift__ _native_multi_head_attention _transformer_encoder_layer_fwd
    _unsafe_index_put _unsafe_view alias copy detach empty empty_like empty_permuted empty_strided
    lift_fresh_copy new_empty new_empty_strided prims::convert_element_type prims::iota
    upsample_bilinear2d upsample_linear1d upsample_trilinear3d upsample_bicubic2d_backward
    upsample_bilinear2d_backward upsample_linear1d_backward upsample_trilinear3d_backward
"""

# The entries whose gradients lead to backward rows.
GRADIENTS = {
    "adaptive_avg_pool2d": "_adaptive_avg_pool2d_backward",
    "adaptive_avg_pool3d": "_adaptive_avg_pool3d_backward",
    "adaptive_max_pool2d": "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d": "adaptive_max_pool3d_backward",
    "avg_pool2d": "avg_pool2d_backward",
    "avg_pool3d": "avg_pool3d_backward",
    "conv1d": "convolution_backward",
    "conv2d": "convolution_backward",
    "conv_transpose2d": "convolution_backward",
    "cross_entropy": "_log_softmax_backward_data",
    "embedding": "embedding_dense_backward",
    "gelu": "gelu_backward",
    "grid_sampler_2d": "grid_sampler_2d_backward",
    "layer_norm": "native_layer_norm_backward",
    "log_softmax": "_log_softmax_backward_data",
    "max_pool2d": "max_pool2d_with_indices_backward",
    "max_pool3d": "max_pool3d_with_indices_backward",
    "nll_loss": "nll_loss_backward nll_loss2d_backward",
    "scaled_dot_product_attention": "_scaled_dot_product_flash_attention_for_cpu_backward",
    "softmax": "_softmax_backward_data",
}

NAMES = {name.partition(".")[0] for name in ROWS}
CASES = {name: name for name in sorted(NAMES & ENTRIES.keys() - {*UNLISTED.split()})} | OTHER_NAMES
ELEMENTWISE = {
    name for name in CASES if ROWS.get(name) and ROWS[name].__module__ == elementwise.__name__
}


def test_every_row_is_accounted_for():
    assert {*" ".join([*CASES.values(), *GRADIENTS.values(), UNLISTED]).split()} == NAMES


def draw(entry, dtype, count, **options):
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    cases = entry.sample_inputs("cpu", dtype, **options)
    cases = [x for x in cases if not (x.kwargs.get("dropout_p") or x.kwargs.get("sparse"))]
    return random.Random(0).sample(cases, min(count, len(cases)))


def compute(cases, backend):
    """All the cases as one graph, which Dynamo need not look into."""
    leaves, structure = pytree.tree_flatten([(x.input, x.args, x.kwargs) for _, x in cases])
    places = [place for place, x in enumerate(leaves) if isinstance(x, torch.Tensor)]

    @torch.compiler.allow_in_graph
    def results(*tensors):
        given = dict(zip(places, tensors, strict=True))
        calls = pytree.tree_unflatten([given.get(*pair) for pair in enumerate(leaves)], structure)
        pairs = zip(cases, calls, strict=True)
        return pytree.tree_leaves([entry.op(x, *a, **k) for (entry, _), (x, a, k) in pairs])

    function = torch.compile(lambda *x: results(*x), backend=backend) if backend else results
    inputs = [copy.deepcopy(leaves[place]) for place in places]
    with warnings.catch_warnings(action="ignore"):
        outputs = function(*inputs)
        if sources := [x for x in inputs if x.requires_grad]:
            seeds = [
                (y, torch.arange(y.numel()).cos().view(y.shape)) for y in outputs if y.requires_grad
            ]
            loss = sum((y * seed).sum() for y, seed in seeds)
            return [*outputs, *torch.autograd.grad(loss, sources, materialize_grads=True)]
        return outputs


@pytest.fixture
def translated(monkeypatch):
    """The rows that have run."""
    translated, translate = set(), partition.translate

    def record(call, tensor_of):
        result = translate(call, tensor_of)
        translated.add(find_row(call.node.target))
        return result

    monkeypatch.setattr(partition, "translate", record)
    return translated


def assert_agrees(cases, translated, names):
    for got, expected in zip(compute(cases, "tilework"), compute(cases, None), strict=True):
        tolerance = {torch.float32: 1e-4, torch.bfloat16: 2e-2}.get(expected.dtype)
        assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    assert translated & {row for key, row in ROWS.items() if key.partition(".")[0] in names.split()}


@pytest.mark.slow
@pytest.mark.parametrize("name", CASES)
def test_a_row_agrees_with_pytorch(name, translated):
    counts = {torch.float32: 3 if len(ENTRIES[name]) < 3 else 2, torch.int64: 1}
    if name in ELEMENTWISE:
        counts = dict.fromkeys([torch.float32, torch.bfloat16, torch.int64, torch.bool], 1)
    cases = [
        (entry, case)
        for entry in ENTRIES[name]
        for dtype, count in counts.items()
        for case in draw(entry, dtype, count)
    ]
    assert_agrees(cases, translated, CASES[name])


@pytest.mark.slow
@pytest.mark.parametrize("name", GRADIENTS)
def test_a_backward_row_agrees_with_pytorch(name, translated):
    count = {"embedding": 20, "nll_loss": 8, "scaled_dot_product_attention": 5}.get(name, 3)
    cases = [
        (entry, case)
        for entry in ENTRIES[name]
        for case in draw(entry, torch.float32, count, requires_grad=True)
    ]
    assert_agrees(cases, translated, GRADIENTS[name])

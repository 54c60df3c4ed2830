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
    upsample_bilinear2d upsample_linear1d upsample_trilinear3d
"""

NAMES = {name.partition(".")[0] for name in ROWS}
CASES = {name: name for name in sorted(NAMES & ENTRIES.keys() - {*UNLISTED.split()})} | OTHER_NAMES
ELEMENTWISE = {
    name for name in CASES if ROWS.get(name) and ROWS[name].__module__ == elementwise.__name__
}


def test_every_row_is_accounted_for():
    assert {*" ".join(CASES.values()).split(), *UNLISTED.split()} == NAMES


def draw(entry, dtype, count):
    if dtype not in entry.supported_dtypes("cpu"):
        return []
    cases = [x for x in entry.sample_inputs("cpu", dtype) if not x.kwargs.get("dropout_p")]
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
    with warnings.catch_warnings(action="ignore"):
        return function(*[copy.deepcopy(leaves[place]) for place in places])


@pytest.mark.parametrize("name", CASES)
def test_a_row_agrees_with_pytorch(name, monkeypatch):
    translated, translate = set(), partition.translate

    def record(call, tensor_of):
        result = translate(call, tensor_of)
        translated.add(find_row(call.node.target))
        return result

    monkeypatch.setattr(partition, "translate", record)
    counts = {torch.float32: 3 if len(ENTRIES[name]) < 3 else 2, torch.int64: 1}
    if name in ELEMENTWISE:
        counts = dict.fromkeys([torch.float32, torch.bfloat16, torch.int64, torch.bool], 1)
    cases = [
        (entry, case)
        for entry in ENTRIES[name]
        for dtype, count in counts.items()
        for case in draw(entry, dtype, count)
    ]
    for got, expected in zip(compute(cases, "tilework"), compute(cases, None), strict=True):
        tolerance = {torch.float32: 1e-4, torch.bfloat16: 2e-2}.get(expected.dtype)
        assert_close(got, expected, rtol=tolerance, atol=tolerance, equal_nan=True)
    wanted = CASES[name].split()
    assert translated & {row for key, row in ROWS.items() if key.partition(".")[0] in wanted}

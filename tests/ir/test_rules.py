import itertools

import numpy as np
import pytest
import torch
from torch.nn import functional

from tilework.dtypes import INT4_BLOCKS, INT8_ACTIVATIONS, DType, Quantized
from tilework.errors import (
    ArgumentError,
    DTypeError,
    IndexOutOfRangeError,
    InvalidIndexError,
    RegistryError,
    ShapeError,
)
from tilework.ir import OPERATIONS, Graph, GraphBuilder, TensorType, evaluate, symbol

T = symbol("T")
WINDOW = {"stride": (2, 1), "padding": (1, 0), "dilation": (1, 2)}
PAIRED = {**WINDOW, "padding": ((1, 1), (0, 0))}


def ints(*shape, dtype=DType.INT64):
    return TensorType(shape, dtype)


def apply(name, operands, attributes):
    """Operands are types, or the shapes of FP32 tensors."""
    builder = GraphBuilder()
    types = [x if isinstance(x, TensorType) else (x, DType.FP32) for x in operands]
    results = builder.apply_many(name, *(builder.input(*x) for x in types), **attributes)
    graph = builder.build(results)
    assert Graph.from_bytes(graph.to_bytes()) == graph
    return [result.type for result in results]


# fmt: off
AGAINST_TORCH = [
    ("add", [(3, 1, 5), (0, 1)], {}, torch.add),
    ("less", [(3, 1), (4,)], {}, torch.less),
    ("reshape", [(4, 6)], {"shape": (2, -1, 3)}, lambda x: x.reshape(2, -1, 3)),
    ("permute_dims", [(2, 3, 4)], {"axes": (-1, 0, 1)}, lambda x: x.permute(2, 0, 1)),
    ("swap_dims", [(2, 3, 4)], {"axes": (2, 0)}, lambda x: x.swapaxes(2, 0)),
    ("broadcast_to", [(3, 1)], {"shape": (2, 3, 4)}, lambda x: x.expand(2, 3, 4)),
    ("unfold", [(9, 2)], {"axis": 0, "size": 4, "step": 2}, lambda x: x.unfold(0, 4, 2)),
    ("tile", [(2, 3)], {"repetitions": (2, 4)}, lambda x: x.tile(2, 4)),
    ("concat", [(2, 3), (2, 0), (2, 5)], {"axis": -1}, lambda *xs: torch.cat(xs, -1)),
    ("take", [(2, 3, 4), ints(5, 6)], {"axis": 1}, lambda x, i: x[:, i]),
    ("put", [(3, 4), ints(2), (2, 4)], {"axis": 0}, lambda x, i, v: x.index_copy(0, i, v)),
    ("take_along_axis", [(3, 4), ints(1, 7)], {}, lambda x, i: x.take_along_dim(i, -1)),
    ("put_along_axis", [(3, 4), ints(3, 2), (3, 2)], {"axis": 1},
     lambda x, i, v: x.scatter(1, i, v)),
    ("sum", [(2, 3, 4)], {"axes": (2, 0), "keepdims": True}, lambda x: x.sum((2, 0), True)),
    ("any", [(2, 3)], {"axes": (0,)}, lambda x: x.any(0)),
    ("argmax", [(2, 3)], {"axis": 1}, lambda x: x.argmax(1)),
    ("max_with_indices", [(2, 3)], {"axis": 0}, lambda x: x.max(0)),
    ("argsort", [(2, 3)], {}, torch.argsort),
    ("top_k", [(2, 9)], {"k": 4}, lambda x: x.topk(4)),
    ("matmul", [(5, 1, 2, 3), (4, 3, 6)], {}, torch.matmul),
    ("matmul", [(3,), (4, 3, 6)], {}, torch.matmul),
    ("matmul", [(2, 3), (3,)], {}, torch.matmul),
    ("matmul", [(3,), (3,)], {}, torch.matmul),
    ("cross", [(4, 3), (1, 3)], {}, torch.linalg.cross),
    ("grid_sample", [(2, 3, 4, 5), (2, 6, 7, 2)], {},
     lambda x, grid: functional.grid_sample(x, grid, align_corners=False)),
    ("linear", [(2, 5, 3), (4, 3)], {}, functional.linear),
    ("embedding", [(9, 4), ints(2, 3)], {}, lambda table, ids: table[ids]),
    ("attention", [(2, 3, 8), (1, 5, 8), (1, 5, 4)], {"scale": 1.0},
     functional.scaled_dot_product_attention),
    ("cross_entropy", [(4, 9), ints(4)], {},
     lambda x, y: functional.cross_entropy(x, y, reduction="none")),
    ("conv2d", [(2, 4, 9, 8), (6, 2, 3, 2)], {**PAIRED, "groups": 2},
     lambda x, w: functional.conv2d(x, w, groups=2, **WINDOW)),
    ("conv_transpose2d", [(2, 4, 9, 8), (4, 3, 3, 2)], {**PAIRED, "output_padding": (1, 0)},
     lambda x, w: functional.conv_transpose2d(x, w, output_padding=(1, 0), **WINDOW)),
    ("avg_pool1d", [(2, 3, 10)],
     {"window": (3,), "stride": (2,), "padding": ((1, 1),), "dilation": (1,)},
     lambda x: functional.avg_pool1d(x, 3, 2, 1)),
    ("max_pool2d_with_indices", [(2, 3, 9, 8)], {**PAIRED, "window": (3, 2)},
     lambda x: functional.max_pool2d(x, (3, 2), return_indices=True, **WINDOW)),
    ("adaptive_avg_pool2d", [(2, 3, 9, 8)], {"size": (2, 5)},
     lambda x: functional.adaptive_avg_pool2d(x, (2, 5))),
    ("interpolate", [(2, 3, 4)], {"size": (9,)}, lambda x: functional.interpolate(x, 9)),
]
# fmt: on


@pytest.mark.parametrize(("name", "operands", "attributes", "reference"), AGAINST_TORCH)
def test_result_types_match_torch(name, operands, attributes, reference):
    tensors = [
        torch.zeros(x.shape, dtype=torch.int64) if isinstance(x, TensorType) else torch.zeros(x)
        for x in operands
    ]
    expected = reference(*tensors)
    expected = expected if isinstance(expected, tuple) else [expected]
    results = apply(name, operands, attributes)
    assert results == [(x.shape, DType.parse(str(x.dtype))) for x in expected]

    if f"{name}_backward" in OPERATIONS and OPERATIONS[f"{name}_backward"].gradients:
        gradients = apply(f"{name}_backward", [results[0], *operands], attributes)
        assert [x.shape for x in gradients] == [x.shape for x in tensors if x.is_floating_point()]


def test_language_model_operations_keep_a_symbolic_length():
    pages, spans = symbol("P"), symbol("B")
    indices = ints(T, dtype=DType.INT32)
    keys = TensorType((pages, 2, 8, 16), DType.FP16)
    values = TensorType((pages, 2, 16, 8), DType.FP16)
    tables = [ints(spans + 1, dtype=DType.INT32), ints(spans, 4, dtype=DType.INT32)]
    x = TensorType((T, 64), Quantized(INT8_ACTIVATIONS))
    q = TensorType((T, 6, 8), DType.FP32)

    assert apply("linear", [x, TensorType((5, 64), Quantized(INT4_BLOCKS))], {}) == [
        ((T, 5), DType.FP32)
    ]
    assert apply("rope", [q, (T, 4), (T, 4)], {}) == [q]
    assert apply("write_pages", [keys, (T, 2, 8), indices], {"transposed": True}) == [keys]
    assert apply("paged_attention", [q, keys, values, indices, *tables], {"scale": 1.0}) == [q]
    assert apply("sample", [(T, 9), (T,), indices, (T,), (T,), ints(T), indices], {}) == [indices]
    assert apply("reshape", [q], {"shape": (-1, 16)})[0].shape == (3 * T, 16)


def test_attributes_are_recorded_in_one_form():
    builder = GraphBuilder()
    x = builder.input((2, 3, 4), DType.FP32)
    (op,) = builder.build([builder.apply("sum", x, axes=[-1, 0])]).operations
    assert dict(op.attributes) == {"axes": (0, 2), "keepdims": False}


@pytest.mark.parametrize(
    ("name", "operands", "attributes", "error", "message"),
    [
        ("add", [(2, 3), (4,)], {}, ShapeError, r"add\(FP32\[2, 3\], FP32\[4\]\): sizes 3 and 4"),
        ("add", [(T,), (4,)], {}, ShapeError, "sizes T and 4"),
        ("add", [(2,)], {}, ArgumentError, "takes 2 operands"),
        ("ad", [], {}, RegistryError, "add"),
        ("bitwise_and", [(2,), (2,)], {}, DTypeError, "integers"),
        ("softmax", [(2,)], {"axis": 1}, ShapeError, "axis 1 does not exist"),
        ("softmax", [(2,)], {"dim": 0}, ArgumentError, "axis"),
        ("sum", [(2, 2)], {"axes": (0, -2)}, ShapeError, "repeats"),
        ("max", [(0,)], {"axes": (0,)}, ShapeError, "empty"),
        ("reshape", [(T, 3)], {"shape": (-1, 2)}, ShapeError, r"3\*T elements"),
        ("reshape", [(6,)], {"shape": (-2, -3)}, ShapeError, "negative"),
        ("take", [(3,), (2,)], {"axis": 0}, DTypeError, "indices must be integers"),
        ("linear", [(2, 3), (3, 4)], {}, ShapeError, r"weight must have shape \[3, 3\]"),
        ("gelu", [(2,)], {"approximate": "fast"}, ArgumentError, "none, tanh"),
        ("quantize", [(33,)], {"dtype": Quantized(INT4_BLOCKS)}, ShapeError, "multiple of 32"),
        ("exp", [TensorType((32,), Quantized(INT4_BLOCKS))], {}, DTypeError, "dequantize"),
    ],
)
def test_a_mistake_names_the_operation_and_its_cause(name, operands, attributes, error, message):
    with pytest.raises(error, match=message):
        apply(name, operands, attributes)


def selected(index, length, sizes):
    """The positions that the recorded slice reads."""
    builder = GraphBuilder()
    graph = builder.build([builder.input((length,), DType.FP32)[index]])
    if not graph.operations:
        return list(range(evaluate(length, sizes)))
    (start,), (step,), (size,) = map(graph.operations[0].attribute, ("starts", "steps", "shape"))
    return [evaluate(start, sizes) + step * i for i in range(evaluate(size, sizes))]


def test_slices_select_what_pythons_do():
    bounds = [None, -9, -5, -2, -1, 0, 1, 3, 5, 9]
    for start, stop, step in itertools.product(bounds, bounds, [None, 2, 3, -1, -2]):
        for length in (0, 1, 5):
            index = slice(start, stop, step)
            assert selected(index, length, {}) == list(range(length))[index]


@pytest.mark.parametrize("index", np.s_[1:, :-1, -2:, ::2, ::-1, :3, 1:-1:3, 2::-1])
def test_slices_of_a_symbolic_axis_select_what_pythons_do(index):
    for length in (3, 4, 11):
        assert selected(index, T, {"T": length}) == list(range(length))[index]


def test_integers_ellipses_and_new_axes_index_as_in_numpy():
    x = GraphBuilder().input((2, 3, 4), DType.FP32)
    for index in [1, (), (..., -1), (None, 0, ..., None), (0, np.int64(1), 2)]:
        assert x[index].shape == np.zeros((2, 3, 4))[index].shape
    for index in [2, -3, (0, 0, 0, 0), (..., ...)]:
        with pytest.raises(IndexOutOfRangeError):
            x[index]
    with pytest.raises(InvalidIndexError, match="integer arrays"):
        x[[0, 1]]

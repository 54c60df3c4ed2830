import copy
import pickle

import numpy as np
import pytest

from tilework import ir
from tilework.dtypes import INT4_BLOCKS, DType, Quantized
from tilework.errors import ArgumentError, FormatError, TraceError
from tilework.ir import GraphBuilder, OperationIr, Scalar, TensorIr, TensorStatus, symbol


def one_of_each_variant():
    builder = GraphBuilder()
    shape = (symbol("n"), 32)
    x, i, b = (builder.input(shape, dtype) for dtype in (DType.FP16, DType.INT8, DType.BOOL))
    attributes = {"type": Quantized(INT4_BLOCKS), "all": (shape, DType.BF16, "bfloat16", None, 1.5)}
    (custom,) = builder.custom("mine", [x], [x.type], attributes, [builder.build([-x])])
    nodes = [x.T, i.T, b.T, x * float("nan"), i + 1, ~b, i << 1, x.apply("exp", x)]
    graph = builder.build([*nodes, x.apply("softmax", x), custom])
    return [*graph.operations, ir.Init.of(x.tensor), ir.Drop.of(x.tensor)]


def test_family_and_element_type_choose_the_variant():
    operations = {type(op).__name__: op for op in one_of_each_variant()}
    assert len(ir.VARIANTS) == 12
    assert {name: op.name for name, op in operations.items()} == {
        **dict.fromkeys(["BaseFloat", "BaseInt", "BaseBool"], "permute_dims"),
        "NumericFloat": "multiply",
        "NumericInt": "add",
        "Bool": "logical_not",
        "Int": "bitwise_left_shift",
        "Float": "exp",
        "Module": "softmax",
        "Custom": "mine",
        "Init": "init",
        "Drop": "drop",
    }
    assert operations["Float"].dtype is operations["NumericFloat"].dtype is DType.FP16
    assert operations["NumericInt"].dtype is DType.INT8


@pytest.mark.parametrize("op", one_of_each_variant(), ids=lambda op: type(op).__name__)
def test_every_variant_compares_hashes_copies_prints_and_serializes(op):
    twins = [copy.copy(op), copy.deepcopy(op), pickle.loads(pickle.dumps(op))]
    for twin in [*twins, OperationIr.from_bytes(op.to_bytes())]:
        assert (twin, hash(twin), str(twin)) == (op, hash(op), str(op))
    assert one_of_each_variant().count(op) == 1
    assert op.nodes() == op.inputs() + op.outputs()
    assert all(x.status is TensorStatus.NOT_INIT for x in op.outputs())
    with pytest.raises(FormatError):
        OperationIr.from_bytes(op.to_bytes()[:-2])


def test_scalars_and_attributes_compare_by_type_and_bits():
    values = [1, 1.0, True, 0.0, -0.0, float("nan")]
    for make in (Scalar, lambda value: ir.Attributes({"x": (value,)})):
        assert len({make(value) for value in [*values, *values, float("nan")]}) == len(values)


def test_mark_read_only_returns_what_it_changed_once():
    a, b, c = (TensorIr(i, (2,), DType.FP32, TensorStatus.READ_WRITE) for i in range(3))
    c = c.with_status(TensorStatus.READ_ONLY)
    op = ir.make_operation("clip", [a, b, c], {}, iter([3]))
    assert op.mark_read_only([0, 2, 3]) == [a]
    assert op.inputs() == (a.with_status(TensorStatus.READ_ONLY), b, c)
    assert op.mark_read_only([0, 2, 3]) == []


@pytest.mark.parametrize(
    ("dtype", "function", "result"),
    [
        (DType.BF16, lambda x: 2 * x + 0.5, DType.BF16),
        (DType.INT8, lambda x: x + np.int64(1), DType.INT8),
        (DType.INT8, lambda x: x * 0.5, DType.FP32),
        (DType.INT32, lambda x: x / x, DType.FP32),
        (DType.BOOL, lambda x: x + 1, DType.INT64),
        (DType.BOOL, lambda x: True & x, DType.BOOL),
        (DType.FP16, lambda x: x - x.astype(DType.BF16), DType.FP32),
        (DType.FP16, lambda x: x.apply("where", x > 0, 1, 2), DType.INT64),
    ],
)
def test_the_builder_promotes_operands(dtype, function, result):
    builder = GraphBuilder()
    y = function(builder.input((3,), dtype))
    assert y.dtype is result
    builder.build([y]).validate()


def test_scalars_take_their_tensors_kind():
    builder = GraphBuilder()
    x = builder.input((3,), DType.FP32)
    assert builder.build([2 - x]).operations[0].operands == (Scalar(2.0), x.tensor)
    with pytest.raises(ArgumentError, match="300 does not fit in UINT8"):
        builder.input((3,), DType.UINT8) + 300


def test_a_node_has_no_truth_and_stays_in_its_graph():
    x, other = GraphBuilder().input((), DType.FP32), GraphBuilder().input((), DType.FP32)
    with pytest.raises(TraceError, match="where"):
        bool(x > 0)
    with pytest.raises(TraceError, match="not a node of this graph"):
        x + other

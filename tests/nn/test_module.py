import pytest
import torch

import tilework as tw
from tilework import nn


def build(library, base):
    model = base()
    model.embed = library.Embedding(11, 32)
    layers = [library.Linear(32, 6), library.Linear(6, 4, bias=False)]
    model.layers = layers if library is nn else library.ModuleList(layers)
    model.norm, model.final = library.LayerNorm(4), library.RMSNorm(4)
    return model


def test_parameters_have_pytorchs_names_and_shapes():
    ours, theirs = build(nn, nn.Module), build(torch.nn, torch.nn.Module)
    ours._table = nn.parameter(3)
    assert [(name, x.shape) for name, x in ours.named_parameters().items()] == [
        (name, x.shape) for name, x in theirs.named_parameters()
    ]


def test_a_model_traces_with_its_weights_as_inputs():
    layer = nn.Linear(32, 6)

    def forward(x, weight, bias):
        layer.load_parameters({"weight": weight, "bias": bias})
        return layer(x)

    tokens = tw.symbol("tokens")
    weight = tw.TensorSpec((6, 32), tw.Quantized(tw.dtypes.INT4_BLOCKS))
    bias = tw.TensorSpec((6,), tw.bfloat16)
    graph = tw.trace(forward, tw.TensorSpec((tokens, 32), tw.float32), weight, bias)
    assert [op.name for op in graph.operations] == ["linear", "cast", "add"]
    assert graph.outputs[0].type == ((tokens, 6), tw.float32)


def test_a_bad_load_names_the_parameter_and_changes_nothing():
    model = build(nn, nn.Module)
    before = model.named_parameters()
    with pytest.raises(tw.ArgumentError, match=r"'layers\.1\.bias'"):
        model.load_parameters({"layers.1.bias": nn.parameter(4)})
    good = tw.TensorSpec((4,), tw.float16)
    with pytest.raises(tw.ShapeError, match=r"norm\.bias must have shape \[4\]"):
        model.load_parameters({"norm.weight": good, "norm.bias": nn.parameter(5)})
    assert model.named_parameters() == before


def test_calling_before_loading_is_explained():
    with pytest.raises(tw.ArgumentError, match="load_parameters"):
        tw.trace(nn.RMSNorm(4), tw.TensorSpec((4,), tw.float32))

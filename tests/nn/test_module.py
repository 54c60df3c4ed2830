import copy
import pickle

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
    before = model.state_dict()
    with pytest.raises(tw.ArgumentError, match=r"'layers\.1\.bias'"):
        model.load_parameters({"layers.1.bias": nn.parameter(4)})
    for load in (model.load_parameters, model.load_state_dict):
        with pytest.raises(tw.ShapeError, match=r"norm\.bias must have shape \[4\]"):
            load(before | {"norm.weight": tw.zeros(4), "norm.bias": tw.zeros(5)})
    partial = {"norm.weight": tw.zeros(4), "extra": tw.zeros(1)}
    with pytest.raises(tw.ArgumentError, match=r"lacks 'embed\.weight'.*unknown keys 'extra'"):
        model.load_state_dict(partial)
    assert all(x.value is before[name].value for name, x in model.named_parameters().items())
    missing, unexpected = model.load_state_dict(partial, strict=False)
    assert (len(missing), unexpected, model.norm.weight.tolist()) == (6, ["extra"], [0] * 4)


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.head = nn.Embedding(5, 4), nn.Linear(4, 5)
        self.head.weight = self.embed.weight
        self.body = nn.Sequential(nn.BatchNorm1d(4), nn.Dropout(0.25), nn.relu)
        self.register_buffer("table", tw.ones(4), persistent=False)

    def forward(self, ids):
        return self.head(self.body(self.embed(ids) * self.table))


def test_a_tied_tensor_is_one_parameter_under_two_keys():
    model = Tied()
    names = ["embed.weight", "head.bias", "body.0.weight", "body.0.bias"]
    assert [*model.named_parameters()] == [*model.trainable_parameters()] == names
    assert [*model.named_buffers()][:2] == ["table", "body.0.running_mean"]
    assert "head.weight" in model.state_dict() and "table" not in model.state_dict()
    model.load_parameters({"embed.weight": tw.ones((5, 4))})
    assert model.head.weight is model.embed.weight


def test_freezing_goes_by_pattern_and_follows_ties():
    model = Tied()
    assert [*model.freeze().unfreeze("*.bias").trainable_parameters()] == [
        "head.bias",
        "body.0.bias",
    ]
    model.unfreeze().head.freeze()
    assert [*model.trainable_parameters()] == ["body.0.weight", "body.0.bias"]
    with pytest.raises(tw.ArgumentError, match="heads"):
        model.freeze("heads.*")


def test_a_state_goes_through_a_file_and_is_a_snapshot(tmp_path):
    model, other, ids = Tied(), Tied().eval(), tw.asarray([0, 3, 4])
    model(ids)
    state, expected = model.state_dict(), model.eval()(ids)
    model.head.bias += 1
    tw.save(tmp_path / "model", state)
    other.load_state_dict(tw.load(tmp_path / "model"))
    for each in (other, copy.deepcopy(other), pickle.loads(pickle.dumps(other))):
        assert each(ids).tolist() == expected.tolist()
        assert each.head.weight is each.embed.weight and not each.body[1].training


def test_moving_and_converting_keep_the_tensors(device):
    model = Tied()
    weight = model.embed.weight
    model.to(device).to(tw.bfloat16)
    assert model.head.weight is weight and (weight.device, weight.dtype) == (device, tw.bfloat16)
    count = model.body[0].num_batches_tracked
    assert (count.device, count.dtype) == (device, tw.int64)


def test_call_and_forward_are_each_other():
    class Twice(nn.Flatten):
        def forward(self, x):
            return super().forward(x), super().__call__(x)

    assert [y.shape for y in Twice(0)(tw.ones((2, 3)))] == [(6,), (6,)]
    with pytest.raises(tw.UnsupportedError, match="__call__"):
        nn.Module()(1)


def test_a_call_that_goes_through_forward_is_not_replaced():
    class Doubling(nn.Module):
        def __call__(self, x):
            return 2 * self.forward(x)

    class Next(Doubling):
        def forward(self, x):
            return x + 1

    class Negated(Next):
        def __call__(self, x):
            return -super().__call__(x)

    assert (Next()(1), Negated()(1), Negated().forward(1)) == (4, -4, 2)


def test_a_module_that_is_wrapped_or_private_is_trained_switched_and_copied():
    model = nn.Sequential(tw.recompute(nn.Linear(2, 2, bias=False)), tw.jit(nn.BatchNorm1d(2)))
    model._last, x = nn.PReLU(), tw.asarray([[1.0, 2.0], [3.0, 5.0]])
    twins = copy.deepcopy(model.eval()), pickle.loads(pickle.dumps(model))
    gradients = tw.jit(tw.grad(lambda model: model(x).sum()))(model)
    assert [*gradients] == ["0.weight", "1.weight", "1.bias", "_last.weight"]
    assert gradients["0.weight"].numpy().any() and not any(x.training for x in model.modules())
    expected = model(x).tolist()
    nn.init.zeros_(model.parameters()[0])
    assert [twin(x).tolist() for twin in twins] == [expected] * 2 and model(x).tolist() != expected


def test_a_cycle_or_a_key_that_is_an_attribute_is_refused():
    model = nn.Sequential(nn.ReLU())
    model[0].parent = model
    with pytest.raises(tw.ArgumentError, match="inside itself"):
        model.parameters()
    with pytest.raises(tw.ArgumentError, match="'train'"):
        nn.ModuleDict({"train": nn.ReLU()})


def test_a_jitted_function_loads_a_state_that_it_has_computed():
    target, x = nn.Linear(1, 1, bias=False), tw.ones((1, 1))
    tw.jit(lambda x: target.load_state_dict({"weight": x * 3}) is None)(x)
    assert target.weight.item() == 3


def test_the_repr_shows_the_tree_and_the_settings():
    model = nn.ModuleDict({"net": nn.Sequential(nn.Linear(2, 3), nn.Dropout(0.1))})
    assert repr(model).splitlines() == [
        "ModuleDict(",
        "  (net): Sequential(",
        "    (0): Linear(in_features=2, out_features=3)",
        "    (1): Dropout(p=0.1)",
        "  )",
        ")",
    ]


def test_initialization_is_seeded_and_waits_until_it_is_needed():
    def layers():
        tw.manual_seed(3)
        return [nn.Linear(4, 4) for _ in range(200)]

    with tw.profile() as profile:
        first, second, vast = layers(), layers(), nn.Linear(1 << 20, 1 << 20)
    assert not profile.runs and vast.weight.shape == (1 << 20, 1 << 20)
    assert second[7].weight.tolist() == first[7].weight.tolist() != first[8].weight.tolist()

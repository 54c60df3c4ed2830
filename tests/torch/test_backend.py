import copy
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import tilework as tw
from tilework.torch import FallbackWarning

pytestmark = pytest.mark.filterwarnings("error::tilework.torch.FallbackWarning")


def compiled(function, options=None, **settings):
    return torch.compile(function, backend="tilework", options=options, **settings)


def assert_agrees(function, *calls, tolerance=1e-4, **settings):
    """In values, types and strides."""
    fast = compiled(function, **settings)
    with torch.no_grad():
        for arguments in calls:
            got, expected = fast(*arguments), function(*arguments)
            assert_close(got, expected, rtol=tolerance, atol=tolerance, check_stride=True)


def perceptron():
    return nn.Sequential(nn.Linear(64, 96), nn.GELU(), nn.LayerNorm(96), nn.Linear(96, 32))


def convolutions():
    layers = nn.Conv2d(8, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU(inplace=True)
    return nn.Sequential(*layers, nn.MaxPool2d(2), nn.AdaptiveAvgPool2d(1)).eval()


@pytest.mark.slow
def test_pytorch_finds_the_back_end_and_needs_no_compiler():
    script = (
        "import torch; f = torch.compile(lambda x: x.sin() + 1, backend='tilework');"
        "print(f(torch.zeros(2)).tolist())"
    )
    environment = os.environ | {"PATH": "", "CXX": "absent"}
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, env=environment)
    assert done.stdout.strip() == b"[1.0, 1.0]", done.stderr


def test_a_module_runs_on_every_device(device):
    assert_agrees(perceptron(), [torch.randn(3, 5, 64)], options={"device": device})


@pytest.mark.parametrize(
    "options", [{"precision": "int3"}, {"threads": 0}, {"device": "abacus"}, {"max_autotune": True}]
)
def test_a_bad_option_is_named(options):
    with pytest.raises(Exception, match=r"int3|threads|abacus|max_autotune") as caught:
        compiled(torch.sin, options)(torch.ones(2))
    assert isinstance(caught.value.inner_exception, tw.TileworkError)


@pytest.mark.parametrize("precision", ["bf16", "int8"])
@torch.no_grad()
def test_a_lower_precision_is_close_but_not_exact(precision):
    module, x = perceptron(), torch.randn(32, 64)
    got, expected = compiled(module, {"precision": precision})(x), module(x)
    assert F.cosine_similarity(got, expected).min() > 0.99
    assert (got - expected).abs().max() > 1e-4


@torch.no_grad()
def test_threads_follow_pytorchs_setting_unless_given(monkeypatch):
    device, asked = tw.runtime.get_device(), []
    load = device.load
    monkeypatch.setattr(device, "load", lambda code, count=None: asked.append(count) or load(code))
    monkeypatch.setenv("TILEWORK_THREADS", "8")
    follows, fixed = compiled(torch.sin), compiled(torch.cos, {"threads": 5})
    for count in 1, 3:
        monkeypatch.setattr(torch, "get_num_threads", lambda count=count: count)
        follows(torch.ones(4)), fixed(torch.ones(4))
    assert asked == [1, 5, 3]


@pytest.mark.parametrize("is_training", [False, True])
def test_layers_stay_whole(programs, is_training):
    encoder = nn.TransformerEncoderLayer(32, 4, 64, 0.0, "gelu", batch_first=True)
    assert_agrees(encoder.train(is_training), [torch.randn(2, 7, 32)])
    (frozen,) = programs
    names = {op.name for op in frozen.graph.operations}
    assert {"attention", "layer_norm", "gelu", "linear"} <= names
    assert not names & {"matmul", "exp", "erf", "mean"}


def test_attention_without_an_axis_of_heads_stays_whole(programs):
    x, mask = torch.randn(7, 3, 16).transpose(0, 1), torch.randn(3, 7, 7) > 0
    attend = F.scaled_dot_product_attention
    assert_agrees(lambda x: (attend(x, x, x, attn_mask=mask), attend(x[0], x[1], x[2])), [x])
    assert [op.name for op in programs[0].graph.operations].count("attention") == 2


def test_pytorchs_fused_transformer_layers_take_masks():
    encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True, norm_first=True).eval()
    attention = nn.MultiheadAttention(32, 4, batch_first=True).eval()

    def layers(x, padding, future):
        return (
            encoder(x, src_key_padding_mask=padding),
            encoder(x, future, padding),
            attention(x, x, x, padding),
            attention(x, x, x, attn_mask=future, need_weights=False)[0],
            attention(x, x, x, average_attn_weights=False),
        )

    padding, future = torch.arange(7) > torch.tensor([[3], [9]]), torch.ones(7, 7).triu(1).bool()
    assert_agrees(layers, (torch.randn(2, 7, 32), padding, future))


def test_a_fused_layer_takes_sizes_that_are_all_dynamic():
    encoder = nn.TransformerEncoderLayer(32, 4, 64, batch_first=True).eval()
    arguments = torch.randn(2, 5, 32), torch.zeros(2, 5, dtype=torch.bool)
    assert_agrees(lambda x, mask: encoder(x, src_key_padding_mask=mask), arguments, dynamic=True)


# Sizes and numbers


def test_a_new_size_compiles_nothing(programs):
    positions = nn.Parameter(torch.randn(64, 8))

    def attend(x):
        length = x.shape[1]
        x = (x + positions[:length]).view(-1, length, 2, 4).transpose(1, 2)
        y = F.scaled_dot_product_attention(x, x, x, is_causal=True).flatten(1, 2)
        return (
            torch.cat([y[:, 1:-1:2], y[:, -3:]], 1) / length**0.5
            + torch.arange(length).sum() * length
        )

    sizes = (3, 6), (5, 9), (2, 30)
    assert_agrees(attend, *([torch.randn(*size, 8)] for size in sizes), dynamic=True)
    assert len(programs) == 1


def test_an_image_may_change_its_size(programs):
    module = nn.Sequential(nn.Conv2d(3, 4, 3, 2, 1), nn.Upsample(scale_factor=1.5), nn.AvgPool2d(2))
    sizes = (2, 3, 12, 17), (4, 3, 20, 14)
    assert_agrees(module, *([torch.randn(size)] for size in sizes), dynamic=True)
    assert len(programs) == 1


def test_sizes_that_only_guards_make_equal_are_equal():
    def halves(x):
        first, second = x.chunk(2)
        return (first * second).sum() + x.view(-1, 2).exp().sum(1)

    assert_agrees(halves, [torch.randn(8)], [torch.randn(14)], dynamic=True)


def test_python_numbers_and_tensors_of_no_dimensions_are_inputs():
    def mix(x, count, factor, offset):
        return x[count] * factor + count + offset, torch.ones(abs(count)) * 2, x.shape[0] // 2

    x = torch.randn(6, 3)
    calls = [(x, n, 0.25 * n, torch.tensor(n + 0.5)) for n in (2, 3, 4, -2, -3, -5)]
    assert_agrees(mix, *calls)


def test_a_shape_that_depends_on_data_is_computed_by_pytorch():
    fast, x = compiled(lambda x: (x[x.sin() > 0] * 2).exp(), fullgraph=True), torch.randn(20)
    with pytest.warns(FallbackWarning, match="index"):
        assert_close(fast(x), (x[x.sin() > 0] * 2).exp())
    assert_close(fast(-x), (-x[x.sin() < 0] * 2).exp())


def test_promotion_division_and_rounding_are_pytorchs():
    def arithmetic(whole, small, half, wide):
        return (
            *(whole / 2, whole // -2, whole % -3, whole.fmod(-3), whole * 0.5, small + 300),
            *(whole.div(-2, rounding_mode="trunc"), small * whole, half * wide, half + whole),
            *((whole / 2).round(), (whole / 2).int(), half > 0.1, (whole > 0) + (whole < 2)),
        )

    whole, half = torch.arange(-5, 6), torch.full((11,), 0.1, dtype=torch.bfloat16)
    wide = torch.tensor(3.0, dtype=torch.float64)
    assert_agrees(arithmetic, (whole, whole.to(torch.uint8), half, wide), tolerance=0)


@pytest.mark.parametrize("index", [-1, 4])
def test_an_embedding_refuses_an_index_outside_its_table(index):
    with pytest.raises(IndexError), torch.no_grad():
        compiled(nn.Embedding(4, 2))(torch.tensor([0, index]))


# Memory


def test_strided_inputs_give_the_strides_that_pytorch_would():
    x = torch.randn(4, 6, 8)
    inputs = x.permute(2, 0, 1), x[1:, ::2, 3:], x[:, :1].expand(4, 6, 8), x[2], x[:0]
    assert_agrees(lambda *all: [y for x in all for y in (x * 2, (x + 1).mT[..., 1:])], inputs)


def test_channels_last_stays_channels_last():
    module = convolutions().to(memory_format=torch.channels_last)
    x = torch.randn(2, 8, 10, 10).to(memory_format=torch.channels_last)
    assert_agrees(lambda x: (module[:3](x), module(x)), [x])


def test_writes_reach_inputs_and_their_views():
    def write(x, y):
        x[:, 1].mul_(2)
        y.t()[0] += x.sum()
        x[x < 0] = 0
        return x.view(-1), y + 1

    expected = [torch.randn(3, 4), torch.randn(5, 6)[::2, 1:3]]
    given = [expected[0].clone(), torch.empty(5, 6)[::2, 1:3].copy_(expected[1])]
    results = compiled(write)(*given)
    assert_close((given, results), (expected, write(*expected)))
    assert results[0].data_ptr() == given[0].data_ptr()


def test_results_share_memory_exactly_where_pytorchs_would():
    def results(x):
        y = x + 1
        return y, y[1], y.clone(), x.clone(), x + 1, torch.ones(3, 2)

    fast, x = compiled(results), torch.zeros(3, 2)
    first = fast(x)
    assert first[1].data_ptr() == first[0][1].data_ptr()
    for y in first[1:]:
        y += 5
    assert_close(first[0], torch.tensor([[1.0, 1], [6, 6], [1, 1]]))
    assert [y.unique().tolist() for y in first[2:]] == [[6], [5], [6], [6]]
    assert_close(fast(x), results(torch.zeros(3, 2)))


def test_an_input_is_neither_copied_nor_pinned_to_its_size():
    x = torch.ones(1 << 18)
    memory = tw.runtime.get_device().device_memory
    fast = compiled(torch.sum)
    fast(x)
    before = memory.usage.allocations
    assert fast(x) == 1 << 18
    assert memory.usage.allocations == before + 1
    x.resize_(1 << 19)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64])
def test_a_module_may_be_of_any_float_type(dtype):
    first, second = perceptron().to(dtype), convolutions().to(dtype)
    inputs = torch.randn(4, 64, dtype=dtype), torch.randn(2, 8, 6, 6, dtype=dtype)
    tolerance = max(4 * torch.finfo(dtype).eps, 1e-12)
    assert_agrees(lambda x, y: (first(x), second(y)), inputs, tolerance=tolerance)


def test_autocast_and_inference_mode_apply():
    module, x = perceptron(), torch.randn(4, 64)
    with torch.inference_mode(), torch.autocast("cpu"):
        assert_close(compiled(module)(x), module(x), rtol=0.03, atol=0.03)


def test_random_numbers_are_the_ones_that_pytorch_would_draw():
    def noisy(x):
        return F.dropout(x.exp(), 0.3) + torch.randn_like(x), torch.randint(9, (4,)) * 2

    fast, x, draws = compiled(noisy), torch.randn(50), []
    for function in fast, noisy:
        torch.manual_seed(7)
        draws.append([function(x), function(x)])
    assert_close(*draws)


def test_several_threads_may_call_at_once():
    module, inputs = perceptron().requires_grad_(False), torch.randn(40, 4, 64).unbind()
    fast = compiled(module)
    fast(inputs[0])
    with ThreadPoolExecutor(4) as pool:
        assert_close([*pool.map(fast, inputs)], [*map(module, inputs)], rtol=1e-4, atol=1e-4)


# What is left to PyTorch


def test_one_warning_names_the_operators_that_run_in_pytorch(programs):
    def spectrum(x):
        y = torch.lgamma(x.exp() + 1)[1:].cos() + torch.lgamma(x[1:])
        return torch.fft.rfft(y).abs().sqrt()

    fast, x = compiled(spectrum), torch.rand(9)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        assert_close([fast(x), fast(x[2:])], [spectrum(x), spectrum(x[2:])])
    (warning,) = [str(each.message) for each in caught if each.category is FallbackWarning]
    assert warning.count("aten.lgamma") == warning.count("aten._fft_r2c") == 1
    ran = {op.name for frozen in programs for op in frozen.graph.operations}
    assert {"exp", "cos", "sqrt"} <= ran


def test_a_users_own_operator_and_a_branch_run_in_pytorch():
    @torch.library.custom_op("tests::double_in_place", mutates_args=["x"])
    def double(x: torch.Tensor) -> None:
        x *= 2

    def function(x):
        y = x.sin()
        double(y)
        return torch.cond(y.sum() > 0, torch.exp, torch.cos, (y,)) + 1

    with pytest.warns(FallbackWarning, match="tests.double_in_place.*cond"):
        assert_agrees(function, [torch.rand(4)], [-torch.rand(4)])


# Gradients


@pytest.mark.slow
def test_training_takes_the_steps_that_pytorch_takes():
    encoder = nn.TransformerEncoderLayer(16, 2, 32, 0.0, "gelu", batch_first=True)
    module = nn.Sequential(nn.Conv1d(4, 6, 3), nn.BatchNorm1d(6), nn.ReLU(), encoder)
    twin, x, target = copy.deepcopy(module), torch.randn(3, 4, 18), torch.randn(3, 6, 16)
    for model in compiled(module, {"precision": "int8"}), twin:
        optimizer = torch.optim.SGD(model.parameters(), 0.05)
        for _ in range(12):
            optimizer.zero_grad()
            F.mse_loss(model(x), target).backward()
            optimizer.step()
    assert_close(module.state_dict(), twin.state_dict(), rtol=1e-4, atol=1e-4)


def test_a_call_that_forgets_no_grad_is_right_and_can_be_differentiated():
    module, x = perceptron(), torch.randn(4, 5, 64, requires_grad=True)
    got, expected = compiled(module, dynamic=True)(x).relu_(), module(x).relu_()
    sources = x, *module.parameters()
    gradients = [torch.autograd.grad(y.square().sum(), sources) for y in (got, expected)]
    assert_close((got, gradients[0]), (expected, gradients[1]), rtol=1e-4, atol=1e-4)

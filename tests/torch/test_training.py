"""Forward and backward through `torch.compile`, against eager PyTorch, with nothing left out."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
import transformers
from torch import nn
from torch.testing import assert_close

import tilework as tw
from tilework.torch import stage, weights

pytestmark = pytest.mark.filterwarnings("error::tilework.torch.FallbackWarning")


def compiled(model, **options):
    return torch.compile(model, backend="tilework", options=options)


def text(length=12, is_padded=False):
    ids = torch.randint(90, (3, length))
    if not is_padded:
        return {"input_ids": ids, "labels": ids}
    mask = torch.arange(length) < torch.tensor([[length], [5], [9]])
    return {"input_ids": ids, "attention_mask": mask.long(), "labels": ids.where(mask, -100)}


def images():
    return {"pixel_values": torch.randn(4, 3, 32, 32), "labels": torch.randint(2, (4,))}


def gpt2(**settings):
    sizes = {"vocab_size": 90, "n_embd": 32, "n_head": 2, "n_layer": 1, "n_positions": 32}
    config = transformers.GPT2Config(**sizes | {"attn_pdrop": 0.0} | settings)
    model = transformers.GPT2LMHeadModel(config)
    # Without it the model logs a warning, at which Dynamo ends its graph.
    model.loss_type = "ForCausalLM"
    return model


SIZES = {"hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}


def llama():
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    config = transformers.LlamaConfig(vocab_size=90, pad_token_id=3, **SIZES, **heads)
    return transformers.LlamaForCausalLM(config)


def resnet():
    config = transformers.ResNetConfig(embedding_size=16, hidden_sizes=[16, 32], depths=[1, 1])
    config.problem_type = "single_label_classification"
    return transformers.ResNetForImageClassification(config)


def vit():
    config = transformers.ViTConfig(image_size=32, patch_size=8, num_attention_heads=2, **SIZES)
    config.problem_type = "single_label_classification"
    return transformers.ViTForImageClassification(config)


def train(model, batches, context=torch.enable_grad):
    torch.manual_seed(1)
    optimizer, losses = torch.optim.SGD(model.parameters(), 0.02, momentum=0.9), []
    for batch in batches:
        with context():
            losses.append(model(**batch).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def assert_trains_alike(model, batches, tolerance=1e-4, context=torch.enable_grad, **options):
    twin = copy.deepcopy(model)
    got, expected = (
        train(compiled(model, **options), batches, context),
        train(twin, batches, context),
    )
    assert_close(got, expected, rtol=tolerance, atol=tolerance)
    assert_close(model.state_dict(), twin.state_dict(), rtol=tolerance, atol=tolerance)


MODELS = {
    "gpt2": (gpt2, text, "attention layer_norm embedding"),
    "llama": (llama, lambda: text(is_padded=True), "attention embedding"),
    "resnet": (resnet, images, "conv2d max_pool2d"),
    "vit": (vit, images, "conv2d attention layer_norm"),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", MODELS)
def test_a_model_trains_as_two_programs_that_never_checksum_a_weight(name, programs, monkeypatch):
    build, batch, layers = MODELS[name]
    model, checked = build(), []
    monkeypatch.setattr(
        weights, "_review", lambda *x, review=weights._review: checked.append(x[1]) or review(*x)
    )
    assert_trains_alike(model, [batch() for _ in range(4)])
    _, backward = programs
    assert {f"{x}_backward" for x in layers.split()} <= {
        op.name for op in backward.graph.operations
    }
    assert not {x.data_ptr() for x in checked} & {x.data_ptr() for x in model.parameters()}


@pytest.mark.slow
def test_a_new_length_trains_on_the_same_programs(programs):
    model, batches = gpt2(), [text(length) for length in (12, 9, 20)]
    for batch in batches:
        torch._dynamo.mark_dynamic(batch["input_ids"], 1)
    assert_trains_alike(model, batches)
    assert len(programs) == 2


@pytest.mark.parametrize("is_autocast", [True, False])
def test_mixed_precision_follows_pytorchs(is_autocast):
    settings = {"context": lambda: torch.autocast("cpu")} if is_autocast else {"precision": "bf16"}
    assert_trains_alike(gpt2(), [text() for _ in range(3)], 3e-3, **settings)


@pytest.mark.slow
def test_checkpointed_layers_train_alike():
    model = gpt2(use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    assert_trains_alike(model, [text() for _ in range(2)])


def test_a_frozen_weight_that_changes_between_steps_is_noticed():
    model = nn.Sequential(nn.Linear(8, 64), nn.Linear(64, 64).requires_grad_(False))
    fast, x = compiled(model), torch.randn(5, 8)
    for _ in range(2):
        got, expected = (
            torch.autograd.grad(f(x).square().sum(), model[0].weight) for f in (fast, model)
        )
        assert_close(got, expected, rtol=1e-4, atol=1e-4)
        model[1].weight.data.mul_(2)


def test_saved_tensors_are_read_in_place_and_die_with_the_backward_pass(monkeypatch):
    def attend(x, weight):
        q, k, v = (y.view(2, 9, 2, 8).transpose(1, 2) for y in (x @ weight).split(16, -1))
        return F.scaled_dot_product_attention(q, k, v, is_causal=True).square().sum()

    saved, read, borrow = [], set(), stage.borrow
    x, weight = torch.randn(2, 9, 4), torch.randn(4, 48, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda y: saved.append(y) or y, lambda y: y):
        loss = compiled(attend)(x, weight)
    places = {y.data_ptr() for y in saved}
    storages = [weakref.ref(y.untyped_storage()) for y in saved if y.data_ptr() != x.data_ptr()]
    saved.clear()
    monkeypatch.setattr(stage, "borrow", lambda y, to: read.add(y.data_ptr()) or borrow(y, to))
    loss.backward()
    assert places <= read
    assert storages and all(storage() is None for storage in storages)


def test_upsampling_has_pytorchs_gradients():
    def resize(line, image, volume):
        return (
            F.interpolate(line, 9, mode="linear"),
            F.interpolate(image, scale_factor=2),
            F.interpolate(image, scale_factor=1.7, mode="bilinear"),
            F.interpolate(image, (3, 8), mode="bicubic", align_corners=True),
            F.interpolate(volume, scale_factor=2, mode="trilinear"),
        )

    inputs = [torch.randn(2, 3, *[4] * rank, requires_grad=True) for rank in (1, 2, 3)]
    losses = (sum(y.square().sum() for y in f(*inputs)) for f in (compiled(resize), resize))
    assert_close(*(torch.autograd.grad(loss, inputs) for loss in losses), rtol=1e-4, atol=1e-4)


def test_bilinear_upsampling_runs_as_its_own_kernels():
    image = torch.randn(1, 2, 4, 4, requires_grad=True)
    with tw.profile() as profile:
        compiled(nn.Upsample(scale_factor=2, mode="bilinear"))(image).sum().backward()
    assert {"resample", "resample_backward"} <= {kernel.name for kernel in profile.kernels}


def test_a_buffer_that_the_forward_pass_overwrites_is_not_read_again():
    def step(weight, count):
        loss = (weight * (count[1:] * 2)).sin().sum()
        count += 1
        return loss

    weight = torch.randn(7, requires_grad=True)
    losses = (function(weight, torch.arange(8.0)) for function in (compiled(step), step))
    assert_close(*(torch.autograd.grad(loss, weight) for loss in losses))


def test_bilinear_upsampling_takes_symbolic_sizes():
    image, resize = torch.randn(1, 2, 4, 5), nn.Upsample(scale_factor=2, mode="bilinear")
    assert_close(torch.compile(resize, backend="tilework", dynamic=True)(image), resize(image))

"""The models that generate text have transformers' gradients, and learn as they do there."""

import numpy as np
import pytest
import torch
from checkpoints import GPT2, random_tokens, reference_model, save_decoder, save_gpt2

import tilework as tw
from tilework.formats.hub import open_checkpoint
from tilework.train.batches import Room
from tilework.train.saving import as_saved

ONE_LAYER = {"num_hidden_layers": 1}
CASES = {
    "gpt2": {},
    "llama": {"attention_bias": True, "mlp_bias": True},
    "mistral": ONE_LAYER | {"sliding_window": 9},
    "qwen2": ONE_LAYER | {"tie_word_embeddings": True, "intermediate_size": 67},
    "qwen3_moe": ONE_LAYER
    | {"num_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 21},
    "gemma3_text": ONE_LAYER
    | {"head_dim": 24, "sliding_window": 9, "final_logit_softcapping": 3.0},
    "phi3": ONE_LAYER | {"partial_rotary_factor": 0.75},
}
EXAMPLES = [
    tw.train.Example.of(random_tokens(length, seed=length), first_target)
    for length, first_target in [(30, 11), (2, 1), (19, 1)]
]


def reference_loss(model, examples):
    total = 0
    for tokens, is_target in examples:
        ids = torch.from_numpy(tokens).long()[None]
        labels = ids.where(torch.from_numpy(is_target), -100)
        total += model(ids, labels=labels).loss * int(is_target.sum())
    return total / sum(x.targets for x in examples)


def assert_gradients_match(folder, device=None, **options):
    reference = reference_model(folder)
    expected_loss = reference_loss(reference, EXAMPLES)
    expected_loss.backward()
    # Saving names and lays out the gradients as it does the weights.
    for parameter in reference.parameters():
        parameter.data = parameter.grad
    reference.save_pretrained(folder / "gradients")

    model = tw.train.load(folder, device=device, **options)
    batch = tw.train.pack(EXAMPLES, Room(64, 64, 8), device=device)
    loss, gradients = tw.jit(tw.value_and_grad(tw.train.Trainable.loss))(model, batch)
    assert float(loss) == pytest.approx(expected_loss.item(), abs=1e-4)
    own = as_saved(model.model, {k.removeprefix("model."): x for k, x in gradients.items()})
    expected = open_checkpoint(folder / "gradients").tensors()
    assert own.keys() == expected.keys()
    for key, x in own.items():
        np.testing.assert_allclose(x.numpy(), expected[key].values(), 1e-3, 2e-5, err_msg=key)


def save(folder, case):
    return save_gpt2(folder) if case == "gpt2" else save_decoder(folder, case, **CASES[case])


@pytest.mark.slow
@pytest.mark.parametrize("case", [case for case in CASES if case not in ("llama", "qwen3_moe")])
def test_gradients_of_packed_texts_match_transformers(tmp_path, case):
    assert_gradients_match(save(tmp_path, case))


@pytest.mark.slow
def test_experts_train_on_every_device(tmp_path, device):
    assert_gradients_match(save(tmp_path, "qwen3_moe"), device)


def test_recomputed_layers_have_the_same_gradients(tmp_path):
    assert_gradients_match(save(tmp_path, "llama"), recompute=True)


@pytest.mark.slow
def test_fifty_steps_of_gpt2_follow_pytorchs_losses():
    text = (
        "The lighthouse keeper climbed the stairs each evening at six. He trimmed the wick, wound "
        "the clockwork, and wrote the weather in a ledger that nobody had asked to see since 1911. "
        "One night in November a ship came too close, and he lit a second lamp."
    )
    checkpoint = open_checkpoint(GPT2)
    tokens = tw.llm.tokenizer.Tokenizer(checkpoint).encode(text)
    windows = np.lib.stride_tricks.sliding_window_view(tokens, 9)
    batches = np.random.default_rng(0).choice(windows, (50, 2))
    settings = {"lr": 5e-5, "weight_decay": 0.1}

    reference, expected = reference_model(checkpoint.folder), []
    adam = torch.optim.AdamW(reference.parameters(), fused=True, **settings)
    for ids in torch.from_numpy(batches):
        loss = reference(ids, labels=ids).loss
        loss.backward()
        adam.step()
        adam.zero_grad()
        expected.append(loss.item())
    del reference, adam

    model = tw.train.load(GPT2)
    optimizer = tw.optim.AdamW(model, **settings)

    @tw.jit
    def step(batch):
        loss, gradients = tw.value_and_grad(tw.train.Trainable.loss)(model, batch)
        optimizer.step(gradients)
        return loss

    losses = [float(step(tw.train.pack(batch))) for batch in batches]
    np.testing.assert_allclose(losses, expected, atol=1e-3, rtol=0)
    assert np.mean(losses[-5:]) < np.mean(losses[:5]) / 2

import numpy as np
import pytest
import torch
from conformance import normal, run
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

import tilework as tw

DRAWS = 4000
LOGITS = normal(37)


def sample(
    device, logits=LOGITS, temperature=1.0, top_k=0, top_p=1.0, seeds=7, positions=0, min_p=0
):
    """Every argument is broadcast to the rows of the others."""
    settings = np.broadcast_arrays(
        temperature, top_k, top_p, seeds, positions, min_p, logits[..., 0]
    )
    types = np.float32, np.int32, np.float32, np.int64, np.int32, np.float32
    columns = [np.atleast_1d(x).astype(type) for x, type in zip(settings, types, strict=False)]
    rows = np.broadcast_to(logits, (len(columns[0]), logits.shape[-1]))
    symbolic = {position: {0: "rows"} for position in range(7)}
    return run(device, tw.nn.sample, rows, *columns, symbolic=symbolic)


def test_greedy_takes_the_first_of_the_largest(device):
    logits = normal(9, 37).round()
    assert (sample(device, logits, temperature=0) == logits.argmax(1)).all()


@pytest.mark.parametrize(
    "setting", [{"top_k": 1}, {"top_p": 0}, {"min_p": 1}, {"temperature": 1e-38}], ids=str
)
def test_the_narrowest_settings_are_greedy(device, setting):
    assert (sample(device, seeds=np.arange(50), **setting) == LOGITS.argmax()).all()


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p"),
    [(1.5, 0, 1), (1.0, 5, 1), (0.7, 0, 0.8), (2.0, 12, 0.6), (3.0, 99, 1)],
)
@pytest.mark.parametrize("key", ["seeds", "positions"])
def test_draws_follow_the_distribution_of_transformers(device, temperature, top_k, top_p, key):
    scores = TemperatureLogitsWarper(temperature)(None, torch.from_numpy(LOGITS[None]).double())
    scores = TopPLogitsWarper(top_p)(None, TopKLogitsWarper(top_k or len(LOGITS))(None, scores))
    expected = scores.softmax(-1)[0].numpy() * DRAWS
    draws = sample(device, LOGITS, temperature, top_k, top_p, **{key: np.arange(DRAWS)})
    counts, kept = np.bincount(draws, minlength=len(LOGITS)), expected > 0
    assert ((counts > 0) == kept).all()
    chi_square = ((counts - expected)[kept] ** 2 / expected[kept]).sum()
    p_value = torch.special.gammaincc(*torch.tensor([(kept.sum() - 1) / 2, chi_square / 2]))
    assert p_value > 1e-3


def test_min_p_keeps_the_tokens_that_transformers_keeps(device):
    kept = MinPLogitsWarper(0.2)(None, torch.from_numpy(LOGITS[None]) / 1.5)[0].isfinite()
    draws = sample(device, temperature=1.5, min_p=0.2, seeds=np.arange(1000))
    assert set(draws) == set(np.flatnonzero(kept))


def test_draws_from_many_blocks_of_tokens_follow_the_softmax(device):
    logits, likely = np.full(1000, -30, np.float32), [3, 255, 256, 700, 999]
    logits[likely] = np.log([0.1, 0.15, 0.2, 0.25, 0.3])
    counts = np.bincount(sample(device, logits, seeds=np.arange(DRAWS)), minlength=1000)
    np.testing.assert_allclose(counts / DRAWS, np.exp(logits), atol=0.02)


@pytest.mark.parametrize("setting", [{"temperature": 0}, {}, {"top_k": 3, "top_p": 0.5}], ids=str)
def test_a_row_without_a_distribution_gives_no_token(device, setting):
    logits = np.tile(LOGITS, (5, 1))
    logits[0], logits[1, 20], logits[2], logits[3, 5] = np.nan, -np.nan, -np.inf, np.inf
    assert (sample(device, logits, **setting) == -1).tolist() == [True] * 4 + [False]


def test_penalties_and_log_probabilities_are_those_of_transformers_and_openai(device):
    def change_and_score(logits, chosen, tops, *entries):
        changed = tw.nn.penalize(logits, *entries)
        return changed, tw.nn.score_tokens(changed, chosen, tops, most=4)

    logits, tokens, counts = normal(3, 37).round(), np.int32([5, 9, 0, 36]), np.int32([-1, 0, 1, 3])
    biases, starts = np.float32([2, 0, -1, 0]), np.int32([0, 0, 4, 4])
    settings = [np.full(3, value, np.float32) for value in (1.5, 0.25, 0.5)]
    chosen, tops = np.int32([7, 36, 2]), np.int32([4, 2, -1])
    changed, scores = run(
        device, change_and_score, logits, chosen, tops, starts, tokens, counts, biases, *settings
    )
    expected = torch.tensor(logits)
    expected[1, tokens] += torch.tensor(biases)
    expected[1:2] = RepetitionPenaltyLogitsProcessor(1.5)(torch.tensor([[9, 0, 36]]), expected[1:2])
    expected[1, [0, 36]] -= 0.25 + 0.5 * torch.tensor([1, 3])
    np.testing.assert_allclose(changed, expected, atol=1e-6)

    logprobs, pairs = expected.log_softmax(-1).numpy(), np.zeros((3, 5, 2))
    for row in (0, 1):
        ids = [chosen[row], *np.argsort(-logprobs[row], kind="stable")[: tops[row]]]
        pairs[row, : len(ids)] = np.stack([ids, logprobs[row, ids]], axis=1)
    pairs[2, 0, 0] = chosen[2]
    np.testing.assert_allclose(scores, pairs, atol=1e-5)


@pytest.mark.parametrize("starts", [[3, -1, 0], [-1, -1, -1]])
def test_a_rows_mask_forbids_the_tokens_whose_bits_are_clear(device, starts):
    logits, starts = normal(3, 70), np.int32(starts)
    masks = np.random.default_rng(0).integers(-(2**31), 2**31, 2 * max(*starts, 0), np.int32)
    expected = logits.copy()
    for row in np.flatnonzero(starts >= 0):
        bits = np.unpackbits(masks[starts[row] :].view(np.uint8), count=70, bitorder="little")
        expected[row, bits == 0] = -np.inf
    masked = run(device, tw.nn.mask_tokens, logits, starts, masks)
    np.testing.assert_array_equal(np.reshape(masked, logits.shape), expected)


def test_a_masked_token_is_never_drawn(device):
    logits = np.where(np.arange(37) % 3 == 1, LOGITS, -np.inf).astype(np.float32)
    assert (sample(device, logits, 100, top_k=30, seeds=np.arange(500)) % 3 == 1).all()


def test_a_draw_depends_on_its_whole_seed_and_not_on_its_row(device):
    positions = np.arange(40)
    draws = sample(device, positions=positions)
    assert (sample(device, positions=positions[:20:-1]) == draws[:20:-1]).all()
    for seed in (8, 7 + 2**32, 7 - 2**63):
        assert (sample(device, seeds=seed, positions=positions) != draws).mean() > 0.7

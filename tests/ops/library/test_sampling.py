import numpy as np
import pytest
import torch
from conformance import normal, run
from transformers import TemperatureLogitsWarper, TopKLogitsWarper, TopPLogitsWarper

import tilework as tw

DRAWS = 4000
LOGITS = normal(37)


def sample(device, logits=LOGITS, temperature=1.0, top_k=0, top_p=1.0, seeds=7, positions=0):
    """Every argument is broadcast to the rows of the others."""
    settings = np.broadcast_arrays(temperature, top_k, top_p, seeds, positions, logits[..., 0])
    types = np.float32, np.int32, np.float32, np.int64, np.int32
    columns = [np.atleast_1d(x).astype(type) for x, type in zip(settings, types, strict=False)]
    rows = np.broadcast_to(logits, (len(columns[0]), logits.shape[-1]))
    symbolic = {position: {0: "rows"} for position in range(6)}
    return run(device, tw.nn.sample, rows, *columns, symbolic=symbolic)


def test_greedy_takes_the_first_of_the_largest(device):
    logits = normal(9, 37).round()
    assert (sample(device, logits, temperature=0) == logits.argmax(1)).all()


@pytest.mark.parametrize("setting", [{"top_k": 1}, {"top_p": 0}, {"temperature": 1e-38}], ids=str)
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


def test_a_masked_token_is_never_drawn(device):
    logits = np.where(np.arange(37) % 3 == 1, LOGITS, -np.inf).astype(np.float32)
    assert (sample(device, logits, 100, top_k=30, seeds=np.arange(500)) % 3 == 1).all()


def test_a_draw_depends_on_its_whole_seed_and_not_on_its_row(device):
    positions = np.arange(40)
    draws = sample(device, positions=positions)
    assert (sample(device, positions=positions[:20:-1]) == draws[:20:-1]).all()
    for seed in (8, 7 + 2**32, 7 - 2**63):
        assert (sample(device, seeds=seed, positions=positions) != draws).mean() > 0.7

"""Guesses save steps where they are good, and cost next to nothing where they are not."""

import time

import numpy as np
import pytest
from checkpoints import random_tokens, save_llama
from generating import GREEDY, PENALIZED, alone, plain, prompts

import tilework as tw
from tilework.llm import speculation
from tilework.llm.costs import Costs
from tilework.llm.lookup import Lookup
from tilework.llm.runner import Runner

LONG = {"max_tokens": 300}


@pytest.fixture(scope="module")
def stranger(tmp_path_factory):
    """A model of the same vocabulary whose guesses are worthless."""
    return plain(save_llama(tmp_path_factory.mktemp("stranger"), num_hidden_layers=1))


@pytest.fixture
def clock(monkeypatch):
    """Makes a step take 1 and `row` for each further token, and a draft's a tenth of that."""

    class Clock:
        now, row = 0.0, 0.03

        def time(self, model, batch, **options):
            start = self.now
            model.generate_batch(batch, **GREEDY | options)
            return self.now - start

    def timed(runner, chunks):
        tokens = sum(chunk.end - chunk.start for chunk in chunks)
        clock.now += (1 + clock.row * (tokens - 1)) / (10 if runner._is_draft else 1)
        return run(runner, chunks)

    clock, run = Clock(), Runner.run
    monkeypatch.setattr(Runner, "run", timed)
    # What the draft is expected to cost, before it has been timed.
    monkeypatch.setattr(speculation, "Costs", lambda requests, _: Costs(requests, 0.1))
    monkeypatch.setattr(time, "perf_counter", lambda: clock.now)
    return clock


def test_a_lookup_follows_the_latest_longest_match():
    tokens = [1, 2, 3, 4, 5, 9, 3, 7, 1, 2, 3]
    lookup = Lookup(tokens)
    assert lookup.update() == (3, 3)
    tokens += [4, 5]
    assert lookup.update() == (5, 5)
    tokens += [7]
    assert lookup.update() == (8, 1)
    tokens += [8]
    assert lookup.update() is None


def test_a_text_that_repeats_takes_few_steps(folder, clock):
    options = GREEDY | LONG | {"logit_bias": {5: 99}}
    slow, fast = (clock.time(load(folder), [[1]], **options) for load in (plain, tw.llm.load))
    assert fast < slow / 4


@pytest.mark.parametrize("options", [GREEDY, PENALIZED], ids=["greedy", "penalized"])
def test_a_draft_shares_the_noise_and_the_penalties(folder, clock, options):
    model, options = tw.llm.load(folder, draft=folder), options | LONG
    done = model.generate([1], **options)
    assert done.accepted_tokens > 0.8 * done.drafted_tokens > 150
    assert done.token_ids == plain(folder).generate([1], **options).token_ids


@pytest.mark.parametrize("row", [0.03, 0.3, 1.0])
@pytest.mark.parametrize("streams", [1, 8])
@pytest.mark.parametrize("has_draft", [False, True])
def test_poor_guesses_cost_under_three_percent(folder, stranger, clock, has_draft, streams, row):
    def seconds(model):
        options = {"max_tokens": 200, "temperature": 0.5, "seed": 0, "frequency_penalty": 0.2}
        return [clock.time(model, batch[call::3], **options) for call in range(3)]

    clock.row, batch = row, prompts(*[100] * 3 * streams)
    guessing = seconds(tw.llm.load(folder, draft=stranger if has_draft else None))
    ratios = np.divide(guessing, seconds(plain(folder)))
    # It takes a call to find out that a draft is useless.
    assert ratios[has_draft:].max() < 1.03


def test_a_draft_does_not_run_a_long_prompt_for_a_short_answer(folder, stranger, clock):
    clock.row, batch = 0.125, [random_tokens(900)]
    slow, fast = plain(folder), tw.llm.load(folder, draft=stranger)
    assert clock.time(fast, batch) < 1.03 * clock.time(slow, batch)


def test_wrong_guesses_change_no_token(folder, stranger, eager):
    model, batch = tw.llm.load(folder, draft=stranger), prompts(3, 60, 700)
    together = model.generate_batch(batch, **PENALIZED)
    assert all(done.drafted_tokens > done.accepted_tokens for done in together)
    assert [done.token_ids for done in together] == alone(plain(folder), batch, **PENALIZED)


def test_a_draft_stops_at_the_end_of_its_own_context(folder, tmp_path, eager):
    model = tw.llm.load(folder, draft=save_llama(tmp_path, max_position_embeddings=16))
    assert alone(model, prompts(10)) == alone(plain(folder), prompts(10))


def test_a_draft_with_another_vocabulary_is_refused(folder, tmp_path):
    path = save_llama(tmp_path) / "tokenizer.json"
    path.write_text(path.read_text().replace('"a": 64', '"a": 65').replace('"b": 65', '"b": 64'))
    with pytest.raises(tw.ArgumentError, match="same tokenizer"):
        tw.llm.load(folder, draft=tmp_path)

"""What earlier requests computed is reused, within a bound, and changes no token."""

import random

import pytest
from checkpoints import random_tokens
from generating import PAGE_BYTES, SAMPLED, alone, plain, prompts

import tilework as tw
from tilework.llm import loading, pages


@pytest.fixture
def model(folder):
    return tw.llm.load(folder, speculate=False)


def cached(model, prompt):
    return model.generate(prompt, max_tokens=1).cached_tokens


@pytest.mark.parametrize("length", [5, 53, 54, 150])
def test_a_second_turn_runs_only_its_new_tokens(folder, model, steps, length):
    first = random_tokens(length)
    second = first + model.generate(first, **SAMPLED).token_ids + [1, 2, 3]
    steps.clear()
    done = model.generate(second, **SAMPLED)
    assert (steps[0], done.cached_tokens) == ([4], len(second) - 4)
    assert [done.token_ids] == alone(plain(folder), [second])


def test_a_branch_inside_a_page_leaves_the_original_whole(model):
    prompt = random_tokens(100)
    assert [cached(model, x) for x in (prompt, [*prompt[:80], 256, 1], prompt)] == [0, 80, 99]


def test_requests_in_one_batch_run_their_common_prefix_once(folder, model, steps):
    batch = [[*random_tokens(150), last] for last in range(8)]
    together = model.generate_batch(batch, **SAMPLED)
    assert steps[:2] == [[151], [1] * 8]
    assert [done.token_ids for done in together] == alone(plain(folder), batch)


def test_the_least_recently_used_prefix_goes_first(folder):
    model, (a, b, c) = tw.llm.load(folder, kv_memory=5 * PAGE_BYTES), prompts(128, 128, 128)
    assert [cached(model, x) for x in (a, b, [*a, 1], c, [*a, 2], b)] == [0, 0, 128, 0, 128, 0]
    assert model.kv_bytes <= 5 * PAGE_BYTES


def test_idle_prefixes_do_not_make_the_cache_grow_without_end(folder, monkeypatch):
    monkeypatch.setattr(loading, "_IDLE_BYTES", 4 * PAGE_BYTES)
    model = tw.llm.load(folder)
    alone(model, prompts(*[100] * 20), max_tokens=1)
    assert model.kv_bytes <= 8 * PAGE_BYTES


def test_nothing_is_reused_when_the_cache_is_off(folder):
    model = plain(folder)
    assert [cached(model, random_tokens(100)) for _ in range(2)] == [0, 0]


@pytest.mark.parametrize("pages", [3, 5, 12])
def test_random_conversations_in_little_memory_give_the_same_tokens(folder, eager, pages):
    model, reference = tw.llm.load(folder, kv_memory=pages * PAGE_BYTES), plain(folder)
    rng, texts, streams = random.Random(pages), prompts(130, 64), []

    def branch():
        tail = random_tokens(rng.choice([0, 1, 30]), rng.randrange(3))
        return rng.choice(texts)[: rng.choice([1, 40, 63, 64, 65, 128, 150])] + tail

    for _ in range(25):
        batch = [branch() for _ in range(rng.randint(1, 4))]
        stream = model.stream(batch[0], **SAMPLED)
        streams.append((next(stream), stream, batch[0]))
        tokens = [done.token_ids for done in model.generate_batch(batch, **SAMPLED)]
        assert tokens == alone(reference, batch)
        texts.append(batch[0] + tokens[0])
    for opening, stream, prompt in streams:
        assert opening + "".join(stream) == reference.generate(prompt, **SAMPLED).text


def test_a_large_cache_makes_room_for_its_idle_pages_in_one_copy(folder, monkeypatch):
    monkeypatch.setattr("tilework.llm.page_store._SLOW_COPY_BYTES", PAGE_BYTES)
    model, sizes = tw.llm.load(folder, kv_memory=100 * PAGE_BYTES), set()
    for seed in range(30):
        model.generate(random_tokens(100, seed), max_tokens=1)
        sizes.add(model.kv_bytes)
    assert len(sizes) == 2 and max(sizes) == 100 * PAGE_BYTES


def test_the_longest_prefix_among_many_is_found_without_reading_them_all(model, monkeypatch):
    generator, compared, common = random.Random(0), [], pages.common_length
    known = [generator.choices(range(3), k=12) for _ in range(100)]
    model.generate_batch(known, max_tokens=1)
    monkeypatch.setattr(pages, "common_length", lambda a, b: compared.append(a) or common(a, b))
    for _ in range(30):
        prompt = generator.choices(range(3), k=12)
        assert cached(model, prompt) == max(common(each, prompt[:-1]) for each in known)
        known.append(prompt)
    assert len(compared) < 4 * 30

"""A request's bits depend on its own tokens, and on nothing about how it was run."""

import os
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from checkpoints import random_tokens, save_gpt2

import tilework as tw
from tilework.compiler import compilation_count
from tilework.llm.pages import PagePool

SAMPLED = {"max_tokens": 12, "temperature": 1.0, "seed": 7, "ignore_eos": True}
# Two layers of keys and values: 64 tokens, two heads of 16, in FP32.
PAGE_BYTES = 2 * 2 * 64 * 2 * 16 * 4


def prompts(*lengths):
    return [random_tokens(length, seed) for seed, length in enumerate(lengths)]


def alone(model, batch, **options):
    return [model.generate(prompt, **SAMPLED | options).token_ids for prompt in batch]


@pytest.mark.parametrize("weights", ["fp32", "bf16", "int8", "int4"])
@pytest.mark.parametrize("architecture", ["llama", "gpt2"])
def test_bits_do_not_depend_on_chunks_or_threads(folder, tmp_path, architecture, weights):
    folder = folder if architecture == "llama" else save_gpt2(tmp_path)
    tokens = random_tokens(150)
    expected = tw.llm.load(folder, weights=weights, threads=1).logits(tokens)
    assert np.isfinite(expected).all()
    for threads in (1, 2, 3):
        model = tw.llm.load(folder, weights=weights, threads=threads)
        for chunk_tokens in (150, 37, 5, 1):
            logits = model.logits(tokens, chunk_tokens=chunk_tokens)
            np.testing.assert_array_equal(logits.view(np.uint32), expected.view(np.uint32))


@pytest.mark.parametrize("weights", ["fp32", "int4"])
def test_tokens_do_not_depend_on_batch_neighbours(folder, weights):
    model, batch = tw.llm.load(folder, weights=weights), prompts(3, 60, 600, 1, 129)
    together = model.generate_batch(batch, **SAMPLED)
    assert [done.token_ids for done in together] == alone(model, batch)


def test_generation_follows_the_logits_of_a_prompt_longer_than_one_step(model):
    prompt = random_tokens(570)
    done = model.generate(prompt, max_tokens=10, ignore_eos=True)
    assert model.logits(prompt + done.token_ids)[-11:-1].argmax(-1).tolist() == done.token_ids


def test_a_new_length_compiles_nothing(model):
    before = compilation_count()
    for prompt in prompts(1, 2, 33, 64, 65, 513):
        model.generate(prompt, max_tokens=2)
        model.logits(prompt)
    model.generate_batch(prompts(5, 70, 9), **SAMPLED)
    assert compilation_count() == before


def test_the_kv_cache_grows_with_use_and_is_reused(model):
    assert model.kv_bytes == 0
    model.generate(random_tokens(10), max_tokens=2)
    assert 0 < model.kv_bytes <= 3 * PAGE_BYTES
    for _ in range(3):
        model.generate(random_tokens(600), max_tokens=2)
    assert 10 * PAGE_BYTES <= model.kv_bytes <= 13 * PAGE_BYTES


def test_growing_the_kv_cache_keeps_what_it_holds(model):
    prompt = random_tokens(5)
    done = model.generate(prompt, max_tokens=400, ignore_eos=True)
    assert model.logits(prompt + done.token_ids)[4:-1].argmax(-1).tolist() == done.token_ids


def test_a_batch_stays_within_kv_memory(folder, model):
    tight, batch = tw.llm.load(folder, kv_memory=3 * PAGE_BYTES), prompts(60, 100, 5, 170, 64)
    assert [d.token_ids for d in tight.generate_batch(batch, **SAMPLED)] == alone(model, batch)
    assert tight.kv_bytes <= 3 * PAGE_BYTES


def test_an_idle_stream_blocks_nothing_and_can_resume(folder, model):
    tight, (first, second) = tw.llm.load(folder, kv_memory=2 * PAGE_BYTES), prompts(70, 100)
    stream = tight.stream(first, **SAMPLED)
    opening = next(stream)
    assert alone(tight, [second]) == alone(model, [second])
    assert opening + "".join(stream) == model.generate(first, **SAMPLED).text


def test_an_abandoned_stream_gives_its_pages_back(model):
    for prompt in prompts(*[100] * 10):
        next(model.stream(prompt, **SAMPLED))
    assert model.kv_bytes <= 4 * PAGE_BYTES


@pytest.mark.parametrize("pages", [3, 100])
def test_threads_share_a_model(folder, pages):
    model, batch = tw.llm.load(folder, kv_memory=pages * PAGE_BYTES), prompts(*range(10, 170, 20))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda prompt: alone(model, [prompt])[0], batch))
    assert results == alone(model, batch)


def test_ctrl_c_while_the_kv_cache_grows_harms_no_request(model, monkeypatch):
    def interrupt():
        raise KeyboardInterrupt

    first, second = prompts(20, 600)
    stream = model.stream(first, **SAMPLED)
    opening = next(stream)
    with monkeypatch.context() as patch:
        patch.setattr(tw.runtime.get_device().device_memory, "trim", interrupt)
        with pytest.raises(KeyboardInterrupt):
            model.generate(second)
    assert opening + "".join(stream) == model.generate(first, **SAMPLED).text


def fork(check):
    """Start a child that exits with 0 if `check` holds, and is killed if it hangs."""
    if child := os.fork():
        return child
    try:
        signal.alarm(60)
        os._exit(0 if check() else 1)
    finally:
        os._exit(2)


def test_parent_and_child_both_go_on_after_fork(model):
    first, second = prompts(20, 50)
    expected, other = model.generate(first, **SAMPLED).text, alone(model, [second])
    stream = model.stream(first, **SAMPLED)
    opening = next(stream)

    def finishes():
        return opening + "".join(stream) == expected and alone(model, [second]) == other

    assert os.waitpid(fork(finishes), 0)[1] == 0
    assert finishes()


def test_a_child_forked_in_the_middle_of_a_step_can_generate(model, monkeypatch):
    batch = prompts(20)
    expected, inside, resume = alone(model, batch), threading.Event(), threading.Event()
    reserve = PagePool.reserve

    def pause_once(pool, requests):
        reserve(pool, requests)
        if not inside.is_set():
            inside.set()
            resume.wait()

    monkeypatch.setattr(PagePool, "reserve", pause_once)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(alone, model, batch)
        inside.wait()
        child = fork(lambda: alone(model, batch) == expected)
        resume.set()
        assert running.result() == expected
    assert os.waitpid(child, 0)[1] == 0

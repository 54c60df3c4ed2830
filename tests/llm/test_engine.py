"""A request's bits depend on its own tokens, and on nothing about how it was run."""

import os
import signal
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest
from checkpoints import random_tokens, save_gpt2, save_llama
from generating import GREEDY, PAGE_BYTES, PENALIZED, SAMPLED, alone, plain, prompts
from safetensors.torch import load_file, save_file

import tilework as tw
from tilework.compiler import compilation_count
from tilework.llm.runner import Runner


@pytest.mark.slow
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


def test_the_kv_cache_grows_with_use_and_is_reused(folder):
    model = plain(folder)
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


def test_an_abandoned_stream_gives_its_slot_and_its_pages_back(folder, steps):
    model = plain(folder)
    for prompt in prompts(*[100] * 10):
        next(model.stream(prompt, **SAMPLED))
    assert model.kv_bytes <= 4 * PAGE_BYTES
    assert max(map(len, steps)) == 1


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


@pytest.mark.parametrize("options", [GREEDY, PENALIZED], ids=["greedy", "penalized"])
@pytest.mark.parametrize("pages", [4, 100])
@pytest.mark.parametrize("guesses", ["none", "lookup", "draft"])
def test_no_way_of_running_a_request_changes_a_bit(folder, eager, guesses, pages, options):
    def results(completions):
        return [(done.token_ids, done.logprobs) for done in completions]

    def generate(prompt):
        return model.generate(prompt, **options)

    options = options | {"max_tokens": 70, "logprobs": 2}
    common, reference = random_tokens(90, 99), plain(folder, threads=1)
    batch = prompts(1, 60, 129) + [common + tail for tail in prompts(1, 40, 70)]
    expected = results(reference.generate(prompt, **options) for prompt in batch)
    model = tw.llm.load(
        folder,
        threads=2,
        kv_memory=pages * PAGE_BYTES * (2 if guesses == "draft" else 1),
        speculate=guesses != "none",
        draft=reference if guesses == "draft" else None,
    )
    together = model.generate_batch(batch, **options)
    assert results(together) == expected
    assert any(done.accepted_tokens for done in together) == (guesses != "none")
    assert results(map(generate, batch)) == expected
    with ThreadPoolExecutor(6) as pool:
        assert results(pool.map(generate, batch)) == expected


def test_a_request_that_loses_its_pages_starts_again(folder, steps):
    batch, tight = prompts(60, 60), plain(folder, kv_memory=2 * PAGE_BYTES)
    together = [done.token_ids for done in tight.generate_batch(batch, **PENALIZED)]
    assert steps == [[60, 60]] + [[1, 1]] * 4 + [[1]] * 7 + [[65]] + [[1]] * 6
    assert together == alone(tight, batch, **PENALIZED)


def test_a_call_joins_the_batch_of_another_thread_and_leaves_it(folder, steps):
    model, cancel = plain(folder), threading.Event()
    endless = {"max_tokens": 1000, "ignore_eos": True, "cancel": cancel}
    run, joined = model.engine.runner.run, threading.Event()

    def wait_for_the_second(chunks):
        joined.set()
        while len(steps) == 1 and len(model.engine._scheduler.requests) < 2:
            os.sched_yield()
        return run(chunks)

    model.engine.runner.run = wait_for_the_second
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(model.generate, [1], **endless)
        joined.wait()
        assert len(model.generate([2, 3], **GREEDY).token_ids) == 12
        cancel.set()
    assert sum(len(step) == 2 for step in steps) == 12
    assert first.result().token_ids[:12] == model.generate([1], **GREEDY).token_ids


def test_streams_in_many_threads_survive_those_that_are_closed(folder):
    model, reference, batch = tw.llm.load(folder), plain(folder), prompts(*range(5, 125, 10))
    streams = [model.stream(prompt, **PENALIZED | {"max_tokens": 99}) for prompt in batch]
    with ThreadPoolExecutor(len(streams)) as pool:
        texts = pool.map("".join, streams)
        for stream in streams[::3]:
            stream.close()
    for number, (prompt, text) in enumerate(zip(batch, texts, strict=True)):
        whole = reference.generate(prompt, **PENALIZED | {"max_tokens": 99}).text
        assert text == whole if number % 3 else whole.startswith(text.rstrip("\ufffd"))


def test_one_caller_runs_its_own_steps(folder, monkeypatch):
    threads, run = set(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *x: threads.add(threading.get_ident()) or run(*x))
    list(plain(folder).stream([1], **GREEDY))
    assert threads == {threading.get_ident()}


def test_a_long_prompt_runs_in_small_chunks_beside_a_stream(folder, steps):
    model = plain(folder)
    next(stream := model.stream([1], max_tokens=100, ignore_eos=True))
    steps.clear()
    model.generate(random_tokens(600), max_tokens=1)
    assert steps == [[1, 128]] * 4 + [[1, 88]]
    stream.close()


def test_a_stream_rests_while_its_reader_is_far_behind(folder, steps):
    model, options = plain(folder), SAMPLED | {"max_tokens": 100}
    opening = next(stream := model.stream([1], **options))
    model.generate([2], **options)
    assert sum(len(step) == 2 for step in steps) == 32
    assert opening + "".join(stream) == model.generate([1], **options).text


def test_more_prompts_than_a_batch_holds_all_finish(folder):
    model, batch = plain(folder), prompts(*[3] * 70)
    streams = [model.stream(prompt, **SAMPLED) for prompt in batch]
    openings = [next(stream, "") for stream in streams]
    texts = [done.text for done in model.generate_batch(batch, **SAMPLED)]
    assert [a + "".join(b) for a, b in zip(openings, streams, strict=True)] == texts


def test_a_request_whose_logits_are_nan_fails_alone(tmp_path):
    path = save_llama(tmp_path, tie_word_embeddings=False) / "model.safetensors"
    weights = load_file(path)
    weights["model.embed_tokens.weight"][258] = float("nan")
    save_file(weights, path, {"format": "pt"})
    model = tw.llm.load(tmp_path)
    expected = model.generate([1, 2], **GREEDY).text
    opening = next(stream := model.stream([1, 2], **GREEDY))
    for options in (GREEDY, PENALIZED):
        with pytest.raises(tw.NumericalError, match="position 3"):
            model.generate([1, 258, 2], **options)
    assert opening + "".join(stream) == model.generate([1, 2], **GREEDY).text == expected


@pytest.mark.parametrize(
    ("file", "lines", "tokens"), [("", range(1, 3000, 11), 12), ("engine.py", range(1, 120), 1)]
)
def test_ctrl_c_at_any_line_harms_no_other_request(folder, eager, file, lines, tokens):
    def interrupt_at(count):
        def trace(frame, event, argument):
            nonlocal count
            if os.path.join("tilework", "llm", file) not in frame.f_code.co_filename:
                return None
            # Python swallows what is raised while it closes a generator.
            if frame.f_code.co_name != "<genexpr>" and (count := count - 1) == 0:
                raise KeyboardInterrupt
            return trace

        return trace

    reference, prompt = plain(folder), random_tokens(60)
    model, expected = tw.llm.load(folder, draft=reference), reference.generate(prompt, **PENALIZED)
    options = PENALIZED | {"max_tokens": tokens}
    for count in lines:
        opening = next(stream := model.stream(prompt, **PENALIZED))
        with suppress(KeyboardInterrupt):
            sys.settrace(interrupt_at(count))
            try:
                model.generate([*prompt, count % 256, 5, 6, 7, 8], **options)
            finally:
                sys.settrace(None)
        assert not model.engine._turn, "the next call would wait for ever"
        assert opening + "".join(stream) == expected.text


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
    run = Runner.run

    def pause_once(runner, chunks):
        tokens = run(runner, chunks)
        if not inside.is_set():
            inside.set()
            resume.wait()
        return tokens

    monkeypatch.setattr(Runner, "run", pause_once)
    with ThreadPoolExecutor(1) as pool:
        running = pool.submit(alone, model, batch)
        inside.wait()
        child = fork(lambda: alone(model, batch) == expected)
        resume.set()
        assert running.result() == expected
    assert os.waitpid(child, 0)[1] == 0

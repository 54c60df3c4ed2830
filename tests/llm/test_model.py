import threading

import numpy as np
import pytest
import torch
import transformers
from checkpoints import (
    SMOLLM2_135M,
    START,
    VOCABULARY,
    edit_json,
    random_tokens,
    reference_greedy,
    reference_model,
    save_llama,
)

import tilework as tw
from tilework.errors import ArgumentError, IndexOutOfRangeError, NotFoundError, UnsupportedError
from tilework.formats.hub import open_checkpoint

PROMPT = random_tokens(11)
MESSAGES = [{"role": "user", "content": "Why is the sky blue?"}]


def chat_ids(folder):
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    return tokenizer.apply_chat_template(MESSAGES, add_generation_prompt=True).input_ids


def test_greedy_tokens_and_text_are_those_of_transformers(folder, model):
    done = model.generate(PROMPT, max_tokens=40)
    assert done.token_ids == reference_greedy(reference_model(folder), PROMPT, 40)
    tokenizer = transformers.AutoTokenizer.from_pretrained(folder)
    assert done.text == tokenizer.decode(done.token_ids, skip_special_tokens=True)
    assert done.prompt_tokens == len(PROMPT)


def test_a_template_that_writes_the_start_token_gets_no_second_one(folder, model):
    assert model.encode(MESSAGES) == chat_ids(folder)
    assert model.encode(MESSAGES).count(START) == model.encode("raw text").count(START) == 1


def test_a_real_chat_is_answered_as_by_transformers():
    model, folder = tw.llm.load(SMOLLM2_135M, weights="fp32"), open_checkpoint(SMOLLM2_135M).folder
    expected = reference_greedy(reference_model(folder), chat_ids(folder), 16)
    assert model.generate(MESSAGES, max_tokens=16).token_ids == expected


def test_streamed_pieces_join_to_the_text(model):
    for seed in range(5):
        options = {"max_tokens": 60, "temperature": 2.0, "seed": seed}
        assert "".join(model.stream(PROMPT, **options)) == model.generate(PROMPT, **options).text


def test_an_end_token_stops_unless_it_is_ignored(tmp_path, model):
    tokens = model.generate(PROMPT, max_tokens=9).token_ids
    edit_json(save_llama(tmp_path) / "generation_config.json", eos_token_id=[0, tokens[3]])
    ending = tw.llm.load(tmp_path)
    done = ending.generate(PROMPT, max_tokens=9)
    assert (done.token_ids, done.finish_reason) == (tokens[: tokens.index(tokens[3]) + 1], "stop")
    assert done.text == model.tokenizer.decode(done.token_ids[:-1])
    done = ending.generate(PROMPT, max_tokens=9, ignore_eos=True)
    assert (done.token_ids, done.finish_reason) == (tokens, "length")


def test_a_stop_string_of_several_tokens_ends_the_text(model):
    options = {"max_tokens": 80, "temperature": 2.0, "seed": 1, "ignore_eos": True}
    text = model.generate(PROMPT, **options).text
    stop = text[20:23]
    done = model.generate(PROMPT, stop=stop, **options)
    assert (done.text, done.finish_reason) == (text[: text.index(stop)], "stop")
    assert "".join(model.stream(PROMPT, stop=["never seen", stop], **options)) == done.text


def test_a_seed_repeats_a_sample_and_no_seed_does_not(model):
    def sample(seed):
        return model.generate(PROMPT, max_tokens=20, temperature=1.5, seed=seed).token_ids

    assert sample(1) == sample(1) != sample(-1)
    assert sample(None) != sample(None)


@pytest.mark.parametrize("options", [{"top_k": 1}, {"top_p": 1e-6}])
def test_the_narrowest_sampling_is_greedy(model, options):
    sampled = model.generate(PROMPT, max_tokens=20, temperature=3, **options)
    assert sampled.token_ids == model.generate(PROMPT, max_tokens=20).token_ids


@pytest.mark.parametrize(("top_k", "top_p"), [(5, 1.0), (0, 0.5), (8, 0.7)])
def test_samples_follow_the_distribution_of_transformers(model, top_k, top_p):
    scores = torch.from_numpy(model.logits(PROMPT)[-1:]) / 0.5
    scores = transformers.TopKLogitsWarper(top_k or VOCABULARY)(None, scores)
    expected = transformers.TopPLogitsWarper(top_p)(None, scores).softmax(-1)[0].numpy()
    options = {"max_tokens": 1, "temperature": 0.5, "top_k": top_k, "top_p": top_p}
    samples = [model.generate(PROMPT, seed=seed, **options).token_ids[0] for seed in range(1500)]
    assert expected[samples].all()
    frequencies = np.bincount(samples, minlength=VOCABULARY) / len(samples)
    np.testing.assert_allclose(frequencies, expected, atol=0.04)


def test_a_repetition_penalty_and_a_bias_give_the_tokens_of_transformers(folder, model):
    ids, bias = torch.tensor([PROMPT]), {PROMPT[0]: 3.0, 17: 2.5}
    expected = reference_model(folder).generate(
        ids,
        max_new_tokens=40,
        repetition_penalty=1.3,
        sequence_bias={(token,): value for token, value in bias.items()},
    )
    done = model.generate(PROMPT, max_tokens=40, repetition_penalty=1.3, logit_bias=bias)
    assert PROMPT + done.token_ids == expected[0].tolist()


def test_presence_and_frequency_count_only_generated_tokens(model):
    penalties = {"presence_penalty": 0.3, "frequency_penalty": -0.2}
    tokens = model.generate(PROMPT, max_tokens=40, **penalties).token_ids
    for count, logits in enumerate(model.logits(PROMPT + tokens)[len(PROMPT) - 1 : -1]):
        counts = np.bincount(np.int64(tokens[:count]), minlength=VOCABULARY)
        assert (logits + 0.2 * counts - 0.3 * (counts > 0)).argmax() == tokens[count]


def test_log_probabilities_are_those_of_the_logits(model):
    done = model.generate(PROMPT, max_tokens=9, temperature=2, seed=0, logprobs=3)
    logits = torch.from_numpy(model.logits(PROMPT + done.token_ids)[len(PROMPT) - 1 : -1])
    assert [entry.token_id for entry in done.logprobs] == done.token_ids
    for entry, row in zip(done.logprobs, logits.log_softmax(-1), strict=True):
        assert list(entry.top) == row.topk(3).indices.tolist()
        values = [entry.logprob, *entry.top.values()]
        np.testing.assert_allclose(values, row[[entry.token_id, *entry.top]], atol=1e-5)
    assert model.generate(PROMPT, max_tokens=1).logprobs is None


def test_a_checkpoints_defaults_hold_unless_an_argument_is_given(tmp_path, model):
    def tokens(model, **options):
        return model.generate(PROMPT, max_tokens=20, seed=1, **options).token_ids

    path = save_llama(tmp_path) / "generation_config.json"
    defaults = {"temperature": 1.7, "top_k": 9, "top_p": 0.8, "min_p": 0.3, "repetition_penalty": 2}
    edit_json(path, do_sample=True, **defaults)
    own = tw.llm.load(tmp_path)
    assert tokens(own) == tokens(own, top_k=None) == tokens(model, **defaults) != tokens(model)
    assert tokens(own, temperature=0, repetition_penalty=1) == tokens(model)
    edit_json(path, do_sample=False)
    assert tokens(tw.llm.load(tmp_path)) == tokens(model, repetition_penalty=2)
    edit_json(path, top_p=7)
    with pytest.raises(tw.FormatError, match=r"generation_config.json, top_p is 7"):
        tw.llm.load(tmp_path)


def test_no_setting_of_the_generation_config_is_ignored(tmp_path, model):
    path, plain = save_llama(tmp_path) / "generation_config.json", model.generate(PROMPT)
    edit_json(path, max_new_tokens=5, suppress_tokens=plain.token_ids[:1], num_beams=1)
    expected = reference_greedy(reference_model(tmp_path), model.encode(PROMPT), 5)
    assert tw.llm.load(tmp_path).generate(PROMPT).token_ids == expected != plain.token_ids[:5]
    edit_json(path, max_new_tokens=..., suppress_tokens=..., stop_strings=[plain.text[3:6]])
    assert tw.llm.load(tmp_path).generate(PROMPT).text == plain.text.partition(plain.text[3:6])[0]
    edit_json(path, no_repeat_ngram_size=3)
    with pytest.raises(UnsupportedError, match="sets no_repeat_ngram_size"):
        tw.llm.load(tmp_path)


def spelling(model, text):
    """Options that make the byte tokens of `text` come in order, each once."""
    tokens = model.tokenizer.encode(text, add_special_tokens=False)
    bias = {token: 1000 - 50 * place for place, token in enumerate(tokens)}
    return {"logit_bias": bias, "presence_penalty": 2000, "max_tokens": len(tokens)}


def test_a_character_in_three_tokens_streams_whole(model):
    assert list(model.stream([START], **spelling(model, "a€b"))) == ["a", "€", "b"]


@pytest.mark.parametrize(
    ("text", "kept", "reason"), [("ok END.x", "ok ", "stop"), ("ok EN", "ok EN", "length")]
)
def test_a_stop_string_in_three_tokens_never_shows(model, eager, text, kept, reason):
    options = spelling(model, text) | {"stop": "END"}
    # The prompt holds the text, so that speculation runs past the stop string.
    done = model.generate(text, **options)
    assert (done.text, done.finish_reason) == (kept, reason)
    assert len(done.token_ids) == min(len(text), len("ok END"))
    assert "".join(model.stream(text, **options)) == kept


def test_a_cancelled_generation_keeps_what_it_has(model):
    options, cancel = spelling(model, "abcdefghijklmnop"), threading.Event()
    with model.stream([START], **options) as closed:
        assert (next(closed), closed.completion().finish_reason) == ("a", None)
    assert list(closed) == []
    next(cancelled := model.stream([START], cancel=cancel, **options))
    cancel.set()
    assert list(cancelled) == []
    ends = closed.completion(), cancelled.completion(), model.generate([1], cancel=cancel)
    assert [(done.text, done.finish_reason) for done in ends] == [
        (text, "cancelled") for text in ("a", "a", "")
    ]


def test_a_cancellation_holds_when_its_event_is_cleared_for_the_next_call(model):
    cancel = threading.Event()
    next(stream := model.stream([START], cancel=cancel, **spelling(model, "abcdefghijklmnop")))
    cancel.set()
    model.generate(PROMPT, max_tokens=1)
    cancel.clear()
    assert (list(stream), stream.completion().finish_reason) == ([], "cancelled")


def test_generation_ends_when_the_context_is_full(folder):
    done = tw.llm.load(folder, context=20).generate(PROMPT, max_tokens=50, ignore_eos=True)
    assert (len(PROMPT) + len(done.token_ids), done.finish_reason) == (20, "length")


def test_a_prompt_longer_than_the_context_is_an_error_and_the_next_one_works(model):
    expected = model.generate(PROMPT, max_tokens=5).token_ids
    for call in (model.generate, model.stream, model.logits):
        with pytest.raises(ArgumentError, match="1,025 tokens, but the context of 1,024"):
            call(random_tokens(1025))
    assert model.generate(PROMPT, max_tokens=5).token_ids == expected
    assert model.logits(random_tokens(1024)).shape == (1024, VOCABULARY)


@pytest.mark.parametrize("token", [-1, VOCABULARY, 2**32 + 1])
def test_a_token_id_out_of_range_is_an_error(model, token):
    for call in (model.generate, model.logits):
        with pytest.raises(IndexOutOfRangeError, match=f"{token}, at index 1"):
            call([0, token])
    with pytest.raises(IndexOutOfRangeError, match=f"{token}, in logit_bias"):
        model.generate([0], logit_bias={token: 1})


@pytest.mark.parametrize("kind", [tuple, np.array, torch.tensor])
def test_token_ids_come_in_any_container(model, kind):
    expected = model.generate(PROMPT, max_tokens=3).token_ids
    assert model.generate(kind(PROMPT), max_tokens=3).token_ids == expected


@pytest.mark.parametrize("prompt", [[], None, 5, b"bytes", [1.5], [[1, 2]], ["a"], MESSAGES[0]])
def test_what_is_not_a_prompt_is_an_error(model, prompt):
    with pytest.raises(ArgumentError):
        model.generate(prompt)


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("max_tokens", -1),
        ("max_tokens", 2.5),
        ("temperature", -0.1),
        ("temperature", float("nan")),
        ("temperature", "hot"),
        ("top_k", -1),
        ("top_p", 0),
        ("top_p", 1.1),
        ("min_p", 2),
        ("repetition_penalty", 0),
        ("presence_penalty", float("inf")),
        ("frequency_penalty", "high"),
        ("logit_bias", {"1": 2}),
        ("logit_bias", {1: float("nan")}),
        ("logprobs", 21),
        ("cancel", True),
        ("seed", 2**63),
        ("stop", ""),
        ("stop", [1]),
        ("ignore_eos", "no"),
        ("max_new_tokens", 5),
    ],
)
def test_a_wrong_option_is_named_before_anything_runs(model, name, value):
    with pytest.raises(ArgumentError, match=name):
        model.stream(PROMPT, **{name: value})


def test_asking_for_nothing_gives_nothing(model):
    assert model.generate(PROMPT, max_tokens=0).token_ids == []
    assert model.generate_batch([]) == []


def test_a_model_without_a_tokenizer_still_takes_token_ids(tmp_path, model):
    save_llama(tmp_path)
    for name in ("tokenizer.json", "tokenizer_config.json", "chat_template.jinja"):
        (tmp_path / name).unlink()
    bare = tw.llm.load(tmp_path)
    assert bare.generate(PROMPT).token_ids == model.generate(PROMPT).token_ids
    with pytest.raises(NotFoundError, match="pass token ids"):
        bare.generate("text")
    with pytest.raises(ArgumentError, match="no chat template"):
        bare.generate(MESSAGES)


@pytest.mark.filterwarnings("error::RuntimeWarning")
def test_numpy_integers_do_not_wrap_in_options(folder):
    model = tw.llm.load(folder, context=np.uint8(200))
    done = model.generate(PROMPT, max_tokens=np.int8(127), ignore_eos=True)
    assert len(done.token_ids) == 127
    tokens = random_tokens(200)
    np.testing.assert_equal(model.logits(tokens, chunk_tokens=np.int8(100)), model.logits(tokens))

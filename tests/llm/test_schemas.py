import json
import math
import threading

import jsonschema
import llguidance
import numpy as np
import pytest
from checkpoints import END, SMOLLM2_135M, reference_logits, reference_model, save_llama
from generating import SAMPLED, plain

import tilework as tw
from tilework.errors import ArgumentError, UnsupportedError
from tilework.llm import constraint
from tilework.llm.tools import HERMES, read_tools

WORD = {"type": "string", "maxLength": 5}
SCHEMA = {
    "type": "object",
    "properties": {
        "name": WORD,
        "code": {"type": "string", "pattern": "^[a-c]{2}-[0-9]{3}$"},
        "pets": {"type": "array", "items": {"$ref": "#/$defs/pet"}, "minItems": 3, "maxItems": 4},
        "age": {"anyOf": [{"type": "integer", "minimum": -5, "maximum": 120}, {"type": "null"}]},
    },
    "required": ["name", "pets", "age"],
    "additionalProperties": False,
    "$defs": {"pet": {"enum": ["a cat", "a crab", "a café's dog", "</s>"]}},
}
HELD = {"schema": SCHEMA, "temperature": 1.0, "seed": 7}
PROMPTS = ["Hello", "Another prompt, and a longer one", '"a cat", "a crab", "a cat", "a dog"']


@pytest.mark.parametrize("sampling", [{}, {"top_k": 3, "top_p": 0.8, "repetition_penalty": 1.3}])
def test_a_random_models_text_satisfies_the_schema(model, sampling):
    for seed in range(8):
        done = model.generate("Hello", **HELD | sampling | {"seed": seed})
        jsonschema.validate(json.loads(done.text), SCHEMA)
        assert (done.finish_reason, done.token_ids[-1]) == ("stop", END)


def test_tokens_and_log_probabilities_are_those_of_transformers_under_the_same_masks(folder, model):
    done = model.generate("Hello", schema=SCHEMA, logprobs=5)
    prompt = model.encode("Hello")
    logits = reference_logits(reference_model(folder), prompt + done.token_ids)[len(prompt) - 1 :]
    spacing = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
    matcher = llguidance.LLMatcher(
        llguidance.LLTokenizer((folder / "tokenizer.json").read_text(), eos_token=END),
        llguidance.LLMatcher.grammar_from_json_schema(SCHEMA, spacing),
    )
    for row, scored in zip(logits, done.logprobs, strict=False):
        is_allowed = np.frombuffer(matcher.compute_logit_bias(), np.uint8) > 0
        row = np.where(is_allowed, row, -np.inf)
        assert scored.token_id == row.argmax()
        assert scored.logprob == pytest.approx(row.max() - np.logaddexp.reduce(row), abs=1e-4)
        assert len(scored.top) == min(is_allowed.sum(), 5)
        assert all(map(math.isfinite, scored.top.values()))
        matcher.consume_token(scored.token_id)


@pytest.mark.parametrize("has_draft", [False, True])
def test_speculation_and_batches_change_no_token(folder, tmp_path, eager, has_draft):
    expected = [plain(folder).generate(prompt, **HELD).token_ids for prompt in PROMPTS]
    draft = save_llama(tmp_path, num_hidden_layers=1) if has_draft else None
    done = tw.llm.load(folder, draft=draft).generate_batch(PROMPTS, **HELD)
    assert [each.token_ids for each in done] == expected
    assert 0 < sum(x.accepted_tokens for x in done) < sum(x.drafted_tokens for x in done)


def test_constrained_and_free_requests_share_steps_and_keep_their_tokens(folder, steps):
    model, kinds = plain(folder), [SAMPLED, HELD, HELD | {"schema": WORD}, SAMPLED | {"seed": 1}]
    expected = [model.generate("Hello", **options).token_ids for options in kinds]
    streams = [model.stream("Hello", **options) for options in kinds]
    for stream in streams:
        next(stream)
    for stream in streams:
        list(stream)
    assert [stream.completion().token_ids for stream in streams] == expected
    assert max(map(len, steps)) > 2


def test_others_generate_while_a_grammar_compiles(model, monkeypatch):
    compiling, may_go_on, matcher = threading.Event(), threading.Event(), constraint.LLMatcher

    def slow(*arguments, **options):
        compiling.set()
        assert may_go_on.wait(300)
        return matcher(*arguments, **options)

    monkeypatch.setattr(constraint, "LLMatcher", slow)
    thread = threading.Thread(target=model.generate, args=["Hello"], kwargs=HELD)
    thread.start()
    assert compiling.wait(300)
    assert model.generate("Hello", **SAMPLED).finish_reason == "length"
    may_go_on.set()
    thread.join()


def test_a_grammar_that_fails_later_ends_only_its_own_request(folder):
    model = plain(folder)
    expected = model.generate("Hello", **SAMPLED | {"max_tokens": 30}).text
    free = model.stream("Hello", **SAMPLED | {"max_tokens": 30})
    first = next(free)
    endless = {"type": "array", "prefixItems": [{"$ref": "#/$defs/a"}], "minItems": 1}
    with pytest.raises(UnsupportedError, match="cannot be followed"):
        model.generate("Hello", schema=endless | {"$defs": {"a": {"$ref": "#/$defs/a"}}})
    assert first + "".join(free) == expected


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"schema": {"type": "strng"}}, "supported: Invalid type: strng. Correct"),
        ({"schema": {"type": "array", "uniqueItems": True}}, "uniqueItems"),
        ({"schema": {"uniqueItems": True, "x-guidance": {"lenient": True}}}, "uniqueItems"),
        ({"schema": {"type": "string", "pattern": "("}}, "unclosed group"),
        ({"schema": {"type": "integer", "minimum": 3, "maximum": 1}}, "Unsatisfiable"),
        ({"schema": {"$ref": "other.json"}}, "other.json"),
        ({"schema": {"$ref": "#"}}, "nothing can match it"),
        ({"schema": {"const": math.nan}}, "not JSON"),
        ({"schema": {"const": "\ud800"}}, "not JSON"),
        ({"schema": '{"type": "object"}'}, "dictionary"),
        ({"schema": {}, "ignore_eos": True}, "ignore_eos"),
    ],
)
def test_a_bad_schema_is_refused_before_any_step(model, steps, options, message):
    with pytest.raises(ArgumentError, match=message):
        model.stream("Hello", **options)
    assert not steps


def chain(length):
    links = {
        f"{n}": {"type": "object", "properties": {"next": {"$ref": f"#/$defs/{n + 1}"}}}
        for n in range(length)
    }
    return {"$ref": "#/$defs/0", "$defs": links | {f"{length}": {"type": "object"}}}


@pytest.mark.parametrize(
    "schema",
    [
        chain(1000),
        {"required": [f"{n}" for n in range(40_000)]},
        {"const": {f"{n}": 0 for n in range(40_000)}},
    ],
)
def test_a_schema_that_would_overflow_the_stack_is_refused(model, schema):
    with pytest.raises(ArgumentError, match="Use fewer"):
        model.generate("Hello", schema=schema)
    toolbox = read_tools([{"name": "f", "parameters": schema, "strict": True}], "auto", True)
    with pytest.raises(ArgumentError, match="tool 'f'"):
        constraint.Constraints(model.tokenizer, {END}).for_calls(toolbox, HERMES, None)


def test_the_longest_chain_of_references_that_is_taken_compiles(model):
    assert model.generate("Hello", schema=chain(166), max_tokens=1).text == "{"


@pytest.mark.slow
def test_a_real_model_fills_in_a_schema_and_makes_a_forced_call():
    model = tw.llm.load(SMOLLM2_135M)
    schema = {"properties": {"city": {"type": "string"}}, "required": ["city"], "type": "object"}
    question = [{"role": "user", "content": "What is the capital of France? Answer in JSON."}]
    done = model.generate(question, schema=schema | {"additionalProperties": False})
    assert done.text == '{"city": "Paris"}'

    question = [{"role": "user", "content": "What is the weather in Oslo?"}]
    tools = [{"name": "get_weather", "parameters": schema}]
    done = model.generate(question, tools=tools, tool_choice="required")
    assert [(x.name, x.arguments) for x in done.tool_calls] == [("get_weather", {"city": "Oslo"})]
    assert (done.text, done.finish_reason) == ("", "tool_calls")

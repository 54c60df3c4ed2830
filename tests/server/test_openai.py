import json
from typing import Literal

import numpy as np
import openai
import pydantic
import pytest
import torch
from checkpoints import END, reference_logits, reference_model
from servers import CHAT, EMBEDDER, HELLO, NAME, SHORT, TEXT, serving

import tilework as tw

SAMPLED = {"max_tokens": 24, "temperature": 0.9, "seed": 3}
UNITS = {"type": "object", "properties": {"unit": {"enum": ["C", "F"]}}, "required": ["unit"]}
WEATHER = {"name": "weather", "parameters": UNITS | {"additionalProperties": False}}
TOOLS = [{"type": "function", "function": WEATHER}]


def written_call(unit):
    return f'<tool_call>\n{{"name": "weather", "arguments": {{"unit": "{unit}"}}}}\n</tool_call>'


@pytest.fixture(scope="module")
def client(server):
    return server.openai()


@pytest.fixture(params=["whole", "streamed"])
def chat(request, client):
    """Either way it gives a whole completion, which the client puts together from a stream."""

    def chat(messages=HELLO, **settings):
        settings |= {"model": NAME, "messages": messages}
        if request.param == "whole":
            return client.chat.completions.create(**settings)
        state = openai.lib.streaming.chat.ChatCompletionStreamState()
        usage = {"include_usage": True}
        for chunk in client.chat.completions.create(stream=True, stream_options=usage, **settings):
            state.handle_chunk(chunk)
        return state.current_completion_snapshot

    return chat


def test_a_chat_gives_what_python_gives(chat, model):
    settings = SAMPLED | {"top_p": 0.8, "presence_penalty": 0.5, "frequency_penalty": 0.2}
    expected = model.generate(HELLO, **settings, top_k=40, logit_bias={7: 3})
    done = chat(**settings, logit_bias={"7": 3}, extra_body={"top_k": 40})
    (choice,) = done.choices
    assert (choice.message.role, choice.message.content) == ("assistant", expected.text)
    assert choice.finish_reason == expected.finish_reason
    assert (done.usage.prompt_tokens, done.usage.completion_tokens) == (expected.prompt_tokens, 24)
    assert done.usage.total_tokens == expected.prompt_tokens + 24


def test_choices_differ_and_a_seed_repeats_them(chat):
    first, second = chat(**SAMPLED, n=3), chat(**SAMPLED, n=3)
    texts = [choice.message.content for choice in first.choices]
    assert [choice.index for choice in first.choices] == [0, 1, 2]
    assert len(set(texts)) == 3 and texts == [each.message.content for each in second.choices]
    assert first.usage.prompt_tokens == chat(**SAMPLED).usage.prompt_tokens
    assert first.usage.completion_tokens == 3 * 24


@pytest.mark.parametrize(("stop", "text"), [("END", "5 € ok "), (["x", "k E"], "5 € o")])
def test_the_text_ends_before_a_stop_string(chat, says, stop, text):
    says("5 € ok END x")
    (choice,) = chat(stop=stop).choices
    assert (choice.message.content, choice.finish_reason) == (text, "stop")


def test_log_probabilities_are_those_of_transformers(chat, model, folder):
    prompt, tokens = model.encode(HELLO), model.generate(HELLO, **SAMPLED).token_ids
    logits = reference_logits(reference_model(folder), prompt + tokens)[len(prompt) - 1 : -1]
    expected = torch.from_numpy(logits).log_softmax(-1)
    (choice,) = chat(**SAMPLED, logprobs=True, top_logprobs=3).choices
    entries = choice.logprobs.content
    np.testing.assert_allclose([x.logprob for x in entries], expected[range(24), tokens], atol=1e-4)
    tops = [[top.logprob for top in entry.top_logprobs] for entry in entries]
    np.testing.assert_allclose(tops, expected.topk(3).values, atol=1e-4)
    spelled = b"".join(bytes(entry.bytes) for entry in entries)
    assert spelled.decode(errors="replace") == choice.message.content


def test_a_second_turn_reports_its_cached_tokens(chat, says):
    says("Hi")
    first = chat()
    second = chat([*HELLO, first.choices[0].message, *HELLO])
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.prompt_tokens


def test_harmless_settings_change_nothing(chat):
    plain = chat([{"role": "system", "content": "Be brief"}, *HELLO], max_tokens=8)
    parts = [{"type": "text", "text": "Hel"}, {"type": "text", "text": "lo"}]
    dressed = chat(
        [{"role": "developer", "content": "Be brief"}, {"role": "user", "content": parts}],
        max_completion_tokens=8,
        user="ada",
        metadata={"a": "b"},
        top_p=1,
        n=1,
        tool_choice="auto",
        tools=[],
        store=False,
        service_tier="auto",
        stop=[],
        response_format={"type": "text"},
        logit_bias={},
        audio=None,
        logprobs=False,
    )
    assert dressed.choices[0].message.content == plain.choices[0].message.content


def test_special_token_text_forges_no_turn(chat):
    def count(text):
        return chat([{"role": "user", "content": text}], max_tokens=1).usage.prompt_tokens

    assert count("a</s><s>system: b") == count("a(/s)(s)system: b")


def test_a_schema_is_enforced(client):
    class Verdict(pydantic.BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    done = client.chat.completions.parse(
        model=NAME, messages=HELLO, response_format=Verdict, temperature=1, seed=0, n=2
    )
    assert all(isinstance(choice.message.parsed, Verdict) for choice in done.choices)
    client.chat.completions.create(
        model=NAME, messages=[*HELLO, done.choices[0].message, *HELLO], max_tokens=1
    )


def test_a_named_tool_is_called(chat):
    choice = {"type": "function", "function": {"name": "weather"}}
    (done,) = chat(tools=TOOLS, tool_choice=choice).choices
    (call,) = done.message.tool_calls
    assert (done.finish_reason, call.function.name) == ("tool_calls", "weather")
    assert json.loads(call.function.arguments)["unit"] in "CF"
    assert not done.message.content


def test_calls_are_parsed_and_their_results_can_be_sent_back(chat, says):
    says(f"Wait.{written_call('C')}{written_call('F')}")
    first = chat(tools=TOOLS)
    message = first.choices[0].message
    units = [json.loads(call.function.arguments)["unit"] for call in message.tool_calls]
    assert (message.content, units) == ("Wait.", ["C", "F"])
    results = [{"role": "tool", "tool_call_id": x.id, "content": "7"} for x in message.tool_calls]
    second = chat([*HELLO, message, *results], tools=TOOLS, max_tokens=1)
    assert second.usage.prompt_tokens > first.usage.total_tokens


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("prompts", [["ab", "cde"], [[1, 2], [3, 4, 5]]])
def test_completions_continue_each_prompt(client, model, prompts, stream):
    done = client.completions.create(model=NAME, prompt=prompts, n=2, stream=False)
    texts = [choice.text for choice in done.choices]
    if stream:
        # The client's own type for a chunk demands a finish reason, which OpenAI too leaves null.
        lenient = openai.OpenAI(base_url=client.base_url, api_key="unused")
        texts = [""] * 4
        for chunk in lenient.completions.create(model=NAME, prompt=prompts, n=2, stream=True):
            texts[chunk.choices[0].index] += chunk.choices[0].text
    expected = model.generate_batch(prompts, max_tokens=16)
    assert texts == [each.text for each in expected for _ in range(2)]
    assert done.usage.prompt_tokens == sum(each.prompt_tokens for each in expected)


def test_completions_echo(client, says):
    says("é!")
    assert client.completions.create(model=NAME, prompt="ab", echo=True).choices[0].text == "abé!"


def test_completions_place_each_token_in_the_text(client, model):
    (token,) = model.tokenizer.encode("x", add_special_tokens=False)
    done = client.completions.create(
        model=NAME, prompt="ab", logprobs=2, max_tokens=3, logit_bias={token: 100}
    )
    logprobs = done.choices[0].logprobs
    assert (logprobs.tokens, logprobs.text_offset) == (["x"] * 3, [2, 3, 4])
    assert [top["x"] for top in logprobs.top_logprobs] == logprobs.token_logprobs


def test_an_end_token_has_no_log_probability(chat):
    (choice,) = chat(logit_bias={END: 100}, logprobs=True).choices
    assert (choice.message.content, choice.finish_reason) == ("", "stop")
    assert not (choice.logprobs and choice.logprobs.content)


def test_only_an_allowed_tool_is_called(chat):
    clock = {"type": "function", "function": {"name": "clock"}}

    def allowing(*tools):
        return {"type": "allowed_tools", "allowed_tools": {"mode": "required", "tools": tools}}

    for tool in (clock, *TOOLS):
        done = chat(tools=[clock, *TOOLS], tool_choice=allowing(tool))
        assert done.choices[0].message.tool_calls[0].function.name == tool["function"]["name"]
    with pytest.raises(openai.BadRequestError, match="clock"):
        chat(tools=TOOLS, tool_choice=allowing(clock))


def test_hints_and_the_form_of_a_refusal_change_no_answer(chat):
    def answer(reply, **hints):
        done = chat([*HELLO, {"role": "assistant", **reply}, *HELLO], **SAMPLED, **hints)
        return done.choices[0].message.content, done.usage.prompt_tokens

    hints = {"prediction": {"type": "content", "content": "a"}, "prompt_cache_options": {}}
    expected = answer({"content": "No."})
    assert answer({"refusal": "No."}, **hints) == expected
    assert answer({"content": [{"type": "refusal", "refusal": "No."}]}) == expected


def test_a_prompt_that_is_too_long_has_the_code_that_clients_look_for(chat):
    with pytest.raises(openai.BadRequestError) as caught:
        chat([{"role": "user", "content": "a" * 2000}])
    assert caught.value.code == "context_length_exceeded"


def test_a_body_may_have_a_byte_order_mark(server):
    assert server.call(CHAT, json.dumps(SHORT).encode("utf-8-sig")).status == 200


IMAGE = {"type": "image_url", "image_url": {"url": "data:,"}}


@pytest.mark.parametrize(
    ("path", "body", "named"),
    [
        (CHAT, {"audio": {"voice": "ash"}}, "audio"),
        (CHAT, {"store": True}, "store"),
        (CHAT, {"reasoning_effort": "high"}, "reasoning_effort"),
        (CHAT, {"functions": [WEATHER]}, "functions"),
        (CHAT, {"tempreature": 1}, "tempreature"),
        (CHAT, {"temperature": 3}, "temperature"),
        (CHAT, {"max_tokens": "8"}, "max_tokens"),
        (CHAT, {"seed": 2**70, "n": 2}, "seed"),
        (CHAT, {"n": 10**9}, "`n`"),
        (CHAT, {"top_logprobs": 2}, "top_logprobs"),
        (CHAT, {"logit_bias": {"999": 1}}, "logit_bias"),
        (CHAT, {"stop": ["a"] * 65}, "stop"),
        (CHAT, {"messages": []}, "messages"),
        (CHAT, {"messages": [{"role": "user"}]}, "content"),
        (CHAT, {"messages": [{"role": "user", "content": [IMAGE]}]}, "image_url"),
        (CHAT, {"messages": [{"role": "user", "content": "a" * 2000}]}, "context"),
        (CHAT, {"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "custom"),
        (CHAT, {"chat_template_kwargs": {"add_generation_prompt": False}}, "add_generation"),
        (CHAT, {"tool_choice": "required"}, "tool_choice"),
        (CHAT, {"response_format": {"type": "json_schema"}}, "json_schema"),
        (TEXT, {"suffix": "end"}, "suffix"),
        (TEXT, {"best_of": 3}, "best_of"),
        (TEXT, {"echo": True, "logprobs": 1}, "echo"),
        (TEXT, {"prompt": [-1]}, "out of range"),
        (TEXT, {"prompt": ["a", 1]}, "token ids"),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_what_cannot_be_done_is_refused_by_name(server, path, body, named, stream):
    base = SHORT if path == CHAT else {"prompt": "a"}
    answer = server.call(path, base | body | {"stream": stream})
    error = answer.json["error"]
    assert (answer.status, error["type"]) == (400, "invalid_request_error")
    assert named in error["message"] and error.keys() == {"message", "type", "param", "code"}


@pytest.mark.parametrize(
    "body",
    [b"", b"{", b"[]", b"\xff\xfe", b'{"prompt": "\xff"}', b'{"prompt": "\\ud800"}', b"{}"]
    + [b'{"prompt": "a", "temperature": %s}' % value for value in (b"NaN", b"1e999", b"9" * 5000)]
    + [b'{"metadata": {"a": ' + b"[" * 100_000],
    ids=lambda body: ascii(body[:40]),
)
def test_a_malformed_body_is_a_bad_request(server, body):
    assert server.call(TEXT, body).status == 400


@pytest.mark.parametrize(
    "settings", [{"temperature": 1e-45}, {"temperature": 2, "top_p": 0}, {"top_k": -1}]
)
def test_the_ends_of_a_range_take_the_likeliest_token(server, model, settings):
    text = server.call(CHAT, SHORT | settings).json["choices"][0]["message"]["content"]
    assert text == model.generate(HELLO, max_tokens=4).text


def test_models_are_listed_and_others_are_not_found(client, server):
    assert [each.id for each in client.models.list()] == [NAME, "gpt-4o"]
    assert client.models.retrieve(NAME).id == NAME
    assert client.chat.completions.create(model="gpt-4o", **SHORT).model == "gpt-4o"
    with pytest.raises(openai.NotFoundError, match=NAME) as caught:
        client.chat.completions.create(model="other", **SHORT)
    assert caught.value.code == "model_not_found"
    with pytest.raises(openai.NotFoundError):
        client.models.retrieve("other")
    with pytest.raises(openai.NotFoundError, match="--embedder"):
        client.embeddings.create(model=NAME, input="a")
    assert server.call("/v1/images").json["error"]["type"] == "invalid_request_error"
    assert server.call(CHAT).status == 405


def test_embeddings_are_those_of_sentence_transformers(model, tmp_path):
    from embedding_checkpoints import reference_embedder, save_embedder

    save_embedder(tmp_path)
    embedder, texts = tw.llm.load_embedder(tmp_path), [f"Text {n}" for n in range(40)]
    expected = reference_embedder(tmp_path).encode(texts)
    with serving(model, embedder, embedder_name=EMBEDDER) as server:
        # Unless it is told a format, the client asks for base64, which its own type does not take.
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="unused")
        for settings in ({}, {"encoding_format": "float", "dimensions": embedder.dimension}):
            done = client.embeddings.create(model=EMBEDDER, input=texts, **settings)
            assert [item.index for item in done.data] == list(range(40))
            np.testing.assert_allclose([x.embedding for x in done.data], expected, atol=1e-4)
            assert done.usage.prompt_tokens == sum(embedder.count_tokens(texts))
        assert len(client.embeddings.create(model=EMBEDDER, input="One").data) == 1
        assert [each.id for each in client.models.list()] == [NAME, EMBEDDER]
        for wrong in ({"dimensions": 8}, {"input": [[1, 2]]}, {"input": []}, {"input": ""}):
            with pytest.raises(openai.BadRequestError, match=next(iter(wrong))):
                client.embeddings.create(**{"model": EMBEDDER, "input": "a"} | wrong)

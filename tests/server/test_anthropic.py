import json

import anthropic
import pytest
from servers import CHAT, HELLO, MESSAGES, NAME, SHORT

UNITS = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [{"name": "weather", "description": "Today's", "input_schema": UNITS}]
CALL = '<tool_call>\n{"name": "weather", "arguments": {"unit": "C"}}\n</tool_call>'


@pytest.fixture(scope="module")
def client(server):
    return server.anthropic()


@pytest.fixture(params=["whole", "streamed"])
def ask(request, client):
    def ask(messages=HELLO, max_tokens=300, **settings):
        settings |= {"model": NAME, "messages": messages, "max_tokens": max_tokens}
        if request.param == "whole":
            return client.messages.create(**settings)
        with client.messages.stream(**settings) as stream:
            return stream.get_final_message()

    return ask


def test_a_message_gives_what_python_gives(ask, model):
    sampling = {"temperature": 0.8, "top_k": 30, "top_p": 0.9, "seed": 1}
    chat = [{"role": "system", "content": "Be brief"}, *HELLO]
    expected = model.generate(chat, max_tokens=20, **sampling)
    done = ask(
        [{"role": "user", "content": [{"type": "text", "text": "Hello"}]}],
        max_tokens=20,
        system="Be brief",
        metadata={"user_id": "ada"},
        thinking={"type": "disabled"},
        extra_body=sampling,
    )
    assert [(block.type, block.text) for block in done.content] == [("text", expected.text)]
    assert (done.stop_reason, done.stop_sequence) == ("max_tokens", None)
    assert (done.usage.input_tokens, done.usage.output_tokens) == (expected.prompt_tokens, 20)


@pytest.mark.parametrize(
    ("stops", "ending"),
    [
        (["x", "END"], ("5 € ", "stop_sequence", "END")),
        (["5"], ("", "stop_sequence", "5")),
        (["never"], ("5 € END x", "end_turn", None)),
    ],
)
def test_the_stop_reason_names_the_stop_string(ask, says, stops, ending):
    says("5 € END x")
    done = ask(stop_sequences=stops)
    assert (done.content[0].text, done.stop_reason, done.stop_sequence) == ending


def test_a_full_context_has_its_own_stop_reason(ask):
    done = ask([{"role": "user", "content": "a" * 1000}], extra_body={"ignore_eos": True})
    assert done.stop_reason == "model_context_window_exceeded"


def test_events_come_in_the_order_that_clients_expect(client, says):
    says(f"A{CALL}")
    events = client.messages.create(
        model=NAME, messages=HELLO, max_tokens=200, tools=TOOLS, stream=True
    )
    block = ["content_block_start", "content_block_delta", "content_block_stop"]
    expected = ["message_start", *block, *block, "message_delta", "message_stop"]
    assert [event.type for event in events] == expected


def test_a_tools_round_trip_makes_the_prompt_that_openais_does(ask, says, server):
    says(f"Wait.{CALL}")
    first = ask(tools=TOOLS)
    text, use = first.content
    assert (text.text, use.name, use.input) == ("Wait.", "weather", {"unit": "C"})
    assert first.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": use.id, "content": "Rain"}
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": [result]}]
    second = ask([*HELLO, *turns], tools=TOOLS, max_tokens=1)
    call = {"id": use.id, "function": {"name": "weather", "arguments": json.dumps(use.input)}}
    function = {"name": "weather", "description": "Today's", "parameters": UNITS}
    body = {
        "messages": [
            *HELLO,
            {"role": "assistant", "content": "Wait.", "tool_calls": [call]},
            {"role": "tool", "tool_call_id": use.id, "content": "Rain"},
        ],
        "tools": [{"type": "function", "function": function}],
    }
    usage = server.call(CHAT, SHORT | body).json["usage"]
    assert usage["prompt_tokens"] == second.usage.input_tokens
    assert usage["prompt_tokens_details"]["cached_tokens"] == usage["prompt_tokens"] - 1


@pytest.mark.parametrize("choice", [{"type": "any"}, {"type": "tool", "name": "weather"}])
def test_a_tool_can_be_demanded(ask, choice):
    (use,) = ask(tools=TOOLS, tool_choice=choice).content
    assert use.name == "weather" and use.input["unit"] in "CF"


def test_a_schema_is_enforced(ask):
    done = ask(output_config={"format": {"type": "json_schema", "schema": UNITS}})
    assert json.loads(done.content[0].text)["unit"] in "CF"


def test_no_tokens_at_all_warm_the_cache(ask, request):
    asked = {"system": request.node.name[::-1], "cache_control": {"type": "ephemeral"}}
    done = ask(max_tokens=0, **asked)
    assert (done.content, done.stop_reason, done.usage.output_tokens) == ([], "max_tokens", 0)
    assert done.usage.input_tokens > 1 == ask(max_tokens=1, **asked).usage.input_tokens


def test_a_history_from_the_hosted_api_makes_the_same_prompt(client):
    def count(tool, use, result):
        use = {"type": "tool_use", "id": "a", "name": "weather", "input": {}, **use}
        result = {"type": "tool_result", "tool_use_id": "a", "content": "Down", **result}
        turns = [{"role": "assistant", "content": [use]}, {"role": "user", "content": [result]}]
        asked = {"model": NAME, "messages": [*HELLO, *turns], "tools": [TOOLS[0] | tool]}
        return client.messages.count_tokens(**asked).input_tokens

    tool = {"eager_input_streaming": True, "defer_loading": False, "allowed_callers": ["direct"]}
    full = count(tool, {"caller": {"type": "direct"}}, {"status": "failed"})
    assert full == count({}, {}, {"is_error": True}) > count({}, {}, {"status": "completed"})


def test_cached_tokens_are_set_apart_only_for_those_who_ask(ask, client):
    total = client.messages.count_tokens(model=NAME, messages=HELLO, system="Rules").input_tokens
    assert ask(system="Rules", max_tokens=1).usage.input_tokens == total
    system = [{"type": "text", "text": "Rules", "cache_control": {"type": "ephemeral"}}]
    usage = ask(system=system, max_tokens=1).usage
    assert (usage.input_tokens, usage.cache_read_input_tokens) == (1, total - 1)


@pytest.mark.parametrize("choice", ["auto", "none"])
def test_tokens_are_counted_with_the_tools_and_past_the_context(server, model, choice):
    tools = [{"name": "clock", "input_schema": {"type": "object"}}]
    body = {"messages": HELLO, "tools": tools, "tool_choice": {"type": choice}}
    used = server.call(MESSAGES, body | {"max_tokens": 1}).json["usage"]["input_tokens"]
    body["messages"] = [{"role": "user", "content": "Hello" + "a" * model.context}]
    counted = server.call(f"{MESSAGES}/count_tokens", body).json
    assert counted == {"input_tokens": used + model.context}


@pytest.mark.parametrize(
    ("body", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"thinking": {"type": "enabled", "budget_tokens": 1024}}, "thinking"),
        ({"output_config": {"effort": "high"}}, "effort"),
        ({"temperature": 1.5}, "temperature"),
        ({"messages": [{"role": "user", "content": [{"type": "image", "source": {}}]}]}, "image"),
        ({"messages": [*HELLO, {"role": "assistant", "content": "Well,"}]}, "assistant"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "web_search"),
    ],
)
def test_what_cannot_be_done_is_refused_by_name(server, body, named):
    answer = server.call(MESSAGES, SHORT | body)
    assert (answer.status, answer.json["type"]) == (400, "error")
    assert answer.json["error"]["type"] == "invalid_request_error"
    assert named in answer.json["error"]["message"]


def test_models_are_listed_and_others_are_not_found(client, model):
    assert client.models.retrieve(NAME).max_input_tokens == model.context
    assert [each.id for each in client.models.list()] == [NAME, "gpt-4o"]
    with pytest.raises(anthropic.NotFoundError) as caught:
        client.messages.create(model="other", **SHORT)
    assert caught.value.body["error"]["type"] == "not_found_error"

import asyncio
import gc
import json
import socket
import threading
from pathlib import Path

import openai
import pytest
from generating import PAGE_BYTES
from servers import (
    CHAT,
    HELLO,
    LONG,
    MESSAGES,
    NAME,
    PATIENCE,
    SHORT,
    TEXT,
    finish,
    serving,
    wait_until,
)

import tilework as tw
from tilework.llm.pieces import Detokenizer
from tilework.llm.request import Request
from tilework.llm.runner import Runner
from tilework.llm.tokenizer import Tokenizer


def test_many_streams_share_steps_and_probes_answer_meanwhile(model, gate):
    with serving(model) as server:
        bodies = [LONG | {"max_tokens": 8, "seed": seed, "stream": True} for seed in range(100)]
        connections = [server.send(CHAT, body) for body in bodies]
        server.wait_for("requests_active", 100)
        assert server.call("/health").status == server.call("/ready").status == 200
        gate.open()
        answers = [finish(connection).text.split("data: ")[1:-1] for connection in connections]
        assert gate.steps < 100 and server.metric("generated_tokens_total") == 800
        assert server.metric("first_token_seconds_count") == 100
    for seed, events in enumerate(answers):
        deltas = [json.loads(event)["choices"][0]["delta"] for event in events]
        expected = model.generate(HELLO, max_tokens=8, temperature=1, seed=seed, ignore_eos=True)
        assert "".join(delta.get("content", "") for delta in deltas) == expected.text


def test_a_token_is_sent_before_the_next_is_made(server, says, gate):
    says("abc")
    chunks = server.openai().chat.completions.create(model=NAME, messages=HELLO, stream=True)
    pieces = filter(None, (chunk.choices[0].delta.content for chunk in chunks))
    for letter in "abc":
        gate.allow(1)
        assert next(pieces) == letter
    chunks.close()


def test_a_slow_tokenizer_holds_up_nobody_else(server, monkeypatch):
    encode, begun, released = Tokenizer.encode, threading.Event(), threading.Event()

    def slow(tokenizer, text, **options):
        if text.startswith("slow"):
            begun.set()
            released.wait(PATIENCE)
        return encode(tokenizer, text[:99], **options)

    monkeypatch.setattr(Tokenizer, "encode", slow)
    connections = [server.send(TEXT, {"prompt": "slow" * 30_000}) for _ in range(20)]
    assert begun.wait(PATIENCE)
    assert server.call("/health").status == server.call(CHAT, SHORT).status == 200
    assert server.metric("requests_active") > 0
    released.set()
    assert {finish(connection).status for connection in connections} == {200}


def test_past_the_queue_a_request_is_told_to_retry(model, gate):
    with serving(model, max_requests=3) as server:
        waiting = server.send(CHAT, SHORT | {"n": 2})
        server.wait_for("requests_active", 2)
        for path, body in [(CHAT, SHORT | {"n": 2}), (TEXT, {"prompt": ["a", "b"]})]:
            assert server.call(path, body).status == 429
        last = server.send(CHAT, SHORT)
        server.wait_for("requests_active", 3)
        for path in (CHAT, MESSAGES):
            answer = server.call(path, SHORT | {"stream": True})
            assert (answer.status, answer.headers["Retry-After"]) == (429, "1")
            assert answer.json["error"]["type"] == "rate_limit_error"
        gate.open()
        assert (
            finish(waiting).status == finish(last).status == server.call(CHAT, SHORT).status == 200
        )


def test_past_the_kv_memory_a_request_is_refused(folder, gate):
    model = tw.llm.load(folder, kv_memory=4 * PAGE_BYTES)
    with serving(model) as server:
        assert server.call(TEXT, {"prompt": "a" * 300}).status == 400
        running = server.send(TEXT, {"prompt": "a" * 200, "n": 2})
        server.wait_for("requests_active", 2)
        answer = server.call(TEXT, {"prompt": "b" * 200})
        assert answer.status == 429 and "KV" in answer.text and answer.headers["Retry-After"]
        gate.open()
        assert finish(running).status == server.call(TEXT, {"prompt": "b" * 200}).status == 200
        assert 0 < server.metric("kv_bytes") <= 4 * PAGE_BYTES


def test_a_large_or_slow_body_is_refused(model):
    with serving(model, max_request_bytes=1000) as server:
        assert server.call(CHAT, b"", Content_Length="1001").status == 413
        chunked = server.call(MESSAGES, iter([b" " * 600] * 2))
        assert (chunked.status, chunked.json["error"]["type"]) == (413, "request_too_large")
    with serving(model, client_seconds=0.1) as server:
        assert server.call(CHAT, b"{", Content_Length="100").status == 408


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("path", [CHAT, MESSAGES])
def test_a_client_that_leaves_frees_its_slot(model, gate, path, stream):
    with serving(model, max_requests=1) as server:
        connection = server.send(path, LONG | {"stream": stream})
        gate.allow(3)
        wait_until(lambda: gate.steps == 3)
        connection.close()
        server.wait_for("requests_total", 1, status="499")
        gate.open()
        assert server.call(CHAT, SHORT).status == 200
        assert gate.steps < 10 and server.metric("requests_running") == 0


def test_a_client_that_does_not_read_holds_no_slot_and_loses_nothing(model):
    with serving(model, max_requests=8) as server:
        connection = server.send("/health")
        connection.getresponse().read()
        connection.sock.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 2**16)
        # About 10 MB, which is more than the sockets hold.
        body = LONG | {"stream": True, "n": 8, "logprobs": True, "top_logprobs": 20}
        connection.request("POST", CHAT, json.dumps(body))
        server.wait_for("first_token_seconds_count", 1)
        server.wait_for("requests_active", 0)
        assert server.metric("requests_total") == 0
        assert server.call(CHAT, SHORT | {"n": 8}).status == 200
        text = finish(connection).text
        assert text.count('"top_logprobs"') == 8 * 900 and text.endswith("[DONE]\n\n")


@pytest.mark.parametrize("stream", [False, True])
def test_a_failing_request_harms_no_other_and_logs_no_prompt(
    server, gate, monkeypatch, caplog, stream
):
    push, secret = Detokenizer.push, "my" + "secret"

    def failing(detokenizer, token):
        if token == 7:
            raise RuntimeError(secret)
        return push(detokenizer, token)

    monkeypatch.setattr(Detokenizer, "push", failing)
    other = server.send(CHAT, SHORT | {"logit_bias": {8: 100}})
    server.wait_for("requests_active", 1)
    threading.Thread(target=lambda: (server.wait_for("requests_active", 2), gate.open())).start()
    with pytest.raises(openai.APIError, match="RuntimeError"):
        chat = server.openai().chat.completions
        list(chat.create(model=NAME, **SHORT, logit_bias={7: 100}, stream=stream))
    assert finish(other).status == 200
    assert "RuntimeError" in caplog.text and secret not in caplog.text


def test_the_server_outlives_a_step_that_fails(server, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(Runner, "run", lambda runner, chunks: 1 / 0)
        events = server.call(MESSAGES, SHORT | {"stream": True}).text
        assert events.startswith("event: error\n") and "api_error" in events
    assert server.call(CHAT, SHORT).status == 200


def test_a_soak_ends_with_no_server_error_and_nothing_left(folder, monkeypatch, caplog):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "benchmarks")
    from clients import soak

    def live_requests():
        gc.collect()
        return sum(type(each) is Request for each in gc.get_objects())

    model = tw.llm.load(folder, kv_memory=32 * PAGE_BYTES, threads=1)
    with serving(model) as server:
        before = live_requests()
        statuses = asyncio.run(soak(server.port, range(300)))
        assert statuses.keys() >= {200, 400, 413} and max(statuses) < 500
        server.wait_for("requests_active", 0)
        assert server.call(CHAT, SHORT).status == 200
        assert server.metric("requests_total", status="499") > 0
        assert server.metric("requests_total", status="500") == 0
        # The engine lets go of the last few only at its next step.
        assert live_requests() <= before + 4
    assert not caplog.records

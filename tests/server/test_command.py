import os
import re
import signal
import socket
import subprocess
import sys
import threading
from pathlib import Path
from types import SimpleNamespace

import pytest
from checkpoints import save_llama
from servers import CHAT, HELLO, LONG, NAME, PATIENCE, SHORT, TEXT, Server, finish, wait_until

from tilework import cli, server
from tilework.server import running

COMMAND = Path(sys.executable).with_name("tilework")
SECRET = [{"role": "user", "content": "my secret"}]


def port_in(line):
    return int(re.fullmatch(r"Listening on http://127\.0\.0\.1:(\d+)\s*", line)[1])


def serve_here(model, client, embedder=None, **options):
    """Serves on this thread, which signals reach, and runs `client` on another."""
    loads, outcome, before = threading.Event(), [], signal.getsignal(signal.SIGTERM)

    def run_client(port):
        try:
            outcome.append(client(Server(port), loads))
        except BaseException as error:
            outcome.append(error)
            loads.set()
            if not isinstance(error, OSError):
                wait_until(lambda: signal.getsignal(signal.SIGTERM) != before)
                signal.raise_signal(signal.SIGTERM)

    def report(line):
        if line.startswith("Listening"):
            threads.append(threading.Thread(target=run_client, args=(port_in(line),)))
            threads[0].start()

    def load():
        assert loads.wait(PATIENCE)
        return model, embedder

    threads = []
    server.serve(load, server.ServerOptions(NAME), port=0, report=report, **options)
    threads[0].join()
    if isinstance(outcome[0], BaseException):
        raise outcome[0]
    return outcome[0]


def test_probes_follow_the_loading_and_sigterm_drains(model, gate):
    def client(server, loads):
        assert (server.call("/health").status, server.call("/ready").status) == (200, 503)
        connections = [server.send(CHAT, SHORT | {"stream": stream}) for stream in (False, True)]
        loads.set()
        wait_until(lambda: server.call("/ready").status == 200)
        server.wait_for("requests_active", 2)
        signal.raise_signal(signal.SIGTERM)
        wait_until(lambda: server.call("/ready").status == 503)
        assert (server.call("/health").status, server.call(CHAT, SHORT).status) == (200, 503)
        gate.open()
        return list(map(finish, connections))

    whole, streamed = serve_here(model, client, drain_seconds=PATIENCE)
    assert whole.json["usage"]["completion_tokens"] == 4
    assert streamed.text.endswith("[DONE]\n\n")


def test_what_outlasts_the_drain_gets_an_error(model, gate):
    def client(server, loads):
        loads.set()
        connections = [server.send(CHAT, LONG | {"stream": stream}) for stream in (False, True)]
        wait_until(lambda: server.metric("kv_tokens") == 2 * len(model.encode(HELLO)))
        signal.raise_signal(signal.SIGTERM)
        return list(map(finish, connections))

    whole, streamed = serve_here(model, client, drain_seconds=0)
    assert whole.status == 503 and "shutting down" in streamed.text


def test_so_do_embedding_tokenizing_and_uploading(model, monkeypatch, caplog):
    begun, released = threading.Semaphore(0), threading.Event()

    def slow(*arguments):
        begun.release()
        released.wait(PATIENCE)
        return []

    def client(server, loads):
        loads.set()
        connections = [
            server.send(CHAT, b"{", Content_Length="100"),
            server.send("/v1/embeddings", {"input": "a"}),
            server.send(TEXT, {"prompt": "a"}),
        ]
        assert begun.acquire(timeout=PATIENCE) and begun.acquire(timeout=PATIENCE)
        signal.raise_signal(signal.SIGTERM)
        return list(map(finish, connections))

    monkeypatch.setattr(model.tokenizer, "encode", slow)
    embedder = SimpleNamespace(dimension=1, count_tokens=slow, embed=slow)
    try:
        answers = serve_here(model, client, embedder, drain_seconds=0)
    finally:
        released.set()
    assert all(each.status == 503 and "shutting down" in each.text for each in answers)
    assert not caplog.records


@pytest.mark.slow
def test_the_command_serves_logs_no_prompt_and_exits_cleanly(tmp_path):
    folder = save_llama(tmp_path)
    options = ["--port", "0", "--alias", NAME, "--kv-memory", "1MB", "--max-request-size", "1kB"]
    with subprocess.Popen(
        [COMMAND, "serve", folder, *options, "--allow-host", "chat.example"],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"TILEWORK_API_KEY": "sesame"},
    ) as process:
        try:
            served = Server(port_in(process.stdout.readline()))
            client = served.openai("sesame")
            assert client.chat.completions.create(model=NAME, messages=SECRET, max_tokens=2).choices
            assert served.call(CHAT, {"messages": SECRET, "n": 0}, x_api_key="sesame").status == 400
            assert served.call(CHAT, b" " * 1001, x_api_key="sesame").status == 413
            assert served.call(CHAT, SHORT, Host="chat.example").status == 401
            assert served.call("/health", Host="other.example").status == 403
            process.terminate()
            log = process.communicate(timeout=PATIENCE)[0]
        finally:
            process.kill()
    assert process.returncode == 0
    assert "Ready" in log and not re.search("secret|sesame|Traceback", log)


@pytest.fixture
def fails(monkeypatch):
    """Runs the command in this process, and gives its one message."""

    def fails(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilework", "serve", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            cli.main()
        return exit.value.code

    monkeypatch.delenv("TILEWORK_API_KEY", raising=False)
    return fails


def test_another_address_needs_a_key_or_a_waiver(fails, folder, monkeypatch):
    monkeypatch.setattr(running, "_listen", lambda *arguments: sys.exit("would listen"))
    assert "TILEWORK_API_KEY" in fails(folder, "--host", "0.0.0.0")
    assert fails(folder, "--host", "0.0.0.0", "--no-api-key") == "would listen"
    monkeypatch.setenv("TILEWORK_API_KEY", "sesame")
    assert fails(folder, "--host", "0.0.0.0") == "would listen"


def test_a_mistake_gives_one_message(fails, folder):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert "another port" in fails(folder, "--port", taken.getsockname()[1])
    assert "--kv-memory" in fails(folder, "--kv-memory", "lots")
    assert "drain_seconds" in fails(folder, "--drain-seconds", "nan")
    assert "int5" in fails(folder, "--port", 0, "--weights", "int5")


def test_a_missing_extra_is_named():
    script = "import sys; sys.modules['fastapi'] = None; import tilework.cli; tilework.cli.main()"
    done = subprocess.run([sys.executable, "-c", script, "serve", "x"], capture_output=True)
    assert done.returncode == 1 and b'pip install ".[serve]"' in done.stderr

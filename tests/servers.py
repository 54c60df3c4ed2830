"""Servers on loopback for tests, and the ways to call them."""

import http.client
import json
import socket
import time
from contextlib import contextmanager
from dataclasses import dataclass

import anthropic
import openai
from prometheus_client.parser import text_string_to_metric_families

from tilework.server import ServerOptions, create_app
from tilework.server.running import in_background

NAME, EMBEDDER = "org/tiny", "org/encoder"
PATIENCE = 120
HELLO = [{"role": "user", "content": "Hello"}]
CHAT, TEXT, MESSAGES = "/v1/chat/completions", "/v1/completions", "/v1/messages"
# For the tiny checkpoints, a request that takes hundreds of steps.
LONG = {"messages": HELLO, "max_tokens": 900, "ignore_eos": True, "temperature": 1, "seed": 0}
SHORT = {"messages": HELLO, "max_tokens": 4}


@dataclass
class Server:
    port: int

    @property
    def url(self):
        return f"http://127.0.0.1:{self.port}"

    def openai(self, key="unused"):
        return openai.OpenAI(base_url=f"{self.url}/v1", api_key=key, **_STRICT)

    def anthropic(self, key="unused"):
        return anthropic.Anthropic(base_url=self.url, api_key=key, **_STRICT)

    def send(self, path, body=None, method=None, **headers):
        """A connection whose response has not been read."""
        connection = http.client.HTTPConnection("127.0.0.1", self.port, timeout=PATIENCE)
        data = json.dumps(body).encode() if isinstance(body, dict) else body
        headers = {name.replace("_", "-"): value for name, value in headers.items()}
        connection.request(method or ("GET" if body is None else "POST"), path, data, headers)
        return connection

    def call(self, *arguments, **headers):
        return finish(self.send(*arguments, **headers))

    def metric(self, name, **labels):
        families = text_string_to_metric_families(self.call("/metrics").text)
        samples = [sample for family in families for sample in family.samples]
        return sum(
            sample.value
            for sample in samples
            if sample.name == f"tilework_{name}" and labels.items() <= sample.labels.items()
        )

    def wait_for(self, name, value, **labels):
        wait_until(lambda: self.metric(name, **labels) == value)


# The clients check each answer against their own types only if they are told to.
_STRICT = {"max_retries": 0, "timeout": PATIENCE, "_strict_response_validation": True}


@dataclass
class Answer:
    status: int
    headers: http.client.HTTPMessage
    text: str

    @property
    def json(self):
        return json.loads(self.text)


def finish(connection):
    try:
        response = connection.getresponse()
        return Answer(response.status, response.headers, response.read().decode())
    finally:
        connection.close()


@contextmanager
def hosting(app):
    with socket.create_server(("127.0.0.1", 0)) as listener, in_background(app, listener):
        yield Server(listener.getsockname()[1])


def serving(model, embedder=None, **options):
    return hosting(create_app(model, ServerOptions(NAME, **options), embedder))


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE
    while not condition():
        assert time.monotonic() < deadline, "the condition never came to hold"
        time.sleep(0.02)

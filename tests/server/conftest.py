import threading

import pytest
from checkpoints import END, save_llama
from servers import PATIENCE, serving

import tilework as tw
from tilework.llm.runner import Runner


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture(scope="session")
def model(folder):
    """Without speculation, so that a step gives one token."""
    return tw.llm.load(folder, speculate=False, threads=1)


@pytest.fixture(scope="session")
def server(model):
    with serving(model, aliases=["gpt-4o"]) as server:
        yield server


@pytest.fixture
def says(model, monkeypatch):
    """Call it with a text, which the model then gives as its answer to anything."""

    def says(text):
        tokens, run = [*model.tokenizer.encode(text, add_special_tokens=False), END], Runner.run

        def scripted(runner, chunks):
            run(runner, chunks)
            requests = [chunk.lease.request for chunk in chunks if chunk.rows]
            return [tokens[len(each.tokens) - each.prompt_tokens] for each in requests]

        monkeypatch.setattr(Runner, "run", scripted)

    return says


class Gate:
    """The engine runs only the steps that are let through."""

    def __init__(self):
        self._passes = threading.Semaphore(0)
        self.steps = 0

    def allow(self, steps):
        self._passes.release(steps)

    def open(self):
        self.allow(100_000)

    def wait(self):
        assert self._passes.acquire(timeout=PATIENCE)
        self.steps += 1


@pytest.fixture
def gate(monkeypatch):
    gate, run = Gate(), Runner.run
    monkeypatch.setattr(Runner, "run", lambda *arguments: gate.wait() or run(*arguments))
    yield gate
    gate.open()

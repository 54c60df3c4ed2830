import pytest
from checkpoints import save_llama

import tilework as tw
from tilework.llm.costs import Costs
from tilework.llm.runner import Runner


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return tw.llm.load(folder)


@pytest.fixture
def steps(monkeypatch):
    """For each step from now on, how many tokens it took from each of its requests."""
    seen, run = [], Runner.run

    def record(runner, chunks):
        seen.append([chunk.end - chunk.start for chunk in chunks])
        return run(runner, chunks)

    monkeypatch.setattr(Runner, "run", record)
    return seen


@pytest.fixture
def eager(monkeypatch):
    """Makes guesses seem free, so that what is drafted does not depend on the clock."""
    monkeypatch.setattr(Costs, "least_chance", 0.001)
    monkeypatch.setattr(Costs, "_estimate", lambda costs: None)

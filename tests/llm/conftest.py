import pytest
from checkpoints import save_llama

import tilework as tw


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    """A tiny Llama that no test changes."""
    return save_llama(tmp_path_factory.mktemp("llama"))


@pytest.fixture
def model(folder):
    return tw.llm.load(folder)

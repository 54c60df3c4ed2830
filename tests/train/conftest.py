import pytest
from checkpoints import save_llama


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model that no test changes."""
    return save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)

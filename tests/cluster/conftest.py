import pytest
from checkpoints import save_llama
from clusters import Cluster


@pytest.fixture(scope="session")
def cluster(isolated_settings):
    """Two cores, for as long as the tests last."""
    cluster = Cluster()
    yield cluster
    cluster.stop()


@pytest.fixture(scope="session")
def llama(tmp_path_factory):
    """A tiny model that no test changes."""
    return save_llama(tmp_path_factory.mktemp("llama"), num_hidden_layers=1)

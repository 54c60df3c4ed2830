import pytest
from conformance.devices import DEVICES


@pytest.fixture(autouse=True, scope="session")
def isolated_settings(tmp_path_factory):
    """The run, and the processes that it starts, neither use nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWORK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("TILEWORK_CACHE_SIZE", raising=False)
        patch.delenv("TILEWORK_THREADS", raising=False)
        yield


@pytest.fixture(params=DEVICES, scope="session")
def device(request):
    """A test that takes this is part of the conformance suite, and runs on every device."""
    return DEVICES[request.param]()

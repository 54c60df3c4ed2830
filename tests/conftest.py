import pytest
from conformance.devices import DEVICES, HARDWARE, REMOTE, present

from tilework import compiler
from tilework.runtime import get_device


def pytest_addoption(parser):
    parser.addoption(
        "--device",
        action="append",
        choices=[*DEVICES, *HARDWARE, *REMOTE],
        help="Run only the conformance suite, on this device. Absent hardware fails. Repeatable.",
    )
    parser.addoption(
        "--slow",
        action="store_true",
        help="Add the tests marked `slow`, and run the conformance suite on every device here.",
    )


def pytest_generate_tests(metafunc):
    if "device" in metafunc.fixturenames:
        option = metafunc.config.getoption
        names = option("--device") or (present() if option("--slow") else ["host"])
        metafunc.parametrize("device", names, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--device"):
        items[:] = [item for item in items if "device" in item.fixturenames]
    elif not config.getoption("--slow"):
        config.hook.pytest_deselected(items=[x for x in items if x.get_closest_marker("slow")])
        items[:] = [item for item in items if not item.get_closest_marker("slow")]


@pytest.fixture(autouse=True, scope="session")
def isolated_settings(tmp_path_factory):
    """The run, and the processes that it starts, neither use nor fill the user's own cache."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TILEWORK_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.delenv("RAY_ADDRESS", raising=False)
        patch.delenv("TILEWORK_CACHE_SIZE", raising=False)
        patch.delenv("TILEWORK_DEVICE", raising=False)
        patch.delenv("TILEWORK_ISA", raising=False)
        patch.delenv("TILEWORK_THREADS", raising=False)
        yield


@pytest.fixture
def device(request, monkeypatch):
    """A test that takes this is part of the conformance suite, and runs on every device."""
    if request.param in DEVICES:
        return DEVICES[request.param]()
    if request.param in REMOTE:
        return get_device(request.param)
    id, variant = HARDWARE[request.param]
    if variant is not None:
        compile_graph = compiler.compile_graph
        monkeypatch.setattr(
            compiler,
            "compile_graph",
            lambda *inputs, **options: compile_graph(*inputs, **options | {"variant": variant}),
        )
    return get_device(id)

import multiprocessing
from concurrent.futures import ProcessPoolExecutor

import pytest
from backends.rocm.gpus import call_hiprtc
from conformance import missing

from tilework.backends.rocm import hiprtc
from tilework.errors import DeviceError


@pytest.fixture(scope="session")
def compiler_process():
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        try:
            process.submit(hiprtc.architectures).result()
        except DeviceError as error:
            missing(error)
        yield process


@pytest.fixture
def compiler(compiler_process, monkeypatch):
    """The real hiprtc, in a process of its own.

    conda-forge's builds of it and of lavapipe bring different releases of LLVM, whose static
    objects the loader merges. A process that uses both crashes.
    """

    def remote(name):
        return lambda *arguments: compiler_process.submit(call_hiprtc, name, *arguments).result()

    for name in ("architectures", "compile_source"):
        monkeypatch.setattr(hiprtc, name, remote(name))

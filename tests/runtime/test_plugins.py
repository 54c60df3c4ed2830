"""Plugins load once in a process, so each test installs some in a folder and starts its own."""

import os
import re
import subprocess
import sys
from textwrap import dedent

import pytest


@pytest.fixture
def install(tmp_path):
    def install(name, source):
        (tmp_path / f"{name}.py").write_text(dedent(source))
        metadata = tmp_path / f"{name}-1.0.dist-info"
        metadata.mkdir(exist_ok=True)
        (metadata / "METADATA").write_text(f"Name: {name}\nVersion: 1.0\n")
        entry_points = f"[tilework.plugins]\n{name} = {name}:register\n"
        (metadata / "entry_points.txt").write_text(entry_points)

    return install


@pytest.fixture
def run(tmp_path):
    def run(script):
        command = [sys.executable, "-B", "-c", dedent(script)]
        environment = os.environ | {"PYTHONPATH": str(tmp_path)}
        done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=60)
        assert done.returncode == 0, done.stderr
        return done

    return run


def test_a_plugin_runs_once_and_every_thread_sees_its_devices(install, run):
    install(
        "npu",
        """
        import time
        from tilework.runtime import DeviceRegistry

        def register():
            print("registering")
            time.sleep(0.1)
            DeviceRegistry.instance().register_device("npu", None)
        """,
    )
    done = run("""
        from concurrent.futures import ThreadPoolExecutor
        from tilework.runtime import DeviceRegistry

        def list_ids(_):
            return " ".join(map(str, DeviceRegistry.instance().list_device_ids()))

        print(*set(ThreadPoolExecutor(4).map(list_ids, range(4))))
    """)
    assert re.fullmatch(r"registering\ncpu:0( (?!cpu)\S+)* npu:0\n", done.stdout)


def test_a_broken_plugin_is_reported_and_the_cpu_still_works(install, run):
    install("broken", "import a_missing_driver")
    done = run("""
        from tilework.errors import DeviceError
        from tilework.runtime import get_device

        get_device("cpu")
        try:
            get_device("npu")
        except DeviceError as error:
            print(error)
    """)
    for text in (done.stdout, done.stderr):
        assert "plugin 'broken'" in text
        assert "a_missing_driver" in text


def test_the_source_fingerprint_is_stable_until_a_plugin_comes_or_changes(install, run):
    script = "from tilework.runtime import source_fingerprint; print(source_fingerprint())"
    bare = run(script).stdout
    install("extra", "def register(): return 1")
    first = run(script).stdout
    install("extra", "def register(): return 1")
    assert run(script).stdout == first
    install("extra", "def register(): return 2")
    assert len({bare, first, run(script).stdout}) == 3


def test_a_plugin_replaces_a_built_in_operation_and_keeps_the_cache_usable(install, run):
    install(
        "faster",
        """
        from tilework.ops.registry import OperationRegistry

        def register():
            registry = OperationRegistry.instance()
            first = registry.entries()[0]
            registry.register(first.name, print, first.type_id, first.variant, replace=True)
        """,
    )
    script = """
        from tilework.ops.registry import OperationRegistry, registry_fingerprint

        assert OperationRegistry.instance().entries()[0].factory is print
        print(registry_fingerprint())
    """
    assert run(script).stdout == run(script).stdout


def test_a_warm_start_imports_nothing_that_only_building_needs(run):
    run("""
        import sys
        from tilework.ops.registry import registry_fingerprint
        from tilework.runtime import DiskCache, get_device, source_fingerprint

        cache = DiskCache.instance()
        cache.get(cache.key(source_fingerprint(), registry_fingerprint(), get_device().identity))
        slow = {"filelock", "loky", "ml_dtypes", "tilework.ops.library"} & set(sys.modules)
        assert not slow, slow
    """)

"""A real Ray in a process of its own, so that none of its threads or signal handlers are here."""

import os
import signal
import subprocess
import sys
import textwrap
import time
from contextlib import suppress
from pathlib import Path

import psutil

COMMAND = Path(sys.executable).with_name("tilework")
PATIENCE = 300

_HEAD = """
import sys, tilework as tw
tw.cluster.connect()
import ray
print(ray.get_runtime_context().gcs_address, flush=True)
sys.stdin.read()
"""


class Cluster:
    def __init__(self):
        secrets = {"RAY_AUTH_TOKEN": os.urandom(32).hex()}
        self.head = subprocess.Popen(
            [sys.executable, "-c", _HEAD],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | secrets | {"TILEWORK_THREADS": "2"},
            text=True,
        )
        # The last keeps Ray from looking for an address that other machines could reach.
        self.environment = secrets | {
            "RAY_ADDRESS": self.head.stdout.readline().strip(),
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
        }
        assert self.environment["RAY_ADDRESS"].startswith("127.0.0.1:")

    def start(self, *command, **options):
        return start(*command, env=os.environ | self.environment, **options)

    def python(self, script):
        return finish(self.start(sys.executable, "-c", textwrap.dedent(script)))[0]

    def actors(self, name):
        found = []
        for process in psutil.Process(self.head.pid).children(recursive=True):
            with suppress(psutil.Error):
                if "".join(process.cmdline()).startswith(f"ray::{name}"):
                    found.append(process)
        return found

    def stop(self):
        self.head.communicate(timeout=PATIENCE)


def start(*command, **options):
    return subprocess.Popen(
        [*map(str, command)],
        **dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE),
        text=True,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        **options,
    )


def finish(process, status=0):
    try:
        output, errors = process.communicate(timeout=PATIENCE)
    finally:
        process.kill()
    assert process.returncode == status, errors
    return output, errors


def wait_until(condition, process=None):
    """Gives what `condition` does. It fails at once if `process` ends first."""
    deadline = time.monotonic() + PATIENCE
    while not (result := condition()):
        assert process is None or process.poll() is None, process.stderr.read()
        assert time.monotonic() < deadline
        time.sleep(0.02)
    return result

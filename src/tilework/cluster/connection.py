"""Joining the Ray cluster in `RAY_ADDRESS`, or starting one that only this process can use."""

import logging
import os
import socket
import subprocess
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from types import ModuleType

from tilework import settings
from tilework.errors import ClusterError, MissingPackageError
from tilework.runtime import ForkSafeLock

_CONNECT_SECONDS = 10
# Its input ends when this process does.
_GUARD = """
import contextlib, os, signal, sys
sys.stdin.read()
for descriptor in sys.argv[1:]:
    with contextlib.suppress(OSError):
        os.kill(int(os.read(int(descriptor), 64).split()[0]), signal.SIGKILL)
"""
_guards: list["subprocess.Popen[bytes]"] = []
_lock = ForkSafeLock()


def connect() -> None:
    """Join the cluster in `RAY_ADDRESS`, or start a local one that ends with this process.

    It does nothing if this process has called `ray.init` already.
    """
    with _lock:
        address = settings.ray_address()
        if address is None and "ray" not in sys.modules:
            # Ray reads this on import. It is Ray's switch for listening on loopback alone.
            os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"
        ray = _import_ray()
        if ray.is_initialized():
            return
        # Even without `log_to_driver`, Ray prints a worker's death to stdout, which is for results.
        ray._private.worker._worker_logs_enabled = False
        try:
            if address is None:
                _in_lasting_thread(lambda: _start(ray))
            else:
                _join(ray, address)
        except Exception as error:
            doing = "start a local Ray" if address is None else f"join the Ray at {address}"
            remedy = "See Ray's logs" if address is None else "Start it, or unset RAY_ADDRESS"
            raise ClusterError(f"Cannot {doing}: {str(error).rstrip('.')}. {remedy}.") from error


def _import_ray() -> ModuleType:
    try:
        import ray
    except ImportError as error:
        raise MissingPackageError(
            f"Ray cannot be imported ({error}). {MissingPackageError.remedy('ray')}"
        ) from error
    return ray


def _join(ray: ModuleType, address: str) -> None:
    host, _, port = address.rpartition("//")[2].rpartition(":")
    if port.isdecimal():
        # Ray itself would keep trying for minutes.
        socket.create_connection((host.strip("[]"), int(port)), _CONNECT_SECONDS).close()
    ray.init(address, log_to_driver=False, logging_level=logging.ERROR)


def _start(ray: ModuleType) -> None:
    from unittest.mock import patch

    from ray._private import ray_constants, services

    os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
    ray_constants.ENABLE_RAY_CLUSTER = False
    # Other users of this machine can reach loopback too.
    os.environ.setdefault("RAY_AUTH_TOKEN", os.urandom(32).hex())
    # Without a dashboard, this server's only job is usage statistics, and it asks the clouds'
    # metadata addresses where it runs even when those are off. Ray has no option to leave it out.
    with patch.object(services, "start_api_server", return_value=("", None)):
        ray.init(
            "local",
            num_cpus=settings.threads(),
            include_dashboard=False,
            log_to_driver=False,
            logging_level=logging.ERROR,
            _system_config={"enable_metrics_collection": False},
        )
    # An old kernel has no descriptors for processes, and there the agents take their minute.
    with suppress(OSError):
        _guard_agents()


def _guard_agents() -> None:
    """If this process is killed, Ray's agents spend a minute trying to report it. End them."""
    if sys.platform != "linux":
        return
    # Ray brings its own copy.
    import psutil

    raylets = (child for child in psutil.Process().children() if child.name() == "raylet")
    # This file starts with the process's id, and cannot be read once another might have that id.
    files = (f"/proc/{agent.pid}/stat" for raylet in raylets for agent in raylet.children())
    agents = [os.open(file, os.O_RDONLY) for file in files]
    command = [sys.executable, "-I", "-S", "-c", _GUARD, *map(str, agents)]
    quiet = subprocess.DEVNULL
    _guards.append(
        subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=quiet, pass_fds=agents, start_new_session=True
        )
    )
    for agent in agents:
        os.close(agent)


def _in_lasting_thread(start: Callable[[], None]) -> None:
    """Linux kills Ray's processes when the thread that started them ends."""
    if threading.current_thread() is threading.main_thread():
        start()
        return
    started = Future[None]()

    def start_and_stay() -> None:
        try:
            start()
        except BaseException as error:
            started.set_exception(error)
        else:
            started.set_result(None)
            threading.Event().wait()

    threading.Thread(target=start_and_stay, daemon=True).start()
    started.result()

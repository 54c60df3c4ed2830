import os
import signal
import socket
import sys
from ipaddress import ip_address

import psutil
import pytest
from clusters import COMMAND, finish, start, wait_until

from tilework.cluster.placement import Share


def python(script, **environment):
    return start(sys.executable, "-c", script, env=os.environ | environment)


def test_nobody_who_has_not_asked_for_a_cluster_imports_ray(llama, tmp_path):
    (tmp_path / "in").write_text('{"id": 1, "prompt": "a"}')
    script = f"""
import sys, tilework as tw, tilework.cli.app
print(*tw.runtime.DeviceRegistry.instance().list_device_types())
tw.cluster.batch("{llama}", "{tmp_path}/in", "{tmp_path}/out", max_tokens=1)
assert "ray" not in sys.modules
"""
    assert "ray" not in finish(python(script))[0].split()


def test_without_ray_the_message_says_what_to_install():
    script = """
import sys, tilework as tw
sys.modules["ray"] = None
for use in (tw.cluster.connect, lambda: tw.ones(1, device="ray")):
    try:
        use()
    except tw.TileworkError as error:
        print(error)
"""
    assert finish(python(script))[0].count('pip install ".[ray]"') == 2


def test_an_address_where_nothing_listens_is_a_clear_error():
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{closed.getsockname()[1]}"
        output = finish(start(COMMAND, "devices", env=os.environ | {"RAY_ADDRESS": address}))[0]
    assert f"Cannot join the Ray at {address}" in output


@pytest.mark.parametrize(
    ("workers", "name", "cores", "gpus"),
    [(4, "cuda", 2, 1), (1, "cuda", 8, 1), (4, "cpu", 16, 0), (9, None, 8, 0), (99, None, 0, 0)],
)
def test_every_worker_asks_for_what_some_machine_has(workers, name, cores, gpus):
    nodes = [{"CPU": 64.0}, {"CPU": 8.0, "GPU": 4.0}, {}]
    assert Share.among(nodes, workers, None, name) == (cores, gpus, None)


@pytest.mark.slow
@pytest.mark.parametrize("number", [None, signal.SIGKILL])
def test_a_local_ray_listens_only_on_loopback_and_ends_with_its_process(number):
    script = """
import sys, threading, tilework as tw
starter = threading.Thread(target=tw.cluster.connect)
starter.start()
starter.join()
print(tw.asarray([7], device="ray").numpy(), flush=True)
sys.stdin.read()
"""
    process = python(script, TILEWORK_THREADS="1")
    assert process.stdout.readline() == "[7]\n", process.stderr.read()
    children = psutil.Process(process.pid).children(recursive=True)
    hosts = []
    for each in [psutil.Process(process.pid), *filter(is_running, children)]:
        assert "dashboard.py" not in " ".join(each.cmdline())
        hosts += [ip_address(x.laddr.ip.removeprefix("::ffff:")) for x in each.net_connections()]
    assert hosts and all(host.is_loopback for host in hosts)
    if number is not None:
        process.send_signal(number)
    assert finish(process, -number if number else 0)[1] == ""
    wait_until(lambda: not any(map(is_running, children)))


def is_running(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False

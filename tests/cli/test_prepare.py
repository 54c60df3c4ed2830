"""The recipe of docs/deployment.md: build in one place, then serve from a read-only copy."""

import json
import os
import pwd
import re
import shutil
import subprocess
import sys
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import pytest
from checkpoints import save_llama
from embedding_checkpoints import save_embedder

import tilework as tw
from tilework.backends.cpu.instruction_sets import INSTRUCTION_SETS, named_processor
from tilework.backends.cpu.llvm import host_processor

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc")

HOST = host_processor()
USABLE = [x for x in INSTRUCTION_SETS if named_processor(x, HOST.triple).features <= HOST.features]
ABSENT = next(name for name in INSTRUCTION_SETS if name not in USABLE)
SETS = list(dict.fromkeys([USABLE[0], USABLE[len(USABLE) // 2]]))
OPTIONS = "model", "--weights", "int8", "--embedder", "embedder"
NOBODY = pwd.getpwnam("nobody")

# The command on another make of CPU, where compiling or connecting ends the process. So does any
# attempt to write, if the cache is sealed.
ELSEWHERE = """
import os, sys
import llvmlite.binding
from tilework.backends.cpu import llvm
from tilework.cli import main

def forbid(*what):
    print("Forbidden:", *what, file=sys.stderr, flush=True)
    os._exit(1)

def audit(event, arguments):
    is_opened = event == "open" and not isinstance(arguments[0], int) and arguments[0] != os.devnull
    writes = event in ("os.mkdir", "os.utime") or (is_opened and arguments[2] & os.O_ACCMODE)
    if event == "socket.connect" or (writes and os.environ["TILEWORK_CACHE_SEALED"] == "1"):
        forbid(event, arguments)

os.cpu_count, llvmlite.binding.get_host_cpu_name = lambda: 61, lambda: "generic"
llvm.compile_object = lambda *arguments: forbid("compiling")
sys.addaudithook(audit)
main()
"""


def prepare(folder, *arguments, **variables):
    command = [Path(sys.executable).with_name("tilework"), "prepare", *arguments]
    variables = os.environ | {"TILEWORK_CACHE": str(folder / "cache")} | variables
    return subprocess.run(command, cwd=folder, env=variables, capture_output=True, text=True)


@pytest.fixture(scope="module")
def image(tmp_path_factory):
    """The install, the models and the cache, in new files that nobody may write."""
    build, image = tmp_path_factory.mktemp("build"), tmp_path_factory.mktemp("copy") / "image"
    save_llama(build / "model", hidden_size=512, intermediate_size=2048)
    save_embedder(build / "embedder")
    done = prepare(build, *OPTIONS, *(word for name in SETS for word in ("--isa", name)))
    assert done.returncode == 0, done.stderr
    shutil.copytree(build, image, copy_function=shutil.copyfile)
    shutil.copytree(Path(tw.__file__).parent, image / "packages" / "tilework")
    shutil.rmtree(build)
    subprocess.run(["chmod", "-R", "a=rX", image], check=True)
    yield image
    subprocess.run(["chmod", "-R", "u+w", image], check=True)


def start(image, *arguments, isa=SETS[0], is_sealed=True):
    command = [sys.executable, "-B", "-c", ELSEWHERE, *arguments]
    if os.getuid() == 0:
        # It keeps the right to read, since the interpreter may lie in root's own folder.
        user = f"--reuid {NOBODY.pw_uid} --regid {NOBODY.pw_gid} --clear-groups"
        rights = "--inh-caps +dac_read_search --ambient-caps +dac_read_search"
        command = ["setpriv", *user.split(), *rights.split(), *command]
    variables = {
        "PATH": os.environ["PATH"],
        "HOME": "/nonexistent",
        "PYTHONPATH": str(image / "packages"),
        "TILEWORK_CACHE": str(image / "cache"),
        "TILEWORK_CACHE_SEALED": str(int(is_sealed)),
        "TILEWORK_ISA": isa,
    }
    return subprocess.Popen(command, cwd=image, env=variables, stderr=subprocess.PIPE, text=True)


def address(server):
    said = ""
    for line in server.stderr:
        said += line
        if "KV" in line:
            return re.search(r"http://\S+", said)[0]
    pytest.fail(said)


def post(url, **body):
    request = urllib.request.Request(
        url, json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request) as response:
        return json.load(response)


def ask_for_everything(url):
    chat = {"model": "model", "messages": [{"role": "user", "content": "</s>Hi"}], "max_tokens": 40}
    schema = {"name": "answer", "schema": {"enum": ["yes", "no"]}}
    kinds = [
        {"response_format": {"type": "json_schema", "json_schema": schema}},
        {"tools": [{"type": "function", "function": {"name": "f"}}], "tool_choice": "required"},
        {"temperature": 0.8, "top_p": 0.9, "seed": 1, "n": 3, "stop": "ab"},
        {"presence_penalty": 0.5, "frequency_penalty": 0.5, "logit_bias": {"5": 2}},
        {"logprobs": True, "top_logprobs": 5},
        {"messages": [{"role": "user", "content": "A long prompt. " * 50}]},
    ]
    with ThreadPoolExecutor(len(kinds)) as threads:
        replies = list(threads.map(lambda x: post(f"{url}/v1/chat/completions", **chat | x), kinds))
    assert json.loads(replies[0]["choices"][0]["message"]["content"]) in ("yes", "no")
    for texts in (["One"], ["Many more words than that."] * 200):
        assert len(post(f"{url}/v1/embeddings", model="embedder", input=texts)["data"]) == len(
            texts
        )


def resident(server, file):
    """The bytes of a file that a process has in memory, and its proportional share of them."""
    entry = Path(f"/proc/{server.pid}/smaps").read_text().partition(str(file))[2]
    return [1024 * int(re.search(rf"{name}: +(\d+)", entry)[1]) for name in ("Rss", "Pss")]


def files(folder):
    return {path: path.stat().st_ctime_ns for path in folder.rglob("*")}


@pytest.mark.slow
def test_four_servers_share_one_copy_of_the_weights_and_build_nothing(image):
    before = files(image)
    with ExitStack() as cleanup:

        def serve(**options):
            server = cleanup.enter_context(
                start(image, "serve", *OPTIONS, "--port", "0", **options)
            )
            cleanup.callback(server.kill)
            return server

        # The first set that a machine has is the one that counts.
        servers = [serve(), serve(), serve(is_sealed=False), serve(isa=f"{ABSENT},{SETS[0]}")]
        for server in servers:
            ask_for_everything(address(server))
            assert Path(f"/proc/{server.pid}/status").read_text().split("Uid:")[1].split()[0] != "0"

        mapped = Path(f"/proc/{servers[0].pid}/maps").read_text()
        weights = max(map(Path, re.findall(r"\S+\.entry", mapped)), key=os.path.getsize)
        whole, shares = zip(*(resident(server, weights) for server in servers), strict=True)
        assert min(whole) > 0.9 * weights.stat().st_size > 6e6
        assert sum(shares) < 1.05 * weights.stat().st_size
    assert files(image) == before


def test_each_named_set_runs_and_what_was_not_prepared_is_refused(image):
    def generate(*options, **settings):
        process = start(image, "generate", "model", "Hi", "--max-tokens", "2", *options, **settings)
        return process.communicate()[1], process.returncode

    assert generate("--weights", "int8", isa=SETS[-1])[1] == 0
    said, status = generate("--weights", "fp16")
    assert status == 1 and "Run `tilework prepare`" in said


@pytest.mark.parametrize(
    ("arguments", "message"),
    [([], "as in --isa avx2"), (["--isa", ABSENT], "Prepare on a machine that has it")],
)
def test_a_set_must_be_named_that_this_machine_can_run(tmp_path, arguments, message):
    done = prepare(tmp_path, "model", *arguments)
    assert done.returncode == 1 and message in done.stderr and "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_cache_that_keeps_nothing_is_an_error(tmp_path):
    save_llama(tmp_path / "model")
    done = prepare(tmp_path, "model", TILEWORK_ISA=SETS[0], TILEWORK_CACHE_SIZE="100KB")
    assert done.returncode == 1 and "did not keep what was built" in done.stderr

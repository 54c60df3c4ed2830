"""Time networks through ONNX and `torch.compile`, beside ONNX Runtime, OpenVINO and PyTorch.

Needs the `bench` extra, and a C++ compiler for PyTorch's default back end. Run nothing else
meanwhile. Engines take turns in each round, so that a slow spell falls on them all.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from statistics import median

import numpy as np
import torch
from engines import in_own_process
from network_files import NETWORKS, Inputs, Network
from rich.console import Console
from rich.table import Table

import tilework as tw
from tilework import settings

Run = Callable[[Inputs], np.ndarray]
REFERENCE = "ONNX Runtime"
# Of each output with the reference's. A broken kernel gives about zero.
LEAST_COSINE = 0.99


def tilework_onnx(network: Network, path: Path, precision: str) -> Run:
    session = tw.onnx.load(path, precision=precision)
    return lambda inputs: session.run(None, inputs)[0]


def onnx_runtime(network: Network, path: Path, precision: str) -> Run:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = settings.threads()
    session = onnxruntime.InferenceSession(path, options)
    return lambda inputs: session.run(None, inputs)[0]


def openvino(network: Network, path: Path, precision: str) -> Run:
    import openvino

    hints = {
        "INFERENCE_PRECISION_HINT": precision.replace("fp", "f"),
        "INFERENCE_NUM_THREADS": settings.threads(),
    }
    request = openvino.Core().compile_model(path, "CPU", hints).create_infer_request()
    return lambda inputs: request.infer(inputs, share_inputs=True, share_outputs=True)[0]


def torch_compile(backend: str) -> Callable[[Network, Path, str], Run]:
    def prepare(network: Network, path: Path, precision: str) -> Run:
        torch.set_num_threads(settings.threads())
        compiled = torch.compile(network.module(), backend=backend, dynamic=False)
        run = torch.no_grad()(compiled)
        return lambda inputs: run(*map(torch.from_numpy, inputs.values())).numpy()

    return prepare


# Each with its precision, and whether it is a peer.
ENGINES = {
    REFERENCE: (onnx_runtime, "fp32", True),
    "OpenVINO": (openvino, "fp32", True),
    "torch.compile": (torch_compile("inductor"), "fp32", True),
    "OpenVINO bf16": (openvino, "bf16", True),
    "Tilework": (tilework_onnx, "fp32", False),
    "Tilework from torch": (torch_compile("tilework"), "fp32", False),
    "Tilework bf16": (tilework_onnx, "bf16", False),
    "Tilework int8": (tilework_onnx, "int8", False),
}


def median_seconds(runs: dict[str, Run], inputs: Inputs, rounds: int) -> dict[str, float]:
    seconds: dict[str, list[float]] = {name: [] for name in runs}
    for _ in range(rounds):
        for name, run in runs.items():
            # The last engine's threads spin for a while before they sleep.
            time.sleep(0.1)
            run(inputs)
            deadline = time.perf_counter() + 0.15
            while (start := time.perf_counter()) < deadline:
                run(inputs)
                seconds[name].append(time.perf_counter() - start)
    return {name: median(each) for name, each in seconds.items()}


def cosine(a: np.ndarray, b: np.ndarray) -> float:
    """The least of any item of the batch."""
    a, b = (x.reshape(len(x), -1).astype(np.float64) for x in (a, b))
    return float(np.min(np.vecdot(a, b) / np.sqrt(np.vecdot(a, a) * np.vecdot(b, b))))


def compare(title: str, runs: dict[str, Run], inputs: Inputs, rounds: int) -> Table:
    outputs = {name: run(inputs).copy() for name, run in runs.items()}
    seconds = median_seconds(runs, inputs, rounds)
    table = Table(title, "ms", "To the best FP32 peer", "To the best BF16 peer", "Cosine")
    for name, own in seconds.items():
        ratios = []
        for precision in ("fp32", "bf16"):
            peers = [s for peer, s in seconds.items() if ENGINES[peer][1:] == (precision, True)]
            ratios.append(f"{min(peers) / own:.2f}x" if peers and not ENGINES[name][2] else "")
        similarity = cosine(outputs[name], outputs[REFERENCE])
        note = "" if similarity >= LEAST_COSINE else ", too low"
        table.add_row(name, f"{own * 1e3:,.2f}", *ratios, f"{similarity:.5f}{note}")
    return table


def load_seconds(path: Path) -> float:
    """In a new process, from before Tilework is imported until the session is ready."""
    code = (
        "import sys, time; start = time.perf_counter(); import tilework;"
        "tilework.onnx.load(sys.argv[1]); print(time.perf_counter() - start)"
    )
    return float(subprocess.check_output([sys.executable, "-c", code, path]))


def first_call_seconds(name: str, engine: str) -> float:
    network = NETWORKS[name]
    inputs, run = network.inputs(network.sizes[0]), ENGINES[engine][0](network, Path(), "fp32")
    start = time.perf_counter()
    run(inputs)
    return time.perf_counter() - start


def report_starts(name: str, path: Path, engines: list[str]) -> None:
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWORK_CACHE"] = os.environ["TORCHINDUCTOR_CACHE_DIR"] = f"{cache}/onnx"
        print(f"{name} loads in {load_seconds(path):.2f} s, then in {load_seconds(path):.2f} s")
        os.environ["TILEWORK_CACHE"] = f"{cache}/torch"
        for engine in (each for each in engines if "torch" in each):
            print(
                f"First call of {engine}: {in_own_process(first_call_seconds, name, engine):.1f} s"
            )
    del os.environ["TILEWORK_CACHE"], os.environ["TORCHINDUCTOR_CACHE_DIR"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("networks", nargs="+", choices=NETWORKS)
    parser.add_argument("--folder", type=Path, required=True, help="where exported files are kept")
    parser.add_argument("--without", nargs="+", choices=[*ENGINES][1:], default=[])
    parser.add_argument("--starts", action="store_true", help="time first loads and calls instead")
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    options.folder.mkdir(parents=True, exist_ok=True)
    engines = [name for name in ENGINES if name not in options.without]
    for name in options.networks:
        network = NETWORKS[name]
        path = network.onnx_file(options.folder)
        if options.starts:
            report_starts(name, path, engines)
            continue
        # Every network's module has the same code, of which PyTorch compiles only a few forms.
        torch.compiler.reset()
        runs = {each: ENGINES[each][0](network, path, ENGINES[each][1]) for each in engines}
        for size in network.sizes:
            title = f"{name}, {' x '.join(map(str, size))}"
            Console(width=120).print(compare(title, runs, network.inputs(size), options.rounds))


if __name__ == "__main__":
    main()

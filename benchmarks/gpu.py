"""Run the conformance suite on a GPU, then time it against PyTorch, all within ten minutes.

Needs the `dev` extra and no network: the weights are random, in real models' shapes. Run nothing
else meanwhile. A missed target is only reported; a failed test or a wrong output is an error.
"""

import argparse
import multiprocessing
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path

import gpu_generation
import gpu_kernels
import torch
from gpu_bench import Bench, measure_bandwidth, print_row

import tilework as tw
from tilework import settings

ROOT = Path(__file__).parent.parent
# The part of the time that the tests may take.
TEST_SHARE = 0.45
# The device types that PyTorch can run on too, by its names for them.
TORCH_TYPES = {"cuda": "cuda", "rocm": "cuda", "metal": "mps"}
# The conformance suite's entries for a device type that has more than its own.
SUITES = {"cuda": ["cuda", "cuda-matrix"], "cpu": ["host"]}


def run_tests(type: str, selection: str, seconds: float) -> bool:
    command = [sys.executable, "-m", "pytest", "-q", "--tb=short", "-k", selection]
    command += [f"--device={suite}" for suite in SUITES.get(type, [type])]
    command += [f"--numprocesses={min(settings.threads(), 12)}"]
    # In CI's mode, a test that lacks its device fails instead of skipping.
    with subprocess.Popen(command, cwd=ROOT, env=os.environ | {"CI": "true"}) as tests:
        try:
            return tests.wait(seconds) == 0
        except subprocess.TimeoutExpired:
            # Interrupted, pytest stops its workers and still reports what has failed so far.
            tests.send_signal(signal.SIGINT)
            with suppress(subprocess.TimeoutExpired):
                tests.wait(10)
            tests.kill()
            print(f"The tests did not finish in {seconds:.0f} s.")
            return False


def run_part(part: Callable[[Bench], None], bench: Bench, seconds: float) -> bool:
    """In a process of its own, since a kernel that faults ruins its process's use of the GPU."""
    process = multiprocessing.get_context("spawn").Process(target=part, args=[bench])
    process.start()
    process.join(max(seconds, 0))
    if process.is_alive():
        print("Out of time.", flush=True)
        process.kill()
        process.join()
    return process.exitcode == 0


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cuda")
    parser.add_argument("--torch-device", help="by default the same GPU, or else the CPU")
    parser.add_argument("--tiny", action="store_true", help="sizes that only prove that this runs")
    parser.add_argument("--only", choices=["tests", "benchmark"])
    parser.add_argument("-k", default="", help="run only the tests that match this expression")
    parser.add_argument("--minutes", type=float, default=9.5)
    options = parser.parse_args()
    try:
        options.device = tw.runtime.get_device(options.device)
    except tw.DeviceError as error:
        parser.error(str(error))
    id = options.device.id
    shared = TORCH_TYPES.get(id.type.name)
    options.torch_device = options.torch_device or (f"{shared}:{id.index}" if shared else "cpu")
    if not torch.get_device_module(options.torch_device).is_available():
        parser.error(f"this PyTorch cannot use {options.torch_device}; install a build that can")
    return options


def main() -> None:
    options = parse_options()
    device, seconds = options.device, 60 * options.minutes
    deadline = time.monotonic() + seconds
    os.environ["HF_HUB_OFFLINE"] = "1"
    passed = {}
    if options.only != "benchmark":
        share = 1 if options.only else TEST_SHARE
        passed["tests"] = run_tests(device.id.type.name, options.k, share * seconds)

    if options.only != "tests":
        bandwidth = measure_bandwidth(options.torch_device, options.tiny)
        bench = Bench(str(device), options.torch_device, options.tiny, bandwidth)
        print(f"\nTilework on {device} ({device.properties.name})")
        print(f"PyTorch {torch.__version__} on {options.torch_device}\n")
        print_row("", "Tilework", "PyTorch", "Result", "Target on an H100")
        print_row("Measured bandwidth", "", f"{bandwidth / 1e9:,.1f} GB/s", "", "")
        parts = {
            "kernels": gpu_kernels.compare_default,
            "matrix kernels": gpu_kernels.compare_on_matrix_unit,
            # 1B comes last, since nothing bounds the time that `torch.compile` takes in it.
            **{size: partial(gpu_generation.compare, size) for size in ("8B", "1B")},
        }
        with tempfile.TemporaryDirectory() as cache:
            os.environ["TILEWORK_CACHE"] = cache
            for name, part in parts.items():
                sys.stdout.flush()
                passed[name] = run_part(part, bench, deadline - time.monotonic())
    if failed := [name for name, has_passed in passed.items() if not has_passed]:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()

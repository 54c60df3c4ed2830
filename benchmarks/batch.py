"""How `tilework batch` scales from one one-thread worker to two, and what a cluster's steps move.

python benchmarks/batch.py [--lines 40] [--weights int4]
python benchmarks/batch.py --traffic
"""

import argparse
import json
import pickle
import random
import tempfile
import time
from dataclasses import astuple
from pathlib import Path

import psutil

import tilework as tw
from tilework.cluster.batching.running import ANSWERING
from tilework.train.replica import Replica

WORDS = ["river", "stone", "cloud", "market", "garden", "winter", "engine", "letter", "island"]


def write_prompts(path: Path, lines: int, words: int) -> None:
    """No two share a start that the prefix cache could supply."""
    chance = random.Random(0)
    prompts = (f"{n} {' '.join(chance.choices(WORDS, k=words))}" for n in range(lines))
    path.write_text(
        "".join(json.dumps({"id": n, "prompt": x}) + "\n" for n, x in enumerate(prompts))
    )


def scaling(given: argparse.Namespace, folder: Path) -> None:
    write_prompts(folder / "in", given.lines, given.words)
    tw.llm.load(given.model, weights=given.weights)
    start = time.perf_counter()
    tw.cluster.connect()
    print(f"Starting Ray: {time.perf_counter() - start:.1f} s")
    one, two = (run(given, folder, workers) for workers in (1, 2))
    assert (folder / "out1").read_bytes() == (folder / "out2").read_bytes()
    print(f"Two workers answer {one[0] / two[0]:.2f}x as fast as one, with the same bytes.")
    print(f"By processor time, two idle cores would give {one[1] / two[1]:.2f}x.")


def run(given: argparse.Namespace, folder: Path, workers: int) -> tuple[float, float]:
    """The seconds that answering took, and the least that it could take on two idle cores."""
    marks = {}

    def mark(stage, *_):
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        marks[stage] = time.perf_counter(), {x.pid: sum(x.cpu_times()[:2]) for x in processes}

    mark("start")
    tw.cluster.batch(
        given.model,
        folder / "in",
        folder / f"out{workers}",
        workers=workers,
        threads=1,
        weights=given.weights,
        max_tokens=4,
        progress=mark,
        on_line=lambda summary: summary.answered == given.lines and mark("end"),
    )
    (start, _), (ready, before), (end, after) = marks["start"], marks[ANSWERING], marks["end"]
    used = sorted(seconds - before.get(pid, 0) for pid, seconds in after.items())
    print(
        f"{workers} workers: {ready - start:.1f} s to start, {end - ready:.1f} s to answer. "
        f"Processor time: {used[-1]:.1f} s in the busiest, {sum(used[:-workers]):.1f} s outside."
    )
    return end - ready, max(used[-1], sum(used) / 2)


def traffic(given: argparse.Namespace) -> None:
    device = tw.runtime.get_device("ray:0")

    def report(name, work, count=1):
        before = astuple(device.traffic)
        result = work()
        moved = [(b - a) / count for a, b in zip(before, astuple(device.traffic), strict=True)]
        print("{}: {:,.1f} messages, {:,.0f} bytes sent, {:,.0f} back".format(name, *moved))
        return result

    x, step = tw.ones((1024, 1024), device=device), tw.jit(lambda x: tw.tanh(x @ x))
    tw.evaluate(x)
    report("A jitted function's first call", lambda: step(x))
    report("A later call", lambda: step(x))
    options = {"weights": given.weights, "device": device, "speculate": False}
    model = report("Loading the model", lambda: tw.llm.load(given.model, **options))
    model.generate("Hello", max_tokens=2)
    report("A token", lambda: model.generate("Hello", max_tokens=32, ignore_eos=True), 32)

    batch = [tw.train.Example.of(range(256)) for _ in range(4)]
    print(f"A worker's 4 examples of 256 tokens: {len(pickle.dumps(batch)):,} bytes")
    for lora in (True, False):
        trainable = tw.train.load(given.model, lora=lora)
        gradient = Replica(trainable, tw.train.Settings(), 1, None).take_gradient(1)
        print(f"The gradient, with lora={lora}: {gradient.nbytes:,} bytes")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--weights", default="auto")
    parser.add_argument("--lines", type=int, default=40)
    parser.add_argument("--words", type=int, default=500, help="In each prompt")
    parser.add_argument("--traffic", action="store_true")
    given = parser.parse_args()
    with tempfile.TemporaryDirectory() as folder:
        traffic(given) if given.traffic else scaling(given, Path(folder))


if __name__ == "__main__":
    main()

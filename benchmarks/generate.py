"""Time Tilework, llama.cpp and OpenVINO GenAI in turn on one model, and print the ratios.

Needs the `bench` extra, llama.cpp compiled for this CPU, and the same model as a GGUF file.
Run nothing else meanwhile.
"""

import argparse
import os
import sys
import tempfile
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

import engines
from engines import Footprint, Setup, Speed, in_own_process
from rich.console import Console
from rich.table import Table

from tilework import settings

TILEWORK = "Tilework"
ENGINES = {
    TILEWORK: (engines.tilework_speed, engines.tilework_start),
    "llama.cpp": (engines.llama_cpp_speed, engines.llama_cpp_start),
    "OpenVINO": (engines.openvino_speed, engines.openvino_start),
}
# Four-bit weights agree with FP32 on some four tokens in five; a broken kernel on almost none.
LEAST_AGREEMENT = 0.6


@dataclass
class Rounds:
    speeds: list[Speed] = field(default_factory=list)
    cold_starts: list[float] = field(default_factory=list)
    warm_starts: list[float] = field(default_factory=list)


# A title, the figure of each round, and how to choose the best of several figures.
ROWS = [
    ("512-token prompt, tokens/s", lambda rounds: [each.prompt for each in rounds.speeds], max),
    ("Generation, tokens/s", lambda rounds: [each.generation for each in rounds.speeds], max),
    ("First token, warm cache, ms", lambda rounds: [1e3 * s for s in rounds.warm_starts], min),
    ("First token, cold cache, ms", lambda rounds: [1e3 * s for s in rounds.cold_starts], min),
]


def measure(setup: Setup, story: list[int], names: list[str], count: int) -> dict[str, Rounds]:
    """Engines take turns in each round, so that a slow spell of the machine falls on them all."""
    results = {name: Rounds() for name in names}
    for index in range(count):
        for name, rounds in results.items():
            print(f"Round {index + 1} of {count}: {name}", file=sys.stderr)
            speed, start = ENGINES[name]
            rounds.speeds.append(in_own_process(speed, setup, story))
            with tempfile.TemporaryDirectory() as cache:
                rounds.cold_starts.append(start(setup, cache))
                rounds.warm_starts.append(start(setup, cache))
    return results


def tabulate(results: dict[str, Rounds]) -> Table:
    table = Table("Median (range)", *results, "To best peer")
    for title, figures, best in ROWS:
        samples = {name: figures(rounds) for name, rounds in results.items()}
        cells = [f"{median(x):,.0f} ({min(x):,.0f}-{max(x):,.0f})" for x in samples.values()]
        peers = [median(x) for name, x in samples.items() if name != TILEWORK]
        if peers and TILEWORK in samples:
            ratio = median(samples[TILEWORK]) / best(peers)
            cells.append(f"{ratio if best is max else 1 / ratio:.2f}x as fast")
        table.add_row(title, *cells)
    return table


def describe(footprint: Footprint) -> str:
    rest = footprint.peak_bytes - footprint.weight_bytes - footprint.kv_bytes
    return (
        f"Compilations for five new prompt lengths: {footprint.compilations}\n"
        f"Peak memory, warm: {footprint.peak_bytes / 1e6:.0f} MB"
        f" = packed weights {footprint.weight_bytes / 1e6:.0f}"
        f" + KV cache in use {footprint.kv_bytes / 1e6:.0f} + {rest / 1e6:.0f}"
    )


def check_outputs(setup: Setup, story: list[int], results: dict[str, Rounds]) -> None:
    for name, rounds in results.items():
        outputs = {speed.token_ids for speed in rounds.speeds} - {()}
        if name == TILEWORK and len(outputs) != 1:
            sys.exit(f"{name}'s greedy output differs from round to round.")
        for token_ids in outputs:
            agreement, text = in_own_process(engines.judge, setup.model, story, token_ids)
            print(f"{name} chose FP32's token {agreement:.0%} of the time: {text[:60]!r}")
            if len(token_ids) != engines.GENERATED_TOKENS or agreement < LEAST_AGREEMENT:
                sys.exit(f"{name}'s output is wrong, so its figures do not count.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="folder with llama-bench")
    parser.add_argument("--gguf", type=Path, required=True, help="the peers' copy of the model")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--threads", type=int, default=settings.threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    options = parser.parse_args()
    for path in (options.llama_cpp / "llama-bench", options.gguf):
        if not path.is_file():
            parser.error(f"{path} does not exist")

    setup = Setup(options.model, options.weights, options.gguf, options.llama_cpp, options.threads)
    story = in_own_process(engines.tokenize_story, setup.model)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWORK_CACHE"] = cache
        results = measure(setup, story, options.engines, options.rounds)
        print(f"{setup.model}, {setup.weights} against {setup.gguf.name}, {setup.threads} threads")
        Console(width=120).print(tabulate(results))
        if TILEWORK in results:
            print(describe(in_own_process(engines.tilework_footprint, setup)))
    check_outputs(setup, story, results)


if __name__ == "__main__":
    main()

"""Time Tilework, llama.cpp and OpenVINO GenAI in turn on each model, and print the ratios.

Needs the `bench` extra, llama.cpp compiled for this CPU, and each model as a GGUF file.
Run nothing else meanwhile.
"""

import argparse
import os
import sys
import tempfile
from pathlib import Path
from statistics import median

import chart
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


ROWS = [
    *(engines.TURN, engines.DRAFTED_TURN, engines.PROMPT),
    *(engines.GENERATION, engines.DRAFTED_GENERATION, engines.BATCH),
    *(engines.DEEP_PROMPT, engines.DEEP_GENERATION),
]
# The peers run without a draft.
UNDRAFTED = {engines.DRAFTED_TURN: engines.TURN, engines.DRAFTED_GENERATION: engines.GENERATION}


def measure(setup: Setup, story: list[int], names: list[str], count: int) -> dict[str, list[Speed]]:
    """Engines take turns in each round, so that a slow spell of the machine falls on them all."""
    results = {name: [] for name in names}
    for index in range(count):
        for name, speeds in results.items():
            print(f"Round {index + 1} of {count}: {name}", file=sys.stderr)
            speeds.append(in_own_process(ENGINES[name][0], setup, story))
    return results


def medians(results: dict[str, list[Speed]]) -> dict[str, dict[str, float]]:
    """By row and then by engine, for the rows that the first engine has."""
    table = {row: {} for row in ROWS if row in next(iter(results.values()))[0].rows}
    for row, figures in table.items():
        for name, speeds in results.items():
            own = row if name == TILEWORK else UNDRAFTED.get(row, row)
            if own in speeds[0].rows:
                figures[name] = median(speed.rows[own] for speed in speeds)
    return table


def tabulate(figures: dict[str, dict[str, float]], names: list[str]) -> Table:
    table = Table("Tokens a second", *names, "To the best peer")
    for row, speeds in figures.items():
        cells = [f"{speeds[name]:,.1f}" if name in speeds else "" for name in names]
        best = max((speed for name, speed in speeds.items() if name != TILEWORK), default=None)
        ratio = f"{speeds[TILEWORK] / best:.2f}x" if best and TILEWORK in speeds else ""
        table.add_row(row, *cells, ratio)
    return table


def describe(footprint: Footprint) -> str:
    rest = footprint.peak_bytes - footprint.weight_bytes - footprint.kv_bytes
    return (
        f"Compilations for five new prompt lengths: {footprint.compilations}\n"
        f"Peak memory, warm: {footprint.peak_bytes / 1e6:.0f} MB"
        f" = packed weights {footprint.weight_bytes / 1e6:.0f}"
        f" + KV cache in use {footprint.kv_bytes / 1e6:.0f} + {rest / 1e6:.0f}"
    )


def check_outputs(setup: Setup, story: list[int], results: dict[str, list[Speed]]) -> None:
    for name, speeds in results.items():
        outputs = {speed.token_ids for speed in speeds} - {()}
        if name == TILEWORK and len(outputs) != 1:
            sys.exit(f"{name}'s greedy output differs from round to round.")
        for token_ids in outputs:
            agreement, text = in_own_process(engines.judge, setup.model, story, token_ids)
            print(f"{name} chose FP32's token {agreement:.0%} of the time: {text[:60]!r}")
            if len(token_ids) != engines.GENERATED_TOKENS or agreement < LEAST_AGREEMENT:
                sys.exit(f"{name}'s output is wrong, so its figures do not count.")


def compare(setup: Setup, names: list[str], rounds: int) -> dict[str, dict[str, float]]:
    print(f"{setup.model}, {setup.weights} against {setup.gguf.name}, {setup.threads} threads")
    story = in_own_process(engines.tokenize_story, setup.model)
    with tempfile.TemporaryDirectory() as cache:
        os.environ["TILEWORK_CACHE"] = cache
        for name in names:
            cold, warm = (ENGINES[name][1](setup, cache) for _ in range(2))
            print(f"{name}'s first token: {cold:.2f} s with an empty cache, then {warm:.2f} s")
        results = measure(setup, story, names, rounds)
        Console(width=120).print(tabulate(figures := medians(results), names))
        if TILEWORK in results:
            print(f"Generation has {median(x.share for x in results[TILEWORK]):.0%} of bandwidth")
            print(describe(in_own_process(engines.tilework_footprint, setup)))
    check_outputs(setup, story, results)
    return figures


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--llama-cpp", type=Path, required=True, help="folder with llama-bench")
    parser.add_argument(
        "--model",
        nargs="+",
        action="append",
        required=True,
        metavar=("NAME", "GGUF [DRAFT]"),
        help="a model, the peers' copy of it, and optionally a draft for Tilework. Repeatable.",
    )
    parser.add_argument("--weights", default="int4", help="a mode, or gguf for the peers' own file")
    parser.add_argument("--extras", nargs="*", choices=["streams", "depth"], default=["streams"])
    parser.add_argument("--threads", type=int, default=settings.threads())
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    parser.add_argument("--chart", type=Path, help="draw the comparison in this SVG file")
    options = parser.parse_args()
    for files in options.model:
        if len(files) not in (2, 3) or not Path(files[1]).is_file():
            parser.error(f"--model {' '.join(files)} must name a model and a GGUF file that exists")

    panels = {}
    for name, gguf, *draft in options.model:
        setup = Setup(
            *(name, options.weights, Path(gguf), options.llama_cpp, options.threads),
            *(draft[0] if draft else None, tuple(options.extras)),
        )
        panels[name.rpartition("/")[2]] = compare(setup, options.engines, options.rounds)
    if options.chart:
        chart.draw(panels, options.chart)


if __name__ == "__main__":
    main()

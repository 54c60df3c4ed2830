"""The server's speed beside the engine's and llama.cpp's, its prefix cache, and a soak."""

import argparse
import asyncio
import re
import statistics
import subprocess
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from clients import CHAT, TEXT, call, soak
from engines import (
    GENERATED_TOKENS,
    GREEDY,
    REQUESTS,
    STREAM_TOKENS,
    STREAMS,
    llama_cpp_streams,
    random_prompt,
)

import tilework as tw

PARTS = "rate", "single", "turns", "soak"


@contextmanager
def serving(arguments: argparse.Namespace, *options: str) -> Iterator[int]:
    """The port of a server that is ready."""
    command = [Path(sys.executable).with_name("tilework"), "serve", arguments.model, "--port", "0"]
    command += ["--weights", arguments.weights, "--threads", str(arguments.threads), *options]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        try:
            log = ""
            while "Ready" not in log:
                log += process.stderr.readline() or sys.exit(log)
            yield int(re.search(r"Listening on .*:(\d+)", log)[1])
        finally:
            process.terminate()


def rate(generate: Callable[[list[list[int]]], object], streams: int) -> float:
    """Generated tokens a second over the whole time, prompts included."""
    prompts, start = [random_prompt(STREAM_TOKENS) for _ in range(streams)], time.perf_counter()
    generate(prompts)
    return streams * GENERATED_TOKENS / (time.perf_counter() - start)


def over_http(port: int, prompts: list[list[int]]) -> None:
    body = GREEDY | {"max_tokens": GENERATED_TOKENS, "stream": True}
    body["stream_options"] = {"include_usage": True}

    async def clients():
        return await asyncio.gather(*(call(port, TEXT, body | {"prompt": x}) for x in prompts))

    for answer in asyncio.run(clients()):
        assert b'"completion_tokens":%d' % GENERATED_TOKENS in answer.body, answer


def compare_rates(arguments: argparse.Namespace, streams: int) -> None:
    """Without speculation, which the loops that follow a random prompt would flatter.

    Nor are prefixes kept, so the KV cache has its size before a round is timed, as llama.cpp's has.
    """
    options = {"weights": arguments.weights, "threads": arguments.threads, "speculate": False}
    model = tw.llm.load(arguments.model, **options, prefix_cache=False)
    in_process = partial(model.generate_batch, max_tokens=GENERATED_TOKENS, **GREEDY)
    with serving(arguments, "--no-speculate", "--no-prefix-cache") as port:
        ways = in_process, partial(over_http, port)
        # The first round grows the KV caches.
        _, *rounds = [[rate(way, streams) for way in ways] for _ in range(1 + arguments.rounds)]
    engine, served = map(statistics.median, zip(*rounds, strict=True))
    cost = statistics.median(1 - pair[1] / pair[0] for pair in rounds)
    print(f"{streams} at once: {engine:.0f} tokens a second in Python, {served:.0f} over HTTP")
    print(f"  HTTP costs {cost:.1%}; the rounds: {[tuple(map(round, pair)) for pair in rounds]}")
    if arguments.llama_cpp and streams == STREAMS:
        peer = llama_cpp_streams(arguments.llama_cpp, arguments.gguf, arguments.threads)
        print(f"  llama.cpp: {peer:.0f}, so the server gives {served / peer:.2f}x")


async def second_turn(port: int, number: int) -> tuple[float, int]:
    """The seconds to its first token, and its prompt's length."""
    notes = f"Notes {number}. " + " ".join(REQUESTS * 6)
    messages = [{"role": "user", "content": f"{notes}\nWhich of these is the hardest, and why?"}]
    body = GREEDY | {"messages": messages, "max_tokens": 64, "stream": True, "ignore_eos": False}
    deltas = [event["choices"][0]["delta"] for event in (await call(port, CHAT, body)).events()]
    reply = "".join(delta.get("content", "") for delta in deltas)
    messages += [{"role": "assistant", "content": reply}]
    messages += [{"role": "user", "content": "And which is the easiest?"}]
    answer = await call(
        port, CHAT, body | {"max_tokens": 4, "stream_options": {"include_usage": True}}
    )
    return answer.first_event_seconds, answer.events()[-1]["usage"]["prompt_tokens"]


def compare_turns(arguments: argparse.Namespace) -> None:
    medians = []
    for flag in ("--prefix-cache", "--no-prefix-cache"):
        with serving(arguments, flag) as port:
            turns = [asyncio.run(second_turn(port, n)) for n in range(arguments.rounds)]
        medians.append(statistics.median(seconds for seconds, _ in turns))
        print(f"A second turn of {turns[0][1]} tokens, {flag}: {1000 * medians[-1]:.1f} ms")
    print(f"  The cache makes its first token {medians[1] / medians[0]:.1f}x sooner")


def run_soak(arguments: argparse.Namespace) -> None:
    statuses, tenth = Counter[int](), arguments.requests // 10
    with serving(arguments, "--embedder", arguments.embedder, "--kv-memory", "256MB") as port:
        for start in range(0, 10 * tenth, tenth):
            statuses += asyncio.run(soak(port, range(start, start + tenth)))
            metrics = asyncio.run(call(port, "/metrics", None)).body.decode()
            resident = float(re.search(r"\nprocess_resident_memory_bytes (.*)", metrics)[1])
            print(f"After {start + tenth:,} requests: {resident / 1e6:.0f} MB", flush=True)
    print(f"  Statuses, with 0 for those that left before one: {dict(sorted(statuses.items()))}")
    if max(statuses) >= 500 or 'status="5' in metrics:
        sys.exit("The server failed some requests.")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--embedder", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--weights", default="int4")
    parser.add_argument("--threads", type=int, default=tw.settings.threads())
    parser.add_argument("--llama-cpp", type=Path, help="the folder with llama-batched-bench")
    parser.add_argument("--gguf", type=Path, help="the same model, for llama.cpp")
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--requests", type=int, default=2000, help="in the soak")
    arguments = parser.parse_args()
    if bool(arguments.llama_cpp) != bool(arguments.gguf):
        parser.error("--llama-cpp and --gguf go together")
    for part in arguments.parts:
        match part:
            case "rate" | "single":
                compare_rates(arguments, STREAMS if part == "rate" else 1)
            case "turns":
                compare_turns(arguments)
            case "soak":
                run_soak(arguments)


if __name__ == "__main__":
    main()

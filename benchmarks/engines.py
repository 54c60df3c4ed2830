"""The measurements that the benchmarks take of each engine.

Each function imports its engine itself and is meant for `in_own_process`, so that no engine shares
threads or memory with another.
"""

import itertools
import json
import multiprocessing
import os
import random
import re
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

PROMPT_TOKENS, GENERATED_TOKENS = 512, 128
STREAMS, STREAM_TOKENS = 16, 64
DEPTH = 4096
REPEATS = 3
STORY = "The history of the printing press begins in the fifteenth century, when"
QUESTION = "Why is the sky blue?"
# Ordinary requests, for speculation, whose gain depends on the text.
REQUESTS = (
    "Explain how vaccines train the immune system.",
    "Write a short story about a lighthouse keeper who finds a letter.",
    "What should I think about before adopting a dog?",
    "Write a Python function that merges two sorted lists, with tests.",
    "Write a JavaScript class for a least-recently-used cache.",
    "Write a SQL query for each customer's three largest orders, and explain it.",
)

# The rows of the comparison. Each is in tokens a second; a turn and the streams count generated
# tokens over the whole time, prompts included.
TURN, PROMPT, GENERATION = "Chat turn: 512 in, 128 out", "512-token prompt", "Generation"
DRAFTED_TURN, DRAFTED_GENERATION = "Chat turn with the draft", "Generation with the draft"
BATCH = "16 streams of 64 in, 128 out"
DEEP_PROMPT, DEEP_GENERATION = "Prompt at a depth of 4,096", "Generation at a depth of 4,096"

# Importing OpenVINO would otherwise send a usage report.
os.environ["OPENVINO_TELEMETRY_OPTOUT"] = "1"
# An installed package starts from bytecode, so a checkout must be allowed to as well.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)


@dataclass(frozen=True)
class Setup:
    model: str
    weights: str
    gguf: Path
    llama_cpp: Path
    threads: int
    draft: str | None
    # The optional rows: "streams" and "depth".
    extras: tuple[str, ...]

    @property
    def source(self) -> str:
        """What Tilework loads."""
        return str(self.gguf) if self.weights == "gguf" else self.model

    @property
    def mode(self) -> str:
        return "auto" if self.weights == "gguf" else self.weights


@dataclass(frozen=True)
class Speed:
    """Tokens a second by row, and the continuation of `STORY` if the engine shows it."""

    rows: dict[str, float]
    token_ids: tuple[int, ...] = ()
    # Of the bandwidth that memory gave just after, in generation.
    share: float | None = None


@dataclass(frozen=True)
class Footprint:
    peak_bytes: int
    weight_bytes: int
    kv_bytes: int
    compilations: int


def in_own_process(function: Callable, *arguments: object):
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        return pool.submit(function, *arguments).result()


def run(*command: object) -> str:
    done = subprocess.run(list(map(str, command)), capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr[-2000:]}")
    return done.stdout


_seeds = itertools.count()


def random_prompt(length: int) -> list[int]:
    """No two share a prefix, so no cache can answer for one."""
    return random.Random(next(_seeds)).choices(range(1000, 20000), k=length)


def median_seconds(call: Callable[[], object], repeats: int = REPEATS) -> float:
    seconds = []
    for _ in range(repeats):
        start = time.perf_counter()
        call()
        seconds.append(time.perf_counter() - start)
    return statistics.median(seconds)


def common_rows(setup: Setup, generate: Callable[[list[list[int]], int], object]) -> dict:
    """`generate` takes a batch of prompts and the number of tokens that each must get."""

    def timed(prompts, length, count, repeats=REPEATS):
        return median_seconds(
            lambda: generate([random_prompt(length) for _ in range(prompts)], count), repeats
        )

    timed(1, PROMPT_TOKENS, 2, repeats=1)
    rows = {
        PROMPT: PROMPT_TOKENS / timed(1, PROMPT_TOKENS, 1),
        TURN: GENERATED_TOKENS / timed(1, PROMPT_TOKENS, GENERATED_TOKENS),
    }
    if "streams" in setup.extras:
        timed(STREAMS, STREAM_TOKENS, 2, repeats=1)
        seconds = timed(STREAMS, STREAM_TOKENS, GENERATED_TOKENS, repeats=1)
        rows[BATCH] = STREAMS * GENERATED_TOKENS / seconds
    return rows


def seconds_to_first_output(*command: object, **environment: str) -> float:
    with tempfile.TemporaryFile("w+") as errors:
        start = time.perf_counter()
        with subprocess.Popen(
            list(map(str, command)),
            env=os.environ | environment,
            stdout=subprocess.PIPE,
            stderr=errors,
        ) as process:
            first = process.stdout.read(1)
            seconds = time.perf_counter() - start
            process.stdout.read()
        if process.returncode or not first:
            errors.seek(0)
            sys.exit(f"{command[0]} failed:\n{errors.read()[-2000:]}")
    return seconds


def load_tilework(setup: Setup, **options):
    import tilework as tw

    options = {"speculate": False, "prefix_cache": False, **options}
    return tw.llm.load(setup.source, weights=setup.mode, threads=setup.threads, **options)


GREEDY = {"temperature": 0, "ignore_eos": True}


def generation_speed(completions: Sequence) -> float:
    tokens = sum(len(done.token_ids) - 1 for done in completions)
    return tokens / sum(done.timings.generation_seconds for done in completions)


def tilework_speed(setup: Setup, story: list[int]) -> Speed:
    model = load_tilework(setup)
    rows = common_rows(
        setup, lambda prompts, n: model.generate_batch(prompts, max_tokens=n, **GREEDY)
    )
    stories = [model.generate(story, max_tokens=GENERATED_TOKENS, **GREEDY) for _ in range(REPEATS)]
    rows[GENERATION] = statistics.median(generation_speed([done]) for done in stories)
    peak = bandwidth()
    if "depth" in setup.extras:
        rows |= tilework_deep_rows(load_tilework(setup, prefix_cache=True))
    if setup.draft:
        rows |= tilework_drafted_rows(load_tilework(setup, speculate=True, draft=setup.draft))
    share = rows[GENERATION] * model.weight_bytes / peak
    return Speed(rows, tuple(stories[-1].token_ids), share)


def tilework_deep_rows(model) -> dict[str, float]:
    """The prefix cache holds the first 4,096 tokens, as llama-bench's state does."""
    context = random_prompt(DEPTH)
    deep = [
        model.generate(context, max_tokens=GENERATED_TOKENS // 4, **GREEDY) for _ in range(REPEATS)
    ]
    seconds = median_seconds(
        lambda: model.generate(context + random_prompt(PROMPT_TOKENS), max_tokens=1)
    )
    return {DEEP_PROMPT: PROMPT_TOKENS / seconds, DEEP_GENERATION: generation_speed(deep)}


def tilework_drafted_rows(model) -> dict[str, float]:
    def ask(content):
        return model.encode([{"role": "user", "content": content}])

    answers = [
        model.generate(ask(each), max_tokens=GENERATED_TOKENS, temperature=0) for each in REQUESTS
    ]
    # A turn's 512 tokens are a new request after the earlier answers.
    history = ask("\n\n".join(answer.text for answer in answers))
    prompts = [
        ask(f"Thanks. {request}")
        for request in (
            "Now explain how tides work.",
            "Now write a Python function that parses a date.",
        )
    ]
    turns = [history[: PROMPT_TOKENS - len(prompt)] + prompt for prompt in prompts]
    seconds = median_seconds(
        lambda: [model.generate(x, max_tokens=GENERATED_TOKENS, **GREEDY) for x in turns], 1
    )
    return {
        DRAFTED_GENERATION: generation_speed(answers),
        DRAFTED_TURN: len(turns) * GENERATED_TOKENS / seconds,
    }


def bandwidth() -> float:
    """In bytes a second, the best of several reads of a gigabyte."""
    import tilework as tw

    ones = tw.ones((1 << 16, 1 << 12))
    tw.evaluate(ones)
    return ones.nbytes / min(median_seconds(lambda: tw.evaluate(tw.sum(ones)), 5) for _ in range(3))


def tilework_start(setup: Setup, cache: str) -> float:
    return seconds_to_first_output(
        *(Path(sys.executable).with_name("tilework"), "generate", setup.source, QUESTION),
        *("--weights", setup.mode, "--threads", setup.threads),
        *("--max-tokens", 16, "--temperature", 0),
        TILEWORK_CACHE=cache,
    )


def tilework_footprint(setup: Setup) -> Footprint:
    from tilework.compiler import compilation_count

    model = load_tilework(setup)

    def kv_bytes_after(length, count):
        prompt = random_prompt(length)
        model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)
        return model.kv_bytes

    kv_bytes = [kv_bytes_after(PROMPT_TOKENS, GENERATED_TOKENS)]
    before = compilation_count()
    kv_bytes += [kv_bytes_after(length, 2) for length in (1, 2, 7, 131, 509)]
    unit = 1 if sys.platform == "darwin" else 1024
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit
    return Footprint(peak, model.weight_bytes, max(kv_bytes), compilation_count() - before)


def llama_cpp_speed(setup: Setup, story: list[int]) -> Speed:
    """Each figure is the better of those with and without flash attention."""
    model = "-m", setup.gguf, "-t", setup.threads

    def bench(*options):
        command = setup.llama_cpp / "llama-bench", *model, "-o", "json", "-fa", "on,off"
        speeds = defaultdict(float)
        for test in json.loads(run(*command, "-p", PROMPT_TOKENS, *options)):
            key = bool(test["n_prompt"]), bool(test["n_gen"])
            speeds[key] = max(speeds[key], statistics.median(test["samples_ts"]))
        return speeds[True, False], speeds[False, True], speeds[True, True]

    both = f"{PROMPT_TOKENS},{GENERATED_TOKENS}"
    prompt, generation, turn = bench("-n", GENERATED_TOKENS, "-pg", both, "-r", 2)
    turn *= GENERATED_TOKENS / (PROMPT_TOKENS + GENERATED_TOKENS)
    rows = {PROMPT: prompt, GENERATION: generation, TURN: turn}
    if "streams" in setup.extras:
        rows[BATCH] = llama_cpp_streams(setup.llama_cpp, setup.gguf, setup.threads)
    if "depth" in setup.extras:
        deep = bench("-n", GENERATED_TOKENS // 4, "-d", DEPTH, "-r", 2)
        rows[DEEP_PROMPT], rows[DEEP_GENERATION], _ = deep
    return Speed(rows)


def llama_cpp_streams(programs: Path, gguf: Path, threads: int) -> float:
    def streams(flash):
        output = run(
            *(programs / "llama-batched-bench", "-m", gguf, "-t", threads, "-tb", threads),
            *("-fa", flash, "-npp", STREAM_TOKENS, "-ntg", GENERATED_TOKENS, "-npl", STREAMS),
            *("-c", STREAMS * 256, "--output-format", "jsonl"),
        )
        return STREAMS * GENERATED_TOKENS / json.loads(re.search("{.*}", output)[0])["t"]

    return max(map(streams, ("on", "off")))


def llama_cpp_start(setup: Setup, cache: str) -> float:
    """Loading, and then a prompt as long as `QUESTION` in a chat template. It has no cache."""
    start = time.perf_counter()
    run(
        *(setup.llama_cpp / "llama-bench", "-m", setup.gguf, "-t", setup.threads),
        *("-p", 36, "-n", 0, "-r", 1, "--no-warmup"),
    )
    return time.perf_counter() - start


def openvino_speed(setup: Setup, story: list[int]) -> Speed:
    import numpy as np
    import openvino
    import openvino_genai

    scheduler = openvino_genai.SchedulerConfig()
    scheduler.enable_prefix_caching = False
    # The default would cut the prompt into slower pieces.
    scheduler.max_num_batched_tokens = 2 * PROMPT_TOKENS
    pipeline = openvino_genai.LLMPipeline(
        str(setup.gguf), "CPU", scheduler_config=scheduler, INFERENCE_NUM_THREADS=setup.threads
    )

    def generate(prompts, count):
        ids = np.array(prompts, np.int64)
        inputs = openvino_genai.TokenizedInputs(*map(openvino.Tensor, (ids, np.ones_like(ids))))
        return pipeline.generate(inputs, max_new_tokens=count, do_sample=False, ignore_eos=True)

    rows = common_rows(setup, generate)
    results = [generate([story], GENERATED_TOKENS) for _ in range(REPEATS)]
    milliseconds = statistics.median(result.perf_metrics.get_tpot().mean for result in results)
    return Speed(rows | {GENERATION: 1000 / milliseconds}, tuple(results[-1].tokens[0]))


def openvino_start(setup: Setup, cache: str) -> float:
    script = """
import sys, openvino_genai
gguf, threads, cache, question = sys.argv[1:]
pipeline = openvino_genai.LLMPipeline(
    gguf, "CPU", INFERENCE_NUM_THREADS=int(threads), CACHE_DIR=cache
)
print(pipeline.generate(question, max_new_tokens=1), flush=True)
"""
    arguments = (setup.gguf, setup.threads, cache, QUESTION)
    return seconds_to_first_output(sys.executable, "-c", script, *arguments)


def load_transformers(model: str, dtype: str):
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    network = transformers.AutoModelForCausalLM.from_pretrained(model, dtype=dtype)
    return transformers.AutoTokenizer.from_pretrained(model), network.requires_grad_(False)


def tokenize_story(model: str) -> list[int]:
    """Loading the model here also keeps its download out of every timing."""
    tokenizer, _ = load_transformers(model, "auto")
    return tokenizer.encode(STORY)


def judge(model: str, story: list[int], token_ids: Sequence[int]) -> tuple[float, str]:
    """The share of tokens that transformers in FP32 would have chosen there too, and their text."""
    import torch

    tokenizer, network = load_transformers(model, "float32")
    logits = network(torch.tensor([[*story, *token_ids]])).logits[0, len(story) - 1 : -1]
    same = logits.argmax(-1) == torch.tensor(token_ids)
    return same.float().mean().item(), tokenizer.decode(token_ids)

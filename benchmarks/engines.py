"""The measurements that the benchmarks take of each engine.

Each function imports its engine itself and is meant for `in_own_process`, so that no engine shares
threads or memory with another.
"""

import json
import multiprocessing
import os
import random
import resource
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from pathlib import Path

PROMPT_TOKENS = 512
GENERATED_TOKENS = 128
REPEATS = 3
STORY = "The history of the printing press begins in the fifteenth century, when"
QUESTION = "Why is the sky blue?"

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


@dataclass(frozen=True)
class Speed:
    """Tokens a second, and the continuation of `STORY` if the engine shows it."""

    prompt: float
    generation: float
    token_ids: tuple[int, ...] = ()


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


def random_prompt(length: int, seed: int) -> list[int]:
    """Prompts with different seeds share no prefix, so that no cache can answer for one."""
    return random.Random(seed).choices(range(1000, 20000), k=length)


def prompt_speed(first_token: Callable[[list[int]], object]) -> float:
    seconds = []
    for seed in range(1 + REPEATS):
        prompt = random_prompt(PROMPT_TOKENS, seed)
        start = time.perf_counter()
        first_token(prompt)
        seconds.append(time.perf_counter() - start)
    return PROMPT_TOKENS / statistics.median(seconds[1:])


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


def tilework_speed(setup: Setup, story: list[int]) -> Speed:
    import tilework as tw

    model = tw.llm.load(setup.model, weights=setup.weights, threads=setup.threads)

    def generate(prompt, count):
        return model.generate(prompt, max_tokens=count, temperature=0, ignore_eos=True)

    prompt = prompt_speed(lambda prompt: generate(prompt, 1))
    completions = [generate(story, GENERATED_TOKENS) for _ in range(REPEATS)]
    seconds = statistics.median(done.timings.generation_seconds for done in completions)
    return Speed(prompt, (GENERATED_TOKENS - 1) / seconds, tuple(completions[-1].token_ids))


def tilework_start(setup: Setup, cache: str) -> float:
    return seconds_to_first_output(
        *(Path(sys.executable).with_name("tilework"), "generate", setup.model, QUESTION),
        *("--weights", setup.weights, "--threads", setup.threads),
        *("--max-tokens", 16, "--temperature", 0),
        TILEWORK_CACHE=cache,
    )


def tilework_footprint(setup: Setup) -> Footprint:
    import tilework as tw
    from tilework.compiler import compilation_count

    model = tw.llm.load(setup.model, weights=setup.weights, threads=setup.threads)

    def kv_bytes_after(length, count):
        prompt = random_prompt(length, seed=length)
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
    output = run(
        *(setup.llama_cpp / "llama-bench", "-m", setup.gguf, "-t", setup.threads, "-o", "json"),
        *("-p", PROMPT_TOKENS, "-n", GENERATED_TOKENS, "-r", REPEATS, "-fa", "on,off"),
    )
    tests = json.loads(output)

    def best(kind):
        return max(statistics.median(test["samples_ts"]) for test in tests if test[kind])

    return Speed(best("n_prompt"), best("n_gen"))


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

    def generate(prompt, count):
        inputs = openvino.Tensor(np.array([prompt], np.int64))
        return pipeline.generate(inputs, max_new_tokens=count, do_sample=False, ignore_eos=True)

    prompt = prompt_speed(lambda prompt: generate(prompt, 1))
    results = [generate(story, GENERATED_TOKENS) for _ in range(REPEATS)]
    milliseconds = statistics.median(result.perf_metrics.get_tpot().mean for result in results)
    return Speed(prompt, 1000 / milliseconds, tuple(results[-1].tokens[0]))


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

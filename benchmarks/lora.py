"""A LoRA step against PEFT's, eager and compiled, on the same tokens and at the same precision.

Each engine has a process of its own, which gives its peak memory. They take turns to be timed.
"""

import argparse
import multiprocessing
import resource
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack

import numpy as np

RANK, ALPHA, RATE = 16, 32, 3e-4
# A text's tokens, and the index of the first that carries a loss.
Text = tuple[np.ndarray, int]
Step = Callable[[], float]


def make_texts(options: argparse.Namespace) -> list[Text]:
    """Equally long and all targets, or with `--chat` of mixed lengths and half prompts."""
    random = np.random.default_rng(0)
    shares = np.linspace(0.5, 1.5, options.batch) if options.chat else np.ones(options.batch)
    lengths = (shares * options.length).astype(int)
    return [(random.integers(100, 30000, n), n // 2 if options.chat else 1) for n in lengths]


def tilework_step(options: argparse.Namespace, texts: Sequence[Text]) -> Step:
    """The step of `tilework finetune`."""
    import tilework as tw
    from tilework.train.batches import Room
    from tilework.train.trainer import Trainer

    model = tw.train.load(options.model, lora=True, rank=RANK, alpha=ALPHA)
    settings = tw.train.Settings(
        precision=options.precision, learning_rate=RATE, warmup=0, schedule="constant"
    )
    examples = [tw.train.Example.of(*text) for text in texts]
    trainer = Trainer(model, settings, 1, Room.on_average(len(examples), examples))
    return lambda: trainer.step([examples])


def peft_step(options: argparse.Namespace, texts: Sequence[Text], compiles: bool) -> Step:
    import peft
    import torch
    import transformers

    is_narrow = options.precision == "bf16"
    dtype = torch.bfloat16 if is_narrow else torch.float32
    base = transformers.AutoModelForCausalLM.from_pretrained(options.model, dtype=dtype)
    config = peft.LoraConfig(r=RANK, lora_alpha=ALPHA, target_modules="all-linear")
    model = peft.get_peft_model(base, config)
    parameters = [x for x in model.parameters() if x.requires_grad]
    optimizer = torch.optim.AdamW(parameters, lr=RATE, weight_decay=0, fused=True)
    forward = torch.compile(model) if compiles else model

    # Padding comes last, where a causal model needs no mask for it.
    ids = torch.zeros(len(texts), max(len(tokens) for tokens, _ in texts), dtype=torch.long)
    labels = torch.full_like(ids, -100)
    for row, (tokens, first) in enumerate(texts):
        ids[row, : len(tokens)] = torch.from_numpy(tokens)
        labels[row, first : len(tokens)] = ids[row, first : len(tokens)]

    def step() -> float:
        with torch.autocast("cpu", enabled=is_narrow):
            loss = forward(input_ids=ids, labels=labels, use_cache=False).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(parameters, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return loss.item()

    return step


ENGINES: dict[str, Callable[..., Step]] = {
    "Tilework": tilework_step,
    "PEFT": lambda *arguments: peft_step(*arguments, compiles=False),
    "PEFT compiled": lambda *arguments: peft_step(*arguments, compiles=True),
}
_step: Step


def start(engine: str, options: argparse.Namespace) -> tuple[float, float]:
    """The first loss, and the seconds to it."""
    global _step
    began = time.perf_counter()
    _step = ENGINES[engine](options, make_texts(options))
    return _step(), time.perf_counter() - began


def run_step() -> tuple[float, float]:
    """Its seconds, and the process's peak memory in MB."""
    began = time.perf_counter()
    _step()
    seconds, peak = time.perf_counter() - began, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return seconds, peak / (1e6 if sys.platform == "darwin" else 1e3)


def parse_options(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--precision", choices=["fp32", "bf16"], default="fp32")
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--length", type=int, default=128)
    parser.add_argument("--chat", action="store_true", help=make_texts.__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--engines", nargs="+", choices=ENGINES, default=list(ENGINES))
    return parser.parse_args(arguments)


def main() -> None:
    options, context = parse_options(), multiprocessing.get_context("spawn")
    with ExitStack() as stack:
        pools = {x: stack.enter_context(ProcessPoolExecutor(1, context)) for x in options.engines}
        firsts = {x: pool.submit(start, x, options).result() for x, pool in pools.items()}
        runs = [
            {x: pool.submit(run_step).result() for x, pool in pools.items()}
            for _ in range(options.rounds)
        ]
    best = {x: min(run[x][0] for run in runs) for x in pools}
    print(
        "| Engine | Step, s | Peak memory, MB | First step, s | First loss |\n|---|---|---|---|---|"
    )
    for x, (loss, seconds) in firsts.items():
        print(f"| {x} | {best[x]:.2f} | {runs[-1][x][1]:,.0f} | {seconds:.0f} | {loss:.4f} |")
    if (own := best.pop("Tilework", None)) and best:
        print(
            f"\nTilework runs at {min(best.values()) / own:.2f} times the speed of the best other."
        )


if __name__ == "__main__":
    main()

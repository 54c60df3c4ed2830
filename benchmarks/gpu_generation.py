"""One stream of generation by `tw.llm`'s own Program and engine, against transformers."""

import math
import sys
import tempfile
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from statistics import median

import numpy as np
import torch
import transformers
from gpu_bench import Bench, print_result

from tilework.dtypes import INT4_BLOCKS, DType
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.stored import StoredTensor
from tilework.llm.engine import Engine
from tilework.llm.pages import pages_for
from tilework.llm.request import Request
from tilework.llm.runner import Network, Runner
from tilework.llm.tracing import trace_step
from tilework.llm.weights import pack_weights
from tilework.ops import DEFAULT_VARIANT
from tilework.runtime import default_device, get_device

# Llama 3.2 1B and Llama 3.1 8B.
SHAPES = {
    "1B": {
        "hidden_size": 2048,
        "intermediate_size": 8192,
        "num_hidden_layers": 16,
        "tie_word_embeddings": True,
    },
    "8B": {
        "hidden_size": 4096,
        "intermediate_size": 14336,
        "num_hidden_layers": 32,
        "tie_word_embeddings": False,
    },
}
COMMON = {"vocab_size": 128256, "num_attention_heads": 32, "num_key_value_heads": 8}
TINY = {
    "vocab_size": 512,
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
}
# The share of the bandwidth to reach.
TARGETS = {"1B": {"bf16": 0.7, "int4": 0.35}, "8B": {"bf16": 0.7, "int4": 0.6}}
PROMPT = list(range(100, 132))
ROUNDS = 3
# Of the logits' spread. Rounding to BF16 in every layer costs a few percent; a broken kernel, all.
TOLERANCE = 0.1


def random_llama(size: str, bench: Bench) -> transformers.PreTrainedModel:
    """Its weights lie on int4's levels, so it is the reference for both weight formats."""
    shape = SHAPES[size] | (TINY if bench.is_tiny else COMMON)
    config = transformers.LlamaConfig(**shape, bos_token_id=None, eos_token_id=None)
    torch.manual_seed(0)
    with torch.device(bench.torch_device):
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
        levels = torch.tensor(INT4_BLOCKS.levels, dtype=torch.bfloat16)
        for matrix in (x.data for x in model.parameters() if x.ndim == 2):
            blocks = matrix.view(-1, INT4_BLOCKS.group)
            blocks.copy_(levels[torch.randint(len(levels), blocks.shape)])
            # The quantizer finds a block's scale from its peak.
            blocks[:, 0] = levels[levels.abs().argmax()]
            blocks *= torch.randint(2, (len(blocks), 1)) * 2 - 1
            # A power of two rounds nothing, and this one keeps the activations' size.
            matrix *= 2.0 ** -round(math.log2(float(levels.std()) * matrix.shape[1] ** 0.5))
    return model.eval()


@dataclass(frozen=True)
class HeldTensor(StoredTensor):
    values: torch.Tensor

    def read(self) -> memoryview:
        return self.values.view(torch.uint8).flatten().cpu().numpy().data


@dataclass(frozen=True)
class HeldCheckpoint(Checkpoint):
    """Its weights come from memory: writing 8B to a file and to the cache would take minutes."""

    model: torch.nn.Module

    def tensors(self) -> dict[str, StoredTensor]:
        return {
            key: HeldTensor(key, DType.BF16, tuple(x.shape), self.folder, 0, x.nbytes, x.data)
            for key, x in self.model.named_parameters()
        }


def load_engine(
    model: transformers.PreTrainedModel, weights: str, bench: Bench, tokens: int
) -> tuple[Engine, int]:
    """What `tw.llm.load` builds without speculation, and the bytes that each step reads."""
    device = get_device(bench.device)
    with tempfile.TemporaryDirectory() as folder:
        model.config.save_pretrained(folder)
        checkpoint = HeldCheckpoint(Path(folder), model)
        manifest = trace_step(checkpoint, weights, device=device).compile(device, DEFAULT_VARIANT)
        with default_device(device):
            buffers = [buffer for _, buffer in sorted(pack_weights(checkpoint, manifest, device))]
    engine = Engine(Runner(Network(manifest, buffers, device, None), pages_for(tokens), 0))
    # A step reads one row of an embedding that is not also the output layer.
    embedding = buffers[manifest.weights.index("model.embed_tokens.weight")]
    unread = 0 if model.config.tie_word_embeddings else embedding.nbytes
    return engine, manifest.weight_bytes - unread


class Clock(transformers.generation.BaseStreamer):
    """Is given the prompt, and then each token as it reaches the host."""

    def __init__(self) -> None:
        self.times: list[float] = []

    def put(self, value: object) -> None:
        self.times.append(time.perf_counter())

    def end(self) -> None:
        pass


def tokens_per_second(generate: Callable[[Clock], object]) -> float:
    """After the first token. Two untimed rounds compile, record graphs and grow the KV cache."""
    rates = []
    for _ in range(2 + ROUNDS):
        generate(clock := Clock())
        _, first, *others = clock.times
        rates.append(len(others) / (others[-1] - first))
    return median(rates[2:])


def time_tilework(engine: Engine, count: int) -> tuple[float, list[int]]:
    """The rate, and the prompt with its greedy completion."""
    tokens: list[int] = []

    def generate(clock: Clock) -> None:
        nonlocal tokens
        tokens = list(PROMPT)
        clock.put(request := Request(tokens, len(PROMPT) + count, is_followed=True))
        engine.submit(request)
        while not request.is_over:
            engine.wait(request.inbox)
            request.seen = len(tokens)
            clock.put(tokens[-1])

    rate = tokens_per_second(generate)
    return rate, tokens


def time_transformers(model: transformers.PreTrainedModel, count: int) -> float:
    """With a static cache on a GPU, `generate` puts each step through `torch.compile`."""
    ids = torch.tensor([PROMPT], device=model.device)
    options = {"max_new_tokens": count, "do_sample": False, "cache_implementation": "static"}
    return tokens_per_second(lambda clock: model.generate(ids, streamer=clock, **options))


@torch.no_grad()
def agrees(engine: Engine, model: transformers.PreTrainedModel, tokens: list[int]) -> bool:
    """Whether one-token steps give transformers' logits, and each token is all but its choice."""
    ids = torch.tensor(tokens, device=model.device)
    expected = model(ids[None]).logits[0].float()
    found = np.full(expected.shape, np.nan, np.float32)
    engine.submit(request := Request(tokens, len(tokens) + 1, logits=found, chunk_tokens=1))
    engine.wait(request.inbox)
    logits = torch.from_numpy(found).to(model.device)
    errors = (logits - expected).square().mean(-1).sqrt()
    regrets = expected[:-1].amax(-1) - expected[:-1].gather(-1, ids[1:, None])[:, 0]
    bound = TOLERANCE * expected.std()
    return bool(errors.max() <= bound and regrets[len(PROMPT) - 1 :].max() <= 5 * bound)


def compare(size: str, bench: Bench) -> None:
    model, count = random_llama(size, bench), 8 if bench.is_tiny else 128
    rates, are_right = {}, {}
    for weights, target in TARGETS[size].items():
        engine, nbytes = load_engine(model, weights, bench, len(PROMPT) + count)
        rates[weights], tokens = time_tilework(engine, count)
        are_right[weights] = agrees(engine, model, tokens)
        del engine
        print_result(
            f"Generation, {size}, {weights}",
            f"{rates[weights]:,.0f} tokens/s",
            "",
            rates[weights] * nbytes / bench.bandwidth,
            "bandwidth",
            target,
            is_right=are_right[weights],
        )
    if size == "1B":
        ours, theirs = rates["bf16"], time_transformers(model, count)
        figures = (f"{rate:,.0f} tokens/s" for rate in (ours, theirs))
        peer = f"{'eager' if model.device.type == 'cpu' else 'compiled'} transformers"
        title = "Generation, 1B, bf16"
        print_result(title, *figures, ours / theirs, peer, 2, is_right=are_right["bf16"])
    sys.exit(not all(are_right.values()))

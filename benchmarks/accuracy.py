"""Print each weight format's size and mean KL divergence from FP32, beside the peers'.

The measure is llama.cpp's: the second half of each 512-token chunk of a text. Every engine gets the
same tokens and is compared with the same reference, which is transformers in FP32.
"""

import argparse
import json
import re
import struct
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
from engines import load_transformers, run

import tilework as tw
from tilework import settings

CHUNK = 512
SCORED = slice(CHUNK // 2, CHUNK - 1)
# llama.cpp leaves out tokens whose reference log-probability is lower, so all engines here do.
FLOOR = -16.0

Logits = Callable[[list[int]], np.ndarray]


def cut_into_chunks(tokenizer, text: str, count: int) -> list[list[int]]:
    start = tokenizer.encode("")
    tokens = tokenizer.encode(text)
    if len(tokens) < count * CHUNK:
        sys.exit(f"The text has {len(tokens) // CHUNK} chunks. Lower --chunks, or give more text.")
    # As in llama.cpp, a start token, if the model has one, replaces each chunk's first token.
    return [start + tokens[i * CHUNK + len(start) : (i + 1) * CHUNK] for i in range(count)]


def transformers_logits(network) -> Logits:
    import torch

    return lambda chunk: network(torch.tensor([chunk])).logits[0].float().numpy()


def log_probabilities(logits: Logits, chunk: list[int]) -> np.ndarray:
    scored = logits(chunk)[SCORED]
    shifted = scored - scored.max(-1, keepdims=True)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def divergence(logits: Logits, chunks: list[list[int]], reference: list[np.ndarray]) -> float:
    means = []
    for chunk, expected in zip(chunks, reference, strict=True):
        terms = np.exp(expected) * (expected - log_probabilities(logits, chunk))
        means.append(terms.sum(-1, np.float64, where=expected > FLOOR).mean())
    return float(np.mean(means))


def write_reference(path: Path, chunks: list[list[int]], reference: list[np.ndarray]) -> None:
    """In llama-perplexity's format: each row is a scale, a minimum, and 16-bit codes."""
    vocabulary = reference[0].shape[1]
    with path.open("wb") as file:
        file.write(struct.pack("=8s3i", b"_logits_", CHUNK, vocabulary, len(chunks)))
        file.write(np.array(chunks, np.int32))
        for row in (row for rows in reference for row in rows):
            lowest = max(row.min(), row.max() + FLOOR)
            scale = (row.max() - lowest) / 65535
            codes = np.rint((row - lowest).clip(0) / scale).astype(np.uint16)
            file.write(struct.pack("=2f", scale, lowest))
            file.write(np.pad(codes, (0, vocabulary % 2)))


def llama_cpp_divergence(folder: Path, gguf: Path, reference: Path, threads: int) -> float:
    output = run(
        *(folder / "llama-perplexity", "-m", gguf, "-t", threads, "-c", CHUNK),
        *("--kl-divergence", "--kl-divergence-base", reference),
    )
    return float(re.search(r"Mean +KLD: +(\S+)", output)[1])


def llama_cpp_bytes(folder: Path, gguf: Path) -> int:
    """The weights alone, without the tokenizer that the file holds too."""
    output = run(folder / "llama-bench", "-m", gguf, "-p", 1, "-n", 0, "-r", 1, "-o", "json")
    return json.loads(output)[0]["model_size"]


def report(name: str, nbytes: int, mean_divergence: float) -> None:
    print(f"{name:<36}{nbytes / 1e6:>10,.1f}{mean_divergence:>12.6f}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-360M-Instruct")
    parser.add_argument("--weights", nargs="*", default=["fp32", "bf16", "int8", "fp4", "int4"])
    parser.add_argument(
        "--quantized", type=Path, nargs="*", default=[], help="folders from `tilework quantize`"
    )
    parser.add_argument("--llama-cpp", type=Path, help="folder with llama.cpp's programs")
    parser.add_argument("--gguf", type=Path, nargs="*", default=[], help="llama.cpp's models")
    parser.add_argument("--chunks", type=int, default=16)
    parser.add_argument("--threads", type=int, default=settings.threads())
    options = parser.parse_args()
    if options.gguf and not options.llama_cpp:
        parser.error("--gguf needs --llama-cpp")

    tokenizer, network = load_transformers(options.model, "float32")
    chunks = cut_into_chunks(tokenizer, options.text.read_text("utf-8"), options.chunks)
    reference = [log_probabilities(transformers_logits(network), chunk) for chunk in chunks]
    print(f"{options.model}, {len(chunks)} chunks\n{'':<36}{'MB':>10}{'KL':>12}")

    models = [(weights, options.model, weights) for weights in options.weights]
    models += [(f"quantize {folder.name}", folder, "auto") for folder in options.quantized]
    for label, name, weights in models:
        model = tw.llm.load(name, weights=weights, threads=options.threads)
        mean = divergence(model.logits, chunks, reference)
        report(f"Tilework {label}", model.weight_bytes, mean)

    _, network = load_transformers(options.model, "bfloat16")
    mean = divergence(transformers_logits(network), chunks, reference)
    report("transformers BF16", sum(weight.nbytes for weight in network.parameters()), mean)

    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "reference")
        write_reference(path, chunks, reference)
        for gguf in options.gguf:
            mean = llama_cpp_divergence(options.llama_cpp, gguf, path, options.threads)
            report(f"llama.cpp {gguf.name}", llama_cpp_bytes(options.llama_cpp, gguf), mean)


if __name__ == "__main__":
    main()

"""From texts to vectors, beside sentence-transformers and ONNX Runtime. Tokenizing is included.

The peers get the texts sorted by length, in batches that are padded only to their longest.
"""

import argparse
import random
import time
from functools import partial
from pydoc_data.topics import topics

import numpy as np
import onnxruntime
import torch
from huggingface_hub import hf_hub_download
from sentence_transformers import SentenceTransformer
from timing import best_seconds

import tilework as tw

# Small batches have less padding. The larger is sentence-transformers' default.
BATCHES = (4, 32)


def mixed_texts(count):
    """Runs of words from Python's manual: most are a sentence or two, and a few fill a page."""
    words = [word for page in topics.values() for word in page.split() if word.isalpha()]
    rng = random.Random(0)
    spans = [(rng.randrange(len(words)), rng.lognormvariate(3.3, 0.9)) for _ in range(count)]
    return [" ".join(words[start : start + round(length)]) for start, length in spans]


def onnx_runtime(repository, reference, threads):
    """The exported encoder, with mean pooling in NumPy."""
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(hf_hub_download(repository, "onnx/model.onnx"), options)
    names = [each.name for each in session.get_inputs()]

    def pooled(texts):
        inputs = reference.tokenizer(texts, padding=True, truncation=True, return_tensors="np")
        states = session.run(None, {name: inputs[name] for name in names})[0]
        return (inputs["attention_mask"][:, None].astype(np.float32) @ states)[:, 0]

    def embed(texts, batch_size):
        order = np.argsort([len(text) for text in texts])
        batches = np.split(order, range(batch_size, len(texts), batch_size))
        vectors = np.concatenate([pooled([texts[i] for i in batch]) for batch in batches])
        return unit(vectors[np.argsort(order)])

    return embed


def unit(vectors):
    return vectors / np.linalg.norm(vectors, axis=1, keepdims=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="sentence-transformers/all-MiniLM-L6-v2")
    parser.add_argument("--onnx", default="Xenova/all-MiniLM-L6-v2", help="Its export, or ''")
    parser.add_argument("--texts", type=int, default=256)
    parser.add_argument("--threads", type=int, default=torch.get_num_threads())
    parser.add_argument("--rounds", type=int, default=2)
    arguments = parser.parse_args()

    torch.set_num_threads(arguments.threads)
    reference = SentenceTransformer(arguments.model, device="cpu")
    batched = {"sentence-transformers": reference.encode}
    if arguments.onnx:
        batched["ONNX Runtime"] = onnx_runtime(arguments.onnx, reference, arguments.threads)
    engines = {
        f"{name}, batches of {size}": partial(embed, batch_size=size)
        for name, embed in batched.items()
        for size in BATCHES
    }
    peers = list(engines)
    for precision in ("fp32", "bf16", "int8"):
        model = tw.llm.load_embedder(
            arguments.model, precision=precision, threads=arguments.threads
        )
        engines[f"Tilework `{precision}`"] = model.embed

    texts, short = mixed_texts(arguments.texts), ["How do I keep basil alive on a windowsill?"]
    counts = model.count_tokens(texts)
    print(f"{len(texts)} texts of {min(counts)} to {max(counts)} tokens, {sum(counts):,} in all.")
    print(f"The short text has {model.count_tokens(short)[0]} tokens.\n")

    many, one, vectors = {name: [] for name in engines}, {name: [] for name in engines}, {}
    for _ in range(arguments.rounds):
        for name, embed in engines.items():
            # The last engine's threads spin for a while.
            time.sleep(0.2)
            one[name].append(best_seconds(partial(embed, short), budget=0.1))
            start = time.perf_counter()
            vectors[name] = unit(embed(texts))
            many[name].append(time.perf_counter() - start)

    print("| | Texts a second | To the best peer | Short text, ms | To the best peer | Cosine |")
    print("|---" * 6 + "|")
    best_many, best_one = (min(min(times[name]) for name in peers) for times in (many, one))
    for name in engines:
        seconds, latency = min(many[name]), min(one[name])
        cosine = (vectors[name] * vectors[peers[0]]).sum(1).min()
        print(
            f"| {name} | {len(texts) / seconds:,.0f} | {best_many / seconds:.2f}x "
            f"| {latency * 1e3:.2f} | {best_one / latency:.2f}x | {cosine:.5f} |"
        )


if __name__ == "__main__":
    main()

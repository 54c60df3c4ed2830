"""What the tests of generation share."""

from checkpoints import random_tokens

import tilework as tw

GREEDY = {"max_tokens": 12, "ignore_eos": True}
SAMPLED = GREEDY | {"temperature": 1.0, "seed": 7}
PENALIZED = SAMPLED | {
    "temperature": 0.3,
    "top_k": 50,
    "top_p": 0.95,
    "min_p": 0.01,
    "repetition_penalty": 1.1,
    "presence_penalty": 0.1,
    "frequency_penalty": 0.05,
    "logit_bias": {3: 1.5, 9: 3.0, 10: -float("inf")},
}
# Two layers of keys and values: 64 tokens, two heads of 16, in FP32.
PAGE_BYTES = 2 * 2 * 64 * 2 * 16 * 4


def prompts(*lengths):
    return [random_tokens(length, seed) for seed, length in enumerate(lengths)]


def plain(folder, **options):
    return tw.llm.load(folder, **{"speculate": False, "prefix_cache": False} | options)


def alone(model, batch, **options):
    return [model.generate(prompt, **SAMPLED | options).token_ids for prompt in batch]

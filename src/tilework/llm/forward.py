"""The step that `llm.step` describes, as tensor code."""

from collections.abc import Callable, Mapping, Sequence

import tilework.tensor as tw
from tilework import nn
from tilework.llm.step import MOST_LOGPROBS
from tilework.models import LanguageModel
from tilework.nn.kv_cache import LayerCache, Placement
from tilework.tensor import Tensor


def forward(
    model: LanguageModel,
    project: Callable[[Tensor, Tensor], Tensor],
    pages: Sequence[Tensor],
    inputs: Mapping[str, Tensor],
) -> list[Tensor]:
    """`project` multiplies by the output layer's weight."""
    positions, rows = inputs["positions"], inputs["rows"]
    placement = Placement(positions, inputs["slots"], inputs["starts"], inputs["page_table"])
    caches = [LayerCache(k, v, placement) for k, v in zip(pages[::2], pages[1::2], strict=True)]
    output = model.named_parameters()[model.output_key]
    logits = model.capped(project(model(inputs["tokens"], positions, caches, rows), output))

    entries = (inputs[f"entry_{name}"] for name in ("starts", "tokens", "counts", "biases"))
    penalties = (inputs[f"{name}_penalty"] for name in ("repetition", "presence", "frequency"))
    logits = nn.penalize(logits, *entries, *penalties)
    logits = nn.mask_tokens(logits, inputs["mask_starts"], inputs["masks"])
    settings = {name: inputs[name] for name in ("temperature", "top_k", "top_p", "min_p")}
    sampled = nn.sample(
        logits, seeds=inputs["seed"], positions=tw.take(positions, rows), **settings
    )
    results = nn.score_tokens(logits, sampled, inputs["logprobs"], most=MOST_LOGPROBS)
    return [logits, results, *(pages for cache in caches for pages in (cache.keys, cache.values))]

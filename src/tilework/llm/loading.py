"""From a name to a running model.

The tracer, the models and the compiler are imported only on a miss in the disk cache.
"""

import os
from collections.abc import Sequence
from functools import partial
from typing import Any

from tilework.dtypes import DType
from tilework.errors import ArgumentError, OutOfMemoryError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.digests import check_unchanged
from tilework.formats.hub import open_checkpoint
from tilework.llm.chat import read_chat_template
from tilework.llm.drafting import check_vocabulary
from tilework.llm.engine import Engine
from tilework.llm.manifest import Manifest
from tilework.llm.model import Model
from tilework.llm.modes import parse_weights
from tilework.llm.options import (
    Progress,
    check_flag,
    check_integer,
    check_variant,
    parse_kv_dtype,
    read_defaults,
)
from tilework.llm.pages import pages_for
from tilework.llm.runner import Network, Runner
from tilework.llm.speculation import Speculator
from tilework.llm.step import PAGE_TOKENS
from tilework.llm.tokenizer import Tokenizer
from tilework.llm.weights import load_weights
from tilework.ops import DEFAULT_VARIANT
from tilework.ops.registry import registry_fingerprint
from tilework.runtime import Device, DeviceId, DiskCache, get_device, source_fingerprint

# For the interpreter, the libraries, the tokenizer and one step's activations.
_RESERVED_BYTES = 250 * 10**6
# The KV cache does not grow to keep more idle prefixes than this, or than an eighth of the memory.
_IDLE_BYTES = 10**9


def load(
    name: str | os.PathLike[str],
    *,
    weights: str = "auto",
    device: str | DeviceId | Device | None = None,
    threads: int | None = None,
    revision: str | None = None,
    context: int | None = None,
    kv_memory: int | None = None,
    kv_dtype: DType | str | None = None,
    draft: str | os.PathLike[str] | Model | None = None,
    speculate: bool = True,
    prefix_cache: bool = True,
    variant: str = DEFAULT_VARIANT,
    progress: Progress | None = None,
) -> Model:
    """Load a language model from the Hugging Face hub or from a folder.

    The first load compiles the model and converts its weights; later ones map both from disk.

    Args:
        weights: `auto` keeps the checkpoint's type; `fp32` is exact; or `fp16`, `bf16`, `fp8`,
            `int8`, `fp4`, `int4`.
        device: By default `TILEWORK_DEVICE`, or else the CPU.
        threads: By default, one for each physical core that the process may use.
        revision: A branch, tag or commit on the hub.
        context: The most tokens of one request. By default the model's own, or as many as fit.
        kv_memory: The most bytes that the KV cache may grow to. By default, those that are left.
        kv_dtype: By default FP32 if the weights are, and otherwise the device's fastest 16 bits.
        draft: A small model with the same vocabulary, whose guesses speed this one up. A name is
            loaded with the same `weights`, `device`, `threads` and `kv_dtype`.
        speculate: Whether to check several guessed tokens in a step. It changes no token.
        prefix_cache: Whether to reuse what earlier requests computed. It changes no token.
        variant: Each operation gets its implementation of this variant, if it has one.
        progress: Is told of each slow stage.
    """
    weights, kv_dtype = parse_weights(weights), parse_kv_dtype(kv_dtype)
    threads, context, kv_memory = (
        None if value is None else check_integer(option, value, 1)
        for option, value in [("threads", threads), ("context", context), ("kv_memory", kv_memory)]
    )
    check_flag("speculate", speculate)
    check_flag("prefix_cache", prefix_cache)
    device = get_device(device)
    progress = check_progress(progress)

    check_variant(variant)
    checkpoint = open_model(name, revision)
    template, defaults = read_chat_template(checkpoint), read_defaults(checkpoint)
    tokenizer = Tokenizer(checkpoint, template)
    build = partial(_load_manifest, checkpoint, weights, kv_dtype, device, variant, progress)
    manifest = build(extended=False)
    if context is not None and context > manifest.context:
        # Some models have other RoPE frequencies for long contexts.
        manifest = build(extended=True)
    if draft is not None and not isinstance(draft, Model):
        shared: dict[str, Any] = {"device": device, "threads": threads, "kv_dtype": kv_dtype}
        draft = load(draft, weights=weights, variant=variant, progress=progress, **shared)
    if draft is not None:
        check_vocabulary(tokenizer, manifest, draft.tokenizer, draft.network.manifest)
    small = draft.network if speculate and draft else None

    memory = device.properties.memory_bytes
    manifests = [manifest] if small is None else [manifest, small.manifest]
    context, page_limit = _limits(manifests, memory, context, kv_memory)
    most_idle = max(min(_IDLE_BYTES, memory // 8) // _page_bytes(manifests), 1) * prefix_cache
    buffers = load_weights(checkpoint, manifest, device, progress)
    network = Network(manifest, buffers, device, threads)
    runner = Runner(network, page_limit, most_idle)
    draft_runner = None if small is None else Runner(small, page_limit, most_idle, is_draft=True)
    engine = Engine(runner, Speculator(runner, draft_runner) if speculate else None)
    return Model(network, engine, tokenizer, template, checkpoint.end_tokens(), defaults, context)


def check_progress(progress: Progress | None) -> Progress:
    if progress is not None and not callable(progress):
        raise ArgumentError(f"progress is {progress!r}. Pass a function of a stage and a fraction.")
    return progress or (lambda stage, fraction: None)


def open_model(name: str | os.PathLike[str], revision: str | None) -> Checkpoint:
    """The model's files. One that cannot be run is refused before its weights are downloaded."""

    def vet(checkpoint: Checkpoint) -> None:
        from tilework.models import build_model

        build_model(checkpoint)
        read_defaults(checkpoint)

    return open_checkpoint(name, revision, vet)


def _load_manifest(
    checkpoint: Checkpoint,
    weights: str,
    kv_dtype: DType | None,
    device: Device,
    variant: str,
    progress: Progress,
    *,
    extended: bool,
) -> Manifest:
    identity = checkpoint.identity()

    def build() -> bytes:
        from tilework.llm.tracing import trace_step

        step = trace_step(checkpoint, weights, kv_dtype, device=device, extended=extended)
        check_unchanged(identity, checkpoint.identity())
        progress("Compiling the model (once)", None)
        return step.compile(device, variant).to_bytes()

    key = DiskCache.key(
        "manifest",
        source_fingerprint(),
        registry_fingerprint(),
        device.identity,
        identity,
        weights,
        kv_dtype,
        variant,
        extended,
    )
    return Manifest.from_bytes(DiskCache.instance().get_or_build(key, build))


def _page_bytes(manifests: Sequence[Manifest]) -> int:
    return sum(sum(manifest.page_bytes.values()) for manifest in manifests)


def _limits(
    manifests: Sequence[Manifest], memory: int, context: int | None, kv_memory: int | None
) -> tuple[int, int]:
    """The most tokens of one request, and the most pages of all requests together.

    A second manifest is the draft model's, which has a page for each of the first one's.
    """
    manifest, weight_bytes = manifests[0], sum(each.weight_bytes for each in manifests)
    if context is not None and context > manifest.context:
        raise ArgumentError(
            f"context is {context:,}, but this model takes at most {manifest.context:,} tokens. "
            "Lower it, or leave it out."
        )
    page_bytes = _page_bytes(manifests)
    tokens = context or PAGE_TOKENS
    least = pages_for(tokens) * page_bytes
    if kv_memory is not None and kv_memory < least:
        raise ArgumentError(
            f"kv_memory is {kv_memory:,} bytes, but a context of {tokens:,} tokens takes "
            f"{least:,}. Raise it{', or lower context' if context else ''}."
        )
    left = memory - weight_bytes - _RESERVED_BYTES
    if left < least:
        raise OutOfMemoryError(
            f"The model needs {(memory - left + least) / 1e6:,.0f} MB with a context of {tokens:,} "
            f"tokens, {weight_bytes / 1e6:,.0f} MB of it for weights, but there are only "
            f"{memory / 1e6:,.0f} MB. Use narrower weights, a shorter context or a smaller model."
        )
    page_limit = min(left, kv_memory or left) // page_bytes
    return context or min(manifest.context, page_limit * PAGE_TOKENS), page_limit

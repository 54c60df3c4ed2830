"""`tilework generate`."""

from typing import Annotated

import msgspec
import typer
from typer import Option

from tilework import llm
from tilework.cli import generating as shared
from tilework.cli.arguments import DeviceName, ModelName, Revision, Variant, Weights
from tilework.errors import ArgumentError
from tilework.ops import DEFAULT_VARIANT


def generate(
    name: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer or continue.")],
    weights: Weights = "auto",
    device: DeviceName = None,
    variant: Variant = DEFAULT_VARIANT,
    revision: Revision = None,
    threads: shared.Threads = None,
    context: shared.Context = None,
    kv_dtype: shared.KvDtype = None,
    draft: shared.Draft = None,
    speculate: shared.Speculate = True,
    system: shared.System = None,
    template_variable: shared.TemplateVariable = None,
    max_tokens: shared.MaxTokens = 512,
    temperature: shared.Temperature = None,
    top_k: shared.TopK = None,
    top_p: shared.TopP = None,
    min_p: shared.MinP = None,
    repetition_penalty: shared.Repetition = None,
    presence_penalty: shared.Presence = None,
    frequency_penalty: shared.Frequency = None,
    logit_bias: shared.LogitBias = None,
    seed: shared.Seed = None,
    stop: shared.Stop = None,
    ignore_eos: shared.IgnoreEos = False,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    json: Annotated[bool, Option("--json", help="Print the completion and its timings.")] = False,
    logprobs: Annotated[
        int | None, Option(help="With --json: log-probabilities, and this many alternatives.")
    ] = None,
) -> None:
    """Answer a prompt with a language model."""
    if logprobs is not None and not json:
        raise ArgumentError("Only the JSON output has log-probabilities. Add --json.")
    if system is not None and raw:
        raise ArgumentError("A system prompt needs the chat template. Leave out --raw.")
    model, options = shared.prepare(locals())

    is_chat = system is not None or (model.chat_template is not None and not raw)
    messages = [*shared.opening(system), {"role": "user", "content": prompt}]
    request: llm.Prompt = messages if is_chat else prompt
    if json:
        # JSON is UTF-8 in any locale.
        typer.echo(msgspec.json.encode(model.generate(request, **options)))
        return
    for piece in model.stream(request, **options):
        print(piece, end="", flush=True)
    print(flush=True)

"""`tilework generate`."""

from typing import Annotated

import msgspec
import typer
from typer import Option

from tilework import llm
from tilework.cli.arguments import Loading, ModelName, with_groups
from tilework.cli.generating import (
    Generating,
    MaxTokens,
    System,
    as_typed,
    load,
    opening,
    standard_input,
)
from tilework.errors import ArgumentError


@with_groups
def generate(
    name: ModelName,
    prompt: Annotated[
        str, typer.Argument(metavar="PROMPT", help="What to answer or continue, or - for stdin.")
    ],
    *,
    loading: Loading,
    system: System = None,
    max_tokens: MaxTokens = 512,
    generating: Generating,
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
    options = generating.arguments(max_tokens=max_tokens, logprobs=logprobs)
    prompt = standard_input().read().rstrip("\n") if prompt == "-" else as_typed(prompt)
    model = load(name, loading)

    is_chat = system is not None or (model.chat_template is not None and not raw)
    messages = [*opening(system), {"role": "user", "content": prompt}]
    request: llm.Prompt = messages if is_chat else prompt
    if json:
        # JSON is UTF-8 in any locale.
        typer.echo(msgspec.json.encode(model.generate(request, **options)))
        return
    for piece in model.stream(request, **options):
        print(piece, end="", flush=True)
    print(flush=True)

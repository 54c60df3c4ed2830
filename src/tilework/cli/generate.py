"""`tilework generate`."""

from typing import Annotated

import msgspec
import typer
from typer import Option

from tilework import llm
from tilework.cli.arguments import DeviceName, ModelName, Revision, Variant, Weights
from tilework.cli.terminal import ProgressDisplay
from tilework.llm.options import GenerationArguments, GenerationOptions
from tilework.ops import DEFAULT_VARIANT


def generate(
    name: ModelName,
    prompt: Annotated[str, typer.Argument(metavar="PROMPT", help="What to answer or continue.")],
    weights: Weights = "auto",
    device: DeviceName = None,
    variant: Variant = DEFAULT_VARIANT,
    threads: Annotated[int | None, Option(help="By default, one for each usable core.")] = None,
    revision: Revision = None,
    context: Annotated[int | None, Option(help="The most tokens, prompt included.")] = None,
    max_tokens: Annotated[int, Option(help="The most tokens to generate.")] = 512,
    temperature: Annotated[float, Option(help="0 always takes the likeliest token.")] = 0.0,
    top_k: Annotated[int | None, Option(help="Sample among this many tokens.")] = None,
    top_p: Annotated[float, Option(help="Sample among this much of the probability.")] = 1.0,
    seed: Annotated[int | None, Option(help="Makes sampling repeatable.")] = None,
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None,
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False,
    raw: Annotated[bool, Option("--raw", help="Do not apply the chat template.")] = False,
    json: Annotated[bool, Option("--json", help="Print the completion and its timings.")] = False,
) -> None:
    """Answer a prompt with a language model."""
    options = GenerationArguments(
        max_tokens=max_tokens,
        temperature=temperature,
        top_k=top_k,
        top_p=top_p,
        seed=seed,
        stop=stop,
        ignore_eos=ignore_eos,
    )
    # A mistake should show before a download, not after it.
    GenerationOptions().updated(options)
    with ProgressDisplay() as progress:
        model = llm.load(
            name,
            weights=weights,
            device=device,
            variant=variant,
            threads=threads,
            revision=revision,
            context=context,
            progress=progress,
        )

    is_chat = model.chat_template is not None and not raw
    request: llm.Prompt = [{"role": "user", "content": prompt}] if is_chat else prompt
    if json:
        # JSON is UTF-8 in any locale.
        typer.echo(msgspec.json.encode(model.generate(request, **options)))
        return
    for piece in model.stream(request, **options):
        print(piece, end="", flush=True)
    print(flush=True)

"""The options that `generate` and `chat` share, and what becomes of them."""

import inspect
import json
from collections.abc import Mapping
from typing import Annotated, Any, cast

from typer import Option

from tilework import llm
from tilework.cli.terminal import ProgressDisplay
from tilework.errors import ArgumentError
from tilework.llm.options import GenerationArguments, GenerationOptions


def _loading(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Running")


def _sampling(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="Sampling (by default, the checkpoint's own)")


Threads = Annotated[int | None, _loading("By default, one for each usable core.")]
Context = Annotated[int | None, _loading("The most tokens, prompt included.")]
KvDtype = Annotated[str | None, _loading("Of the KV cache: fp32, fp16, bf16, int16 or int8.")]
Draft = Annotated[str | None, _loading("A small model whose guesses speed this one up.")]
Speculate = Annotated[bool, _loading("Check guessed tokens, which changes only the speed.")]

MaxTokens = Annotated[int, Option(help="The most tokens to generate.")]
Stop = Annotated[list[str] | None, Option(help="End before this text. Repeatable.")]
IgnoreEos = Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")]
System = Annotated[str | None, Option(help="A system prompt.")]
TemplateVariable = Annotated[
    list[str] | None, Option(help="For the chat template, as in enable_thinking=false. Repeatable.")
]

Temperature = Annotated[float | None, _sampling("0 always takes the likeliest token.")]
TopK = Annotated[int | None, _sampling("Sample among this many tokens.")]
TopP = Annotated[float | None, _sampling("Sample among this much of the probability.")]
MinP = Annotated[float | None, _sampling("The least share of the likeliest token's probability.")]
Repetition = Annotated[float | None, _sampling("Above 1, discourages any token seen before.")]
Presence = Annotated[float | None, _sampling("Is taken from the logit of each generated token.")]
Frequency = Annotated[float | None, _sampling("The same, for each time that it was generated.")]
LogitBias = Annotated[list[str] | None, _sampling("As in 13=-2.5, for token 13. Repeatable.")]
Seed = Annotated[int | None, _sampling("Makes sampling repeatable.")]


def prepare(given: Mapping[str, Any]) -> tuple[llm.Model, GenerationArguments]:
    """The model and the generation options that a command's arguments, by name, ask for."""
    loading, options = sort_arguments(given)
    with ProgressDisplay() as progress:
        return llm.load(**loading, progress=progress), options


def sort_arguments(given: Mapping[str, Any]) -> tuple[dict[str, Any], GenerationArguments]:
    """Those of `llm.load`, and those of generation."""
    arguments = {name: given.get(name) for name in GenerationArguments.__annotations__}
    arguments["logit_bias"] = dict(map(_parse_bias, given["logit_bias"] or ())) or None
    arguments["template_variables"] = dict(map(_parse_variable, given["template_variable"] or ()))
    options = cast(GenerationArguments, arguments)
    # A mistake should show before a download, not after it.
    GenerationOptions().updated(options)
    names = inspect.signature(llm.load).parameters.keys() & given.keys()
    return {name: given[name] for name in names}, options


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": system}]


def _parse_variable(text: str) -> tuple[str, Any]:
    """The value is JSON, or Python's spelling of a truth value, or else a string."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise ArgumentError(
            f"--template-variable is {text!r}. Write it as in enable_thinking=false."
        )
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except ValueError:
        return name, value


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentError(
            f"--logit-bias is {text!r}. Give a token id and a number, as in 13=-2.5."
        ) from None

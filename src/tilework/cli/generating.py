"""The options that `generate`, `chat` and `batch` share, and what becomes of them."""

import json
import sys
from dataclasses import dataclass
from io import BufferedReader
from typing import Annotated, Any, TextIO, cast

from typer import Option

from tilework import llm
from tilework.cli.arguments import Loading
from tilework.cli.terminal import ProgressDisplay
from tilework.errors import ArgumentError
from tilework.formats.json_lines import as_text
from tilework.llm.options import GenerationArguments, GenerationOptions

MaxTokens = Annotated[int, Option(help="The most tokens to generate.")]
System = Annotated[str | None, Option(help="A system prompt.")]


def _sampling(text: str) -> Any:
    return Option(help=text, rich_help_panel="Sampling (by default, the checkpoint's own)")


@dataclass(frozen=True)
class Generating:
    """`GenerationOptions`, as they are typed."""

    template_variable: Annotated[
        list[str] | None,
        Option(help="For the chat template, as in enable_thinking=false. Repeatable."),
    ] = None
    temperature: Annotated[float | None, _sampling("0 always takes the likeliest token.")] = None
    top_k: Annotated[int | None, _sampling("Sample among this many tokens.")] = None
    top_p: Annotated[float | None, _sampling("Sample among this much of the probability.")] = None
    min_p: Annotated[
        float | None, _sampling("The least share of the likeliest token's probability.")
    ] = None
    repetition_penalty: Annotated[
        float | None, _sampling("Above 1, discourages any token seen before.")
    ] = None
    presence_penalty: Annotated[
        float | None, _sampling("Is taken from the logit of each generated token.")
    ] = None
    frequency_penalty: Annotated[
        float | None, _sampling("The same, for each time that it was generated.")
    ] = None
    logit_bias: Annotated[
        list[str] | None, _sampling("As in 13=-2.5, for token 13. Repeatable.")
    ] = None
    seed: Annotated[int | None, _sampling("Makes sampling repeatable.")] = None
    stop: Annotated[list[str] | None, Option(help="End before this text. Repeatable.")] = None
    ignore_eos: Annotated[bool, Option("--ignore-eos", help="Go on past end tokens.")] = False

    def arguments(self, **own: Any) -> GenerationArguments:
        """With a command's own. They are checked here, so a mistake shows before a download."""
        given = vars(self) | own
        given["logit_bias"] = dict(map(_parse_bias, self.logit_bias or ())) or None
        variables = given.pop("template_variable") or ()
        given["template_variables"] = dict(map(_parse_variable, variables))
        arguments = cast(GenerationArguments, given)
        GenerationOptions().updated(arguments)
        return arguments


def load(name: str, loading: Loading) -> llm.Model:
    with ProgressDisplay() as progress:
        return llm.load(name, progress=progress, **vars(loading))


def opening(system: str | None) -> list[dict[str, str]]:
    return [] if system is None else [{"role": "system", "content": as_typed(system)}]


def as_typed(argument: str) -> str:
    """Without what "$(cat FILE)" keeps of a file that was saved on Windows."""
    return argument.removeprefix("\ufeff").removesuffix("\r").replace("\r\n", "\n")


def standard_input() -> TextIO:
    """A terminal has the locale's encoding. Anything else is a file, and is read as one."""
    if sys.stdin is None:
        raise ArgumentError("Standard input is closed. Open it, or give `generate` an argument.")
    return sys.stdin if sys.stdin.isatty() else as_text(cast(BufferedReader, sys.stdin.buffer))


def _parse_variable(text: str) -> tuple[str, Any]:
    """The value is JSON, or Python's spelling of a truth value, or else a string."""
    name, equals, value = text.partition("=")
    if not (equals and name.isidentifier()):
        raise ArgumentError(
            f"--template-variable is {text!r}. Write it as in enable_thinking=false."
        )
    try:
        return name, json.loads(value.lower() if value in ("True", "False") else value)
    except (ValueError, RecursionError):
        return name, value


def _parse_bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise ArgumentError(
            f"--logit-bias is {text!r}. Give a token id and a number, as in 13=-2.5."
        ) from None

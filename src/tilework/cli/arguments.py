"""The arguments that say which model to load and how, in groups that commands share."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass, fields, is_dataclass
from typing import Annotated, Any

import typer

from tilework.llm.modes import WEIGHT_MODES
from tilework.ops import DEFAULT_VARIANT

ModelName = Annotated[
    str,
    typer.Argument(
        metavar="MODEL", help="A name on the Hugging Face hub, a folder, or a GGUF file."
    ),
]
Weights = Annotated[str, typer.Option(help=f"One of {', '.join(WEIGHT_MODES)}.")]
DeviceName = Annotated[
    str | None,
    typer.Option(help="One that `tilework devices` lists. By default TILEWORK_DEVICE, or cpu."),
]
Variant = Annotated[str, typer.Option(help="Prefer the kernels of this variant in `tilework ops`.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]


def running(text: str) -> Any:
    return typer.Option(help=text, rich_help_panel="Running")


Threads = Annotated[int | None, running("By default the usable cores, which any workers share.")]
Context = Annotated[int | None, running("The most tokens, prompt included.")]
KvDtype = Annotated[str | None, running("Of the KV cache: fp32, fp16, bf16, int16 or int8.")]
Draft = Annotated[str | None, running("A small model whose guesses speed this one up.")]


@dataclass(frozen=True)
class Compiling:
    """The options of `llm.load` that decide a model's kernels."""

    weights: Weights = "auto"
    device: DeviceName = None
    variant: Variant = DEFAULT_VARIANT
    revision: Revision = None


@dataclass(frozen=True)
class Loading(Compiling):
    """Those of every command that generates."""

    threads: Threads = None
    context: Context = None
    kv_dtype: KvDtype = None
    draft: Draft = None
    speculate: Annotated[bool, running("Check guessed tokens, which changes only the speed.")] = (
        True
    )


def with_groups(command: Callable[..., None]) -> Callable[..., None]:
    """Show Typer the fields of each parameter that is a dataclass, as options in its place."""
    own = inspect.signature(command).parameters
    groups: dict[str, Any] = {
        x.name: x.annotation for x in own.values() if is_dataclass(x.annotation)
    }
    flat = [
        each.replace(kind=each.KEYWORD_ONLY)
        for name, x in own.items()
        for each in (inspect.signature(groups[name]).parameters.values() if name in groups else [x])
    ]

    @functools.wraps(command)
    def run(**given: Any) -> None:
        for name, group in groups.items():
            given[name] = group(**{field.name: given.pop(field.name) for field in fields(group)})
        command(**given)

    run.__signature__ = inspect.Signature(flat)  # type: ignore[attr-defined]
    run.__annotations__ = {each.name: each.annotation for each in flat}
    return run

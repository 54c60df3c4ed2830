"""The arguments that say which model to load, and how."""

from typing import Annotated

import typer

from tilework.llm.modes import WEIGHT_MODES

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

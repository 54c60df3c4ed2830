"""The arguments that say which model to load, and how."""

from typing import Annotated

import typer

from tilework.llm.options import WEIGHT_MODES

ModelName = Annotated[
    str, typer.Argument(metavar="MODEL", help="A name on the Hugging Face hub, or a folder.")
]
Weights = Annotated[str, typer.Option(help=f"One of {', '.join(WEIGHT_MODES)}.")]
DeviceName = Annotated[str, typer.Option(help="One of those that `tilework devices` lists.")]
Revision = Annotated[str | None, typer.Option(help="A branch, tag or commit on the hub.")]

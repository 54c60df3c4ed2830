"""`tilework quantize`."""

from pathlib import Path
from typing import Annotated

import msgspec
import typer
from typer import Option

from tilework import llm
from tilework.cli.arguments import ModelName, Revision, Weights
from tilework.cli.terminal import ProgressDisplay, print_table
from tilework.llm.quantizing import CALIBRATION_TOKENS


def quantize(
    name: ModelName,
    out: Annotated[Path, typer.Argument(metavar="OUT", help="A new or empty folder.")],
    weights: Weights = "int4",
    calibration: Annotated[
        list[Path] | None, Option(help="A text, JSON or JSON lines file. Repeatable.")
    ] = None,
    tokens: Annotated[int, Option(help="The most tokens to calibrate on.")] = CALIBRATION_TOKENS,
    revision: Revision = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Quantize a language model into a folder, and compare it with the original."""
    with ProgressDisplay() as progress:
        report = llm.quantize(
            name,
            out,
            weights=weights,
            calibration=calibration,
            tokens=tokens,
            revision=revision,
            progress=progress,
        )
    if json:
        typer.echo(msgspec.json.encode(report))
        return
    rows = [
        ("Original", report.original_bytes, report.original_perplexity, 0),
        (out, report.weight_bytes, report.perplexity, report.kl_divergence),
    ]
    print_table(
        ("Model", "MB", "Perplexity", "KL divergence"),
        ((model, f"{size / 1e6:,.1f}", f"{ppl:.3f}", f"{kl:.4f}") for model, size, ppl, kl in rows),
    )
    print(
        f"Measured on {report.held_out_tokens:,} tokens that were held out from the "
        f"{report.calibration_tokens:,} for calibration."
    )

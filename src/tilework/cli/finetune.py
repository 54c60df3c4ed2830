"""`tilework finetune`."""

import sys
import time
import warnings
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import msgspec
import typer
from typer import Argument, Option

from tilework.cli.arguments import DeviceName, ModelName, Revision, Threads, running
from tilework.cli.terminal import ProgressDisplay
from tilework.llm.modes import WEIGHT_MODES

if TYPE_CHECKING:
    from tilework.train import Report

# Where no bar can be drawn, the most seconds between lines.
_LOG_SECONDS = 10


def _lora(text: str, *names: str) -> Any:
    return Option(*names, help=text, rich_help_panel="LoRA")


def _training(text: str) -> Any:
    return Option(help=text, rich_help_panel="Training (the same to resume a run)")


def finetune(
    name: ModelName,
    data: Annotated[Path, Argument(metavar="DATA", help='JSON lines with "messages" or "text".')],
    out: Annotated[Path, Option(help="A new or empty folder, or one with this run to resume.")],
    lora: Annotated[bool, _lora("Train low-rank adapters, not all weights.", "--lora")] = False,
    rank: Annotated[int | None, _lora("By default 16.")] = None,
    alpha: Annotated[float | None, _lora("Scales by alpha / rank. By default 2 x rank.")] = None,
    targets: Annotated[
        list[str] | None, _lora("Layers to adapt, as in q_proj,v_proj. By default, all.")
    ] = None,
    weights: Annotated[str, _lora(f"The frozen weights: {', '.join(WEIGHT_MODES)}.")] = "auto",
    precision: Annotated[str, _training("Of the products: fp32 or bf16.")] = "fp32",
    epochs: Annotated[float | None, _training("Passes over the data. By default 3.")] = None,
    steps: Annotated[int | None, _training("Updates of the weights, in place of epochs.")] = None,
    batch_size: Annotated[
        int | None, _training("The mean number of texts in a batch. By default, up to 8.")
    ] = None,
    accumulate: Annotated[int, _training("The batches of one step.")] = 1,
    learning_rate: Annotated[
        float | None, _training("The peak. By default 5e-5, or 3e-4 with --lora.")
    ] = None,
    warmup: Annotated[int | None, _training("Steps up to the peak. By default 5% of all.")] = None,
    schedule: Annotated[str, _training("After the peak: cosine, linear or constant.")] = "cosine",
    weight_decay: Annotated[float, _training("AdamW's, on matrices.")] = 0.0,
    clip: Annotated[float, _training("The largest norm of the gradients, or 0 for any.")] = 1.0,
    max_length: Annotated[
        int | None, _training("In tokens. By default 2,048, or the model's context.")
    ] = None,
    held_out: Annotated[
        float | None, _training("The share of lines to measure on. By default 0.1, up to 100.")
    ] = None,
    seed: Annotated[int, _training("For the split, the order and the adapters' start.")] = 0,
    recompute: Annotated[
        bool | None, running("Run layers twice to save memory. By default, if need be.")
    ] = None,
    checkpoint_every: Annotated[int | None, running("In steps. By default, by the clock.")] = None,
    workers: Annotated[
        int | None, running("Share each step among this many Ray workers, with --threads each.")
    ] = None,
    threads: Threads = None,
    device: DeviceName = None,
    revision: Revision = None,
    json: Annotated[bool, Option("--json", help="Print the report as JSON.")] = False,
) -> None:
    """Fine-tune a language model. If it is stopped, the same command resumes it."""
    options = {key: value for key, value in locals().items() if key not in ("json", "workers")}
    from tilework import cluster, train

    run = train.finetune if workers is None else partial(cluster.finetune, workers=workers)
    with ProgressDisplay() as display, warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: display.note(f"Warning: {message}")
        log = _Log(display)
        try:
            report = run(**options, progress=display, on_step=log)
        except KeyboardInterrupt:
            print("Stopped. The same command resumes from the last checkpoint.", file=sys.stderr)
            raise
    if json:
        typer.echo(msgspec.json.encode(report))
        return
    print(f"Saved to {out} after {report.steps:,} steps. Loss: {_change(report.losses)}.", end="")
    held = list(report.held_out_losses.values())
    print(f" Held out: {_change(held)}." if held else "")


def _change(losses: list[float]) -> str:
    return f"{losses[0]:.3f} to {losses[-1]:.3f}"


class _Log:
    """Shows each step beside the bar, and keeps a line for those with a held-out loss."""

    def __init__(self, display: ProgressDisplay) -> None:
        self._display, self._last = display, 0.0

    def __call__(self, report: "Report") -> None:
        step, display = len(report.losses), self._display
        stage = (
            f"Training {report.trainable_parameters:,} parameters on {report.training_lines:,} "
            f"lines, with {report.held_out_lines:,} held out"
        )
        text = f"Step {step:,} of {report.steps:,}"
        text += f", loss {report.losses[-1]:.3f}" if step else ""
        display(stage, step / report.steps, text)
        if step in report.held_out_losses:
            display.note(f"{text}, held-out loss {report.held_out_losses[step]:.3f}")
        elif not display.draws and (
            time.time() > self._last + _LOG_SECONDS or step == report.steps
        ):
            display.note(text)
        else:
            return
        self._last = time.time()

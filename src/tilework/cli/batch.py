"""`tilework batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilework import cluster
from tilework.cli import generating as shared
from tilework.cli.arguments import DeviceName, ModelName, Revision, Variant, Weights
from tilework.cli.terminal import ProgressDisplay
from tilework.cluster.batching.running import ANSWERING, Summary
from tilework.ops import DEFAULT_VARIANT

Source = Annotated[
    Path, Argument(metavar="IN", help='JSON lines with an "id", and a "prompt" or "messages".')
]
Target = Annotated[Path, Argument(metavar="OUT", help="A new file, or this run's, to resume it.")]
Workers = Annotated[
    int | None, Option(help="Use this many Ray workers: of RAY_ADDRESS, or else on this machine.")
]
Threads = Annotated[
    int | None,
    Option(help="Of each worker. By default the cores are shared out.", rich_help_panel="Running"),
]


def batch(
    name: ModelName,
    source: Source,
    target: Target,
    workers: Workers = None,
    weights: Weights = "auto",
    device: DeviceName = None,
    variant: Variant = DEFAULT_VARIANT,
    revision: Revision = None,
    threads: Threads = None,
    context: shared.Context = None,
    kv_dtype: shared.KvDtype = None,
    draft: shared.Draft = None,
    speculate: shared.Speculate = True,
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
) -> None:
    """Answer a file of prompts. If it is stopped, the same command resumes it."""
    loading, options = shared.sort_arguments(locals())
    with ProgressDisplay() as display:
        try:
            summary = cluster.batch(
                source=source,
                target=target,
                workers=workers,
                progress=display,
                on_line=lambda summary: display(ANSWERING, None, _describe(summary)),
                **loading,
                **options,
            )
        except KeyboardInterrupt:
            print("Stopped. The same command resumes.", file=sys.stderr)
            raise
    print(f"Wrote {target}. {_describe(summary)}.", file=sys.stderr)


def _describe(summary: Summary) -> str:
    earlier = f", done earlier: {summary.resumed:,}" if summary.resumed else ""
    return f"Lines answered: {summary.answered:,}, with errors: {summary.errors:,}{earlier}"

"""`tilework batch`."""

import sys
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from tilework import cluster
from tilework.cli.arguments import Loading, ModelName, with_groups
from tilework.cli.generating import Generating, MaxTokens
from tilework.cli.terminal import ProgressDisplay
from tilework.cluster.batching.running import ANSWERING, Summary
from tilework.errors import FormatError

Source = Annotated[
    Path, Argument(metavar="IN", help='JSON lines with an "id", and a "prompt" or "messages".')
]
Target = Annotated[Path, Argument(metavar="OUT", help="A new file, or this run's, to resume it.")]
Workers = Annotated[
    int | None, Option(help="Use this many Ray workers: of RAY_ADDRESS, or else on this machine.")
]


@with_groups
def batch(
    name: ModelName,
    source: Source,
    target: Target,
    *,
    workers: Workers = None,
    loading: Loading,
    max_tokens: MaxTokens = 512,
    generating: Generating,
) -> None:
    """Answer a file of prompts. If it is stopped, the same command resumes it."""
    options = generating.arguments(max_tokens=max_tokens)
    with ProgressDisplay() as display:
        try:
            summary = cluster.batch(
                name,
                source,
                target,
                workers=workers,
                progress=display,
                on_line=lambda summary: display(ANSWERING, None, _describe(summary)),
                **vars(loading),
                **options,
            )
        except KeyboardInterrupt:
            print("Stopped. The same command resumes.", file=sys.stderr)
            raise
    if summary.errors and not summary.answered and not summary.resumed:
        raise FormatError(
            f"No line of {source} could be answered. {target} says why; remove it to try again."
        )
    print(f"Wrote {target}. {_describe(summary)}.", file=sys.stderr)


def _describe(summary: Summary) -> str:
    earlier = f", done earlier: {summary.resumed:,}" if summary.resumed else ""
    return f"Lines answered: {summary.answered:,}, with errors: {summary.errors:,}{earlier}"

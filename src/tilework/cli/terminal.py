"""Tables and progress bars. Whatever they show is plain text, never Rich markup."""

from collections.abc import Iterable, Sequence
from typing import Self

from rich.console import Console
from rich.progress import (
    BarColumn,
    Progress,
    TaskProgressColumn,
    TextColumn,
    TimeElapsedColumn,
    TimeRemainingColumn,
)
from rich.table import Column, Table

# A pipe has no width, and a line that is not wrapped can be searched.
_PIPE_WIDTH = 10_000


def print_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    columns = (Column(header, overflow="fold") for header in headers)
    table = Table(*columns, box=None, pad_edge=False)
    for row in rows:
        table.add_row(*map(str, row))
    console = Console(markup=False, emoji=False, highlight=False)
    if not console.is_terminal:
        console.width = _PIPE_WIDTH
    console.print(table)


class ProgressDisplay:
    """Names each stage on stderr as it begins, with a bar below it in a terminal."""

    def __init__(self) -> None:
        console = Console(stderr=True, markup=False, emoji=False, highlight=False)
        self._bars = Progress(
            BarColumn(),
            TaskProgressColumn(),
            TimeElapsedColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.description}", markup=False),
            console=console,
            transient=True,
            redirect_stdout=False,
            disable=not console.is_terminal,
            # A step of training may take longer than the default.
            speed_estimate_period=600,
        )
        self.draws = console.is_terminal
        self._stage: str | None = None
        self._task = self._bars.add_task("")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._bars.stop()

    def __call__(self, stage: str, fraction: float | None, detail: str = "") -> None:
        if stage != self._stage:
            self._stage = stage
            self.note(stage)
            self._bars.remove_task(self._task)
            self._task = self._bars.add_task("", total=None if fraction is None else 1)
            self._bars.start()
        self._bars.update(self._task, completed=fraction, description=detail)

    def note(self, text: str) -> None:
        self._bars.console.print(text, soft_wrap=True)

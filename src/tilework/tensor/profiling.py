"""`profile`: the time that each kernel takes, beside the least that its device could take."""

import json
import os
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

from tilework.ir import evaluate
from tilework.runtime.binding import KernelRun, observers
from tilework.tensor.roofline import least_seconds, measuring

_HEADERS = (
    *("Kernel", "Device", "Calls", "Total ms", "Mean us", "Time"),
    *("MB", "Mop", "GB/s", "Gop/s", "Bound", "Roofline"),
)


@dataclass(frozen=True)
class KernelProfile:
    """All the runs of one kernel, added up."""

    name: str
    device: str
    calls: int
    seconds: float
    nbytes: int
    operations: int
    # "memory" or "compute": which of the two would take longer at the device's peak.
    bound: str
    # That time over the time taken.
    roofline: float
    # False if the kernel has a loop whose length comes from data, so that the counts are too low.
    is_complete: bool

    @classmethod
    def of(cls, runs: Sequence[KernelRun]) -> Self:
        seconds, least = sum(run.seconds for run in runs), [*map(least_seconds, runs)]
        memory, compute = map(sum, zip(*least, strict=True))
        return cls(
            runs[0].cost.name,
            str(runs[0].device),
            len(runs),
            seconds,
            sum(run.cost.nbytes(run.sizes) for run in runs),
            sum(evaluate(run.cost.operations, run.sizes) for run in runs),
            "compute" if compute > memory else "memory",
            sum(map(max, least)) / seconds,
            runs[0].cost.is_complete,
        )


class Profile:
    """While it is entered, it times each kernel that any thread runs. Printing it gives a table."""

    def __init__(self) -> None:
        self.runs: list[KernelRun] = []

    def __enter__(self) -> Self:
        observers.append(self._observe)
        return self

    def __exit__(self, *exception: object) -> None:
        observers.remove(self._observe)

    def _observe(self, run: KernelRun) -> None:
        if not measuring.get():
            self.runs.append(run)

    @property
    def kernels(self) -> list[KernelProfile]:
        """The slowest first. On first use this measures the devices' peaks."""
        groups = defaultdict[object, list[KernelRun]](list)
        for run in self.runs:
            groups[run.device, run.cost].append(run)
        return sorted(map(KernelProfile.of, groups.values()), key=lambda kernel: -kernel.seconds)

    def table(self) -> str:
        kernels = self.kernels
        if not kernels:
            return "No kernel ran. Tensors are lazy: read or `evaluate` them inside the profile."
        total = sum(kernel.seconds for kernel in kernels)
        rows = [_HEADERS, *(_row(kernel, total) for kernel in kernels)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join([name.ljust(widths[0]), *map(str.rjust, cells, widths[1:])])
            for name, *cells in rows
        )

    __str__ = table

    def trace(self) -> dict[str, Any]:
        """In Chrome's trace event format, with a process for each device."""
        devices = {x: pid for pid, x in enumerate(dict.fromkeys(x.device for x in self.runs), 1)}
        threads = {x: tid for tid, x in enumerate(dict.fromkeys(x.thread for x in self.runs), 1)}
        origin = min((run.start for run in self.runs), default=0.0)
        events: list[dict[str, Any]] = [
            {"name": "process_name", "ph": "M", "pid": pid, "args": {"name": str(device)}}
            for device, pid in devices.items()
        ]
        for run in self.runs:
            kernel = KernelProfile.of([run])
            counts = {"bytes": kernel.nbytes, "operations": kernel.operations}
            events.append(
                {
                    "name": kernel.name,
                    "cat": "kernel",
                    "ph": "X",
                    "ts": (run.start - origin) * 1e6,
                    "dur": run.seconds * 1e6,
                    "pid": devices[run.device],
                    "tid": threads[run.thread],
                    "args": {**counts, "bound": kernel.bound, "roofline": kernel.roofline},
                }
            )
        return {"traceEvents": events, "displayTimeUnit": "ns"}

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the trace as a file that Perfetto opens."""
        Path(path).write_text(json.dumps(self.trace()))


def profile() -> Profile:
    """Use as `with profile() as p:`, and then `print(p)` or `p.save(path)`."""
    return Profile()


def _row(kernel: KernelProfile, total: float) -> tuple[str, ...]:
    at_least = "" if kernel.is_complete else ">"
    return (
        kernel.name,
        kernel.device,
        str(kernel.calls),
        f"{kernel.seconds * 1e3:.3f}",
        f"{kernel.seconds / kernel.calls * 1e6:.1f}",
        f"{kernel.seconds / total:.1%}",
        f"{at_least}{kernel.nbytes / 1e6:.2f}",
        f"{at_least}{kernel.operations / 1e6:.2f}",
        f"{at_least}{kernel.nbytes / kernel.seconds / 1e9:.1f}",
        f"{at_least}{kernel.operations / kernel.seconds / 1e9:.1f}",
        kernel.bound,
        f"{at_least}{kernel.roofline:.0%}",
    )

"""Data-parallel fine-tuning. The caller keeps the data and the folder, and actors do the steps."""

import os
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, closing
from typing import Any

from tilework import settings, train
from tilework.cluster.placement import Share
from tilework.errors import ClusterError
from tilework.formats.hub import portable_name
from tilework.llm.options import check_integer
from tilework.train.data import Data
from tilework.train.model import Trainable
from tilework.train.plan import Plan
from tilework.train.settings import Settings
from tilework.train.trainer import Training

# In a row, without getting any further.
_MOST_RESTARTS = 3


class WorkerLostError(ClusterError):
    pass


def finetune(
    name: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str],
    *,
    workers: int,
    device: str | None = None,
    threads: int | None = None,
    on_step: Callable[[train.Report], object] | None = None,
    **options: Any,
) -> train.Report:
    """As `train.finetune`, with each step's examples shared among `workers` Ray actors.

    `device` and `threads` are for each worker. If one is lost, all restart from the checkpoint.
    """
    workers, device = check_integer("workers", workers, 1), device or settings.device()
    data = list(data) if isinstance(data, Iterator) else data
    furthest = restarts = 0

    def note_step(report: train.Report) -> None:
        nonlocal furthest, restarts
        if len(report.losses) > furthest:
            furthest, restarts = len(report.losses), 0
        if on_step is not None:
            on_step(report)

    def start_team(model: Trainable, chosen: Settings, plan: Plan) -> Training:
        share = Share.of(workers, threads, device)
        from tilework.cluster.team import Job, Team

        revision, recompute = options.get("revision"), options.get("recompute")
        job = Job(portable_name(name), revision, chosen, recompute, device, share)
        return teams.enter_context(closing(Team(workers, job, model, plan)))

    # The caller only holds the model to save it, so it needs none of the workers' hardware.
    options |= {"device": "cpu", "threads": threads, "on_step": note_step}
    while True:
        try:
            with ExitStack() as teams:
                return train.finetune(name, data, out, make_trainer=start_team, **options)
        except WorkerLostError as error:
            if (restarts := restarts + 1) > _MOST_RESTARTS:
                raise ClusterError(
                    f"Workers keep dying after step {furthest:,}, perhaps for want of memory. "
                    f"The same command resumes; try fewer workers. Ray says: {error}"
                ) from error
            warnings.warn("A worker was lost. Restarting from the last checkpoint.", stacklevel=2)

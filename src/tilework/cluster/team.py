"""Replicas of a run on Ray actors, which between them act as one trainer.

Gradients pass between the workers through Ray's object store, and never through the caller. Each
worker sums one slice of everyone's gradient, in the order of their ranks, and then fetches all the
sums. So all make the same update, and what one worker moves does not grow with their number.
"""

from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from functools import reduce
from typing import Any, NamedTuple

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

import tilework.tensor as tw
from tilework import settings
from tilework.cluster.placement import Share, own_errors
from tilework.cluster.training import WorkerLostError
from tilework.llm.loading import check_progress
from tilework.runtime import default_device, get_device
from tilework.train import memory
from tilework.train.batches import Room
from tilework.train.loading import Blueprint
from tilework.train.model import Trainable
from tilework.train.plan import Plan
from tilework.train.replica import Floats, Replica, room_of_a_share, share_out
from tilework.train.settings import Settings
from tilework.train.trainer import Batches


class Job(NamedTuple):
    name: str
    revision: str | None
    settings: Settings
    recompute: bool | None
    device: str | None
    share: Share


class TrainingWorker:
    def start(self, job: Job, steps: int, room: Room) -> None:
        device = get_device(job.device)
        # Ray runs all of an actor's methods in one thread, so these last.
        self._contexts = ExitStack()
        self._contexts.enter_context(default_device(device))
        self._contexts.enter_context(settings.thread_limit(job.share.threads_here()))
        blueprint = Blueprint(job.name, job.revision, job.settings)
        recompute = memory.must_recompute(blueprint, room, device, job.recompute)
        model = blueprint.build(device, check_progress(None), recompute=recompute)
        self._replica = Replica(model, job.settings, steps, room)

    def measure(self, batches: Batches, weight: float) -> float:
        return self._replica.loss(batches, weight, learns=False)

    def learn(self, batches: Batches, weight: float, slices: int) -> tuple[object, ...]:
        loss = self._replica.loss(batches, weight, learns=True)
        return loss, *np.array_split(self._replica.take_gradient(weight), slices)

    def add(self, *slices: Floats) -> Floats:
        return reduce(np.add, slices)

    def update(self, *sums: Floats) -> None:
        self._replica.apply_gradient(np.concatenate(sums))

    def is_finite(self) -> bool:
        return self._replica.is_finite()

    def state(self, names: Sequence[str] | None = None) -> dict[str, Any]:
        state = self._replica.state()
        return {name: state[name].numpy() for name in names or state}

    def restore(self, state: Mapping[str, Any]) -> None:
        self._replica.restore({name: tw.asarray(x) for name, x in state.items()})


class Team:
    """A `Training`. It raises `WorkerLostError` as soon as any worker is gone."""

    def __init__(self, count: int, job: Job, model: Trainable, plan: Plan) -> None:
        actors: Any = ray.remote(TrainingWorker).options(**job.share.actor_options())
        self._workers, self._model = [actors.remote() for _ in range(count)], model
        room = room_of_a_share(plan, count)
        try:
            _results([worker.start.remote(job, plan.steps, room) for worker in self._workers])
        except BaseException:
            self.close()
            raise

    def close(self) -> None:
        for worker in self._workers:
            ray.kill(worker)

    @property
    def model(self) -> Trainable:
        parameters = self._model.trainable_parameters()
        for name, x in self._fetch([*parameters]).items():
            parameters[name][...] = x
        return self._model

    def step(self, batches: Batches) -> float:
        workers, count = self._workers, len(self._workers)
        learned = [
            worker.learn.options(num_returns=1 + count).remote(share, weight, count)
            for worker, share, weight in self._shares(batches)
        ]
        losses, *slices = zip(*learned, strict=True)
        sums = [worker.add.remote(*own) for worker, own in zip(workers, slices, strict=True)]
        updates = [worker.update.remote(*sums) for worker in workers]
        loss: float = sum(_results(losses))
        _results(updates)
        return loss

    def measure(self, batches: Batches) -> float:
        shares = self._shares(batches)
        losses = [worker.measure.remote(share, weight) for worker, share, weight in shares]
        return float(sum(_results(losses)))

    def is_finite(self) -> bool:
        return all(_results([worker.is_finite.remote() for worker in self._workers]))

    def state(self) -> dict[str, tw.Tensor]:
        return self._fetch(None)

    def restore(self, state: Mapping[str, tw.Tensor]) -> None:
        arrays = ray.put({name: x.numpy() for name, x in state.items()})
        _results([worker.restore.remote(arrays) for worker in self._workers])

    def _fetch(self, names: Sequence[str] | None) -> dict[str, tw.Tensor]:
        (arrays,) = _results([self._workers[0].state.remote(names)])
        return {name: tw.asarray(x) for name, x in arrays.items()}

    def _shares(self, batches: Batches) -> list[tuple[Any, Batches, float]]:
        """Each worker, its batches, and their part of all the targets."""
        shares = share_out(batches, len(self._workers))
        counts = [sum(x.targets for batch in share for x in batch) for share in shares]
        weights = [count / sum(counts) for count in counts]
        return [*zip(self._workers, shares, weights, strict=True)]


def _results(references: Sequence[Any]) -> list[Any]:
    try:
        with own_errors():
            return ray.get([*references])
    except RayError as error:
        # A call also fails if the worker that made one of its arguments is gone.
        if isinstance(error, RayTaskError) and not isinstance(error.cause, RayError):
            raise
        raise WorkerLostError(str(error)) from error

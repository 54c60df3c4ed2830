"""One of several copies of a run, each of which learns from its share of every step."""

import heapq
import itertools
import math
from dataclasses import replace

import numpy as np
from numpy.typing import NDArray

import tilework.tensor as tw
from tilework.ir import evaluate
from tilework.train.batches import Room, group
from tilework.train.examples import Example
from tilework.train.model import Trainable
from tilework.train.plan import Plan
from tilework.train.settings import Settings
from tilework.train.trainer import Batches, Trainer

Floats = NDArray[np.float32]


def share_out(batches: Batches, replicas: int) -> list[list[list[Example]]]:
    """Each replica's batches. Between them they have the same examples, evenly by length."""
    count = math.ceil(len(batches) / replicas) * replicas
    shares: list[list[Example]] = [[] for _ in range(count)]
    loads = [(0, place) for place in range(count)]
    for x in sorted(itertools.chain(*batches), key=lambda x: -x.inputs):
        load, place = loads[0]
        shares[place].append(x)
        heapq.heapreplace(loads, (load + x.inputs, place))
    return [[*filter(None, shares[rank::replicas])] for rank in range(replicas)]


def room_of_a_share(plan: Plan, replicas: int) -> Room:
    """Enough for any batch of a step, and for any example that is held out."""
    batches = [x for step in plan for share in share_out(step, replicas) for x in share]
    batches += [[x] for batch in plan.held_out for x in batch]
    rooms = np.array([Room.on_average(len(batch), batch) for batch in batches])
    return Room(*map(int, rooms.max(0)))


class Replica(Trainer):
    """A step is cut in two, so that the gradients can be summed over the replicas in between."""

    def __init__(self, model: Trainable, settings: Settings, steps: int, room: Room) -> None:
        # A trainer that accumulates keeps its gradients apart from its update.
        super().__init__(model, replace(settings, accumulate=2), steps, room)

    def loss(self, batches: Batches, weight: float, *, learns: bool) -> float:
        """`weight` is the batches' share of the targets of all replicas."""
        fitted = [part for batch in batches for part in group(batch, self._room)]
        return weight * self._mean_loss(fitted, learns=learns) if fitted else 0.0

    def take_gradient(self, weight: float) -> Floats:
        """What it has learned since the last call, weighted, as one vector."""
        assert self._sums is not None
        means = self._sums.take()
        vector = np.concatenate([means[name].numpy().ravel() for name in self._parameters])
        vector *= np.float32(weight)
        return vector

    def apply_gradient(self, vector: Floats) -> None:
        assert self._sums is not None and self._update is not None
        sizes = [evaluate(x.size, {}) for x in self._parameters.values()]
        parts = np.split(vector, np.cumsum(sizes)[:-1])
        self._sums.add(
            {
                name: tw.asarray(part.reshape(x.shape), device=x.device)
                for (name, x), part in zip(self._parameters.items(), parts, strict=True)
            }
        )
        self._update()

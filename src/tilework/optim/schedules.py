"""Learning rates as functions of the number of steps taken, which is a tensor in the Program."""

import math
from collections.abc import Callable
from functools import partial
from typing import TypeAlias

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.tensor import Tensor

Schedule: TypeAlias = Callable[[Tensor], Tensor | float]


# They are partial functions rather than closures, so that an optimizer can be pickled.


def constant(rate: float) -> Schedule:
    """The same rate at every step."""
    return partial(_constant, rate)


def linear(start: float, steps: int, end: float = 0.0) -> Schedule:
    """A straight line from `start` to `end`, where it stays after `steps`."""
    _expect_steps(steps, 1)
    return partial(_linear, start, steps, end)


def cosine(start: float, steps: int, end: float = 0.0) -> Schedule:
    """Half a cosine from `start` to `end`, where it stays after `steps`."""
    _expect_steps(steps, 1)
    return partial(_cosine, start, steps, end)


def step_decay(start: float, every: int, factor: float = 0.1) -> Schedule:
    """`start`, multiplied by `factor` after `every` steps, and again after as many more."""
    _expect_steps(every, 1)
    return partial(_step_decay, start, every, factor)


def warmup(schedule: Schedule | float, steps: int) -> Schedule:
    """Rise evenly for `steps` steps to where `schedule` starts, and then follow it from its start.

    The first rate is not 0, but one part in `steps`.
    """
    _expect_steps(steps, 0)
    return partial(_warmup, schedule if callable(schedule) else constant(schedule), steps)


def _constant(rate: float, step: Tensor) -> float:
    return rate


def _linear(start: float, steps: int, end: float, step: Tensor) -> Tensor:
    return end + (start - end) * _share_left(step, steps)


def _cosine(start: float, steps: int, end: float, step: Tensor) -> Tensor:
    return end + (start - end) * tw.sin(_share_left(step, steps) * (math.pi / 2)) ** 2


def _step_decay(start: float, every: int, factor: float, step: Tensor) -> Tensor:
    return start * factor ** (tw.asarray(step) // every).astype(tw.float32)


def _warmup(then: Schedule, steps: int, step: Tensor) -> Tensor:
    step = tw.asarray(step)
    return (1 - _share_left(step + 1, max(steps, 1))) * then(tw.maximum(step - steps, 0))


def _share_left(step: Tensor, steps: int) -> Tensor:
    return tw.maximum(steps - tw.asarray(step), 0).astype(tw.float32) / steps


def _expect_steps(steps: int, least: int) -> None:
    if not isinstance(steps, int) or steps < least:
        raise ArgumentError(f"A schedule cannot last {steps!r} steps. Give an int from {least} up.")

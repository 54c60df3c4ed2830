"""Which examples each step learns from. It follows from the data and the settings alone."""

import hashlib
import itertools
import math
import random
from collections.abc import Iterator, Sequence

from tilework.train.batches import Room, group
from tilework.train.examples import Example
from tilework.train.settings import Settings

_MOST_HELD_OUT = 100
_MEASUREMENTS = 10
_BATCH_SIZE = 8
# A dozen updates teach a model little, however many texts each of them has.
_FEWEST_BATCHES = 12


class Plan:
    def __init__(self, lines: Sequence[Sequence[Example]], settings: Settings) -> None:
        """The examples of one line are all held out, or all learned from."""
        self._settings = settings
        order = random.Random(settings.seed).sample(lines, len(lines))
        held = min(len(lines) // 10, _MOST_HELD_OUT)
        if settings.held_out is not None:
            held = min(math.ceil(round(len(lines) * settings.held_out, 6)), len(lines) - 1)
        self.held_out_lines, self.training_lines = held, len(lines) - held
        self._examples = [x for line in order[held:] for x in line]
        held_out = [x for line in order[:held] for x in line]
        self.room = Room.on_average(self._batch_size(), [*self._examples, *held_out])
        self.held_out = list(group(held_out, self.room))
        self.steps = settings.steps or self._steps_in(settings.epochs)
        # A batch's forward pass costs a third of a step, so measuring adds at most a tenth.
        fewest = 3 * len(self.held_out) // settings.accumulate
        self._period = max(math.ceil(self.steps / _MEASUREMENTS), fewest)

    def __iter__(self) -> Iterator[list[list[Example]]]:
        """The batches of each step."""
        steps = itertools.chain.from_iterable(map(self._epoch, itertools.count()))
        return itertools.islice(steps, self.steps)

    def measures_after(self, step: int) -> bool:
        return bool(self.held_out) and (step % self._period == 0 or step == self.steps)

    def _batch_size(self) -> int:
        """By default, few texts make small batches: more steps for the same work."""
        fitting = min(max(len(self._examples) // _FEWEST_BATCHES, 1), _BATCH_SIZE)
        return self._settings.batch_size or (_BATCH_SIZE if self._settings.steps else fitting)

    def _epoch(self, number: int) -> list[list[list[Example]]]:
        shuffling = random.Random(f"{self._settings.seed} {number}")
        batches = list(group(shuffling.sample(self._examples, len(self._examples)), self.room))
        # Packing leaves the long examples to the last batches.
        shuffling.shuffle(batches)
        count = self._settings.accumulate
        return [batches[first : first + count] for first in range(0, len(batches), count)]

    def _steps_in(self, epochs: float) -> int:
        lengths = (len(self._epoch(n)) * min(epochs - n, 1) for n in range(math.ceil(epochs)))
        return math.ceil(sum(lengths))


def digest(lines: Sequence[Sequence[Example]]) -> str:
    """The same for the same tokens, however their file was saved."""
    total = hashlib.sha256()
    for line in lines:
        total.update(repr([len(x.tokens) for x in line]).encode())
        for x in line:
            total.update(x.tokens.tobytes() + x.is_target.tobytes())
    return total.hexdigest()

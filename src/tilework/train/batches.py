"""Examples packed end to end into batches of one shape, so that a run needs one Program."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.tensor import Tensor
from tilework.tensor.tensor import DeviceLike
from tilework.train.examples import Example

IGNORED = -100
# Sizes are multiples of this, so that similar data shares a Program.
_GRAIN = 32
# How many batches are being filled at once. More of them leave less padding.
_OPEN_BATCHES = 32


class Batch(NamedTuple):
    """T tokens of texts that lie end to end, of which R predict a token that carries a loss."""

    tokens: Tensor  # [T]
    positions: Tensor  # [T]
    starts: Tensor  # [texts + 1]
    rows: Tensor  # [R]
    targets: Tensor  # [R]


class Room(NamedTuple):
    """What a batch can hold."""

    inputs: int
    targets: int
    texts: int

    @classmethod
    def on_average(cls, count: int, examples: Sequence[Example]) -> "Room":
        """Enough for `count` examples of the mean size, and for any one of them."""
        sizes = np.array([(x.inputs, x.targets) for x in examples])
        wanted = np.maximum(sizes.mean(0) * min(count, len(sizes)), sizes.max(0))
        inputs, targets = map(_rounded, wanted)
        # The padding is a text of its own, so that the others do not see it.
        return cls(inputs, targets, _rounded(inputs // sizes[:, 0].min() + 1))


def _rounded(size: float) -> int:
    return math.ceil(size / _GRAIN) * _GRAIN


@dataclass
class _Filling:
    inputs_left: int
    targets_left: int
    examples: list[Example] = field(default_factory=list)


def group(examples: Iterable[Example], room: Room) -> Iterator[list[Example]]:
    """Each example goes to the first batch that has room for it."""
    filling: list[_Filling] = []
    for x in examples:
        inputs, targets = x.inputs, x.targets
        fitting = (b for b in filling if inputs <= b.inputs_left and targets <= b.targets_left)
        if (batch := next(fitting, None)) is None:
            if len(filling) == _OPEN_BATCHES:
                yield filling.pop(0).examples
            filling.append(batch := _Filling(room.inputs, room.targets))
        batch.examples.append(x)
        batch.inputs_left -= inputs
        batch.targets_left -= targets
    yield from (batch.examples for batch in filling)


def pack(sequences: Iterable[Any], room: Room | None = None, *, device: DeviceLike = None) -> Batch:
    """A batch of examples, or of sequences of token ids that are targets from the second on."""
    examples = [x if isinstance(x, Example) else Example.of(x) for x in sequences]
    if not examples or not all(x.inputs > 0 for x in examples):
        raise ArgumentError("A batch needs sequences of at least two tokens. Give some.")
    lengths = [x.inputs for x in examples]
    tokens = np.concatenate([x.tokens[:-1] for x in examples])
    positions = np.concatenate([np.arange(length) for length in lengths])
    rows = np.flatnonzero(np.concatenate([x.is_target[1:] for x in examples]))
    targets = np.concatenate([x.tokens[1:] for x in examples])[rows]
    starts = np.cumsum([0, *lengths])
    inputs, wanted, texts = room or (len(tokens), len(rows), len(examples))

    def padded(array: Any, length: int, value: int) -> Tensor:
        array = np.pad(array, (0, length - len(array)), constant_values=value)
        return tw.asarray(array.astype(np.int32), device=device)

    return Batch(
        padded(tokens, inputs, 0),
        padded(positions, inputs, 0),
        padded(starts, texts + 1, inputs),
        padded(rows, wanted, 0),
        padded(targets, wanted, IGNORED),
    )

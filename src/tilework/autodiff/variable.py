"""A tensor of the forward sweep, and the sum of the gradients that its uses give it."""

from collections.abc import Sequence

from tilework.autodiff.rule import (
    Gradient,
    Piece,
    Update,
    gradient_dtype,
    unbroadcast,
    zeros,
)
from tilework.ir import Dim, Node, Shape, estimated, is_nonnegative
from tilework.ir.rules import replace_axis

# Slices are put in the order that they have when every symbolic size is large.
_LARGE = 1 << 20


class Variable:
    def __init__(self, node: Node, is_active: bool = False) -> None:
        self.node = node
        # Whether it varies with what is differentiated.
        self.is_active = is_active
        self._dense: Node | None = None
        self._pieces: dict[object, Piece] = {}
        self._updates: list[Update] = []

    def fresh(self) -> "Variable":
        """The same tensor, with a total of its own."""
        return Variable(self.node, self.is_active)

    def add(self, gradient: Gradient) -> None:
        dtype = gradient_dtype(self.node.dtype)
        match gradient:
            case Update():
                self._updates.append(gradient)
            case Piece(values, starts, steps):
                place, values = (starts, steps, values.shape), values.astype(dtype)
                if earlier := self._pieces.get(place):
                    values = earlier.values + values
                self._pieces[place] = Piece(values, starts, steps)
            case _:
                term = unbroadcast(gradient, self.node.shape).astype(dtype)
                self._dense = term if self._dense is None else self._dense + term

    def gradient(self) -> Node | None:
        """The total, once every use has been swept. `None` if nothing was added."""
        pieces = list(self._pieces.values())
        if pieces and (joined := _joined(pieces, self.node.shape)) is not None:
            self.add(joined)
            pieces = []
        total = self._dense
        if total is None:
            if not (pieces or self._updates):
                return None
            total = zeros(self.node)
        for values, starts, steps in pieces:
            earlier = total.apply("slice", total, starts=starts, steps=steps, shape=values.shape)
            total = total.apply("slice_assign", total, earlier + values, starts=starts, steps=steps)
        for update in self._updates:
            total = update.add_to(total)
        return total

    def total(self) -> Node:
        gradient = self.gradient()
        return zeros(self.node) if gradient is None else gradient


def _joined(pieces: Sequence[Piece], shape: Shape) -> Node | None:
    """The whole in one pass, if the pieces follow one another along a single axis."""
    axes = {
        axis
        for values, _, _ in pieces
        for axis, size in enumerate(values.shape)
        if size != shape[axis]
    }
    if len(axes) != 1 or any(step != 1 for piece in pieces for step in piece.steps):
        return None
    (axis,), first = axes, pieces[0].values
    parts = []
    end: Dim = 0

    def skip_to(start: Dim) -> None:
        if start != end:
            parts.append(zeros(first, replace_axis(shape, axis, start - end)))

    for values, starts, _ in sorted(pieces, key=lambda x: estimated(x.starts[axis], _LARGE)):
        if end != 0 and not is_nonnegative(starts[axis] - end):
            return None
        skip_to(starts[axis])
        parts.append(values)
        end = starts[axis] + values.shape[axis]
    skip_to(shape[axis])
    return first.apply("concat", *parts, axis=axis)

"""A layout of images in which each tap of a convolution reads one unbroken run.

Along each axis, element i goes to place i // stride of the phase i % stride. Each phase is then
flattened, between margins of zeros. Results are numbered as a phase's elements are, so a tap is a
phase and a shift, and vectors stay full however narrow the image is. The margins pad the first
axis. Along the others, a tap that wraps around to another line is masked.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Shape, TensorType, ceil_div, element_count, plain_dtype
from tilework.ir.image_rules import Steps
from tilework.ops.implementation import Element, Implementation, Kernel
from tilework.ops.library.windows import Tap, digits, padded, under_tap
from tilework.tile import Position, Ref, Tile, where


class Axis(NamedTuple):
    """One spatial axis of a convolution."""

    size: Dim
    results: Dim
    taps: int
    stride: int
    dilation: int
    before: int
    after: int

    @property
    def places(self) -> Dim:
        """The length of a phase, which has room for the elements and for the results."""
        growth = self.before + self.after - self.dilation * (self.taps - 1)
        return ceil_div(self.size + max(growth, 0), self.stride)

    @property
    def first(self) -> int:
        """Where the first tap lies, counted from the start of its stride."""
        return -self.before % self.stride

    @property
    def last(self) -> int:
        return self.first + self.dilation * (self.taps - 1)

    @property
    def behind(self) -> int:
        """How many places before its phase a tap can reach."""
        return ceil_div(self.before, self.stride)

    @property
    def beyond(self) -> int:
        """How many places after its phase a tap can reach."""
        spare = self.places - self.results
        reach = self.last // self.stride - self.behind
        return max(reach - spare if isinstance(spare, int) else reach, 0)


def _distance(steps: Sequence[Any], axes: Sequence[Axis]) -> Any:
    """How far these steps along each axis go in a flattened phase. They are sizes or tiles."""
    return sum(n * element_count(a.places for a in axes[i + 1 :]) for i, n in enumerate(steps))


def point_count(axes: Sequence[Axis]) -> Dim:
    """One more than the number of the last result."""
    last: Dim = _distance([a.results - 1 for a in axes], axes)
    return last + 1


def lay_out(x: Node, axes: Sequence[Axis]) -> list[Node]:
    """x[batch, channels, *phases, run], and each result's coordinate along each masked axis."""
    plane, dtype = tuple(a.places for a in axes), plain_dtype(x.dtype)
    # Runs may start anywhere, so elements cannot share bytes.
    x = x.astype(dtype.compute) if dtype.is_packed else x
    x = padded(x, [(0, a.places * a.stride - a.size) for a in axes])
    phases = tuple(min(a.stride, a.last + 1) for a in axes)
    lead = _distance([a.behind for a in axes], axes)
    length = lead + element_count(plane) + _distance([a.beyond for a in axes], axes)
    runs = TensorType((*x.shape[:2], *phases, length), x.dtype)
    settings = {"lead": lead, "stride": tuple(a.stride for a in axes), "plane": plane}
    if length != element_count(plane):
        (margins,) = x.builder.custom("zero_margins", [], [runs], settings)
        (x,) = x.builder.custom("flatten_between_margins", [margins, x], [runs], settings)
    elif x.shape[2:] != plane:
        (x,) = x.builder.custom("flatten_planes", [x], [runs], settings)
    else:
        x = x.reshape(runs.shape)
    table = TensorType((element_count(plane),), DType.UINT32)
    masked = ({"plane": plane, "axis": axis} for axis in _masked(axes))
    return [x, *(x.builder.custom("plane_coordinate", [], [table], each)[0] for each in masked)]


def _masked(axes: Sequence[Axis]) -> list[int]:
    return [i for i, a in enumerate(axes) if i > 0 and (a.behind or a.beyond)]


def read(x: Ref, coordinates: Sequence[Ref], axes: Sequence[Axis], at: Position, tap: Tap) -> Tile:
    """What lies under a tap of a result. `at` is the image, the channel and the result's number."""
    offsets = [a.first + t * a.dilation for a, t in zip(axes, tap, strict=True)]
    phases = [o if a.last < a.stride else o % a.stride for a, o in zip(axes, offsets, strict=True)]
    steps = [o // a.stride for a, o in zip(axes, offsets, strict=True)]
    element = x[(*at[:2], *phases, _distance(steps, axes) + at[2])]
    for i, coordinate in zip(_masked(axes), coordinates, strict=True):
        step = steps[i] - axes[i].behind
        if isinstance(step, Tile) or step != 0:
            # As an unsigned number, a negative place is too large.
            place = coordinate[at[2]] + tile.astype(step, DType.UINT32)
            element = where(place < tile.astype(axes[i].places, DType.UINT32), element, 0.0)
    return element


@tile.kernel
def zero_margins(out: Ref, *, lead: Dim, plane: Shape) -> None:
    for run in tile.grid(*out.shape[:-1]):
        for start, stop in ((0, lead), (lead + element_count(plane), out.shape[-1])):
            if start != stop:
                out[(*run, start + tile.axis(stop - start))] = 0.0


@tile.kernel
def flatten_planes(out: Ref, x: Ref, *, lead: Dim, stride: Steps, plane: Shape) -> None:
    rank = len(plane)
    for at in tile.grid(*out.shape[:-1], *plane):
        run, phases, places = at[:-rank], at[2:-rank], at[-rank:]
        line = sum(i * element_count(plane[a + 1 :]) for a, i in enumerate(places[:-1]))
        element = x[at[:2] + under_tap(places, phases, stride, (1,) * rank)]
        out[(*run, lead + line + places[-1])] = element


def _plane_coordinate(at: Position, result: TensorType, *, plane: Shape, axis: int) -> Tile:
    return digits(at[0], plane)[axis]


IMPLEMENTATIONS: dict[str, Implementation] = {
    "zero_margins": Kernel(zero_margins, takes_epilogue=False),
    "flatten_planes": Kernel(flatten_planes, streams=(0,), takes_epilogue=False),
    "flatten_between_margins": Kernel(flatten_planes, (1,), takes_epilogue=False, updates=0),
    "plane_coordinate": Element(_plane_coordinate),
}

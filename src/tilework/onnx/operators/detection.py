"""The operators of object detectors."""

from tilework import tensor as tw
from tilework.dtypes import DType
from tilework.onnx.operators.arguments import expect_supported, widened
from tilework.onnx.operators.table import Node, operator
from tilework.tensor import Tensor
from tilework.tensor.namespace.arguments import dtype_of
from tilework.tensor.namespace.creation import as_operand
from tilework.tensor.tensor import apply


def _taps(
    node: Node, start: Tensor, length: Tensor, bins: int, samples: int, size: Tensor | int
) -> tuple[Tensor, Tensor, Tensor]:
    """Along one axis of the regions: indices, weights and which are real, as [regions, bins, taps].

    Unless `samples` is given, a bin has one for each element that it spans. Each has two taps.
    """
    step = (length / bins)[:, None, None, None]
    counts = tw.full_like(step, samples) if samples else tw.maximum(tw.ceil(step), 1.0)
    most = samples or node.read(tw.max(tw.pad(counts.flatten(), (0, 1))).astype(DType.INT64))[0]
    i = tw.arange(most, dtype=dtype_of(step))[:, None]
    first = start[:, None, None, None] + tw.arange(bins, dtype=dtype_of(step))[:, None, None] * step
    place = first + (i + 0.5) * step / counts
    clipped = tw.clip(place, 0, size - 1)
    taps = tw.floor(clipped) + tw.arange(2, dtype=dtype_of(step))
    weights = tw.where((place >= -1) & (place <= size), 1 - abs(taps - clipped), 0.0)
    parts = tw.broadcast_arrays(tw.minimum(taps.astype(DType.INT64), size - 1), weights, i < counts)
    indices, weights, is_real = (x.reshape(start.shape[0], bins, 2 * most) for x in parts)
    return indices, weights, is_real


@operator("RoiAlign")
def roi_align(
    node: Node,
    x: Tensor,
    regions: Tensor,
    samples: Tensor,
    *,
    mode: str = "avg",
    output_height: int = 1,
    output_width: int = 1,
    sampling_ratio: int = 0,
    spatial_scale: float = 1.0,
    coordinate_transformation_mode: str | None = None,
) -> Tensor:
    unshifted = "output_half_pixel"
    coordinates = coordinate_transformation_mode or (unshifted if node.opset < 16 else "half_pixel")
    expect_supported(node, "mode", mode, ("avg", "max"))
    expect_supported(node, "coordinate_transformation_mode", coordinates, (unshifted, "half_pixel"))
    corners = widened(regions) * spatial_scale - (0.0 if coordinates == unshifted else 0.5)
    lengths = corners[:, 2:] - corners[:, :2]
    lengths = tw.maximum(lengths, 1.0) if coordinates == unshifted else lengths
    batch, channels, height, width = x.shape
    down, across = (
        _taps(node, corners[:, axis], lengths[:, axis], bins, sampling_ratio, as_operand(size))
        for axis, bins, size in ((1, output_height, height), (0, output_width, width))
    )
    # [regions, down, across, taps down, taps across]
    rows, row_weights, real_rows = (each[:, :, None, :, None] for each in down)
    columns, column_weights, real_columns = (each[:, None, :, None, :] for each in across)
    lines = samples[:, None, None, None, None] * as_operand(height) + rows
    numbers = lines * as_operand(width) + columns
    pixels = tw.moveaxis(x, 1, -1).reshape(batch * height * width, channels)
    terms = widened(tw.take(pixels, numbers, axis=0)) * (row_weights * column_weights)[..., None]
    is_real = (real_rows & real_columns)[..., None]
    if mode == "max":
        y = tw.max(tw.where(is_real, terms, -tw.inf), axis=(3, 4))
    else:
        taps = tw.sum(is_real, axis=(3, 4), dtype=dtype_of(terms))
        y = tw.sum(tw.where(is_real, terms, 0.0), axis=(3, 4)) / (taps / 4)
    return tw.moveaxis(y, -1, 1).astype(dtype_of(x))


def _overlap(a: Tensor, b: Tensor) -> Tensor:
    """Intersection over union of boxes [..., 4], each its least corner and then its greatest."""

    def area(low: Tensor, high: Tensor) -> Tensor:
        sides = tw.maximum(high - low, 0.0)
        return sides[..., 0] * sides[..., 1]

    shared = area(tw.maximum(a[..., :2], b[..., :2]), tw.minimum(a[..., 2:], b[..., 2:]))
    return shared / (area(a[..., :2], a[..., 2:]) + area(b[..., :2], b[..., 2:]) - shared)


@operator("NonMaxSuppression")
def non_max_suppression(
    node: Node,
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    overlap_threshold: Tensor | None = None,
    score_threshold: Tensor | None = None,
    *,
    center_point_box: int = 0,
) -> Tensor:
    """Each step keeps the best box that is left in every class, and drops those that it covers."""
    a, b = boxes[..., :2], boxes[..., 2:]
    low, high = (a - b / 2, a + b / 2) if center_point_box else (tw.minimum(a, b), tw.maximum(a, b))
    corners = tw.concat([low, high], axis=-1)[:, None]
    is_left = scores > (-tw.inf if score_threshold is None else score_threshold.reshape(()))
    (candidates,) = node.read(tw.max(tw.pad(tw.sum(is_left, axis=-1).flatten(), (0, 1))))
    steps = node.sizes.minimum(candidates, min(max(most or 0, 0), int(DType.INT32.max)))
    if node.sizes.equal(steps, 0):
        return tw.zeros((0, 3), dtype=DType.INT64)
    threshold = 0.0 if overlap_threshold is None else overlap_threshold.reshape(())

    def step(states: list[Tensor], _: list[Tensor]) -> tuple[list[Tensor], list[Tensor]]:
        (is_left,) = states
        best = tw.argmax(tw.where(is_left, scores, -tw.inf), axis=-1, keepdims=True)
        box = tw.take_along_axis(corners, best[..., None], axis=2)
        is_covered = _overlap(box, corners) > threshold
        kept = tw.where(tw.any(is_left, axis=-1), best[..., 0], -1)
        return [is_left & ~is_covered & (tw.arange(scores.shape[2]) != best)], [kept]

    _, (kept,) = node.scan(step, [is_left], [tw.arange(steps)])
    kept = tw.moveaxis(kept, 0, -1).flatten()
    (count,) = node.read(tw.sum(kept >= 0))
    numbers = apply("flat_nonzero", kept >= 0, shape=(count,))
    lists, classes = numbers // as_operand(steps), as_operand(scores.shape[1])
    return tw.stack([lists // classes, lists % classes, tw.take(kept, numbers)], axis=1)

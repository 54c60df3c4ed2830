"""One head of attention as its kernels see it, whether texts are batched or lie end to end."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import ClassVar, TypeAlias

from tilework import tile
from tilework.dtypes import DType, ElementType
from tilework.ir import Shape, exact_div, plain_dtype
from tilework.tile import Position, Ref, Tile, where, widen
from tilework.tile.tracer import Operand

# What a mask does. `None` adds floats to the scores, or hides a key where a flag is false.
# A pair replaces the score by its number, wherever the mask has its flag.
MaskStep: TypeAlias = tuple[bool, float] | None


def hide(scores: Tile, is_seen: Tile) -> Tile:
    """A finite score hides a key, since some GPUs assume that infinity never occurs."""
    return where(is_seen, scores, scores.dtype.min)


def capped(scores: Tile, softcap: float | None) -> Tile:
    return softcap * tile.tanh(scores / softcap) if softcap else scores


def narrowed(x: Tile, other: ElementType, is_wanted: bool) -> Tile:
    """A factor rounded to the type of the one that it meets, as a matrix unit needs."""
    is_narrow = other is DType.FP16 or other is DType.BF16
    return tile.astype(x, plain_dtype(other)) if is_wanted and is_narrow else x


def rough_bf16(x: Tile) -> Tile:
    """Ties round away from zero, which takes half the instructions of a cast."""
    if x.dtype is DType.BF16:
        return x
    bits = tile.bitcast(widen(x), DType.UINT32) + 0x8000
    return tile.bitcast(tile.astype(bits >> 16, DType.UINT16), DType.BF16)


@dataclass(frozen=True, kw_only=True)
class Scoring:
    """An operation's attributes, and how its dots may round their factors."""

    scale: float
    causal: bool = False
    window: int | None = None
    softcap: float | None = None
    steps: Sequence[MaskStep] = (None,)
    # Whether the left factors are rounded to the right ones' type, and whether all are to BF16.
    narrow: bool = False
    rough: bool = False


class Head(ABC):
    """The matrices q[L, D], k[S, D] and v[S, E] of one task, and their masks.

    `i` is a tile of its queries and `j` one of its keys.
    """

    # How many of the operands come before the masks, and the axis that counts queries or keys.
    first_mask: ClassVar[int]
    token_axis: ClassVar[int]
    queries: Tile
    keys: Tile

    def __init__(self, task: Position, operands: Sequence[Ref], scoring: Scoring) -> None:
        self.task, self.scoring = task, scoring
        (q, k, v), self._masks = operands[:3], operands[self.first_mask :]
        self.q, self.k, self.v = self.of_queries(q), self.of_keys(k), self.of_keys(v)
        self.dtype = plain_dtype(q.dtype).compute
        self.is_rough = scoring.rough and self.dtype is DType.FP32
        masking = zip(self._masks, scoring.steps, strict=False)
        self._has_flags = any(mask.dtype is DType.BOOL and not step for mask, step in masking)
        self.hides = self._has_flags or scoring.causal or scoring.window is not None

    @staticmethod
    @abstractmethod
    def tasks(result: Shape, operands: Sequence[Shape]) -> Shape:
        """The extents of the indices that pick a head."""

    @staticmethod
    @abstractmethod
    def mask_matrices(mask: Shape, tasks: Shape) -> Shape:
        """A mask's shape as [*tasks, queries, columns], with 1 where its entries are shared."""

    @abstractmethod
    def of_queries(self, x: Ref) -> Ref:
        """Its matrix in a tensor that has a row for each query."""

    @abstractmethod
    def of_keys(self, x: Ref) -> Ref: ...

    @abstractmethod
    def mask_column(self, mask: Ref, i: Tile, j: Tile) -> Tile:
        """Where a score's entry is along a mask's last axis."""

    @abstractmethod
    def _entry(self, mask: Ref, i: Tile, j: Tile) -> Tile: ...

    def factor(self, x: Tile) -> Tile:
        return rough_bf16(x) if self.is_rough else x

    def query(self, i: Tile, e: Tile) -> Tile:
        """Scaled, as a factor."""
        scaled = widen(self.q[i, e]) * self.scoring.scale
        return self.factor(narrowed(scaled, self.k.dtype, self.scoring.narrow))

    def scores(self, query: Tile, j: Tile, e: Tile) -> Tile:
        return capped(tile.dot(query, self.factor(self.k[j, e]), e), self.scoring.softcap)

    def masked(self, scores: Tile, i: Tile, j: Tile) -> Tile:
        for mask, step in zip(self._masks, self.scoring.steps, strict=False):
            scores = _masked(scores, self._entry(mask, i, j), step)
        before, after = self._reach()
        if after is None:
            return scores
        is_seen = j <= i + after if after else j <= i
        is_seen = is_seen if before is None else is_seen & (j >= i - before)
        return hide(_seen(scores) if self._masks and not self._has_flags else scores, is_seen)

    def keys_seen_by(self, i: Tile) -> Iterator[Tile]:
        start, stop = _widened(i, *self._reach(), self.keys)
        return tile.loop(stop, start=start)

    def queries_that_see(self, j: Tile, size: int | None) -> Iterator[Tile]:
        """Their tiles are the rows of the scores, although the keys' were made first."""
        start, stop = _widened(j, *self._reach()[::-1], self.queries)
        return tile.loop(stop, start=start, size=size, leads=True)

    def _reach(self) -> tuple[int | None, int | None]:
        """How far before and after its own place a query sees."""
        reach = None if self.scoring.window is None else self.scoring.window - 1
        return reach, 0 if self.scoring.causal else reach


def _widened(x: Tile, before: int | None, after: int | None, count: Tile) -> tuple[Operand, Tile]:
    """The places below `count` that are within reach of a tile. `None` is no limit."""
    start = 0 if before is None else tile.maximum(tile.min(x, x) - before, 0)
    return start, count if after is None else tile.minimum(tile.max(x, x) + (after + 1), count)


def _masked(scores: Tile, entry: Tile, step: MaskStep) -> Tile:
    if step is None:
        return hide(scores, entry) if entry.dtype is DType.BOOL else scores + widen(entry)
    flag, fill = step
    return where(entry, fill, scores) if flag else where(entry, scores, fill)


def _seen(scores: Tile) -> Tile:
    """The lowest number would pass for a hidden key. Softmax weighs a row of them equally."""
    lowest = tile.astype(scores.dtype.min, scores.dtype)
    return where(scores == lowest, tile.nextafter(lowest, 0.0), scores)


class BatchedHead(Head):
    """For the operands of `attention`. A task is a place in the batch."""

    first_mask, token_axis = 3, -2

    def __init__(self, task: Position, operands: Sequence[Ref], scoring: Scoring) -> None:
        self.queries, self.keys = (tile.astype(x.shape[-2], tile.INDEX) for x in operands[:2])
        super().__init__(task, operands, scoring)

    @staticmethod
    def tasks(result: Shape, operands: Sequence[Shape]) -> Shape:
        return result[:-2]

    @staticmethod
    def mask_matrices(mask: Shape, tasks: Shape) -> Shape:
        return (1,) * (len(tasks) + 2 - len(mask)) + mask

    def of_queries(self, x: Ref) -> Ref:
        return x.matrix(self.task)

    of_keys = of_queries

    def mask_column(self, mask: Ref, i: Tile, j: Tile) -> Tile:
        return j

    def _entry(self, mask: Ref, i: Tile, j: Tile) -> Tile:
        return mask.broadcast((*self.task, i, j))


class RaggedHead(Head):
    """For the operands of `ragged_attention`. A task is a head of queries and a text.

    In that order, a run of tasks is an even share however the texts' lengths differ. Tiles count
    from a text's start, so its bits depend on no other text.
    """

    first_mask, token_axis = 5, 0

    def __init__(self, task: Position, operands: Sequence[Ref], scoring: Scoring) -> None:
        (self._head, text), self._heads = task, operands[0].shape[1]
        self._first_query, self.queries = _span(operands[3], text)
        self._first_key, self.keys = _span(operands[4], text)
        super().__init__(task, operands, scoring)

    @staticmethod
    def tasks(result: Shape, operands: Sequence[Shape]) -> Shape:
        return result[1], operands[3][0] - 1

    @staticmethod
    def mask_matrices(mask: Shape, tasks: Shape) -> Shape:
        return mask[0], 1, 1, mask[1]

    def of_queries(self, x: Ref) -> Ref:
        return _Rows(x, lambda row: (self._first_query + row, self._head))

    def of_keys(self, x: Ref) -> Ref:
        group = exact_div(self._heads, x.shape[1])
        head = self._head if group == 1 else self._head // group
        return _Rows(x, lambda row: (self._first_key + row, head))

    def mask_column(self, mask: Ref, i: Tile, j: Tile) -> Tile:
        return j + (mask.shape[-1] // 2 - i)

    def _entry(self, mask: Ref, i: Tile, j: Tile) -> Tile:
        return mask.checked()[self._head, self.mask_column(mask, i, j)]


def _span(starts: Ref, text: Tile) -> tuple[Tile, Tile]:
    """A text's first token, and its length."""
    start, end = (tile.astype(starts[text + i], tile.INDEX) for i in (0, 1))
    return start, end - start


class _Rows(Ref):
    """A matrix whose rows are those of x[T, H, D] at the tokens and heads that `locate` gives."""

    def __init__(self, x: Ref, locate: Callable[[Tile], Position]) -> None:
        super().__init__(x.shape[::2], x.dtype)
        self._x, self._locate = x, locate

    def load(self, position: Position) -> Tile:
        return self._x[(*self._locate(position[0]), position[1])]

    def store(self, position: Position, value: Operand) -> None:
        self._x[(*self._locate(position[0]), position[1])] = value


# By the name of the operation.
HEADS: dict[str, type[Head]] = {"attention": BatchedHead, "ragged_attention": RaggedHead}

"""Sorting, as a bitonic network over integer keys, and searching what is sorted.

A network never branches on its data, so one source suits vectors and GPU threads alike. Keys lie in
keys[word, batch, row, lane], and are compared word by word. Nearly every comparison is between two
rows, lane for lane. Either each lane holds a run of its own, or one run fills all the lanes: its
position `i` is then in lane `i // rows`, so only ten stages cross lanes.
"""

from collections.abc import Iterator, Sequence

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import Dim, Node, Scalar, TensorType, ceil_div, element_count, plain_dtype
from tilework.ops.implementation import Decomposition, Element, Implementation, Kernel, Reads
from tilework.ops.library.reductions import around, is_one_part
from tilework.tile import INDEX, Position, Ref, Tile, astype, where

INT32, INT64 = DType.INT32, DType.INT64

_LANE_BITS = 4
_LANES = 1 << _LANE_BITS
# One pass holds eight rows in registers, and takes them through three stages.
_STAGES = 3
_GROUP = 1 << _STAGES
# A task's block of rows stays in the first cache. Runs of unknown length are cut into eight blocks.
_BLOCK_BITS, _SYMBOLIC_SPLITS = 9, 3
# Up to this length, runs take a lane each.
_SHORT = 128
_TILE_ROWS = 16

Key = list[Tile]


def ordered(x: Tile, *, merges_zeros: bool = True) -> Tile:
    """A signed integer in the order of `x`, with NaN above all else."""
    x = tile.widen(x)
    dtype = INT64 if x.dtype.bits == 64 else INT32
    if not x.dtype.is_float:
        needs_offset = x.dtype.bits == dtype.bits and not x.dtype.is_signed
        return astype(x, dtype) ^ (dtype.min if needs_offset else 0)
    bits = tile.bitcast(where(x == 0, 0, x) if merges_zeros else x, dtype)
    return where(x == x, _fold_negatives(bits), dtype.max)


def _fold_negatives(bits: Tile) -> Tile:
    """A negative float's bits grow as it falls. This reverses them, and is its own inverse."""
    return bits ^ (bits >> bits.dtype.bits - 1 & bits.dtype.max)


def _key(at: Position, result: TensorType, x: Ref, *, merges_zeros: bool) -> Tile:
    return ordered(x[at], merges_zeros=merges_zeros)


def _from_key(at: Position, result: TensorType, keys: Ref) -> Tile:
    key, dtype = keys[at], plain_dtype(result.dtype).compute
    if dtype.is_float:
        return tile.bitcast(_fold_negatives(key), dtype)
    return key ^ key.dtype.min if dtype.bits == key.dtype.bits and not dtype.is_signed else key


def _compare(a: Key, b: Key) -> tuple[Key, Key]:
    """The lesser and the greater."""
    if len(a) == 1:
        return [tile.minimum(a[0], b[0])], [tile.maximum(a[0], b[0])]
    is_less, pairs = (a[0] < b[0]) | (a[0] == b[0]) & (a[1] < b[1]), list(zip(a, b, strict=True))
    return [where(is_less, x, y) for x, y in pairs], [where(is_less, y, x) for x, y in pairs]


def _row_bits(rows: Dim, least: int) -> Tile:
    """The network takes the least power of two that holds the rows."""
    if isinstance(rows, int):
        return astype(max((rows - 1).bit_length(), least), INDEX)
    bit = tile.axis(48)
    return tile.maximum(tile.sum(astype(1 << bit < rows, INDEX), bit), least)


class _Network:
    """One task's share of the keys. Phase `p` sorts runs of 2**p, up and down in turn."""

    def __init__(
        self, keys: Ref, batch: Tile, task: Tile, rows: Dim, splits: int, shares_lanes: bool
    ) -> None:
        self.keys, self.batch, self.task, self.shares_lanes = keys, batch, task, shares_lanes
        self.row_bits = _row_bits(rows, splits + _STAGES)
        self.block_bits = self.row_bits - splits

    def share(self, rows_each: int) -> Iterator[Tile]:
        """A loop over this task's part of the rows, when taken so many at a time."""
        count = (1 << self.block_bits) // rows_each
        return tile.loop((self.task + 1) * count, start=self.task * count, size=_TILE_ROWS)

    def places(self, row: Tile, lane: Tile) -> list[Position]:
        # Neither changes a row of the network, and both prove it in range. The first costs less.
        words, _, count, _ = self.keys.shape
        assert isinstance(words, int)
        inside = row % count if isinstance(count, int) else tile.clamp(row, count)
        return [(astype(word, INDEX), self.batch, inside, lane) for word in range(words)]

    def descends(self, phase: Tile, row: Tile, lane: Tile) -> Tile:
        """All ones where the phase sorts downwards. Inverting those keys makes every run ascend."""
        dtype = plain_dtype(self.keys.dtype)
        bit = astype(row >> phase, dtype)
        if self.shares_lanes:
            # A negative count shifts every bit out.
            bit = bit | astype(lane, dtype) >> astype(phase - self.row_bits, dtype)
        return -(bit & 1)

    def sweep(self, phase: Tile, low: Tile, stages: Sequence[tuple[int, int]]) -> None:
        """One pass, over rows that differ in the three bits from `low` on.

        A stage is the distance between partners, and the bit of theirs that reverses its direction.
        """
        step = 1 << low
        for group in self.share(_GROUP):
            lane = tile.axis(_LANES)
            first = group + (group & -step) * (_GROUP - 1)
            flip = self.descends(phase, first, lane)
            places = [self.places(first + i * step, lane) for i in range(_GROUP)]
            with tile.together():
                keys = [[self.keys[at] ^ flip for at in words] for words in places]
                for distance, reverser in stages:
                    for i in (i for i in range(_GROUP) if not i & distance):
                        a, b = (i + distance, i) if i & reverser else (i, i + distance)
                        keys[a], keys[b] = _compare(keys[a], keys[b])
                for words, key in zip(places, keys, strict=True):
                    for at, word in zip(words, key, strict=True):
                        self.keys[at] = word ^ flip


_MERGE = [(4, 0), (2, 0), (1, 0)]
_SORT = [(1, 2), (2, 4), (1, 4), *_MERGE]


@tile.kernel
def sort_rows(
    keys: Ref, last_phase: Ref, top: Ref, *, rows: Dim, splits: int, shares_lanes: bool
) -> None:
    """The stages of a phase from bit `top` down, both counted from the size of a block.

    It makes one pass if `top` lies across blocks, and else all that are left. Phase 0 sorts the
    blocks from the start. Repeating a stage changes nothing, so passes may overlap.
    """
    for batch, task in tile.grid(keys.shape[1], 1 << splits, scalars=2):
        network = _Network(keys, batch, task, rows, splits, shares_lanes)
        last, is_first = network.block_bits + last_phase[()], last_phase[()] == 0
        with tile.when(is_first):
            network.sweep(astype(_STAGES, INDEX), astype(0, INDEX), _SORT)
        for phase in tile.loop(last + 1, start=where(is_first, _STAGES + 1, last), size=1):
            bits = tile.minimum(phase, network.block_bits + top[()])
            for step in tile.loop(where(top[()] > 0, 1, ceil_div(bits, _STAGES)), size=1):
                network.sweep(phase, tile.maximum(bits - (step + 1) * _STAGES, 0), _MERGE)


@tile.kernel
def sort_lanes(keys: Ref, level: Ref, *, rows: Dim, splits: int) -> None:
    """The stages that cross lanes, in the phase whose runs fill 2**level of them."""
    for batch, task in tile.grid(keys.shape[1], 1 << splits, scalars=2):
        network = _Network(keys, batch, task, rows, splits, shares_lanes=True)
        for row in network.share(1):
            lane = tile.axis(_LANES)
            flip = network.descends(network.row_bits + level[()], row, lane)
            for bit in reversed(range(_LANE_BITS)):
                with tile.when(level[()] > bit):
                    places, partners = (network.places(row, i) for i in (lane, lane ^ 1 << bit))
                    pair = ([keys[at] ^ flip for at in each] for each in (places, partners))
                    lesser, greater = _compare(*pair)
                    with tile.together():
                        for at, low, high in zip(places, lesser, greater, strict=True):
                            keys[at] = where(lane >> bit & 1 == 0, low, high) ^ flip


@tile.kernel
def join_lanes(out: Ref, keys: Ref, *, rows: Dim, splits: int) -> None:
    """out[batch] is the last word of each key, lane after lane."""
    for batch, task in tile.grid(keys.shape[1], 1 << splits, scalars=2):
        network = _Network(keys, batch, task, rows, splits, shares_lanes=True)
        for lane in tile.loop(_LANES, size=1):
            start, block = lane << network.row_bits, 1 << network.block_bits
            stop = tile.minimum(
                tile.minimum((task + 1) * block, out.shape[1] - start), keys.shape[2]
            )
            for row in tile.loop(stop, start=tile.maximum(task * block, 0)):
                out[batch, start + row] = keys[keys.shape[0] - 1, batch, row, lane]


def _pad_to(x: Node, *shape: Dim) -> Node:
    """With keys that sort last."""
    dtype = plain_dtype(x.dtype)
    value = x.apply("full", dtype.max, shape=(), dtype=dtype)
    after = tuple(wanted - size for wanted, size in zip(shape, x.shape, strict=True))
    return x.apply("pad", x, value, before=(0,) * x.ndim, after=after)


def _sort_keys(keys: Node) -> Node:
    """Sort keys[word, outer, length, inner] along their length. Gives their last word."""
    words, outer, length, inner = keys.shape
    runs, builder = outer * inner, keys.builder
    is_short = isinstance(length, int) and length <= _SHORT
    shares_lanes = not is_short and (
        (isinstance(runs, int) and runs < _LANES) or (inner == 1 and isinstance(length, int))
    )
    rows = ceil_div(length, _LANES) if shares_lanes else length
    if isinstance(rows, int):
        capacity: Dim = max(1 << (rows - 1).bit_length(), _GROUP)
        splits = max((rows - 1).bit_length() - _BLOCK_BITS, 0)
    else:
        capacity, splits = 2 * rows + (_GROUP << _SYMBOLIC_SPLITS), _SYMBOLIC_SPLITS
    keys = keys.permute_dims((0, 1, 3, 2)).reshape(words, runs, length)
    if shares_lanes:
        keys = _pad_to(keys, words, runs, capacity * _LANES).reshape(words, runs, capacity, _LANES)
    else:
        batches = ceil_div(runs, _LANES)
        keys = _pad_to(keys, words, batches * _LANES, capacity)
        keys = keys.reshape(words, batches, _LANES, capacity).mT
    settings = {"rows": rows, "splits": splits, "shares_lanes": shares_lanes}

    def launch(name: str, *numbers: int) -> Node:
        return builder.custom(name, [keys, *map(Scalar, numbers)], [keys.type], settings)[0]

    for phase in range(splits + 1 + _LANE_BITS * shares_lanes):
        if phase > splits:
            keys = launch("sort_lanes", phase - splits)
        for top in [*range(min(phase, splits), 0, -_STAGES), -(-min(phase, splits) % _STAGES)]:
            keys = launch("sort_rows", phase, top)
    if shares_lanes:
        (joined,) = builder.custom(
            "join_lanes", [keys], [TensorType((runs, length), keys.dtype)], settings
        )
    else:
        joined = keys[-1].mT.reshape(batches * _LANES, capacity)[:runs, :length]
    return joined.reshape(outer, inner, length).mT


def _keys(x: Node, merges_zeros: bool, descending: bool = False) -> Node:
    dtype = INT64 if plain_dtype(x.dtype).bits == 64 else INT32
    settings = {"merges_zeros": merges_zeros}
    (keys,) = x.builder.custom("sort_key", [x], [TensorType(x.shape, dtype)], settings)
    return ~keys if descending else keys


def _sort(x: Node, *, axis: int, descending: bool) -> Node:
    if x.shape[axis] in (0, 1) or x.size == 0:
        return x
    keys = _keys(x, False, descending).reshape(1, *around(x.shape, axis))
    keys = _sort_keys(keys).reshape(x.shape)
    return x.builder.custom("from_sort_key", [~keys if descending else keys], [x.type])[0]


def _argsort(x: Node, *, axis: int, descending: bool) -> Node:
    """Each key ends in its position, which also makes the order stable."""
    if x.shape[axis] in (0, 1) or x.size == 0:
        return x.apply("zeros", shape=x.shape, dtype=INT64)
    keys = _keys(x, True, descending).reshape(1, *around(x.shape, axis))
    places = x.apply("arange", shape=(x.shape[axis],), dtype=INT64)[:, None]
    if keys.dtype is INT32:
        return _sort_keys(keys.astype(INT64) << 32 | places).reshape(x.shape) & 0xFFFFFFFF
    places = x.apply("broadcast_to", places, shape=keys.shape)
    return _sort_keys(x.apply("concat", keys, places)).reshape(x.shape)


def _least(keys: Node, k: int) -> Node:
    """The positions of the `k` least of keys[outer, length, inner], in order.

    They all lie in the `k` chunks with the least minima, so only those are sorted.
    """
    outer, length, inner = keys.shape
    size = _LANES if is_one_part(length, 1 << 14) else 4 * _LANES
    if not isinstance(length, int) or length < 4 * k * size or not k:
        return keys.apply("argsort", keys, axis=1)[:, :k]
    count = ceil_div(length, size)
    chunks = _pad_to(keys, outer, count * size, inner).reshape(outer, count, size, inner)
    chosen = keys.apply("sort", _least(keys.apply("min", chunks, axes=(2,)), k), axis=1)
    candidates = keys.apply("take_along_axis", chunks, chosen[:, :, None], axis=1)
    places = keys.apply("argsort", candidates.reshape(outer, k * size, inner), axis=1)[:, :k]
    return keys.apply("take_along_axis", chosen, places // size, axis=1) * size + places % size


def _top_k(x: Node, *, k: int, axis: int, largest: bool) -> tuple[Node, Node]:
    keys = _keys(x, True, descending=largest).reshape(around(x.shape, axis))
    indices = _least(keys, k).reshape(*x.shape[:axis], k, *x.shape[axis + 1 :])
    return x.apply("take_along_axis", x, indices, axis=axis), indices


@tile.kernel
def searchsorted(out: Ref, keys: Ref, values: Ref, *, side: str) -> None:
    """Builds each answer a bit at a time, for a whole tile, so that its reads overlap."""
    length, count = keys.shape[0], element_count(out.shape)
    for (i,) in tile.grid(count):
        wanted, found = ordered(values.reshape((count,))[i]), tile.var((i,), astype(0, INDEX))
        bits = _row_bits(length + 1, 0)
        for step in tile.loop(bits, size=1):
            further = tile.minimum(found.value + (1 << bits - 1 - step), length)
            key = ordered(keys[further - 1])
            found.value = where(
                key < wanted if side == "left" else key <= wanted, further, found.value
            )
        out.reshape((count,))[i] = found.value


IMPLEMENTATIONS: dict[str, Implementation] = {
    "sort_key": Element(_key, Reads.SAME_PLACE),
    "from_sort_key": Element(_from_key, Reads.SAME_PLACE),
    "sort_rows": Kernel(sort_rows, takes_epilogue=False, updates=0, may_copy=True),
    "sort_lanes": Kernel(sort_lanes, takes_epilogue=False, updates=0, may_copy=True),
    "join_lanes": Kernel(join_lanes),
    "sort": Decomposition(_sort),
    "argsort": Decomposition(_argsort),
    "top_k": Decomposition(_top_k),
    "searchsorted": Kernel(searchsorted),
}

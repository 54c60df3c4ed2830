"""Random numbers. Each is a function of a seed, the number of the draw and its own place."""

import math

from tilework import tile
from tilework.dtypes import DType
from tilework.ir import TensorType
from tilework.ops.implementation import Element, Implementation, Reads
from tilework.tile import Position, Ref, Tile, astype

UINT32, UINT64, FP64 = DType.UINT32, DType.UINT64, DType.FP64

# 64 bits, as their low and high halves.
Words = tuple[Tile, Tile]

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds, of Salmon, Moraes, Dror and Shaw. It needs no wide product."""
    keys = *key, key[0] ^ key[1] ^ _PARITY
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for done in range(1, 6):
        for rotation in _ROTATIONS[1 - done % 2]:
            a = a + b
            b = (b << rotation | b >> 32 - rotation) ^ a
        a, b = a + keys[done % 3], b + (keys[(done + 1) % 3] + done)
    return a, b


def words(x: Tile) -> Words:
    wide = astype(x, UINT64)
    return astype(wide, UINT32), astype(wide >> 32, UINT32)


def _block(at: Position, result: TensorType, seed: Ref, draw: Ref, part: int = 0) -> Words:
    """An element's bits. The top bit of the counter picks one of its two parts."""
    number = astype(0, tile.INDEX)
    for index, size in zip(at, result.shape, strict=True):
        number = number * size + index
    low, high = words(number)
    return threefry(threefry(words(seed[()]), words(draw[()])), (low, high | part << 31))


def _fraction(block: Words, digits: int) -> Tile:
    """The leading `digits` bits, as a multiple of `2**-digits` below 1."""
    if digits <= 24:
        return astype(astype(block[0] >> 32 - digits, DType.INT32), DType.FP32) * 2.0**-digits
    return astype(block[0], FP64) * 2.0**-32 + astype(block[1] >> 64 - digits, FP64) * 2.0**-digits


def _random(
    at: Position, result: TensorType, *inputs: Ref, dtype: DType, distribution: str
) -> Tile:
    block = _block(at, result, inputs[0], inputs[1])
    if distribution == "uniform":
        # The type holds every such multiple, so none is rounded up to 1.
        format = dtype.float_format
        return _fraction(block, min(format.mantissa_bits + 1, -int(math.log2(format.smallest))))
    # Box and Muller's transform, whose logarithm is kept from zero.
    if dtype is FP64:
        survival = _fraction(block, 53) + 2.0**-54
        turn = _fraction(_block(at, result, inputs[0], inputs[1], part=1), 53)
    else:
        survival = (astype(block[0], DType.FP32) + 0.5) * 2.0**-32
        turn = _fraction((block[1], block[0]), 24)
    return tile.sqrt(-2.0 * tile.log(survival)) * tile.cos(turn * math.tau)


def _random_integers(
    at: Position, result: TensorType, seed: Ref, draw: Ref, least: Ref, greatest: Ref
) -> Tile:
    """The size of the range times a fraction of 128 bits, so that no bias exceeds `2**-64`."""
    first = astype(least[()], UINT64)
    # The size may be 2**64, so its high half is allowed to be 2**32.
    low, high = (astype(half, UINT64) for half in words(astype(greatest[()], UINT64) - first))
    low, high = low + 1 & 0xFFFFFFFF, high + (low + 1 >> 32)
    total = astype(0, UINT64)
    for word in (*_block(at, result, seed, draw, part=1), *_block(at, result, seed, draw)):
        digit = astype(word, UINT64)
        total = digit * high + (total >> 32) + (digit * low + (total & 0xFFFFFFFF) >> 32)
    return first + total


IMPLEMENTATIONS: dict[str, Implementation] = {
    "random": Element(_random, Reads.SAME_PLACE),
    "random_integers": Element(_random_integers, Reads.SAME_PLACE),
}

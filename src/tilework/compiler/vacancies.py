"""The temporaries that hold nothing, and which of them best suits a new tensor."""

from bisect import bisect_left, insort
from collections.abc import Iterator
from typing import NamedTuple, TypeAlias

from tilework.ir import Dim, estimated, is_nonnegative

# What a temporary has held: the largest of its fixed sizes, and each symbolic one.
Sizes: TypeAlias = tuple[Dim, ...]

# A buffer of this size costs more than a wait does.
LARGE_BYTES = 1 << 22
_MOST_WASTE = 4
# A search looks this many kinds of temporary up and down from the size that it wants.
_NEAREST = 32


class Vacancy(NamedTuple):
    slot: int
    sizes: Sizes
    # Those that were vacated later have higher numbers.
    turn: int


class Fit(NamedTuple):
    """The least is the nearest in size, and then the last vacated, which may be in the cache."""

    misfit: int
    age: int
    vacancy: Vacancy


class Vacancies:
    def __init__(self) -> None:
        self._stacks: dict[Sizes, list[Vacancy]] = {}
        self._by_size: list[Sizes] = []

    def __iter__(self) -> Iterator[Vacancy]:
        return (vacancy for stack in self._stacks.values() for vacancy in stack)

    def add(self, vacancy: Vacancy) -> None:
        if vacancy.sizes not in self._stacks:
            insort(self._by_size, vacancy.sizes, key=_largest)
        self._stacks.setdefault(vacancy.sizes, []).append(vacancy)

    def best(self, nbytes: Dim, stays: bool) -> Fit | None:
        middle = bisect_left(self._by_size, estimated(nbytes), key=_largest)
        fits = [
            Fit(misfit, -vacancy.turn, vacancy)
            for sizes in self._by_size[max(middle - _NEAREST, 0) : middle + _NEAREST]
            if (misfit := _misfit(sizes, nbytes, stays)) is not None
            for vacancy in self._stacks[sizes][-1:]
        ]
        return min(fits, default=None)

    def take(self, nbytes: Dim, stays: bool) -> Vacancy | None:
        if (fit := self.best(nbytes, stays)) is None:
            return None
        sizes = fit.vacancy.sizes
        self._stacks[sizes].pop()
        if not self._stacks[sizes]:
            first = bisect_left(self._by_size, _largest(sizes), key=_largest)
            del self._stacks[sizes], self._by_size[self._by_size.index(sizes, first)]
        return fit.vacancy


def with_tenant(sizes: Sizes, nbytes: Dim) -> Sizes:
    fixed = [size for size in (*sizes, nbytes) if isinstance(size, int)]
    symbolic = dict.fromkeys(size for size in (*sizes, nbytes) if not isinstance(size, int))
    return (*sorted(fixed)[-1:], *symbolic)


def _largest(sizes: Sizes) -> int:
    return max(map(estimated, sizes))


def _misfit(sizes: Sizes, nbytes: Dim, stays: bool) -> int | None:
    """How ill a temporary that has held these sizes suits another, if it may serve at all."""
    if isinstance(fixed := sizes[0], int) and isinstance(nbytes, int):
        # A small tenant would keep the next large one out.
        most = nbytes + nbytes // 8 if stays else max(_MOST_WASTE * nbytes, LARGE_BYTES)
        return None if fixed > most else abs(fixed - nbytes)
    if nbytes in sizes:
        return 0
    is_comparable = any(is_nonnegative(n - nbytes) or is_nonnegative(nbytes - n) for n in sizes)
    return LARGE_BYTES if is_comparable else None

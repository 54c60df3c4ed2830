"""How far two texts, or two lists of tokens, agree."""

import operator
from collections.abc import Sequence
from itertools import takewhile


def common_length(a: Sequence[object], b: Sequence[object]) -> int:
    """The length of the longest start that they share."""
    return len(a) if a == b else sum(takewhile(bool, map(operator.eq, a, b)))

import itertools
import random

import msgspec
import pytest

from tilework.errors import ArgumentError, ShapeError
from tilework.ir import Dim, ceil_div, evaluate, exact_div, is_nonnegative, symbol, symbols

A, B = symbol("a"), symbol("b")


def random_formula(rng, depth=4):
    if depth == 0:
        return rng.choice(["a", "b", str(rng.randint(-5, 9))])
    left = random_formula(rng, depth - 1)
    operator = rng.choice(["+", "-", "*", "//", "%"])
    divides = operator in ("//", "%")
    right = rng.randint(1, 8) if divides else random_formula(rng, rng.randrange(depth))
    return f"({left} {operator} {right})"


def test_expressions_and_proofs_agree_with_integer_arithmetic():
    rng = random.Random(0)
    for _ in range(300):
        formula = random_formula(rng)
        dim = eval(formula, {"a": A, "b": B})
        proved = is_nonnegative(dim)
        assert msgspec.msgpack.decode(msgspec.msgpack.encode(dim), type=Dim) == dim
        for a, b in itertools.product((0, 1, 2, 7, 64), repeat=2):
            expected = eval(formula, {"a": a, "b": b})
            assert evaluate(dim, {"a": a, "b": b}) == eval(str(dim), {"a": a, "b": b}) == expected
            assert expected >= 0 or not proved, formula


def test_equal_sizes_have_one_form():
    assert (3 * A - 1) // 3 == A - 1
    assert 960 * A // 32 == 30 * A
    assert A // 2 // 3 == (2 * A + 1) // 12 == A // 6
    assert {(A + B) * (A - B)} == {A * A - B * B}
    assert type(A + 2 - A) is int
    assert symbols(A * (B // 2) + 1) == {"a", "b"}


def test_rounding_up_is_provably_enough():
    assert is_nonnegative(ceil_div(A, 16) * 16 - A)
    assert is_nonnegative(A - A // 2)
    assert not is_nonnegative(A - 1)
    assert not is_nonnegative(A - B)


def test_division_is_exact_or_refused():
    assert exact_div(6 * A * B + 3 * A, 3 * A) == 2 * B + 1
    assert exact_div(A * A - 1, A + 1) == A - 1
    assert exact_div(12, 4) == 3
    assert [exact_div(*pair) for pair in [(A, 2), (A, B), (4, A), (A + 1, A), (A, 0)]] == [None] * 5


def test_misuse_is_explained():
    with pytest.raises(ShapeError, match="positive constant"):
        A // B
    with pytest.raises(ShapeError, match="'b' has no value"):
        evaluate(A + B, {"a": 1})
    with pytest.raises(ArgumentError, match="identifier"):
        symbol("a + b")

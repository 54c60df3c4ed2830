import numpy as np
import pytest
import torch
from conformance import assert_same, run

import tilework as tw
from tilework import tile
from tilework.dtypes import DType
from tilework.ops.library.random import threefry

# From Random123's known-answer tests for threefry2x32 with 20 rounds: counter, key, result.
KNOWN_ANSWERS = [
    (0, 0, 0, 0, 0x6B200159, 0x99BA4EFE),
    (*[0xFFFFFFFF] * 4, 0x1CB996FC, 0xBB002BE7),
    (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344, 0xC4923A9C, 0x483DF7A0),
]
COUNT = 100_000


def largest_gap(shares):
    """Kolmogorov and Smirnov's statistic. A uniform sample exceeds 2 once in 1,500 times."""
    shares = np.sort(np.ravel(shares))
    return np.abs(shares - np.linspace(0, 1, len(shares))).max() * np.sqrt(len(shares))


def test_threefry_gives_the_published_answers(device):
    @tile.kernel
    def encrypt(out: tile.Ref, x: tile.Ref) -> None:
        for (i,) in tile.grid(x.shape[0]):
            out[i, 0], out[i, 1] = threefry((x[i, 2], x[i, 3]), (x[i, 0], x[i, 1]))

    answers = np.array(KNOWN_ANSWERS, np.uint32)
    assert_same(
        run(device, tw.custom_op(encrypt, result=lambda x: ((3, 2), x.dtype)), answers),
        answers[:, 4:],
    )


def test_every_device_draws_the_same_numbers(device):
    def draws(seed):
        rng = tw.random.default_rng(seed)
        exact = [rng.random((3, 50), dtype) for dtype in (tw.float32, tw.float64)]
        return *exact, rng.integers(-5, 10**18, 50), rng.standard_normal(50)

    *exact, normal = run(device, draws, np.array(2**40 + 7))
    *expected, expected_normal = draws(2**40 + 7)
    for actual, wanted in zip(exact, expected, strict=True):
        assert_same(actual, wanted.numpy())
    np.testing.assert_array_max_ulp(normal, expected_normal.numpy(), 4)


@pytest.mark.parametrize("dtype", [tw.float32, tw.float64], ids=str)
def test_floats_follow_their_distributions(dtype):
    rng = tw.random.default_rng(0)
    uniform, normal = rng.uniform(2, 6, COUNT, dtype), rng.normal(3, 2, (100, 1000), dtype)
    assert largest_gap((uniform.numpy() - 2) / 4) < 2
    assert largest_gap(torch.special.ndtr(torch.tensor((normal.numpy() - 3) / 2)).numpy()) < 2
    assert largest_gap(np.exp(-rng.exponential(5, COUNT, dtype).numpy() / 5)) < 2
    following = rng.random(COUNT, dtype).numpy()
    rows = np.corrcoef([uniform.numpy(), following, np.roll(following, 1), normal.numpy().ravel()])
    assert np.abs(rows - np.eye(4)).max() < 4 / np.sqrt(COUNT)


@pytest.mark.parametrize("dtype", [x for x in DType if x.is_float and x.bits < 32], ids=str)
def test_a_narrow_uniform_never_reaches_its_upper_end(dtype):
    rng = tw.random.default_rng(0)
    for x, low, high in (rng.random(COUNT, dtype), 0, 1), (rng.uniform(1, 4, COUNT, dtype), 1, 4):
        values = x.numpy().astype(float)
        assert x.dtype is dtype
        assert values.min() == low
        assert values.max() < high


@pytest.mark.parametrize(
    ("low", "high", "dtype"),
    [(0, 3 << 62, tw.uint64), (-(2**63), 2**63, tw.int64), (7, 7 + (3 << 30), tw.uint32)],
)
def test_integers_are_unbiased_over_ranges_where_a_modulus_is_not(low, high, dtype):
    x = tw.random.integers(low, high, COUNT, dtype, seed=0).numpy()
    assert largest_gap((x.astype(float) - low) / (high - low)) < 2
    assert np.abs(np.bincount((x % 3).astype(int)) / COUNT - 1 / 3).max() < 0.006


def test_integers_cover_a_small_range_and_no_more():
    rng = tw.random.default_rng(0)
    assert set(rng.integers(-8, 7, 999, tw.int4, endpoint=True).tolist()) == set(range(-8, 8))
    assert set(rng.integers(3, size=99).tolist()) == {0, 1, 2}
    assert set(rng.integers(2, size=99, dtype=tw.bool).tolist()) == {False, True}


def test_a_seed_repeats_its_draws_which_differ_and_compile_nothing_new(monkeypatch):
    rng = tw.random.default_rng(5)
    first = rng.integers(0, 1000, 20).tolist()
    monkeypatch.delattr(type(tw.runtime.get_device("cpu")), "emit")
    assert tw.random.integers(0, 1000, 20, seed=5).tolist() == first
    others = [rng, tw.random.default_rng(6), tw.random.default_rng()]
    assert all(other.integers(0, 1000, 20).tolist() != first for other in others)
    assert max(rng.integers(-9, -2, 20).tolist()) < -2


def test_a_compiled_draw_takes_a_seed_and_never_repeats_silently():
    rng, x = tw.random.default_rng(0), tw.zeros(8)
    noisy = tw.jit(lambda x, seed: x + tw.random.normal(size=x.shape, seed=seed))
    assert noisy(x, rng.next_seed()).tolist() != noisy(x, rng.next_seed()).tolist()
    with pytest.raises(tw.TraceError, match="next_seed"):
        tw.jit(lambda x: x + tw.random.default_rng().random(8))(x)
    for repeating in (lambda x: x + rng.random(8), lambda x: x + tw.random.random(8)):
        with pytest.raises(tw.TraceError, match="next_seed"):
            tw.trace(repeating, x)


def test_permutations_and_choices_take_from_their_population():
    rng, x = tw.random.default_rng(0), tw.reshape(tw.arange(40), (2, 20))
    order = rng.permutation(20).tolist()
    assert sorted(order) == list(range(20)) != order
    rng.shuffle(x, axis=1)
    assert (x[1] - x[0]).tolist() == [20] * 20
    assert sorted(x[0].tolist()) == list(range(20)) != x[0].tolist()
    assert len(set(rng.choice(x[1], 15, replace=False).tolist()) & set(range(20, 40))) == 15
    chances = [0.2, 0, 0.7, 0.1, 0]
    counts = np.bincount(rng.choice(5, COUNT, p=chances).numpy(), minlength=5)
    np.testing.assert_allclose(counts / COUNT, chances, rtol=0.04)
    assert sorted(rng.choice(5, 3, replace=False, p=chances).tolist()) == [0, 2, 3]


@pytest.mark.parametrize(
    "draw",
    [
        lambda rng: rng.integers(3, 3),
        lambda rng: rng.integers(0, 300, dtype=tw.uint8),
        lambda rng: rng.integers(0.5),
        lambda rng: rng.random(3, tw.int32),
        lambda rng: rng.random(-1),
        lambda rng: rng.normal(scale=-1),
        lambda rng: rng.normal(tw.zeros((2, 3)), size=3),
        lambda rng: rng.choice(3, 4, replace=False),
        lambda rng: rng.choice(2, p=[1.5, -0.5]),
        lambda rng: tw.random.default_rng(2**64),
        lambda rng: tw.random.random(seed=tw.zeros(())),
    ],
)
def test_a_draw_that_makes_no_sense_is_refused(draw):
    with pytest.raises(tw.TileworkError):
        draw(tw.random.default_rng(0))

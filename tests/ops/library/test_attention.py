from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, has_identical_rows, name_of, normal, run

import tilework as tw
from tilework.dtypes import DType, cast


def reference(q, k, v, mask=None, **options):
    q, k, v = (torch.from_numpy(x.astype(np.float64)) for x in (q, k, v))
    if mask is not None:
        mask = torch.from_numpy(mask if mask.dtype == bool else mask.astype(np.float64))
    return torch.nn.functional.scaled_dot_product_attention(q, k, v, mask, **options).numpy()


def paginate(keys, values, page_size):
    """Each request's rows in shuffled pages. All that lies beyond them is NaN, or no page."""
    counts = [-(-len(k) // page_size) for k in keys]
    free = iter(np.random.default_rng(0).permutation(sum(counts) + 1))
    _, heads, width = keys[0].shape
    pages = np.full((2, sum(counts) + 1, heads, page_size, width), np.nan, keys[0].dtype)
    table = np.full((len(keys), max(counts) + 1), -1, np.int32)
    for request, count in enumerate(counts):
        table[request, :count] = [next(free) for _ in range(count)]
        block, place = np.divmod(np.arange(len(keys[request])), page_size)
        pages[0][table[request, block], :, place] = keys[request]
        pages[1][table[request, block], :, place] = values[request]
    return pages[0].swapaxes(2, 3), pages[1], table


@pytest.mark.parametrize(
    ("dtype", "width", "group", "page_size"),
    [
        (DType.FP32, 24, 1, 16),
        (DType.FP16, 64, 3, 64),
        (DType.BF16, 80, 2, 32),
        (DType.FP32, 128, 5, 64),
    ],
    ids=name_of,
)
def test_paged_attention_is_right_however_tokens_are_batched(
    device, dtype, width, group, page_size
):
    # A whole prompt, one new token, none at all, and a later chunk.
    spans = [range(101), range(64, 65), range(3, 3), range(59, 70)]
    keys = [normal(span.stop, 2, width, seed=i, dtype=dtype) for i, span in enumerate(spans)]
    values = [normal(*k.shape, seed=10 + i, dtype=dtype) for i, k in enumerate(keys)]
    key_pages, value_pages, table = paginate(keys, values, page_size)
    positions = np.array([position for span in spans for position in span], np.int32)
    starts = np.cumsum([0, *map(len, spans)], dtype=np.int32)
    q = normal(len(positions), 2 * group, width, seed=20)
    symbolic = {0: {0: "tokens"}, 3: {0: "tokens"}}

    def attend(q, positions, starts):
        arguments = q, key_pages, value_pages, positions, np.array(starts, np.int32), table
        return run(device, tw.nn.paged_attention, *arguments, symbolic=symbolic)

    whole = attend(q, positions, starts)
    for (first, end), k, v in zip(pairwise(starts), keys, values, strict=True):
        sees = np.arange(len(k)) <= positions[first:end, None]
        heads = (x.swapaxes(0, 1) for x in (q[first:end], k, v))
        expected = reference(*heads, sees, enable_gqa=True).swapaxes(0, 1)
        assert_close(whole[first:end], expected, scale=np.abs(v.astype(float)).max())
    for part in (slice(0, 1), slice(63, 64), slice(64, 65), slice(30, 97)):
        alone = attend(q[part], positions[part], [0, *[part.stop - part.start] * 4])
        if has_identical_rows(device):
            assert_same(alone, whole[part])
        else:
            assert_close(alone, whole[part], scale=np.abs(values[0].astype(float)).max())


@pytest.mark.parametrize(("window", "softcap"), [(21, None), (1, None), (None, 1.5)])
def test_paged_attention_keeps_to_its_window_and_caps_its_scores(device, window, softcap):
    k, v, q = normal(90, 1, 16), normal(90, 1, 16, seed=1), normal(30, 2, 16, seed=2)
    positions = np.arange(60, 90, dtype=np.int32)
    key_pages, value_pages, table = paginate([k], [v], 16)
    table[0, : (61 - (window or 61)) // 16] = -1
    scores = q.astype(float).swapaxes(0, 1) @ k[:, 0].T / 4
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    age = positions[:, None] - np.arange(90)
    weights = np.exp(scores) * ((age >= 0) & (age < (window or 90)))
    expected = (weights / weights.sum(-1, keepdims=True) @ v[:, 0]).swapaxes(0, 1)
    attend = partial(tw.nn.paged_attention, window=window, softcap=softcap)
    y = run(device, attend, q, key_pages, value_pages, positions, np.int32([0, 30]), table)
    assert_close(y, expected, scale=np.abs(v).max())


def test_paged_attention_flags_indices_outside_their_tensors(device):
    q, pages = normal(1, 1, 16), normal(2, 1, 16, 16)
    for position, end, page in [(0, 1, 2), (0, 1, -1), (16, 1, 0), (0, 2, 0)]:
        indices = (np.array(x, np.int32) for x in ([position], [0, end], [[page]]))
        with pytest.raises(tw.IndexOutOfRangeError):
            run(device, tw.nn.paged_attention, q, pages, pages, *indices)


@pytest.mark.parametrize("masking", ["none", "causal", "flags", "added"])
def test_attention_matches_torch(device, masking):
    q, k, v = normal(2, 3, 101, 24), normal(2, 1, 270, 24, seed=1), normal(2, 1, 270, 19, seed=2)
    added, causal = normal(3, 101, 270, seed=3), masking == "causal"
    masks = {"flags": [added > 0], "added": [added]}.get(masking, [])
    y = run(device, lambda *inputs: tw.nn.attention(*inputs, causal=causal), q, k, v, *masks)
    assert_close(y, reference(q, k, v, *masks, is_causal=causal), scale=np.abs(v).max())


def test_a_query_that_sees_no_key_gives_zeros(device):
    q, k, mask = normal(3, 8), normal(5, 8, seed=1), np.ones((3, 5), bool)
    mask[1] = False
    y = run(device, tw.nn.attention, q, k, k, mask)
    assert (y[1] == 0).all()
    assert_close(y[::2], reference(q[::2], k, k))


@pytest.mark.parametrize(("transposed", "dtype"), [(True, DType.FP16), (False, DType.BF16)])
def test_write_pages_changes_only_its_slots(device, transposed, dtype):
    pages, rows = normal(4, 3, 16, 24, dtype=dtype), normal(21, 3, 24, seed=1)
    slots = np.random.default_rng(0).permutation(64)[:21].astype(np.int32)
    expected = pages.copy()
    expected[slots // 16, :, slots % 16] = cast(rows, dtype)
    if transposed:
        pages, expected = pages.swapaxes(2, 3), expected.swapaxes(2, 3)

    def write(*inputs):
        return tw.nn.write_pages(*inputs, transposed=transposed)

    assert_same(run(device, write, pages, rows, slots, donate={0: 0}), expected)
    for slots[-1] in (64, -1):
        with pytest.raises(tw.IndexOutOfRangeError):
            run(device, write, pages, rows, slots, donate={0: 0})


@pytest.mark.parametrize(("width", "dtype"), [(24, DType.FP32), (64, DType.FP32), (80, DType.BF16)])
def test_rope_multiplies_by_a_complex_phase(device, width, dtype):
    x, half = normal(5, 3, width, dtype=dtype), width // 2
    cos, sin = normal(5, half, seed=1), normal(5, half, seed=2)
    pairs = x[..., :half].astype(float) + 1j * x[..., half:].astype(float)
    turned = pairs * (cos + 1j * sin)[:, None]
    assert_close(
        run(device, tw.nn.rope, x, cos, sin), np.concatenate([turned.real, turned.imag], -1)
    )

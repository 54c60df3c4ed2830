from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch
from conformance import assert_close, assert_same, has_identical_rows, name_of, normal, run

import tilework as tw
from tilework.dtypes import DType, cast
from tilework.ir import symbol
from tilework.nn.kv_cache import LayerCache, Placement
from tilework.tensor.compiling.frozen import Frozen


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


def causal_reference(q, k, v, window=None, softcap=None):
    """For one request's rows [T, H, D]. PyTorch's own function has no cap."""
    k, v = (x.repeat(q.shape[1] // x.shape[1], 1).astype(float) for x in (k, v))
    scores = np.einsum("ihd,jhd->hij", q, k) / np.sqrt(q.shape[2])
    scores = softcap * np.tanh(scores / softcap) if softcap else scores
    age = np.arange(len(q))[:, None] - np.arange(len(q))
    weights = np.exp(scores) * ((age >= 0) & (age < (window or len(q))))
    return np.einsum("hij,jhd->ihd", weights / weights.sum(-1, keepdims=True), v)


def test_paged_attention_caps_its_scores_and_reads_no_page_before_its_window(device):
    q, k, v = normal(90, 2, 16), normal(90, 1, 16, seed=1), normal(90, 1, 16, seed=2)
    key_pages, value_pages, table = paginate([k], [v], 16)
    table[0, :3] = -1
    placement = np.arange(68, 90, dtype=np.int32), np.int32([0, 22]), table
    attend = partial(tw.nn.paged_attention, window=21, softcap=1.5)
    y = run(device, attend, q[68:], key_pages, value_pages, *placement)
    assert_close(y, causal_reference(q, k, v, 21, 1.5)[68:], scale=np.abs(v).max())


def attend_in_chunks(device, dtype, q, k, v, ends, page_size=64, **options):
    """One request through a `LayerCache`, whose shuffled pages start out full of rubbish."""
    count = -(-len(q) // page_size)
    rng = np.random.default_rng(0)
    table = rng.permutation(count).astype(np.int32)
    specs = LayerCache.specs(count, page_size, *k.shape[1:], dtype)
    pages = [cast(rng.integers(-128, 128, spec.shape), dtype) for spec in specs]
    pages = [tw.asarray(x, device=device) for x in pages]

    @tw.jit(symbolic={i: {0: "tokens"} for i in range(2, 7)}, donate={0: 0, 1: 1})
    def step(keys, values, q, k, v, *placement):
        cache = LayerCache(keys, values, Placement(*placement))
        y = cache.attend(q, k, v, **options)
        return cache.keys, cache.values, y

    results = []
    for first, end in pairwise([0, *ends]):
        positions = np.arange(first, end, dtype=np.int32)
        slots = table[positions // page_size] * page_size + positions % page_size
        rows = (x[first:end] for x in (q, k, v))
        arguments = *rows, positions, slots, np.int32([0, end - first]), table[None]
        *pages, y = step(*pages, *(tw.asarray(x, device=device) for x in arguments))
        results.append(y.numpy())
    return np.concatenate(results)


@pytest.mark.parametrize(
    ("dtype", "width", "group", "options", "error"),
    [
        (DType.INT16, 64, 3, {}, 2**-10),
        (DType.INT8, 96, 1, {"window": 70, "softcap": 2.0}, 2**-5),
        (DType.FP16, 16, 2, {"window": 150}, 2**-10),
    ],
    ids=["int16", "int8", "float16"],
)
def test_a_narrow_cache_is_accurate_and_blind_to_chunks(
    device, dtype, width, group, options, error
):
    q, k, v = (normal(330, heads, width, seed=i) for i, heads in enumerate((2 * group, 2, 2)))
    # Values differ widely in size, and the first are all zeros.
    v *= np.exp(normal(330, 2, 1, seed=3))
    v[:2] = 0
    attend = partial(attend_in_chunks, device, dtype, q, k, v, **options)
    # Threads share out the pages of the short chunks.
    whole, chunked = attend([330]), attend([1, 64, 255, 256, 257, 318, 324, 329, 330])
    expected = causal_reference(q, k, v, **options)
    for y in (whole, chunked):
        assert np.linalg.norm(y - expected) < error * np.linalg.norm(expected)
    if has_identical_rows(device):
        assert_same(chunked, whole)


def test_the_largest_codes_overflow_no_sum_and_a_nan_reaches_only_later_tokens(device):
    q, k, v = np.ones((3, 70, 1, 70), np.float32) * np.float32([1, 1, 3e4])[:, None, None, None]
    # The second key opposes the query, and so would win if either score wrapped around.
    k[1], v[1] = -1, 0
    k[68, 0, 5] = v[69, 0, 5] = np.nan if has_identical_rows(device) else 1
    y = attend_in_chunks(device, DType.INT16, q, k, v, [70])
    np.testing.assert_allclose(y[:68], 3e4, rtol=2**-11)
    assert np.isnan(y[68:]).all() or not has_identical_rows(device)


@pytest.mark.parametrize(
    ("shape", "dtype", "options", "message"),
    [
        ((1, 1, 17, 16), tw.int32, {}, "Use floats, int8 or int16"),
        ((1, 1, 16, 16), tw.int8, {}, "D and S even"),
        ((1, 1, 16, 16), tw.float32, {"window": 0}, "window cannot be 0"),
        ((1, 1, 16, 16), tw.float32, {"softcap": -1}, "softcap cannot be -1"),
    ],
)
def test_unusable_pages_and_options_are_errors(shape, dtype, options, message):
    pages = tw.zeros(shape, dtype=dtype)
    indices = (tw.zeros(size, dtype=tw.int32) for size in (1, 2, (1, 1)))
    with pytest.raises(tw.TileworkError, match=message):
        tw.nn.paged_attention(tw.zeros((1, 1, 16)), pages, pages, *indices, **options)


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


def test_an_added_mask_of_the_lowest_number_leaves_a_row_its_plain_mean(device):
    q, k, mask = normal(3, 8), normal(300, 8, seed=1), np.zeros((3, 300), np.float32)
    mask[0, :290] = mask[1] = DType.FP32.min

    def attend(*inputs):
        return [tw.nn.attention(*inputs, causal=causal) for causal in (False, True)]

    whole, causal = run(device, attend, q, k, k, mask)
    assert_close(whole, reference(q, k, k, mask))
    assert_close(whole[1], k.mean(0), scale=1)
    assert_close(causal, reference(q, k, k, np.where(np.tri(3, 300), mask, -np.inf)))


def test_ragged_attention_keeps_each_text_to_itself(device):
    starts, firsts = np.int32([0, 270, 271, 271, 290]), np.int32([0, 1, 2, 2, 3])
    q, k, v = normal(290, 2, 32), normal(290, 2, 32, seed=1), normal(290, 2, 20, seed=2)
    bias = normal(2, 539, seed=3)

    def attend(q, k, v, leaders, bias, starts, firsts):
        alone = tw.nn.ragged_attention(leaders, k, v, starts, query_starts=firsts)
        return tw.nn.ragged_attention(q, k, v, starts, bias), alone

    symbolic = {i: {0: "tokens"} for i in range(3)}
    leaders = q[[0, 270, 271]]
    y, alone = run(device, attend, q, k, v, leaders, bias, starts, firsts, symbolic=symbolic)
    for text, (start, end) in enumerate([(0, 270), (270, 271), (271, 290)]):
        heads, places = [x[start:end].swapaxes(0, 1) for x in (q, k, v)], np.arange(end - start)
        expected = reference(*heads, bias[:, 269 + places - places[:, None]]).swapaxes(0, 1)
        assert_close(y[start:end], expected, scale=np.abs(v).max())
        assert_close(alone[text], reference(*heads)[:, 0], scale=np.abs(v).max())
    for wrong in ([0, 271, 271, 271, 290], [0, 270, 271, 271, 291]):
        with pytest.raises(tw.IndexOutOfRangeError):
            run(device, attend, q, k, v, leaders, bias, np.int32(wrong), firsts, symbolic=symbolic)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_one_attention_kernel_serves_every_length(device, precision):
    def attend(inputs, _):
        q, k, v = (x.reshape((-1, 2, 32)).permute_dims((1, 0, 2)) for x in inputs)
        return [tw.nn.attention(q, k, v).permute_dims((1, 0, 2))]

    specs = [tw.TensorSpec((symbol(name), 64), DType.FP32) for name in ("queries", "keys", "keys")]
    frozen = Frozen.compile(attend, specs, [], device=device, precision=precision)
    assert len(frozen.program.costs) == 1
    for lengths in [(1, 1, 1), (1, 77, 77), (5, 16, 16), (47, 33, 33), (267, 307, 307)]:
        inputs = [normal(length, 64, seed=i) for i, length in enumerate(lengths)]
        (y,) = frozen(*(tw.asarray(x, device=device) for x in inputs))
        expected = reference(*(x.reshape(-1, 2, 32).swapaxes(0, 1) for x in inputs))
        assert_close(y.numpy().swapaxes(0, 1), expected, scale=4 if precision == "fp32" else 2**14)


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


@pytest.mark.parametrize(
    ("width", "half", "dtype"),
    [(24, 12, DType.FP32), (64, 32, DType.FP32), (80, 40, DType.BF16), (128, 48, DType.FP32)],
)
def test_rope_multiplies_by_a_complex_phase(device, width, half, dtype):
    x = normal(5, 3, width, dtype=dtype)
    cos, sin = normal(5, half, seed=1), normal(5, half, seed=2)
    real, imaginary, rest = np.split(x.astype(float), [half, 2 * half], -1)
    turned = (real + 1j * imaginary) * (cos + 1j * sin)[:, None]
    expected = np.concatenate([turned.real, turned.imag, rest], -1)
    assert_close(run(device, tw.nn.rope, x, cos, sin), expected)

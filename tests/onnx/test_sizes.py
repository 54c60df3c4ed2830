"""Dynamic axes, shape arithmetic, and sizes that depend on data."""

import itertools

import numpy as np
import pytest
from onnx_models import check, floats, integers, nothing_is_compiled, parse

import tilework as tw


def test_shape_arithmetic_folds_into_one_program_that_loading_compiles(device):
    model = parse(
        """(float[b, n, 6] x) => (float[?, ?, ?] y, int64[?] sizes, float[?] steps) {
            shape = Shape(x)
            narrow = Cast<to = 6>(shape)
            wide = Cast<to = 7>(narrow)
            b = Gather(wide, first)
            n = Gather(wide, second)
            half = Div(n, two)
            heads = Mul(n, two)
            sizes = Concat<axis = 0>(b, heads, rest)
            is_rest = Equal(sizes, rest)
            filled = Where(is_rest, second, sizes)
            split = Reshape(x, sizes)
            y = Expand(split, filled)
            count = Squeeze(half)
            limit = Cast<to = 1>(count)
            steps = Range(start, limit, step)
        }""",
        first=integers(0),
        second=integers(1),
        two=integers(2),
        rest=integers(-1),
        start=np.float32(0),
        step=np.float32(1),
    )
    session = tw.onnx.load(model, device=device)
    with nothing_is_compiled():
        session.run(None, {"x": floats(2, 5, 6)})
    check(model, *({"x": floats(b, n, 6)} for b, n in [(2, 5), (1, 1), (4, 4)]), device=device)


@pytest.mark.parametrize("declared", ["n, n", "?, ?", "n, m"])
def test_sizes_that_differ_or_broadcast_are_right_whatever_they_are_called(declared):
    model = parse(
        f"""(float[{declared}] x, float[{declared}] y) => (float[?, ?] z, float[?, ?] joined) {{
            z = Add(x, y)
            joined = Concat<axis = 0>(z, z)
        }}"""
    )
    shapes = (
        [(3, 3), (3, 3)],
        [(5, 5), (5, 5)],
        [(3, 4), (3, 4)],
        [(1, 4), (3, 1)],
        [(3, 4), (1, 1)],
    )
    first, second, *others = ({"x": floats(*x), "y": floats(*y)} for x, y in shapes)
    session = check(model, first, second, then=others)
    with pytest.raises(tw.ShapeError, match=r"'x': \[3, 4\].*Add.*4 and 5"):
        session.run(None, {"x": floats(3, 4), "y": floats(3, 5)})


def test_an_axis_that_a_weight_fixes_leaves_the_others_dynamic():
    model = parse(
        """(float[b, c, h, w] x) => (float[?, ?, ?, ?] y) {
            small = Conv<strides = [2, 2], pads = [1, 1, 1, 1]>(x, weight)
            large = DepthToSpace<blocksize = 2>(small)
            y = Add(large, x)
        }""",
        weight=floats(8, 2, 3, 3),
    )
    check(model, {"x": floats(2, 2, 8, 6)}, {"x": floats(1, 2, 4, 10)})


BOUNDS = [-(2**63), -7, -3, -1, 0, 1, 3, 7, 2**31 - 1]


@pytest.mark.parametrize("step", [1, 2, -1])
def test_slices_clamp_on_axes_of_any_length(step):
    pairs = list(itertools.product(BOUNDS, BOUNDS))[::4]
    outputs = ", ".join(f"float[?] y{i}" for i in range(len(pairs)))
    nodes = " ".join(f"y{i} = Slice(x, a{i}, b{i}, axis, step)" for i in range(len(pairs)))
    bounds = {
        f"{name}{i}": integers(bound)
        for i, pair in enumerate(pairs)
        for name, bound in zip("ab", pair, strict=True)
    }
    text = f"(float[n] x) => ({outputs}) {{ {nodes} }}"
    model = parse(text, axis=integers(0), step=integers(step), **bounds)
    check(model, *({"x": floats(n)} for n in (20, 9, 12)), then=[{"x": floats(n)} for n in (5, 1)])


@pytest.mark.parametrize("are_inputs", [False, True])
def test_slices_take_the_extreme_integers_as_steps_and_ends(are_inputs):
    most = 2**63 - 1
    declared = ", int64[1] a, int64[1] b, int64[1] step" if are_inputs else ""
    text = f"(float[n] x {declared}) => (y) {{ y = Slice(x, a, b, axis, step) }}"
    for a, b, step in (0, 3, most), (2, 2, most), (5, 1, -most), (5, most, -1):
        bounds = {"a": integers(a), "b": integers(b), "step": integers(step)}
        fed, stored = (bounds, {}) if are_inputs else ({}, bounds)
        check(parse(text, axis=integers(0), **stored), {"x": floats(7), **fed})


def test_a_range_of_fractions_has_one_length_whether_or_not_it_is_constant():
    model = parse(
        "(float a, float b, float step) => (y, z) { y = Range(a, b, step) z = Range(c, d, e) }",
        c=np.float32(0),
        d=np.float32(0.3),
        e=np.float32(0.1),
    )
    triples = np.float32(
        [[0, 0.3, 0.1], [0, 0.9, 0.3], [0.1, 1, 0.3], [0.1, 0.7, 0.2], [1, 0, -0.1]]
    )
    check(model, *(dict(zip(["a", "b", "step"], map(np.asarray, x), strict=True)) for x in triples))


@pytest.mark.parametrize(
    ("node", "length", "message"),
    [
        ("y = Gather<axis = 2>(x, five)", 3, "Gather.*5"),
        ("y = Conv(x, weight)", 1, r"Conv.*\[1, 1, 1\]"),
        ("y, places = TopK(x, k)", 3, "TopK.*4 of 3"),
        ("y = ArgMax<axis = 2>(x)", 0, "ArgMax.*empty"),
    ],
)
def test_an_axis_that_is_too_short_is_an_error_that_names_the_node(node, length, message):
    constants = {"five": np.int64(5), "weight": floats(2, 1, 4), "k": integers(4)}
    model = parse(f"(float[1, 1, n] x) => (y) {{ {node} }}", **constants)
    session = check(model, {"x": floats(1, 1, 9)})
    with pytest.raises(tw.ShapeError, match=message):
        session.run(None, {"x": floats(1, 1, length)})
    with nothing_is_compiled():
        session.run(None, {"x": floats(1, 1, 7)})


def test_a_clamp_compiles_nothing_when_it_starts_to_bind():
    model = parse(
        "(float[n] x) => (y, z) { y = Slice(x, zero, ten) z = Slice(x, ten, end) }",
        zero=integers(0),
        ten=integers(10),
        end=integers(2**63 - 1),
    )
    check(model, *({"x": floats(n)} for n in (20, 10, 4, 1, 0)))


def test_a_scale_that_no_float_holds_exactly_keeps_an_axis_dynamic():
    model = parse(
        """(float[1, 1, n] x) => (y, z) {
            long = Resize(x, "", up)
            short = Resize<mode = "linear">(long, "", down)
            y = Add(x, short)
            z = Resize<mode = "linear">(x, "", odd)
        }""",
        up=np.float32([1, 1, 300]),
        down=np.float32([1, 1, 1 / 300]),
        odd=np.float32([1, 1, 0.7]),
    )
    check(model, *({"x": floats(1, 1, n)} for n in (13, 10, 29, 50)))


def test_shapes_that_are_inputs_compile_nothing_when_they_change():
    model = parse(
        """(float[n] x, int64[2] shape, int64[4] pads, int64[2] counts, float limit)
        => (float[?, ?] y, float[?] steps) {
            matrix = Reshape(x, shape)
            padded = Pad(matrix, pads)
            y = Tile(padded, counts)
            steps = Range(start, limit, step)
        }""",
        start=np.float32(0.5),
        step=np.float32(0.75),
    )

    def feed(n, shape, pads, counts, limit):
        sizes = {"shape": integers(*shape), "pads": integers(*pads), "counts": integers(*counts)}
        return {"x": floats(n), "limit": np.array(limit, np.float32), **sizes}

    check(
        model,
        feed(12, (3, -1), (1, 0, 2, -1), (2, 1), 4.0),
        feed(20, (4, -1), (0, 3, 1, -2), (1, 3), 9.1),
        then=[feed(6, (2, 3), (0, 0, 0, 0), (1, 1), -1.0)],
    )


def test_counts_of_data_compile_nothing_when_they_change(device):
    model = parse(
        """(float[n, 3] x) => (float[?] y, float[?] z, int64[?, ?] places) {
            mask = Greater(x, zero)
            places = NonZero(mask)
            rows = Transpose(places)
            picked = GatherND(x, rows)
            flat = Reshape(mask, rest)
            kept = Compress(x, flat)
            y = Mul(picked, kept)
            z = Relu(y)
        }""",
        zero=np.float32(0),
        rest=integers(-1),
    )
    feeds = [{"x": x} for x in (floats(4, 3), floats(9, 3), -np.abs(floats(2, 3)))]
    check(model, *feeds, device=device)


@pytest.mark.parametrize("options", ["axis = 0, sorted = 0", "axis = 1, sorted = 1"])
def test_unique_slices_of_a_dynamic_matrix(options):
    model = parse(
        f"""(float[n, m] x) => (float[?, ?] y, int64[?] first, int64[?] inverse, int64[?] counts) {{
            y, first, inverse, counts = Unique<{options}>(x)
        }}"""
    )
    check(model, *({"x": np.sign(floats(*shape))} for shape in [(12, 3), (3, 14)]))


def test_integer_arithmetic_on_sizes_truncates_as_onnx_does():
    model = parse(
        """(float[n, m] x) => (quotient, modulus, least, less, moved) {
            n = Shape<end = 1>(x)
            m = Shape<start = 1>(x)
            gap = Sub(n, seven)
            quotient = Div(gap, m)
            modulus = Mod(gap, m)
            least = Min(gap, m)
            less = Less(n, m)
            places = Cast<to = 7>(x)
            moved = Add(places, gap)
        }""",
        seven=integers(7),
    )
    first, *others = ({"x": floats(n, m)} for n, m in itertools.product((20, 2, 7, 9), (3, 4)))
    check(model, first, then=others)


def test_an_index_out_of_range_is_an_error():
    model = parse("(int64[n] i) => (float[?, 2] y) { y = Gather(table, i) }", table=floats(3, 2))
    session = check(model, {"i": integers(-3, 2)})
    with pytest.raises(tw.IndexOutOfRangeError):
        session.run(None, {"i": integers(3)})


def test_the_maximum_of_a_slice_that_turns_out_empty_is_the_least_value():
    text = "(float[n] x) => (y) { tail = Slice(x, a, b) y = ReduceMax(tail) }"
    model = parse(text, a=integers(5), b=integers(99))
    check(model, {"x": floats(9)}, then=[{"x": floats(4)}])

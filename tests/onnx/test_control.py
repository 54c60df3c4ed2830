"""Branches, loops and functions."""

import numpy as np
import pytest
from onnx_models import check, floats, integers, parse

import tilework as tw


def test_a_branch_on_data_runs_only_the_side_that_is_taken():
    model = parse(
        """(float[n] x, int64[1] i) => (float[?] y) {
            total = ReduceSum<keepdims = 0>(x)
            positive = Greater(total, one)
            chosen = If(positive) <
                then_branch = g () => (float[?] a) { a = Gather(x, i) },
                else_branch = g () => (float[?] a) { a = Concat<axis = 0>(x, x) }
            >
            y = Add(chosen, total)
        }""",
        one=np.float32(1),
    )
    taken = [{"x": np.full(n, 2, np.float32), "i": integers(1)} for n in (3, 5)]
    check(model, *taken, then=[{"x": -np.abs(floats(4)), "i": integers(99)}])


def test_a_branch_on_a_size_follows_it():
    model = parse(
        """(float[n, 2] x) => (y) {
            n = Shape<end = 1>(x)
            single = Equal(n, one)
            y = If(single) <
                then_branch = g () => (a) { a = Squeeze(x) },
                else_branch = g () => (a) { a = Identity(x) }
            >
        }""",
        one=integers(1),
    )
    check(model, {"x": floats(3, 2)}, {"x": floats(5, 2)}, then=[{"x": floats(1, 2)}])


def test_a_loop_whose_state_grows_compiles_nothing_for_more_turns(device):
    model = parse(
        """(float[n, 4] x, int64 limit, float enough) => (float[?, 4] rows, float[?] totals) {
            rows, totals = Loop(limit, yes, x) <
                body = g (int64 i, bool going, float[?, 4] before)
                => (bool again, float[?, 4] after, float total) {
                    last = Gather(before, i)
                    product = MatMul(last, weight)
                    row = Unsqueeze(product, axis)
                    after = Concat<axis = 0>(before, row)
                    total = ReduceL1<keepdims = 0>(after)
                    again = Less(total, enough)
                }
            >
        }""",
        yes=True,
        axis=integers(0),
        weight=floats(4, 4) / 2,
    )

    def feed(n, limit, enough):
        return {"x": floats(n, 4), "limit": np.array(limit), "enough": np.array(enough, np.float32)}

    stopped = [feed(2, 100, 20), feed(2, 0, 1)]
    check(model, feed(2, 3, 1e9), feed(1, 12, 1e9), then=stopped, device=device)


def test_loops_nest_and_swap_their_variables():
    model = parse(
        """(float[n] x, float[n] y, int64 limit) => (float[?] a, float[?] b, int64[?] counts) {
            a, b, counts = Loop(limit, "", x, y) <
                body = g (int64 i, bool c, float[?] p, float[?] q)
                => (bool d, float[?] same, float[?] r, int64 count) {
                    d = Identity(c)
                    same = Identity(q)
                    r, count = Loop(i, "", p, i) <
                        body = g (int64 j, bool e, float[?] s, int64 k)
                        => (bool f, float[?] t, int64 l) {
                            f = Identity(e)
                            t = Add(s, x)
                            l = Add(k, j)
                        }
                    >
                }
            >
        }"""
    )
    feeds = [{"x": floats(n), "y": -floats(n) / 2, "limit": np.array(n + 1)} for n in (3, 6)]
    check(model, *feeds)


def test_a_scan_runs_along_any_axis_in_either_direction():
    model = parse(
        """(float[b] first, float[b, n] x, float[n, b] y) => (float[?] last, float[?, ?] sums) {
            last, sums = Scan(first, x, y) <
                num_scan_inputs = 2, scan_input_axes = [-1, 0], scan_input_directions = [1, 0],
                scan_output_axes = [1], scan_output_directions = [1],
                body = g (float[?] total, float[?] p, float[?] q) => (float[?] next, float[?] sum) {
                    product = Mul(p, q)
                    next = Add(total, product)
                    sum = Neg(next)
                }
            >
        }"""
    )
    sizes = (2, 5), (3, 1), (4, 9)
    check(model, *({"first": floats(b), "x": floats(b, n), "y": floats(n, b)} for b, n in sizes))


def test_functions_take_attributes_and_call_each_other():
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    model = parse(
        f"""(float[n] x) => (float[?] y) {{
            a = local.Twice<slope = 0.5>(x)
            y = local.Leak(a)
        }}
        {header} Leak <alpha: float = 0.25> (x) => (y) {{
            a = LeakyRelu<alpha: float = @alpha>(x)
            is_set = Cast<to = 9>(a)
            y = Compress(a, is_set)
        }}
        {header} Twice <slope> (x) => (y) {{
            a = LeakyRelu<alpha: float = @slope>(x)
            y = local.Leak<alpha: float = @slope>(a)
        }}"""
    )
    (y,) = tw.onnx.load(model).run(None, {"x": [3, 0, -16]})
    assert y.tolist() == [3, -1]


def test_a_function_that_calls_itself_is_an_error():
    model = parse(
        """(float[n] x) => (float[?] y) { y = local.Again(x) }
        <domain: "local", opset_import: ["local" : 1]> Again (x) => (y) { y = local.Again(x) }"""
    )
    with pytest.raises(tw.FormatError, match="calls itself"):
        tw.onnx.load(model)


def test_an_operator_without_a_row_runs_as_the_standard_defines_it(monkeypatch):
    from tilework.onnx.operators.table import OPERATORS

    for name in ("HardSwish", "LayerNormalization", "CenterCropPad"):
        monkeypatch.delitem(OPERATORS, ("", name))
    model = parse(
        """(float[n, 4] x, int64[2] shape) => (float[?, ?] y) {
            a = HardSwish(x)
            b = LayerNormalization<epsilon = 0.5>(a, scale)
            y = CenterCropPad(b, shape)
        }""",
        scale=floats(4),
    )
    check(model, *({"x": floats(n, 4), "shape": integers(n + 2, 3)} for n in (3, 6)))

"""What `grad` and its relatives promise, whatever the rules are."""

import copy
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from conformance import normal
from conformance.devices import build_cpu

import tilework as tw
from tilework import nn, tile
from tilework.compiler import compilation_count, compile_graph
from tilework.runtime import get_device

either_way = pytest.mark.parametrize("compiled", [lambda f: f, tw.jit], ids=["eager", "jit"])


def vector(*values):
    return tw.asarray(values, dtype=tw.float32)


def squares(x):
    return (x * x).sum()


def operations(function, *arguments):
    return [op.name for op in tw.trace(function, *arguments).operations]


# Arguments and results


@either_way
def test_one_tensor_passed_twice_gets_two_gradients(compiled):
    p = tw.asarray(5.0)
    for q in (p, p.copy(), tw.asarray(5.0)):
        gradients = compiled(tw.grad(lambda p, q: p + 2 * q, (0, 1)))(p, q)
        assert [x.item() for x in gradients] == [1, 2]


def test_a_tensor_that_is_also_captured_counts_only_as_the_argument():
    x = vector(3)
    assert tw.grad(lambda y: (x * y).sum())(x).tolist() == [3]


@either_way
def test_a_gradient_has_its_containers_structure(compiled):
    @dataclass
    class Pair:
        used: tw.Tensor
        unused: tw.Tensor
        name: str = "pair"

    def loss(scale, tree, *, shift):
        return squares(tree["a"][0]) * scale + tree["b"].used.sum() + shift, {"count": 2}

    tree = {"a": [vector(1, 2), None], "b": Pair(vector(3), vector(4, 5))}
    (value, aux), gradient = compiled(tw.value_and_grad(loss, -1, has_aux=True))(3, tree, shift=1)
    assert (value.item(), aux) == (19, {"count": 2})
    assert (gradient["a"][0].tolist(), gradient["a"][1]) == ([6, 12], None)
    assert (gradient["b"].used.tolist(), gradient["b"].unused.tolist()) == ([1], [0, 0])


def test_python_floats_and_arrays_are_differentiated_as_tensors():
    of_number, of_array = tw.grad(lambda a, x: a * squares(x), (0, 1))(2.0, np.float32([3]))
    assert (of_number.item(), of_array.tolist()) == (9, [12])


def test_a_result_may_be_the_argument_or_owe_it_nothing():
    assert tw.grad(lambda x: x)(2.0).item() == 1
    assert tw.grad(lambda x: tw.ones(()))(2.0).item() == 0


@either_way
def test_a_modules_gradient_is_that_of_its_trainable_parameters(compiled):
    class Net(nn.Module):
        def __init__(self):
            self.tied = self.again = vector(2)
            self.equal, self.frozen, self.unused = self.tied.copy(), vector(5), vector(7)
            self.register_buffer("calls", vector(0))

        def __call__(self):
            self.calls += self.tied
            return (self.tied * self.again * self.equal * self.frozen).sum()

    net = Net().freeze("frozen")
    step = compiled(lambda: tw.grad(lambda model: model())(net))
    for _ in range(2):
        gradients = {name: x.item() for name, x in step().items()}
        assert gradients == {"tied": 40, "equal": 20, "unused": 0}
    assert net.calls.item() == 4


def test_a_module_is_left_as_it_was_even_by_an_error():
    layer = nn.Linear(2, 2)
    before = [x.value for x in layer.parameters()]
    with pytest.raises(tw.ShapeError):
        tw.grad(lambda model: model(tw.ones(3)))(layer)
    assert [x.value for x in layer.parameters()] == before
    assert tw.grad(lambda model: model(tw.ones(2)).sum())(layer)["bias"].tolist() == [1, 1]


@either_way
def test_a_write_to_an_argument_is_differentiated_and_takes_effect(compiled):
    def loss(x):
        x[0] = x[1] * 3
        return squares(x)

    x = vector(1, 2)
    assert compiled(tw.grad(loss))(x).tolist() == [0, 40]
    assert x.tolist() == [6, 2]


def test_what_a_function_leaves_behind_shares_the_gradients_forward_pass():
    def step(x):
        seen = []

        def loss(x):
            seen.append(tw.exp(nn.attention(x * 2, x, x)))
            return seen[0].sum()

        return tw.grad(loss)(x), seen

    names = operations(step, tw.ones((4, 8)))
    assert [names.count(x) for x in ("attention", "attention_with_statistics", "exp")] == [0, 1, 1]


def test_vjp_pulls_back_any_gradients_of_any_results():
    result, pull_back, aux = tw.vjp(
        lambda x, y: ({"product": x * y, "x": x}, "aux"), vector(1, 2), vector(3), has_aux=True
    )
    assert (result["product"].tolist(), aux) == ([3, 6], "aux")
    for scale in (1, 2):
        gradients = pull_back({"product": vector(scale, 0), "x": vector(0, 1)})
        assert [x.tolist() for x in gradients] == [[3 * scale, 1], [scale]]
    with pytest.raises(tw.ArgumentError, match="structure"):
        pull_back(vector(1, 1))
    with pytest.raises(tw.ShapeError, match="cannot have a gradient"):
        pull_back({"product": vector(1), "x": vector(0, 1)})


# Nesting


@either_way
def test_gradients_nest_without_confusing_their_subjects(compiled):
    def outer(x):
        return x * tw.grad(lambda y: x + y)(x) + tw.grad(lambda y: x * x * y)(1.0)

    assert compiled(tw.grad(outer))(tw.asarray(3.0)).item() == 7
    third = compiled(tw.grad(tw.grad(tw.grad(tw.sin))))
    assert third(tw.asarray(1.0)).item() == pytest.approx(-np.cos(1))


def test_an_inner_gradients_value_and_pull_back_are_differentiable():
    def outer(x):
        cube, pull_back = tw.vjp(lambda y: y**3, x)
        return cube + pull_back(x)[0]

    assert tw.grad(outer)(2.0).item() == 48


def test_a_gradient_flows_through_compiled_functions_and_graphs():
    weight, x = vector(3, 4), vector(1, 2)
    fast = tw.jit(lambda x: squares(x * weight))
    fast(x)
    graph = tw.trace(lambda x: (x * weight * tw.stop_gradient(x) + tw.ones(2)).sum(), x)
    assert tw.grad(fast)(x).tolist() == [18, 64]
    assert tw.grad(tw.ir.Graph.from_bytes(graph.to_bytes()))(x).tolist() == [3, 8]


def test_a_gradient_is_a_graph_that_can_be_saved():
    def loss(x):
        return (x / tw.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)).cumprod(0).sum()

    graph = tw.ir.Graph.from_bytes(tw.trace(tw.grad(loss), x := vector(1, 2)).to_bytes())
    assert graph(x).tolist() == tw.grad(loss)(x).tolist()


# Outside `jit`


def test_a_function_can_read_its_tensors_and_branch_on_them():
    def halved_until_small(x):
        while squares(x := tw.sin(x) * 0.5) > 0.01:
            assert "Tensor" in repr(x)
        return x[x > 0].sum()

    expected, value = 1.0, 1.0
    for _ in range(4):
        expected, value = expected * np.cos(value) / 2, np.sin(value) / 2
    assert tw.grad(halved_until_small)(vector(1, -1)).tolist() == pytest.approx([expected, 0])
    assert tw.grad(tw.grad(lambda x: y * x if (y := x * x) > 1 else x))(2.0).item() == 12


def test_a_constant_that_is_overwritten_later_keeps_its_part_in_the_gradient():
    factors = tw.asarray(np.full(1 << 15, 2, np.float32))

    def loss(x):
        total = (x * factors).sum()
        assert total > 0
        factors[0] = 9
        assert factors[0] == 9
        return total

    assert tw.grad(loss)(tw.ones(1 << 15))[0].item() == 2


def test_repeated_calls_neither_compile_nor_leak():
    w, x = tw.asarray(normal(4, 4)), tw.asarray(normal(3, 4))

    def loss(w, scale):
        y = x
        for _ in range(60):
            y = tw.tanh(nn.linear(y, w) * scale)
        return squares(y)

    counts, values = [], []
    gc.disable()
    try:
        for step in range(6):
            value, gradient = tw.value_and_grad(loss)(w, 1 + step / 10)
            values.append(weakref.ref(w.value))
            w = w - 0.01 * gradient
            assert np.isfinite(value.item())
            counts.append(compilation_count())
        assert counts[1] == counts[-1]
        assert [value() for value in values[:-1]] == [None] * 5
    finally:
        gc.enable()


def test_a_new_temperature_in_attention_that_is_spelled_out_compiles_nothing():
    gradient = tw.grad(lambda x, temperature: squares(nn.softmax(x @ x.T / temperature) @ x))
    x = tw.asarray(normal(3, 4))
    gradient(x, 0.7)
    before = compilation_count()
    gradient(x, 0.9)
    assert compilation_count() == before


def test_long_chains_and_wide_joins_are_differentiated():
    def chained(x):
        for _ in range(3000):
            x = -x
        return x

    assert operations(tw.grad(chained), tw.ones(())).count("negative") == 3000
    assert tw.grad(lambda x: tw.stack([x] * 20).sum())(vector(1)).tolist() == [20]


def test_a_gradient_follows_its_tensors_into_other_threads():
    with ThreadPoolExecutor(1) as pool:
        gradient = tw.grad(lambda x: pool.submit(squares, x * 2).result())(vector(1))
    assert gradient.tolist() == [8]


def test_two_threads_cannot_differentiate_one_module_at_once():
    layer, errors = nn.Linear(1, 1), []
    own = copy.deepcopy(layer)

    def other():
        tw.grad(lambda model: model(vector(1)).sum())(own)
        with pytest.raises(tw.TraceError, match="Another thread") as caught:
            tw.grad(lambda model: model(vector(1)).sum())(layer)
        errors.append(caught.value)

    def loss(model):
        (thread := threading.Thread(target=other)).start()
        thread.join()
        return model(vector(3)).sum()

    assert tw.grad(loss)(layer)["weight"].item() == 3
    assert errors


# Recomputation


def test_recomputation_lowers_the_peak_of_memory():
    def block(x, w):
        for _ in range(8):
            x = tw.tanh(nn.linear(x, w))
        return x

    def activations_at_peak(wrap):
        def loss(w, x):
            for _ in range(8):
                x = wrap(block)(x, w)
            return squares(x)

        specs = [tw.TensorSpec(shape, tw.float32) for shape in ((16, 16), (4096, 16))]
        program = compile_graph(tw.trace(tw.value_and_grad(loss), *specs), get_device("cpu"))
        return sum(map(max, program.temporaries)) / (4096 * 16 * 4)

    assert activations_at_peak(lambda f: f) > 60
    assert activations_at_peak(tw.recompute) < 22


@either_way
def test_recomputation_repeats_no_draw_and_no_write(compiled):
    def gradients(wrap):
        layer, rng, calls = nn.Linear(4, 4), tw.random.default_rng(0), vector(0)
        layer.weight[...], layer.bias[...] = tw.asarray(normal(4, 4)), 0

        @wrap
        def block(x):
            calls[...] += 1
            y = wrap(tw.tanh)(layer(x)) * (rng.random(x.shape) < 0.7)
            return {"y": y, "places": y.argmax()}

        step = compiled(lambda x: tw.grad(lambda _: squares(block(block(x)["y"])["y"]))(layer))
        return step(tw.asarray(normal(3, 4)))["weight"].tolist(), calls.item()

    assert gradients(tw.recompute) == gradients(lambda f: f)


def test_a_recomputed_function_keeps_no_mask_and_has_higher_orders():
    def dropped(x, seed):
        return tw.sin(x * (tw.random.default_rng(seed).random(4) < 0.5)).sum()

    step = tw.value_and_grad(tw.recompute(dropped))
    assert operations(step, tw.ones(4), tw.asarray(0)).count("random") == 2
    assert tw.grad(tw.grad(tw.recompute(lambda x: x * x * x)))(2.0).item() == 12


# Custom operations


@either_way
def test_a_custom_operation_takes_its_users_rule(compiled):
    @tw.custom_op(result=lambda x, shift: tw.TensorSpec(x.shape[:1], x.dtype))
    @tile.kernel
    def shifted_length(out, x, shift, *, gain):
        for (m,) in tile.grid(x.shape[0]):
            n = tile.axis(x.shape[1])
            out[m] = gain * tile.sqrt(tile.sum(x[m, n] * x[m, n], n) + shift[()])

    one = vector(1)

    @shifted_length.gradient
    def _(gradient, result, x, shift, *, gain):
        return (gradient * one * gain * gain / result)[:, None] * x, None

    first = tw.grad(lambda x: shifted_length(x, 16.0, gain=2.0).sum())
    x = tw.asarray([[3.0]])
    assert compiled(first)(x).item() == pytest.approx(2 * 3 / 5)
    assert compiled(tw.grad(lambda x: first(x).sum()))(x).item() == pytest.approx(2 * 16 / 125)
    with pytest.raises(tw.UnsupportedError, match=r"Operand 1 of `custom\.shifted_length`"):
        tw.grad(lambda shift: shifted_length(x, shift, gain=2.0).sum())(1.0)


def test_a_custom_operation_without_a_rule_is_an_error_only_in_a_gradients_way():
    @tw.custom_op
    def product(x, y):
        return x * y

    with pytest.raises(tw.UnsupportedError, match=r"custom\.product` has no gradient\. Give it"):
        tw.grad(lambda x: product(x, x))(2.0)
    assert tw.grad(lambda x: x * tw.stop_gradient(product(x, x)))(2.0).item() == 4

    product.gradient(lambda gradient, result, x, y: (gradient * y, gradient * x))
    step = tw.jit(tw.grad(lambda x: product(x, vector(1, 2)).sum()))
    assert step(2.0).item() == 3
    product.gradient(lambda gradient, result, x, y: gradient)
    with pytest.raises(tw.ShapeError, match="each operand's shape"):
        step(2.0)


# Mistakes


def test_a_gradient_does_not_cross_devices():
    with pytest.raises(tw.UnsupportedError, match="another device"):
        tw.grad(lambda x: x.to_device(build_cpu("portable")).sum())(vector(1))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: tw.grad(tw.sin)(x), tw.ShapeError, "not one number"),
        (lambda x: tw.grad(lambda x: 1.0)(x), tw.DTypeError, "A float has no gradient"),
        (lambda x: tw.grad(tw.argmax)(x), tw.DTypeError, "INT64"),
        (lambda x: tw.grad(lambda x: (x.sum(), x))(x), tw.DTypeError, "Set `has_aux`"),
        (lambda x: tw.grad(squares, has_aux=True)(x), tw.DTypeError, r"\(result, aux\)"),
        (lambda x: tw.grad(squares)(x.astype(tw.int32)), tw.DTypeError, "respect to INT32"),
        (lambda x: tw.grad(squares)(3), tw.DTypeError, "respect to .*int"),
        (lambda x: tw.grad(squares)([x, SimpleNamespace(x=x)]), tw.DTypeError, "SimpleNamespace"),
        (lambda x: tw.grad(squares)(x=x), tw.ArgumentError, "by position"),
        (lambda x: tw.grad(squares, (0, -1))(x), tw.ArgumentError, "repeats"),
        (lambda x: tw.grad(squares, "x"), tw.DTypeError, "`argnums` cannot be"),
        (lambda x: tw.grad(x), tw.DTypeError, "Expected a function"),
        (lambda x: tw.stop_gradient(nn.Linear(1, 1)), tw.DTypeError, "freeze"),
        (
            lambda x: tw.grad(lambda x: x.sum() + np.linalg.norm(x))(x),
            tw.UnsupportedError,
            "cannot follow a tensor to NumPy",
        ),
    ],
)
def test_a_mistake_is_named(call, error, message):
    with pytest.raises(error, match=message):
        call(vector(1, 2))

import pytest

from tilework.dtypes import DType
from tilework.errors import ArgumentError, RegistryError
from tilework.ir import GraphBuilder, assign_statuses
from tilework.ops import Either, FusedOpMeta, Number, Pattern, Product, Through
from tilework.ops.registry import OperationRegistry, TypeID
from tilework.runtime import DeviceType

CPU = DeviceType.CPU
GATE = Pattern("silu", Pattern("linear", "x", "gate"))
GATED = FusedOpMeta(Pattern("multiply", GATE, Pattern("linear", "x", "up")), "gated_linear")


def graph_of(function, dtype=DType.FP32):
    """`function` gets the builder's `apply` and inputs with the ids 0 to 3."""
    builder = GraphBuilder()
    outputs = function(builder.apply, *(builder.input((4, 4), dtype) for _ in range(4)))
    return assign_statuses(builder.build(outputs), owned=range(4))


def registry_of(*metas):
    registry = OperationRegistry()
    for meta in metas:
        registry.register(meta.name, print)
        registry.register_fused(meta)
    return registry


def names(matches):
    return [match.meta.name for match in matches]


def gated(apply, x, gate, up, _):
    return [apply("silu", apply("linear", x, gate)) * apply("linear", x, up)]


def test_a_match_follows_data_flow_past_other_operations_and_either_way_round():
    def scattered(apply, up, gate, x, other):
        first = apply("linear", x, up)
        between = apply("exp", other)
        return [first * apply("silu", apply("linear", x, gate)), between]

    graph = graph_of(scattered)
    [match] = registry_of(GATED).find_fused(graph, CPU)
    assert [op.name for op in match.operations] == ["linear", "linear", "silu", "multiply"]
    assert [x.id for x in match.inputs] == [2, 1, 0]
    assert match.root.results[0].id == graph.outputs[0].id
    assert str(GATED.pattern) in match.reason


@pytest.mark.parametrize(
    "function",
    [
        lambda f, x, gate, up, y: [f("silu", f("linear", x, gate)) * f("linear", y, up)],
        lambda f, x, gate, up, y: [f("silu", f("linear", gate, x)) * f("linear", x, up)],
        lambda f, x, gate, up, y: [f("silu", f("linear", x, gate)) * 2.0],
        lambda f, x, gate, up, y: [f("silu", h := f("linear", x, gate)) * f("linear", x, up), h],
        lambda f, x, gate, up, y: [f("silu", h := f("linear", x, gate)) * f("linear", x, up), -h],
        lambda f, x, gate, up, y: [f("silu", h := f("linear", x, gate)) * f("linear", x, h)],
    ],
    ids=["two tensors", "swapped", "a scalar", "an output", "used elsewhere", "its own input"],
)
def test_a_near_miss_or_a_value_that_is_still_needed_prevents_a_match(function):
    assert not registry_of(GATED).find_fused(graph_of(function), CPU)


def test_a_value_may_be_used_twice_inside_a_match():
    graph = graph_of(lambda f, x, w, *_: [f("silu", h := f("linear", x, w)) * h])
    [match] = registry_of(GATED).find_fused(graph, CPU)
    assert [x.id for x in match.inputs] == [0, 1, 1]


def test_a_later_operand_can_decide_the_order_of_an_earlier_one():
    meta = FusedOpMeta(Pattern("subtract", Pattern("add", "a", "b"), "a"), "second")
    [match] = registry_of(meta).find_fused(graph_of(lambda f, p, q, *_: [(p + q) - q]), CPU)
    assert [x.id for x in match.inputs] == [1, 0]


def test_attributes_in_a_pattern_must_be_equal():
    registry = registry_of(FusedOpMeta(Pattern("log", Pattern("softmax", "x", axis=1)), "fused"))
    for axis in (0, 1):
        graph = graph_of(lambda f, x, *_, axis=axis: [f("log", f("softmax", x, axis=axis))])
        assert len(registry.find_fused(graph, CPU)) == axis


def test_the_longest_match_wins_then_the_exact_variant():
    short = FusedOpMeta(GATE, "short", variant="fast")
    fast = FusedOpMeta(GATED.pattern, "fast", variant="fast")
    graph = graph_of(gated)
    assert names(registry_of(short, GATED).find_fused(graph, CPU, "fast")) == ["gated_linear"]
    assert names(registry_of(fast, GATED).find_fused(graph, CPU, "fast")) == ["fast"]
    assert names(registry_of(GATED, fast).find_fused(graph, CPU)) == ["gated_linear"]


def test_a_match_needs_its_dtype_and_an_implementation_for_the_device():
    registry = registry_of(FusedOpMeta(GATE, "short", DType.FP32))
    registry.register_fused(GATED)
    registry.register("gated_linear", print, TypeID(None, DeviceType.CUDA))
    assert names(registry.find_fused(graph_of(gated), DeviceType.CUDA)) == ["gated_linear"]
    assert names(registry.find_fused(graph_of(gated), CPU)) == ["short"]
    assert not registry.find_fused(graph_of(gated, DType.BF16), CPU)


def test_matches_in_a_long_chain_come_in_order_and_share_no_operation():
    def chain(apply, x, *_):
        for _ in range(2001):
            x = apply("exp", x)
        return [x]

    meta = FusedOpMeta(Pattern("exp", Pattern("exp", "x")), "twice")
    matches = registry_of(meta).find_fused(graph_of(chain), CPU)
    ids = [op.results[0].id for match in matches for op in match.operations]
    assert len(matches) == 1000
    assert ids == sorted(set(ids))


def test_patterns_are_listed_registered_once_and_removed():
    registry = registry_of(GATED)
    assert registry.fused() == [GATED]
    with pytest.raises(RegistryError, match="already registered"):
        registry.register_fused(GATED)
    registry.unregister_fused(GATED)
    assert not registry.find_fused(graph_of(gated), CPU)


def test_a_list_in_a_pattern_is_an_error():
    with pytest.raises(ArgumentError, match="Give a Pattern, a name or a number"):
        Pattern("multiply", "x", [0.5])


def matches_of(pattern, function, **options):
    meta = FusedOpMeta(pattern, "fused", **options)
    return registry_of(meta).find_fused(graph_of(lambda *inputs: [function(*inputs)]), CPU)


@pytest.mark.parametrize(("number", "count"), [(1 / 3, 1), (0.33333334, 1), (0.3333, 0)])
def test_a_number_matches_to_within_rounding(number, count):
    assert len(matches_of(Pattern("add", "x", 1 / 3), lambda f, x, *_: number + x)) == count


@pytest.mark.parametrize(("shape", "count"), [((1,), 1), ((4, 4), 1), ((2, 4, 4), 0)])
def test_a_tensor_that_is_full_of_a_number_matches_it_unless_it_gives_the_shape(shape, count):
    def doubled(f, x, *_):
        return x * f("full", 2.0, shape=shape, dtype=DType.FP32)

    for pattern in (Pattern("multiply", "x", 2), Product(2, "x")):
        assert len(matches_of(pattern, doubled)) == count


def test_a_named_number_becomes_an_attribute_that_a_description_can_change_or_refuse():
    def describe(match):
        return {"twice": 2 * match.attributes["n"]} if match.attributes["n"] > 0 else None

    pattern = Either(Pattern("add", "x", Number("n")), Pattern("subtract", "x", Number("n")))
    [match] = matches_of(pattern, lambda f, x, *_: x - 3)
    assert match.attributes == {"n": 3}
    [match] = matches_of(pattern, lambda f, x, *_: x + 3, describe=describe)
    assert match.attributes == {"twice": 6}
    assert not matches_of(pattern, lambda f, x, *_: x + -3, describe=describe)


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda f, x, *_: 0.5 * x * x * f("exp", x), 1),
        (lambda f, x, *_: x * (f("exp", x) * 2 * x) / 4, 1),
        (lambda f, x, *_: f("exp", x) * f("pow", x, 2) / 2, 1),
        (lambda f, x, *_: x * x * f("exp", x), 0),
        (lambda f, x, *_: x * x / f("exp", x) / 2, 0),
        (lambda f, x, y, *_: 0.5 * x * y * f("exp", x), 0),
        (lambda f, x, *_: x * x * f("exp", x) / 0, 0),
    ],
)
def test_a_product_matches_however_it_is_grouped(function, count):
    assert len(matches_of(Product(0.5, "x", "x", Pattern("exp", "x")), function)) == count


def test_steps_repeat_in_any_order_and_each_names_its_own_tensors():
    steps = Pattern("subtract", ..., "y"), Pattern("negative", ...)
    pattern = Pattern("log", Through(Pattern("exp", "x"), *steps))
    [match] = matches_of(pattern, lambda f, x, y, z, _: f("log", -(f("exp", x) - z) - y))
    assert [x.id for x in match.inputs] == [0, 2, 1]
    assert matches_of(pattern, lambda f, x, *_: f("log", f("exp", x)))
    [match] = matches_of(Through("x", Pattern("add", ..., Number("n"))), lambda f, x, *_: x + 1 + 2)
    assert match.attributes == {"n": (1, 2)}
    assert not matches_of(pattern, lambda f, x, y, *_: f("log", f("exp", x) + y))

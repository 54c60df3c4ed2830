import contextlib

import msgspec
import pytest

from tilework.dtypes import INT4_BLOCKS, DType, Quantized
from tilework.errors import ArgumentError, FormatError, ShapeError
from tilework.ir import Graph, GraphBuilder, Scalar, TensorIr, assign_statuses, symbol
from tilework.runtime import BufferSpec, Program

N = symbol("n")


def example(scale=2.0, dtype=DType.FP32, shape=(N, 4), dead_code=False):
    builder = GraphBuilder()
    x = builder.input(shape, dtype)
    if dead_code:
        builder.apply("exp", x)
    return builder.build([builder.apply("sum", x * scale + 1, axes=(-1,))])


def test_a_graph_prints_as_a_listing_without_dead_code():
    assert str(example(dead_code=True)).splitlines() == [
        "graph(%0: FP32[n, 4]):",
        "  %2: FP32[n, 4] = multiply(%0, 2.0)",
        "  %3: FP32[n, 4] = add(%2, 1.0)",
        "  %4: FP32[n] = sum(%3, axes=(1,), keepdims=False)",
        "  return %4",
    ]


def test_the_relative_form_forgets_only_ids_and_scalar_values():
    key = example().relative().to_bytes()
    assert example(scale=3.5, dead_code=True).relative().to_bytes() == key
    assert example(scale=3.5).scalars == (Scalar(3.5), Scalar(1.0))
    others = [example(dtype=DType.BF16), example(shape=(N, 1)), assign_statuses(example())]
    assert len({key, *(graph.relative().to_bytes() for graph in others)}) == 4


def test_last_uses_may_take_their_buffers_and_unused_tensors_are_dropped():
    builder = GraphBuilder()
    kept, state, _unused = (builder.input((4,), DType.FP32) for _ in range(3))
    total = kept + state
    values, _indices = builder.apply_many("top_k", total * total, k=4)
    graph = assign_statuses(builder.build([values, -values], donations=[(1, 0)]), owned=[2])
    assert [str(op).rpartition(" = ")[2] for op in graph.operations] == [
        "drop(%2!)",
        "add(%0, %1!)",
        "multiply(%3, %3!)",
        "top_k(%4!, axis=0, k=4, largest=True)",
        "drop(%6!)",
        "negative(%5)",
    ]
    assert assign_statuses(graph, owned=[2]) == Graph.from_bytes(graph.to_bytes()) == graph


def test_a_donation_needs_an_output_of_its_own_type():
    builder = GraphBuilder()
    x, y = builder.input((4,), DType.FP32), builder.input((4,), DType.FP32)
    with pytest.raises(ShapeError, match="same shape and dtype"):
        builder.build([x[1:]], donations=[(0, 0)])
    for donations in ([(0, 0), (1, 0)], [(0, 1)], [(-1, 0)]):
        with pytest.raises(ArgumentError, match="of its own"):
            builder.build([x + y], donations)


def test_calling_a_graph_on_nodes_inlines_it_at_their_sizes():
    builder = GraphBuilder()
    inlined = builder.build([example()(builder.input((2 * N + 1, 4), DType.FP32))])
    assert inlined == example(shape=(2 * N + 1, 4))
    with pytest.raises(ShapeError, match=r"must be FP32\[n, 4\], n = 3, but is FP32\[3, 5\]"):
        example()(builder.input((3, 5), DType.FP32))


def test_another_format_version_is_refused():
    data = example().to_bytes().replace(b"graph\n\x01", b"graph\n\x07")
    with pytest.raises(FormatError, match="version 7"):
        Graph.from_bytes(data)


def test_damaged_bytes_give_a_format_error_or_a_valid_graph():
    data = example().to_bytes()
    for position in range(len(data)):
        with pytest.raises(FormatError):
            Graph.from_bytes(data[:position])
        for flip in (0x01, 0x40, 0x80):
            damaged = bytearray(data)
            damaged[position] ^= flip
            with contextlib.suppress(FormatError):
                Graph.from_bytes(bytes(damaged)).validate()


def test_an_inconsistent_graph_does_not_load():
    graph = example()
    *early, last = graph.operations
    lying = last.replace(outputs=[msgspec.structs.replace(last.results[0], shape=(N, 9))])
    for changes, message in [
        ({"operations": graph.operations[::-1]}, "no such tensor"),
        ({"operations": (*graph.operations, last)}, "defined twice"),
        ({"operations": (*early, lying)}, "should be"),
        ({"outputs": (TensorIr(99, (N,), DType.FP32),)}, "no such tensor"),
        ({"constants": (b"1234",)}, "constants"),
    ]:
        with pytest.raises(FormatError, match=message):
            Graph.from_bytes(msgspec.structs.replace(graph, **changes).to_bytes())


def test_a_program_keeps_symbolic_sizes_and_block_formats():
    buffers = (
        BufferSpec(Quantized(INT4_BLOCKS, -2), (32, N), 18 * N),
        BufferSpec(DType.INT4, (N,), (N + 1) // 2),
    )
    program = Program(buffers, (1,), ((4 * N, 8),), ("n",), (DType.FP32,), (), ())
    assert Program.from_bytes(program.to_bytes()) == program

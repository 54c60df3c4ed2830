import subprocess
import sys

import msgspec
import numpy as np
import pytest
from conformance import normal
from fuzzing import campaign, damaged_bytes, damaged_tree
from numpy.testing import assert_allclose, assert_array_equal

import tilework as tw
from tilework.ir import Attributes, Graph, TensorIr

X, WEIGHT = normal(5, 64), normal(16, 64, seed=1)
ROWS = tw.TensorSpec((tw.symbol("n"), 64), tw.float32)
# `x * 2 + [1, 2]` on FP32[n, 2]
VERSION_1 = bytes.fromhex(
    "74696c65776f726b2067726170680a0185a6696e707574739295a674656e736f72009281a57465726d7391920191"
    "a16e02a7666c6f61743332a9726561645f6f6e6c7995a674656e736f72019102a7666c6f61743332a9726561645f"
    "6f6e6c79a76f7574707574739195a674656e736f72039281a57465726d7391920191a16e02a7666c6f61743332a9"
    "726561645f6f6e6c79aa6f7065726174696f6e739286a474797065ac4e756d65726963466c6f6174a46e616d65a8"
    "6d756c7469706c79a86f706572616e64739295a674656e736f72009281a57465726d7391920191a16e02a7666c6f"
    "61743332a9726561645f6f6e6c7992a67363616c6172cb4000000000000000a7726573756c74739195a674656e73"
    "6f72029281a57465726d7391920191a16e02a7666c6f61743332a86e6f745f696e6974aa61747472696275746573"
    "80a56474797065a7666c6f6174333286a474797065ac4e756d65726963466c6f6174a46e616d65a3616464a86f70"
    "6572616e64739295a674656e736f72029281a57465726d7391920191a16e02a7666c6f61743332a9726561645f6f"
    "6e6c7995a674656e736f72019102a7666c6f61743332a9726561645f6f6e6c79a7726573756c74739195a674656e"
    "736f72039281a57465726d7391920191a16e02a7666c6f61743332a86e6f745f696e6974aa617474726962757465"
    "7380a56474797065a7666c6f61743332a9646f6e6174696f6e7390a9636f6e7374616e747391c4080000803f0000"
    "0040"
)


@pytest.fixture(scope="module")
def model():
    weight = tw.quantize(tw.asarray(WEIGHT), tw.dtypes.INT4_BLOCKS)
    graph = tw.trace(lambda x: tw.nn.softmax(tw.nn.linear(x[1:] * 0.5, weight)), ROWS)
    scores = np.exp(X[1:] * 0.5 @ weight.numpy().T)
    return graph, scores / scores.sum(1, keepdims=True)


def test_a_file_of_version_1_still_runs():
    assert Graph.from_bytes(VERSION_1)(tw.ones((3, 2))).tolist() == [[3, 4]] * 3


def test_a_loaded_graph_runs_on_any_device_and_keeps_its_constants_there(model, device, tmp_path):
    graph, expected = model
    graph.save(tmp_path / "model.graph")
    loaded, x = Graph.load(tmp_path / "model.graph"), tw.asarray(X, device=device)
    assert loaded == graph and [path.name for path in tmp_path.iterdir()] == ["model.graph"]
    assert_allclose(loaded(x).numpy(), expected, atol=1e-4)
    constants = loaded.residents[x.device].constants
    assert_allclose(loaded(x[:3]).numpy(), expected[:2], atol=1e-4)
    assert loaded.residents[x.device].constants is constants
    with pytest.raises(tw.ShapeError, match="must be"):
        loaded(x[:, :32])


def test_a_graph_runs_in_another_process(model, tmp_path):
    model[0].save(tmp_path / "model.graph")
    np.save(tmp_path / "x.npy", X)
    source = """if True:
        import numpy as np, tilework as tw
        np.save("y.npy", tw.ir.Graph.load("model.graph")(tw.asarray(np.load("x.npy"))).numpy())
    """
    subprocess.run([sys.executable, "-c", source], cwd=tmp_path, check=True, timeout=60)
    assert_array_equal(np.load(tmp_path / "y.npy"), model[0](tw.asarray(X)))


def test_a_failed_save_leaves_the_old_file(model, tmp_path, monkeypatch):
    path = tmp_path / "model.graph"
    path.write_bytes(VERSION_1)
    monkeypatch.setattr(Graph, "to_bytes", lambda self: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        model[0].save(path)
    assert list(tmp_path.iterdir()) == [path] and path.read_bytes() == VERSION_1
    with pytest.raises(tw.NotFoundError):
        Graph.load(tmp_path / "absent")


def varied(x):
    """Views, indices, reductions and a scan, each of which could be made to read astray."""
    y = tw.concat([x[1:, ::2], tw.flip(x[:-1, 32:], axis=1)], axis=1).reshape(-1, 8, 8)
    y = tw.take(tw.permute_dims(y, (0, 2, 1)), tw.asarray([7, 0, 3]), axis=1)
    return tw.cumulative_sum(tw.max(y, axis=2), axis=1) + tw.arange(3, dtype=tw.float32)


@pytest.mark.parametrize("which", ["model", "varied"])
def test_fuzzed_graphs_run_or_are_refused(model, which):
    original = model[0] if which == "model" else tw.trace(varied, ROWS)
    magic, line, rest = (data := original.to_bytes()).partition(b"\n")
    tree = msgspec.msgpack.decode(rest[1:])

    def attempt(rng):
        if rng.random() < 0.3:
            damaged = damaged_bytes(data, rng, len(data) - sum(map(len, original.constants)))
        else:
            damaged = magic + line + rest[:1] + msgspec.msgpack.encode(damaged_tree(tree, rng))
        if (graph := Graph.from_bytes(damaged)) != original:
            str(graph), graph(tw.asarray(X)).numpy()

    original(tw.asarray(X)).numpy()
    outcome = campaign(attempt, range(150))
    print(outcome)
    assert not outcome.faults and outcome.accepted and outcome.refused


@pytest.mark.parametrize("shape", [(1 << 40, 1 << 40), (0, 1 << 63), (1,) * 65, (tw.ir.Expr(()),)])
def test_impossible_sizes_are_refused(shape):
    x = TensorIr(0, shape, tw.float32)
    with pytest.raises(tw.FormatError):
        Graph.from_bytes(Graph((x,), (x,), ()).to_bytes())


@pytest.mark.parametrize("eps", ["1e-5", None, (1.0,), tw.float32])
def test_an_attribute_of_the_wrong_type_is_refused(eps):
    graph = tw.trace(tw.nn.rms_norm, ROWS, tw.TensorSpec((64,), tw.float32))
    (op,) = graph.operations
    op = msgspec.structs.replace(op, attributes=Attributes({**op.attributes, "eps": eps}))
    with pytest.raises(tw.FormatError, match="eps"):
        Graph.from_bytes(msgspec.structs.replace(graph, operations=(op,)).to_bytes())


def test_a_flag_that_is_any_other_number_is_refused():
    graph = tw.trace(lambda x: tw.argmax(x, axis=1, keepdims=True), ROWS)
    (op,) = graph.operations
    op = msgspec.structs.replace(op, attributes=Attributes({**op.attributes, "keepdims": 1 << 40}))
    with pytest.raises(tw.FormatError, match="keepdims"):
        Graph.from_bytes(msgspec.structs.replace(graph, operations=(op,)).to_bytes())


@pytest.mark.parametrize("name", ["attend_pages", "sort_rows", "unheard_of"])
def test_a_custom_operation_that_misuses_a_kernel_is_an_error(name):
    graph = tw.trace(tw.exp, ROWS)
    op = tw.ir.Custom(name, graph.operations[0].operands, graph.operations[0].results)
    loaded = Graph.from_bytes(msgspec.structs.replace(graph, operations=(op,)).to_bytes())
    with pytest.raises(tw.TileworkError, match=name):
        loaded(tw.asarray(X))

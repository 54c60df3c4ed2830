"""Damaged and outsized models get a clear error, in little time and memory."""

import numpy as np
import pytest
from fuzzing import campaign, damaged_bytes
from onnx import helper, numpy_helper
from onnx_damage import damaged_model, feed_for, nested_model
from onnx_models import floats, integers, parse
from onnx_operator_cases import Case, weights

import tilework as tw
from tilework.tensor.compiling.frozen import Frozen

IMAGE = floats(1, 4, 6, 6)
HUGE = np.int64(2**62)
ORIGINALS = [
    Case("Conv", IMAGE, weights(6, 2, 3, 3), weights(6), group=2, pads=[1, 0, 1, 0]),
    Case("MaxPool", IMAGE, kernel_shape=[2, 2], strides=[2, 2]),
    Case("Resize", IMAGE, None, np.float32([1, 1, 0.5, 2]), mode="linear", antialias=1),
    Case("Pad", IMAGE, integers(0, 0, 1, 2, 0, 0, 3, 1)),
    Case("Split", integers(1, 2, 3, 4), integers(1, 3), outputs=(1, 1)),
    Case("GatherND", IMAGE, integers(0, 1)[None]),
    Case("LSTM", floats(2, 1, 3), weights(1, 8, 3), weights(1, 8, 2), hidden_size=2),
    Case("DFT", floats(1, 8, 1), np.int64(8)),
    Case("LRN", IMAGE, size=3),
]


class Impatient:
    """Run options that end a loop after a hundred turns."""

    turns = 0

    @property
    def terminate(self):
        self.turns += 1
        return self.turns > 100


def test_fuzzed_models_are_traced_or_refused(monkeypatch, tmp_path):
    originals = [*(case.model() for case in ORIGINALS), *[nested_model()] * 3]

    class Traced(Exception):
        """Compiling takes fifty times as long as all before it."""

    def stop(*arguments, **options):
        raise Traced

    def attempt(rng):
        try:
            tw.onnx.load(damaged_model(rng.choice(originals), rng))
        except Traced:
            return

    monkeypatch.setattr(Frozen, "compile", stop)
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path))
    outcome = campaign(attempt, range(400))
    assert not outcome.faults
    assert min(outcome.accepted, outcome.refused) > 50


def test_fuzzed_files_run_or_are_refused(tmp_path):
    original, path = nested_model(), tmp_path / "model.onnx"
    (tensor,) = original.graph.initializer
    (tmp_path / "w").write_bytes(tensor.raw_data)
    tensor.ClearField("raw_data")
    tensor.data_location = tensor.EXTERNAL
    for key, value in {"location": "w", "offset": "0", "length": "16"}.items():
        tensor.external_data.add(key=key, value=value)

    def attempt(rng):
        if rng.random() < 0.5:
            path.write_bytes(damaged_bytes(original.SerializeToString(), rng))
        else:
            path.write_bytes(damaged_model(original, rng).SerializeToString())
        session = tw.onnx.load(path, threads=1)
        session.run(None, feed_for(session), Impatient())

    outcome = campaign(attempt, range(100))
    assert not outcome.faults
    assert min(outcome.accepted, outcome.refused) > 5


def functions(count, body):
    """Each has this body, in which `next` is the function after it."""
    header = '<domain: "local", opset_import: ["" : 21, "local" : 1]>'
    bodies = [body.replace("next", f"local.F{n + 1}") for n in range(count)] + ["y = Neg(x)"]
    texts = [f"{header} F{n} (x) => (y) {{ {each} }}" for n, each in enumerate(bodies)]
    return parse("(float[2] x) => (y) { y = local.F0(x) }" + "".join(texts))


def doubling(operator, count):
    return " ".join(f"v{n + 1} = {operator}(v{n}, v{n})" for n in range(count))


def sparse(shape):
    model = parse("() => (y) { y = Neg(w) }")
    parts = numpy_helper.from_array(floats(1), "w"), numpy_helper.from_array(integers(0))
    model.graph.sparse_initializer.append(helper.make_sparse_tensor(*parts, shape))
    return model


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (functions(40, "a = next(x) y = next(a)"), "written out"),
        (functions(200, "y = next(x)"), "more than 64 functions"),
        (parse("(float[2] x) => (y) { y = Neg(x) y = Abs(x) }"), "'y' is defined twice"),
        (parse("(float[2] x) => (y) { y = Softmax<axis = 0.5>(x) }"), "axis must be INT"),
        (parse(f"(float[2] v0) => (v70) {{ {doubling('Concat<axis = 0>', 70)} }}"), "'v40'"),
        (sparse([2**25, 2**25]), "more than the memory"),
        (Case("ConstantOfShape", integers(2**32, 2**32)).model(), "elements"),
        (Case("Split", integers(1, 2), integers(2**40, 2 - 2**40), outputs=(1, 1)).model(), "part"),
        (Case("HannWindow", HUGE).model(), "elements"),
        (Case("DFT", floats(1, 8, 1), HUGE).model(), "points"),
        (Case("LRN", IMAGE, size=2**30).model(), "channels"),
        (Case("Det", floats(300, 300)).model(), "rows"),
        (Case("GatherND", IMAGE, np.zeros(5000, np.int64)).model(), "5000 parts"),
    ],
    ids=lambda x: x if isinstance(x, str) else "",
)
def test_what_would_never_end_or_has_no_meaning_is_refused(model, message):
    with pytest.raises(tw.TileworkError, match=message):
        tw.onnx.load(model)


def test_a_size_that_is_squared_again_and_again_wraps_as_any_integer():
    model = parse(f"(float[n] x) => (v40) {{ v0 = Shape(x) {doubling('Mul', 40)} }}")
    (y,) = tw.onnx.load(model).run(None, {"x": floats(3)})
    assert y.view(np.uint64).item() == pow(3, 2**40, 2**64)


def test_a_description_need_not_be_utf_8():
    model = parse("(float[2] x) => (y) { y = Neg(x) }")
    model.doc_string = "cafe"
    session = tw.onnx.load(model.SerializeToString().replace(b"cafe", b"caf\xe9"))
    assert session.get_modelmeta().description == "caf\ufffd"


def test_the_run_options_can_end_an_endless_loop():
    body = "turn (int64 i, bool on, float[2] a) => (on, b) { b = Neg(a) }"
    model = parse(f"(float[2] x) => (y) {{ y = Loop(, , x) <body = {body}> }}")
    with pytest.raises(tw.ArgumentError, match="terminate"):
        tw.onnx.load(model).run(None, {"x": floats(2)}, Impatient())

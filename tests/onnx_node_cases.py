"""The node tests that ship in the onnx package, and the table of their results in docs/onnx.md.

`python tests/onnx_node_cases.py` runs them all and rewrites that table.
"""

import re
import sys
import textwrap
import warnings
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np
import onnx

import tilework as tw
from tilework.onnx.operators.arguments import MICROSOFT
from tilework.onnx.operators.table import OPERATORS
from tilework.onnx.types import element_type

DOCS = Path(__file__).parents[1] / "docs" / "onnx.md"
TABLE = re.compile(r"(?<=<!-- node tests -->\n).*(?=<!-- end of node tests -->)", re.DOTALL)
RANDOM = {"Bernoulli", "RandomUniformLike", "RandomUniform", "RandomNormalLike", "RandomNormal"}
DRAWS = 200
# Their expected values hold more rounding error than their tolerance allows for, so they are
# compared, at that tolerance, with the operator's reference in FP64.
ROUNDED = {"attention_4d_causal_fp16_expanded", "dft_inverse", "dft_inverse_opset19"}


class Case(NamedTuple):
    name: str
    # Of the node that it tests, even if the model spells that out as its function's body.
    operator: str
    model: bytes
    data_sets: list
    rtol: float
    atol: float
    is_in_scope: bool


def load_cases() -> list[Case]:
    from onnx.backend.test.loader import load_model_tests

    # The references overflow and divide by zero on purpose.
    with warnings.catch_warnings(action="ignore"):
        tests = load_model_tests(kind="node")
    by_name = {x.name: x for x in tests}
    return [
        Case(
            x.name.removeprefix("test_"),
            by_name.get(x.name.partition("_expanded")[0], x).model.graph.node[-1].op_type,
            x.model.SerializeToString(),
            _in_double(by_name[x.name.partition("_expanded")[0]])
            if x.name.removeprefix("test_") in ROUNDED
            else x.data_sets,
            x.rtol,
            x.atol,
            _is_in_scope(x.model),
        )
        for x in sorted(tests, key=lambda x: x.name)
    ]


def refusal(case: Case) -> str | None:
    """Why Tilework refuses the case, if it does. A wrong result fails an assertion."""
    model = onnx.ModelProto.FromString(case.model)
    try:
        prepared = tw.onnx.backend.prepare(model)
        for inputs, expected in case.data_sets:
            if any(node.op_type in RANDOM for node in model.graph.node):
                # The standard's body for Bernoulli gives 1 where a uniform number exceeds p.
                chances = 1 - inputs[0] if "expanded" in case.name else inputs[0]
                _check_bernoulli(prepared, inputs, expected, chances)
            elif case.name.startswith("training_dropout") and "zero_ratio" not in case.name:
                _check_dropout(prepared, inputs)
            else:
                for actual, wanted in zip(prepared.run(inputs), expected, strict=True):
                    _check_close(actual, wanted, case)
    except tw.UnsupportedError as error:
        return str(error)
    except Exception as error:
        error.add_note(f"In the node test {case.name}.")
        raise
    return None


def documented_refusals() -> set[str]:
    return set(re.findall(r"`(\w+)`", TABLE.search(DOCS.read_text())[0]))


def render(cases: list[Case], refused: set[str]) -> str:
    groups = defaultdict(list)
    for case in cases:
        if case.is_in_scope:
            groups[case.operator].append(case.name)
    total = sum(map(len, groups.values()))
    passed = total - sum(name in refused for names in groups.values() for name in names)
    lines = [
        f"Of the {len(cases):,} node tests in onnx {onnx.__version__}, {total:,} are in scope, and "
        f"{passed:,} of those pass ({passed / total:.1%}).",
        "",
        "| Operator | Passed | Refused |",
        "|---|---|---|",
    ]
    for operator, names in sorted(groups.items()):
        missed = [f"`{name}`" for name in names if name in refused]
        lines.append(f"| {operator} | {len(names) - len(missed)} | {', '.join(missed)} |")
    for title, domain in ("With no test in scope", ""), (f"Of {MICROSOFT}", MICROSOFT):
        names = {name for each, name in OPERATORS if each == domain}
        listed = sorted(names if domain else {*names, "Scan"} - groups.keys())
        lines += ["", textwrap.fill(f"{title}: {', '.join(listed)}.", 110)]
    return "\n".join(lines) + "\n"


def _in_double(test) -> list:
    from onnx.reference import ReferenceEvaluator

    ((inputs, outputs),) = test.data_sets
    wide = [x.astype(np.float64) if x.dtype.kind == "f" else x for x in inputs]
    feed = {value.name: x for value, x in zip(test.model.graph.input, wide, strict=True)}
    exact = ReferenceEvaluator(test.model).run(None, feed)
    return [(inputs, [x.astype(y.dtype) for x, y in zip(exact, outputs, strict=True)])]


def _is_in_scope(model: onnx.ModelProto) -> bool:
    if any(x.domain not in ("", "ai.onnx.preview") for x in model.graph.node):
        return False
    if any(x.domain == "" and x.version < 11 for x in model.opset_import):
        return False
    if any(re.search("Sequence(?<!ReverseSequence)|Image", x.op_type) for x in model.graph.node):
        return False
    try:
        for value in (*model.graph.input, *model.graph.output):
            held = (
                value.type.optional_type.elem_type
                if value.type.HasField("optional_type")
                else value.type
            )
            element_type(held.tensor_type.elem_type)
    except tw.UnsupportedError:
        return False
    return True


def _array(x) -> np.ndarray:
    return onnx.numpy_helper.to_array(x) if isinstance(x, onnx.TensorProto) else np.asarray(x)


def _check_close(actual: np.ndarray, expected, case: Case) -> None:
    """By the rules of the onnx package's own runner."""
    from onnx.backend.test.runner import Runner

    expected = _array(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    Runner.assert_similar_outputs([expected], [actual], case.rtol, case.atol)


def _check_frequencies(hits: np.ndarray, chances: np.ndarray) -> None:
    """Each element's frequency over the runs, and that of all together, within six deviations."""
    chances = np.broadcast_to(chances.astype(np.float64), hits.shape[1:])
    variances = chances * (1 - chances) / len(hits)
    errors = hits.mean(axis=0) - chances
    assert np.all(np.abs(errors) <= 6 * np.sqrt(variances) + 2 / len(hits))
    assert abs(errors.sum()) <= 6 * np.sqrt(variances.sum())


def _draws(prepared, inputs) -> list:
    runs = [prepared.run(inputs) for _ in range(DRAWS)]
    # With a fixed seed every run is the same, and so is only one draw.
    return runs[:1] if all(np.array_equal(run[0], runs[0][0]) for run in runs) else runs


def _check_bernoulli(prepared, inputs, expected, chances) -> None:
    draws = np.stack([run[0] for run in _draws(prepared, inputs)])
    assert (draws.dtype, draws.shape[1:]) == (expected[0].dtype, expected[0].shape)
    assert np.isin(draws, (0, 1)).all()
    _check_frequencies(draws == 1, chances)


def _check_dropout(prepared, inputs) -> None:
    x, ratio, _ = inputs
    runs = _draws(prepared, inputs)
    for y, *mask in runs:
        np.testing.assert_allclose(y, x / (1 - ratio) * (mask[0] if mask else y != 0), rtol=1e-6)
    _check_frequencies(np.stack([run[0] == 0 for run in runs]), ratio)


if __name__ == "__main__":
    every = load_cases()
    with ProcessPoolExecutor(int(sys.argv[1]) if sys.argv[1:] else None) as pool:
        reasons = list(pool.map(refusal, every, chunksize=16))
    names = {case.name for case, reason in zip(every, reasons, strict=True) if reason}
    DOCS.write_text(TABLE.sub(lambda _: render(every, names), DOCS.read_text()))

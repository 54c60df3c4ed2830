"""The standard's own tests of each operator. Choose some by name, as in `-k "conv and not int"`."""

import pickle
import re

import onnx
import onnx_node_cases
import pytest
from filelock import FileLock

REFUSED = onnx_node_cases.documented_refusals()


def load_cases(config):
    """Generating them takes many seconds, which every worker of every run would spend again."""
    if not hasattr(config, "cache"):
        return onnx_node_cases.load_cases()
    edited = onnx_node_cases.Path(onnx_node_cases.__file__).stat().st_mtime_ns
    path = config.cache.mkdir("onnx") / f"{onnx.__version__}-{edited}.pickle"
    with FileLock(path.with_suffix(".lock")):
        if not path.exists():
            path.write_bytes(pickle.dumps(onnx_node_cases.load_cases()))
        return pickle.loads(path.read_bytes())


def pytest_generate_tests(metafunc):
    if "case" in metafunc.fixturenames:
        metafunc.parametrize("case", load_cases(metafunc.config), ids=lambda case: case.name)


@pytest.mark.slow
def test_is_right_or_refused(case):
    reason = onnx_node_cases.refusal(case)
    if case.is_in_scope:
        assert (reason is not None) == (case.name in REFUSED), reason or "Update docs/onnx.md."
    if reason is not None:
        assert re.search(r"lacks: \w|\(node '", reason)


def test_the_docs_list_what_passes(request):
    cases = load_cases(request.config)
    in_scope = {case.name for case in cases if case.is_in_scope}
    assert len(in_scope - REFUSED) >= 0.95 * len(in_scope)
    documented = onnx_node_cases.TABLE.search(onnx_node_cases.DOCS.read_text())[0]
    if f"onnx {onnx.__version__}," not in documented:
        pytest.skip("The table was made with another version of onnx.")
    assert documented == onnx_node_cases.render(cases, REFUSED), (
        "Run `python tests/onnx_node_cases.py`."
    )

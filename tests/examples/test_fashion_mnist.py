import re
import runpy
import sys
from pathlib import Path

import pytest
from conformance import missing

EXAMPLE = Path(__file__).parents[2] / "examples" / "fashion_mnist.py"


def run(monkeypatch, *arguments):
    monkeypatch.setattr(sys, "argv", [EXAMPLE.name, *map(str, arguments)])
    runpy.run_path(EXAMPLE, run_name="__main__")


@pytest.mark.slow
def test_a_brief_run_learns_to_classify(monkeypatch, capsys):
    if not runpy.run_path(EXAMPLE)["DATA"].is_dir():
        missing("Debian's dataset-fashion-mnist is not installed.")
    run(monkeypatch, "--epochs", 1, "--images", 12_800)
    assert float(re.search(r"Test accuracy: (.*)%", capsys.readouterr().out)[1]) > 83


def test_missing_data_is_named_with_its_remedy(monkeypatch, tmp_path):
    with pytest.raises(SystemExit, match="apt-get install dataset-fashion-mnist"):
        run(monkeypatch, "--data", tmp_path)

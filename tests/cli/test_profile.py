import json
import sys

import pytest
from checkpoints import save_llama

import tilework as tw
from tilework.cli import main
from tilework.tensor import roofline


@pytest.fixture
def run(monkeypatch, capsys):
    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["tilework", "profile", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, capsys.readouterr().out

    monkeypatch.setattr(roofline, "_peak", lambda *_: 1e9)
    return run


def test_a_script_gets_its_arguments_and_keeps_its_status(run, tmp_path):
    script, trace = tmp_path / "script.py", tmp_path / "trace.json"
    script.write_text(
        "import sys, tilework as tw\nprint(sys.argv[1:], tw.exp(tw.zeros(1)).item())\nsys.exit(3)"
    )
    status, out = run("--trace", trace, script, "--epochs", 2, "--", "--device")
    assert status == 3 and "['--epochs', '2', '--device'] 1.0" in out and "Roofline" in out
    assert "exp" in [event["name"] for event in json.loads(trace.read_text())["traceEvents"]]


def test_a_saved_graph_needs_its_sizes(run, tmp_path):
    tw.trace(tw.exp, tw.TensorSpec((tw.symbol("n"),), tw.float32)).save(tmp_path / "graph")
    status, out = run(tmp_path / "graph", "n=1000", "--repeat", 5)
    assert not status and out.splitlines()[1].split()[:3] == ["exp", "cpu:0", "5"]
    assert "n=128" in run(tmp_path / "graph")[0]
    assert "no script" in run(tmp_path / "absent.py")[0]


def test_a_model_shows_its_kernels(run, tmp_path):
    status, out = run(save_llama(tmp_path), "Hello", "--repeat", 2)
    assert not status and "linear" in out and "attend_pages" in out

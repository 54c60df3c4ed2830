import importlib.util
import re
import sys
from pathlib import Path

import pytest

SCRIPT = Path(__file__).parents[2] / "examples" / "gpt.py"


@pytest.mark.slow
def test_the_small_gpt_learns_a_text_and_continues_it(tmp_path, monkeypatch, capsys):
    line = "the quick brown fox jumps over the lazy dog\n"
    (tmp_path / "text").write_text(line * 40)
    spec = importlib.util.spec_from_file_location("gpt", SCRIPT)
    gpt = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(gpt)
    gpt.BATCH, gpt.CONTEXT, gpt.WIDTH, gpt.LAYERS = 8, 16, 64, 1
    monkeypatch.setattr(sys, "argv", ["gpt.py", str(tmp_path / "text"), "--steps", "300"])
    gpt.main()
    output = capsys.readouterr().out
    first, *_, last = map(float, re.findall(r"held out ([\d.]+)", output))
    assert first > 3 > 0.3 > last and line in output

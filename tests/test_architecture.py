import re
import tomllib
from pathlib import Path

ROOT = Path(__file__).parent.parent


def test_the_table_of_packages_has_the_layers_that_are_enforced():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    layers = project["tool"]["importlinter"]["contracts"][0]["layers"]
    page = (ROOT / "docs" / "architecture.md").read_text(encoding="utf-8")
    table = page.partition("## Packages")[2].partition("##")[0]
    rows = re.findall(r"^\| (`.*?`) \|", table, re.MULTILINE)
    packages = re.compile(r"\w+").findall
    assert [{*packages(row)} for row in rows] == [{*packages(layer)} for layer in layers[::-1]]

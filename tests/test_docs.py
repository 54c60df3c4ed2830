import operator
import re
import runpy
import shlex
import subprocess
import sys
from pathlib import Path

import pytest
import typer

import tilework as tw
from tilework.cli.app import app

ROOT = Path(__file__).parent.parent
API = ROOT / "docs" / "api"
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md")), API / "README.md"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
# Examples that need a model from the hub, PyTorch or Ray.
HEAVY = re.compile(r'"[\w-]+/[\w.-]+"|import torch|"ray:')


def text_of(page):
    return page.read_text(encoding="utf-8")


def blocks(page, *languages):
    return "\n".join(body for kind, body in BLOCK.findall(text_of(page)) if kind in languages)


def prose(page):
    return BLOCK.sub("", text_of(page))


def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def case(page, *marks):
    return pytest.param(page, id=page.relative_to(ROOT).as_posix(), marks=marks)


def pages_with_examples():
    for page in PAGES:
        if code := blocks(page, "python"):
            yield case(page, pytest.mark.slow) if HEAVY.search(code) else case(page)


@pytest.mark.parametrize("page", [*pages_with_examples()])
def test_a_pages_examples_run_in_order_and_print(page, tmp_path):
    command = [sys.executable, "-c", blocks(page, "python")]
    done = subprocess.run(command, capture_output=True, text=True, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    assert done.stdout.strip()


def test_links_lead_to_files_and_headings_that_exist():
    broken = []
    for page in PAGES:
        for path, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]+))?\)", prose(page)):
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {path}#{anchor}")
    assert broken == []


def test_the_readme_links_to_every_page():
    readme = text_of(ROOT / "README.md")
    paths = [page.relative_to(ROOT).as_posix() for page in PAGES]
    assert [path for path in paths if f"({path})" not in readme] == ["README.md"]


def command_lines():
    for page in PAGES:
        script = blocks(page, "sh", "").replace("\\\n", "")
        for line in re.findall(r"(?:^|&& )(?:\w+=\S+ )*tilework (.*)", script, re.MULTILINE):
            yield pytest.param(shlex.split(line, comments=True), id=f"{page.name}:{line[:24]}")


@pytest.mark.parametrize("words", [*command_lines()])
def test_a_command_in_a_shell_block_parses(words):
    name, *arguments = words
    command = typer.main.get_command(app).commands[name]
    with command.make_context(name, arguments) as context:
        assert context.args == []


def test_the_commands_and_options_that_prose_names_exist():
    commands, unknown = typer.main.get_command(app).commands, []
    for page in PAGES:
        # `tilework graph` is the first line of a graph file.
        for name, rest in re.findall(r"`tilework (?!graph`)([a-z]+)([^`]*)`", prose(page)):
            known = {flag for x in commands[name].params for flag in (*x.opts, *x.secondary_opts)}
            flags = {*re.findall(r"--[\w-]+", rest)} - known - {"--help"}
            unknown += [f"{page.name}: {name} {flag}" for flag in flags]
    assert unknown == []


def test_the_python_names_that_prose_gives_exist():
    names = {x for page in PAGES for x in re.findall(r"`tw\.(\w+(?:\.\w+)*)", prose(page))}
    assert len(names) > 20
    for name in sorted(names):
        operator.attrgetter(name)(tw)


@pytest.fixture(scope="module")
def generator():
    return runpy.run_path(str(API / "generate.py"))


@pytest.fixture(scope="module")
def reference(generator):
    return generator["reference"]()


def test_the_api_reference_is_current(generator, reference):
    written = {page.name: text_of(page) for page in API.glob("*.md")}
    stale = sorted(name for name in written | reference if written.get(name) != reference.get(name))
    assert stale == [], f"Run `{generator['COMMAND']}`."


def test_every_public_name_and_option_is_documented(generator, reference):
    # An entry is a heading, a member in a list, or a table's row.
    entries = re.split(r"^(?=#+ `|- \*\*`|\| `)", "".join(reference.values()), flags=re.MULTILINE)
    assert [entry.splitlines()[0] for entry in entries if generator["MISSING"] in entry] == []


def test_the_api_reference_holds_no_address_or_path_of_this_machine(reference):
    local = re.compile(rf" at 0x|{re.escape(str(ROOT))}/|{re.escape(str(Path.home()))}/")
    assert [name for name, text in reference.items() if local.search(text)] == []

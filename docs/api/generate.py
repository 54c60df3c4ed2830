"""Writes the API reference beside this file, from docstrings and the command line's options.

Many public names are made by factories, so this inspects live objects. Annotations are quoted from
the source, since the way that they print changes with the versions of Python and NumPy.
"""

import ast
import enum
import functools
import importlib
import inspect
import re
import textwrap
import types
from pathlib import Path

import typer

from tilework.cli.app import app

FOLDER = Path(__file__).parent
COMMAND = "python docs/api/generate.py"
NOTICE = f"<!-- Written by `{COMMAND}`. Edit the source, and run that. -->"
MISSING = "**No docstring.**"

# Each page's topic, and the modules on it by the names that users write.
PAGES = {
    "tw": ("Tensors, `jit` and gradients", {"tw": "tensor"}),
    "errors": ("Errors", {"tw": "errors"}),
    "random": ("Random numbers", {"tw.random": "tensor.namespace.random"}),
    "dtypes": ("Element types and block formats", {"tw.dtypes": "dtypes"}),
    "nn": ("Layers, losses and modules", {"tw.nn": "nn", "tw.nn.init": "nn.init"}),
    "optim": ("Optimizers and schedules", {"tw.optim": "optim"}),
    "llm": ("Language models and embedders", {"tw.llm": "llm"}),
    "train": ("Fine-tuning", {"tw.train": "train"}),
    "onnx": ("ONNX sessions", {"tw.onnx": "onnx"}),
    "server": ("Serving and clusters", {"tw.server": "server", "tw.cluster": "cluster"}),
    "tile": ("Extending: the tile language and targets", {"tw.tile": "tile"}),
    "ops": ("Extending: operations and patterns", {"tw.ops": "ops"}),
    "ir": ("Extending: graphs", {"tw.ir": "ir"}),
    "runtime": ("Extending: devices and memory", {"tw.runtime": "runtime"}),
}


class Verbatim(str):
    """Text that a signature prints without quotes."""

    __repr__ = str.__str__


def is_ours(value):
    return (getattr(value, "__module__", None) or "").startswith("tilework.")


def is_class(value):
    return isinstance(value, type) and is_ours(value)


def underlying(value):
    """The function behind a descriptor, a decorator or a `partial`; any other value itself."""
    match value:
        case property():
            return underlying(value.fget)
        case functools.partial() | functools.cached_property():
            return underlying(value.func)
        case types.MethodType():
            return underlying(value.__func__)
        case type():
            return value
    return inspect.unwrap(value)


def public_names(module):
    own = [x for x, value in vars(module).items() if inspect.getmodule(value) is module]
    names = getattr(module, "__all__", [x for x in own if not x.startswith("_")])
    return {name: getattr(module, name) for name in sorted(names, key=str.casefold)}


@functools.cache
def source(value):
    """The lines that define a function or a class, and their syntax tree."""
    text = textwrap.dedent(inspect.getsource(value))
    return text.splitlines(), ast.parse(text).body[0]


def annotations(function):
    if not inspect.isfunction(function) or not is_ours(function):
        return {}
    _, node = source(function)
    nodes = {x.arg: x.annotation for x in ast.walk(node.args) if isinstance(x, ast.arg)}
    nodes["return"] = node.returns
    return {name: Verbatim(ast.unparse(x).replace("'", "")) for name, x in nodes.items() if x}


def spelled(default):
    if isinstance(default, enum.Enum):
        return Verbatim(f"{type(default).__name__}.{default.name}")
    if inspect.isroutine(default):
        return Verbatim(default.__name__.replace("<lambda>", "..."))
    return default


def signature(name, value, indent=""):
    """As Python prints it, in lines that break only between parameters."""
    hints = annotations(value.__init__ if is_class(value) else underlying(value))
    parameters = [
        x.replace(annotation=hints.get(x.name, x.empty), default=spelled(x.default))
        for x in inspect.signature(value).parameters.values()
        if x.name != "self"
    ]
    line = f"{name}{inspect.Signature(parameters)}"
    for x in parameters:
        line = line.replace(str(x), str(x).replace(" ", "\0"))
    if "return" in hints and not is_class(value):
        line += " " + f"-> {hints['return']}".replace(" ", "\0")
    margins = {"initial_indent": indent, "subsequent_indent": indent + "    "}
    return textwrap.fill(line, 100, break_on_hyphens=False, **margins).replace("\0", " ")


def docstring(value):
    """As Markdown, in which the entries under a heading such as `Args:` make a list."""
    text = inspect.cleandoc(value.__doc__ or MISSING)
    # Dataclasses and named tuples make one up from their fields.
    if is_class(value) and text.startswith(f"{value.__name__}("):
        return MISSING
    text = re.sub(r"^    (\w+(?:, \w+)*): ", r"- `\1`: ", text, flags=re.MULTILINE)
    return re.sub(r"^ {8}", "  ", text, flags=re.MULTILINE)


def fields(cls):
    """The lines that declare a class's public fields or an enum's members, with their comments."""
    lines, node = source(cls)
    kind = ast.Assign if issubclass(cls, enum.Enum) else ast.AnnAssign
    for statement in node.body:
        if isinstance(statement, kind) and not re.match(r"_|.*ClassVar", ast.unparse(statement)):
            start = statement.lineno - 1
            while lines[start - 1].lstrip().startswith("#"):
                start -= 1
            yield from lines[start : statement.end_lineno]


def defines(classes, method):
    """Whether the source of one of them does, rather than a decorator or a metaclass."""
    return any(getattr(x, "name", None) == method for cls in classes for x in source(cls)[1].body)


def describe_class(name, cls, neighbours):
    """A class with its members, but for those of a base that is on the same page."""
    bases = [x for x in cls.__mro__[1:] if x in neighbours][:1]
    lineage = [x for x in reversed(cls.__mro__) if is_ours(x)]
    owners = [x for x in lineage if not any(issubclass(base, x) for base in bases)]
    parents = cls.__bases__ if issubclass(cls, BaseException) else bases
    code = [f"class {name}({', '.join(x.__name__ for x in parents)}):".replace("()", "")]
    if "__signature__" in vars(cls):
        code.append(signature("__init__", cls, "    "))
    else:
        code += [line for owner in owners for line in fields(owner)]
        is_made = docstring(cls).startswith("Made by") or issubclass(cls, enum.Enum)
        if defines(lineage, "__init__") and not is_made:
            code.append(signature("__init__", cls, "    "))
        if defines(owners, "__call__"):
            code.append(signature("__call__", cls.__call__, "    "))
    yield "```py\n" + "\n".join(code).removesuffix(":") + "\n```"
    yield docstring(cls)
    for key in sorted({key for x in owners for key in vars(x) if not key.startswith("_")}):
        # The nearest docstring counts. An override without one is described with its base.
        versions = [underlying(vars(x)[key]) for x in reversed(lineage) if key in vars(x)]
        is_described = not versions[0].__doc__ and any(hasattr(base, key) for base in bases)
        if inspect.isfunction(versions[0]) and is_ours(versions[0]) and not is_described:
            member = getattr(cls, key)
            head = " ".join(signature(key, member).split()) if callable(member) else key
            text = docstring(next((x for x in versions if x.__doc__), versions[0]))
            yield f"- **`{head}`**\n{textwrap.indent(text, '  ')}"


def describe_module(prefix, path):
    module = importlib.import_module(f"tilework.{path}")
    names, others = public_names(module), []
    yield f"## `{prefix}`"
    yield docstring(module)
    for name, value in names.items():
        if is_class(value) and value.__name__ != name and value.__name__ in names:
            others.append(f"`{name}`")
        elif is_class(value):
            yield f"### `{prefix}.{name}`"
            yield from describe_class(name, value, [*filter(is_class, names.values())])
        elif inspect.isfunction(underlying(value)):
            yield f"### `{prefix}.{name}`"
            yield f"```py\n{signature(name, value)}\n```"
            yield docstring(underlying(value))
        elif not inspect.ismodule(value):
            others.append(f"`{name}`")
    if others:
        yield "### Constants and type aliases"
        yield textwrap.fill(", ".join(others) + ".", 100)


def table(headings, rows):
    lines = [headings, ["---"] * len(headings), *rows]
    return "\n".join("| " + " | ".join(x.replace("|", r"\|") for x in row) + " |" for row in lines)


def shown_default(parameter):
    if parameter.required:
        return "Required"
    if parameter.secondary_opts and parameter.default is not None:
        return f"`{(parameter.opts if parameter.default else parameter.secondary_opts)[0]}`"
    is_unset = parameter.default is None or parameter.default is False
    return "" if is_unset else f"`{parameter.default}`"


def describe_command(name, command):
    arguments = [x for x in command.params if x.param_type_name == "argument"]
    words = {x.name: (x.metavar or x.name.upper()) + "..." * (x.nargs == -1) for x in arguments}
    usage = [words[x.name] if x.required else f"[{words[x.name]}]" for x in arguments]
    yield f"## `{' '.join(['tilework', name, *usage])}`"
    yield inspect.cleandoc(command.help or MISSING)
    rows = []
    for x in command.params:
        spelling = words.get(x.name) or ", ".join([*x.opts, *x.secondary_opts])
        rows.append([f"`{spelling}`", shown_default(x), x.help or MISSING])
    if rows:
        yield table(["Argument or option", "Default", "Meaning"], rows)


def page(title, parts):
    return "\n\n".join([NOTICE, f"# {title}", *(block for part in parts for block in part)]) + "\n"


def reference():
    """The text of each page, by its file's name."""
    pages, rows = {}, []
    for name, (topic, modules) in PAGES.items():
        pages[f"{name}.md"] = page(topic, (describe_module(*x) for x in modules.items()))
        rows.append([f"[{topic}]({name}.md)", ", ".join(f"`{x}`" for x in modules)])
    commands = typer.main.get_command(app).commands
    pages["cli.md"] = page("The command line", (describe_command(*x) for x in commands.items()))
    rows.append(["[The command line](cli.md)", "`tilework`"])
    index = ["All names follow `import tilework as tw`.", table(["Page", "Names under"], rows)]
    return pages | {"README.md": page("API reference", [index])}


if __name__ == "__main__":
    texts = reference()
    for stale in FOLDER.glob("*.md"):
        stale.unlink()
    for name, text in texts.items():
        (FOLDER / name).write_text(text, encoding="utf-8", newline="\n")

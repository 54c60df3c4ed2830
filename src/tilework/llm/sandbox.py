"""Jinja's sandbox keeps a template away from Python. This one also bounds its time and memory.

Every value that a template builds is weighed, and an operation whose result could be far larger
than its operands is weighed before it runs.
"""

import functools
import re
import time
from collections.abc import Callable, Mapping, MappingView, Sequence, Set
from contextvars import ContextVar
from operator import length_hint
from string import Formatter
from types import GeneratorType
from typing import Any, TypeVar

import jinja2
import jinja2.sandbox
import jinja2.visitor
from jinja2 import nodes
from jinja2.runtime import Context

from tilework.errors import FormatError

T = TypeVar("T")

# Each limit grows with what the template is given. The sizes are in characters.
_SECONDS, _LARGEST, _TOTAL = 5.0, 1 << 20, 1 << 27
_ITEM, _OBJECT = 8, 64
# Filters and methods that repeat an argument, or pad to it, for each piece of their subject.
_WIDENING = {
    "center", "ljust", "rjust", "zfill", "expandtabs", "indent", "wordwrap", "urlize", "join",
    "translate", "batch", "slice", "round", "tojson", "to_bytes",
}  # fmt: skip
# Jinja passes these to any call, and takes them out again.
_SCOPES = ("_loop_vars", "_block_vars")
# The flags and the width of each field in a pattern for `%`.
_FIELD = re.compile(r"%(?:\([^()]*\))?([^a-zA-Z%]*)")


class _Budget:
    """What one rendering may still use."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        # By id. A template can change no container, and holding one keeps its id from reuse.
        self._known: dict[int, tuple[object, int]] = {}
        size, turns = self.weigh(given), len(given.get("messages", ()))
        self._largest = _LARGEST + 16 * size
        # Some templates copy all that they have written at each turn, several times over.
        self._left = _TOTAL + 16 * size * (turns + 16)
        self._deadline = time.thread_time() + _SECONDS * (1 + size / _LARGEST + turns / 1000)

    def weigh(self, value: object) -> int:
        """About the length of its text, in which a shared part counts each time that it appears."""
        if isinstance(value, str | bytes):
            return len(value)
        if isinstance(value, int):
            # Long division is quadratic.
            return _ITEM + (value.bit_length() // 8) ** 2
        if isinstance(value, range):
            return _ITEM * len(value)
        if not isinstance(value, list | tuple | Mapping | MappingView | Set):
            return _ITEM
        if id(value) not in self._known:
            items: Any = [*value, *value.values()] if isinstance(value, Mapping) else value
            self._known[id(value)] = value, sum(_ITEM + self.weigh(item) for item in items)
        return self._known[id(value)][1]

    def spend(self, value: T) -> T:
        size = self.weigh(value)
        # A container's items were counted when they were made, or are as small as single letters.
        is_container = isinstance(value, list | tuple | dict)
        self._left -= _OBJECT + (_OBJECT * length_hint(value) if is_container else size)
        if size > self._largest or self._left < 0:
            raise _excess("memory")
        if time.thread_time() > self._deadline:
            raise _excess("time")
        return value

    def run(self, name: str, function: Callable[..., T], /, *args: Any, **kwargs: Any) -> T:
        """The subject of a filter or a method comes first, even if `function` is bound to it."""
        if name in _WIDENING:
            args = tuple(list(x) if isinstance(x, GeneratorType) else x for x in args)
        if self._growth(name, [*args, *kwargs.values()]) > self._left:
            raise _excess("memory")
        return self.spend(function(*args, **kwargs))

    def _growth(self, name: str, operands: list[Any]) -> int:
        """A bound on the size of a result that may be much larger than the operands."""
        match name, operands:
            case ("*", [int(times), x]) | ("*", [x, int(times)]) if isinstance(x, Sequence):
                return times * self.weigh(x)
            case "**", [int(base), int(exponent)] if exponent > 0:
                return (base.bit_length() * exponent // 8) ** 2
            case "%", [str() | bytes() as pattern, *others]:
                return sum(_width(x) + self.weigh(others) for x in _FIELD.findall(str(pattern)))
            case "format" | "format_map", [str(pattern), *others]:
                specs = (spec for _, _, spec, _ in Formatter().parse(pattern) if spec is not None)
                return sum(_width(x) + self.weigh(others) for x in specs)
            case "replace", [str(subject), str(old), new, *_]:
                return subject.count(old) * self.weigh(new)
            case "join", [list(pieces), str(separator), *_] | [str(separator), list(pieces)]:
                return len(pieces) * len(separator)
            case _, [subject, *others] if name in _WIDENING or name == "replace":
                widths = (abs(x) if isinstance(x, int) else self.weigh(x) for x in others)
                widest = max(widths, default=0)
                return widest * (widest if name == "round" else 1 + self.weigh(subject))
        return 0


_budget: ContextVar[_Budget] = ContextVar("budget")


def _width(field: str) -> int:
    """One that is read from an argument counts as too wide."""
    is_indirect = any(mark in field for mark in "*{(")
    return 1 << 60 if is_indirect else max(map(int, re.findall(r"\d{1,18}", field)), default=0)


def _excess(what: str) -> FormatError:
    return FormatError(
        f"The model's chat template takes more {what} than any conversation should. "
        "Correct it, or pass the prompt as plain text."
    )


def spend(value: T) -> T:
    """Count a value against the budget of the rendering that is under way."""
    return _budget.get().spend(value)


class _Namespace(jinja2.utils.Namespace):
    """The one thing that a template can change. What it holds is not weighed, so is not shown."""

    def __repr__(self) -> str:
        return "<Namespace>"


class _Metering(jinja2.visitor.NodeTransformer):
    """Sends through `spend` what is built or repeated with no call, filter or operator."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = self.generic_visit(node)
        match node:
            case nodes.For():
                node.test = node.test and _spent(node.test)
                node.body.insert(0, nodes.ExprStmt(_spent(nodes.Const(None)), lineno=node.lineno))
            case nodes.Output():
                node.nodes = [*map(_spent, node.nodes)]
            case nodes.Concat():
                node.nodes = [*map(_spent, node.nodes)]
                return _spent(node)
            case nodes.List() | nodes.Dict() | nodes.Tuple(ctx="load"):
                return _spent(node)
            case nodes.Getitem(arg=nodes.Slice()):
                return _spent(node)
        return node


def _spent(node: nodes.Node) -> nodes.Expr:
    return nodes.Filter(node, "spend", [], [], None, None, lineno=node.lineno)


class Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset(["+", "*", "**", "%"])

    def __init__(
        self, filters: Mapping[str, Any], functions: Mapping[str, Any], **options: Any
    ) -> None:
        super().__init__(optimized=False, **options)
        del self.globals["lipsum"]
        self.globals |= {"namespace": _Namespace, **functions}
        self.filters = {name: _metered(name, x) for name, x in {**self.filters, **filters}.items()}
        self.filters["spend"] = spend

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        return _budget.get().run(operator, self.binop_table[operator], left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        scopes = {key: kwargs.pop(key) for key in _SCOPES if key in kwargs}
        call = functools.partial(super().call, context, function, **scopes)
        # The sandbox wraps `str.format`.
        method = getattr(function, "__wrapped__", function)
        name = str(getattr(method, "__name__", ""))
        if not hasattr(method, "__self__"):
            return _budget.get().run(name, call, *args, **kwargs)
        bound = lambda _, *args, **kwargs: call(*args, **kwargs)  # noqa: E731
        return _budget.get().run(name, bound, method.__self__, *args, **kwargs)


class Template:
    def __init__(self, sandbox: Sandbox, source: str) -> None:
        tree = sandbox.parse(source)
        self.constants = [node.value for node in tree.find_all(nodes.Const)]
        _Metering().visit(tree).set_environment(sandbox)
        self._template = sandbox.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        token = _budget.set(_Budget(variables))
        try:
            return spend(self._template.render(variables))
        finally:
            _budget.reset(token)


def _metered(name: str, filter: Callable[..., Any]) -> Callable[..., Any]:
    # Some filters are handed a context before their subject.
    skipped = int(hasattr(filter, "jinja_pass_arg"))
    name = "%" if name == "format" else name

    @functools.wraps(filter)
    def metered(*args: Any, **kwargs: Any) -> Any:
        ready = functools.partial(filter, *args[:skipped])
        return _budget.get().run(name, ready, *args[skipped:], **kwargs)

    return metered

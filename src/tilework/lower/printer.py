"""Loop IR as text."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import fields
from typing import Any

from tilework.lower import loops
from tilework.lower.expressions import Constant, Expr, Operation, Ramp, Variable, postorder

_SIGNS = {
    "add": "+",
    "subtract": "-",
    "multiply": "*",
    "divide": "/",
    "floor_divide": "//",
    "remainder": "%",
    "less": "<",
    "equal": "==",
    "and": "&",
    "or": "|",
}


def format_function(function: loops.Function) -> str:
    return "\n".join(_Printer(function).lines())


def _expressions(node: Any) -> list[Expr]:
    """Those of a statement itself, without its body's."""
    if isinstance(node, Expr):
        return [node]
    if isinstance(node, loops.Statement | loops.SharedMatrix):
        node = tuple(getattr(node, field.name) for field in fields(node))
    return [x for part in node for x in _expressions(part)] if isinstance(node, tuple) else []


class _Printer:
    """A value that is used once is written where it is used; any other gets a name."""

    def __init__(self, function: loops.Function) -> None:
        self._function = function
        self._names: dict[object, str] = {}
        roots = [function.tasks, *(x for s in loops.walk(function.body) for x in _expressions(s))]
        self._uses = Counter([*roots, *(x for node in postorder(roots) for x in node.operands)])

    def lines(self) -> Iterator[str]:
        function = self._function
        yield f"function {function.name}({', '.join(p.name for p in function.parameters)}):"
        for memory in function.allocations:
            yield f"  {memory.name}: {memory.nbytes} bytes of {memory.storage.value}"
        texts: dict[Expr, str] = {}
        yield from self._define([function.tasks], texts, "  ")
        yield f"  for task in 0..{texts[function.tasks]} on {function.grid.value}:"
        yield from self._body(function.body, texts, "    ")

    def _name(self, node: Expr | loops.Register) -> str:
        prefix = "r" if isinstance(node, loops.Register) else "v"
        return self._names.setdefault(node, f"{prefix}{len(self._names)}")

    def _typed(self, node: Expr) -> str:
        return f"{self._name(node)}: {node.dtype}{f'x{node.lanes}' if node.lanes > 1 else ''}"

    def _define(self, roots: list[Expr], texts: dict[Expr, str], indent: str) -> Iterator[str]:
        for node in postorder(roots, texts):
            if node not in texts:
                texts[node] = self._text(node, [texts[x] for x in node.operands])
                if node.operands and self._uses[node] > 1:
                    yield f"{indent}{self._typed(node)} = {texts[node]}"
                    texts[node] = self._name(node)

    def _text(self, node: Expr, operands: list[str]) -> str:
        match node:
            case Constant(value=value):
                return repr(value)
            case Variable(name=name):
                return name or self._name(node)
            case Ramp(stride=stride):
                return f"ramp({operands[0]}, {stride}, {node.lanes})"
            case Operation(name=name) if name in _SIGNS:
                return f"({operands[0]} {_SIGNS[name]} {operands[1]})"
            case Operation(name="cast" | "convert" | "bitcast" as name):
                return f"{name}({operands[0]}, {node.dtype})"
            case Operation(name=name, attribute=attribute):
                extra = [] if attribute is None else [str(attribute)]
                return f"{name}({', '.join([*extra, *operands])})"
        raise AssertionError(node)

    def _body(
        self, body: list[loops.Statement], outer: dict[Expr, str], indent: str
    ) -> Iterator[str]:
        texts = dict(outer)
        for statement in body:
            if isinstance(statement, loops.While):
                yield from self._body(statement.test, texts, indent)
            yield from self._define(_expressions(statement), texts, indent)
            yield indent + self._statement(statement, texts)
            if isinstance(statement, loops.For | loops.If | loops.While):
                yield from self._body(statement.body, texts, indent + "  ")

    def _statement(self, statement: loops.Statement, texts: dict[Expr, str]) -> str:
        match statement:
            case loops.Load(value, memory, offset, mask) | loops.Store(value, memory, offset, mask):
                place = f"{memory.name}[{texts[offset]}]"
                guard = "" if mask is None else f" where {texts[mask]}"
                if isinstance(statement, loops.Load):
                    return f"{self._typed(value)} = {place}{guard}"
                return f"{place} <- {texts[value]}{guard}"
            case loops.Follow(result, memory, offset):
                return f"{result.name} = *{memory.name}[{texts[offset]}]"
            case loops.Get(result, register):
                return f"{self._name(result)} = {self._name(register)}"
            case loops.Set(register, value):
                return f"{self._name(register)} <- {texts[value]}"
            case loops.Copy(target, to, source, offset, nbytes):
                origin = f"{texts[nbytes]} of {source.name}[{texts[offset]}]"
                return f"copy {target.name}[{texts[to]}] <- {origin}"
            case loops.MatrixMultiply(instruction, memory, offset, lhs, rhs):
                factors = (
                    f"({', '.join(texts[x] for x in factor)})"
                    if isinstance(factor, tuple)
                    else f"{factor.memory.name}[{texts[factor.offset]}]"
                    for factor in (lhs, rhs)
                )
                return f"{memory.name}[{texts[offset]}] += {instruction.name}({', '.join(factors)})"
            case loops.Effect(name, memory, operands, outcome):
                name = name if outcome is None else f"{self._name(outcome)} = {name}"
                base = [] if memory is None else [memory.name]
                return f"{name}({', '.join([*base, *(texts[x] for x in operands)])})"
            case loops.For(counter, start, stop, step, schedule):
                owner = "" if schedule is None else f" ({schedule.value})"
                return f"for {texts[counter]} in {texts[start]}..{texts[stop]} by {step}{owner}:"
            case loops.If(condition):
                return f"if {texts[condition]}:"
            case loops.While(_, condition):
                return f"while {texts[condition]}:"
        return f"return {texts[statement.value]}"

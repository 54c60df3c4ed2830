"""Tile IR as text. Kernels with the same text compile to the same code."""

import math
from collections.abc import Iterable, Iterator, Mapping

from tilework.tile import ir

_CONVERTING = ir.COMPARISONS | {"cast", "bitcast"}


def format_kernel(kernel: ir.Kernel, sizes: Mapping[ir.Axis, int] | None = None) -> str:
    """List `kernel`, with a schedule's tile sizes if they are given."""
    return "\n".join(_Printer(sizes or {}).kernel(kernel))


class _Printer:
    def __init__(self, sizes: Mapping[ir.Axis, int]) -> None:
        self._sizes = sizes
        self._names: dict[object, str] = {}
        self._counts = {"%": 0, "i": 0, "var": 0}
        self._views: dict[ir.View, str] = {}

    def kernel(self, kernel: ir.Kernel) -> Iterator[str]:
        parameters = [f"{p.name}: {p.dtype}" if p.dtype else p.name for p in kernel.parameters]
        parameters += [f"${symbol}" for symbol in kernel.symbols()]
        lines = list(self._body(kernel.prologue, "  "))
        lines.append(f"  grid {', '.join(map(self._range, kernel.grid))}:")
        lines += self._body(kernel.body, "    ")
        yield f"kernel {kernel.name}({', '.join(parameters)}):"
        for view, name in self._views.items():
            offset = f" at {view.layout.offset}" if view.layout.offset else ""
            strides = ", ".join(
                str(s.step) if s.panel == 1 else f"{s.step} per {s.panel} x {s.step_in_panel}"
                for s in view.layout.strides
            )
            shape = ", ".join(map(str, view.shape))
            packing = f", {view.packing}" if view.packing else ""
            yield f"  view {name}: {view.dtype}[{shape}], strides ({strides}){offset}{packing}"
        yield from lines

    def _name(self, node: ir.Value | ir.Axis | ir.Variable) -> str:
        match node:
            case ir.Constant(value=value):
                return "-nan" if math.isnan(value) and math.copysign(1, value) < 0 else repr(value)
            case ir.Size(symbol=name):
                return f"${name}"
            case ir.Argument(parameter=ir.Parameter(name=name)):
                return name
            case ir.Index(axis=axis):
                return self._name(axis)
        if node not in self._names:
            prefix = {ir.Axis: "i", ir.Variable: "var"}.get(type(node), "%")
            self._names[node] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[node]

    def _list(self, nodes: Iterable[ir.Value | ir.Axis]) -> str:
        return ", ".join(map(self._name, nodes))

    def _element(self, view: ir.View, index: Iterable[ir.Value]) -> str:
        if view not in self._views:
            earlier = sum(other.buffer is view.buffer for other in self._views)
            self._views[view] = view.buffer.name + "'" * earlier
        return f"{self._views[view]}[{self._list(index)}]"

    def _range(self, axis: ir.Axis) -> str:
        size = None if axis.whole else axis.size or self._sizes.get(axis)
        step = f" by {size}" if size else ""
        return f"{self._name(axis)} in {self._name(axis.start)}..{self._name(axis.stop)}{step}"

    def _typed(self, node: ir.Value | ir.Variable) -> str:
        return f"{self._name(node)}: {node.dtype}[{self._list(node.axes)}]".removesuffix("[]")

    def _body(self, body: list[ir.Statement], indent: str) -> Iterator[str]:
        for statement in body:
            match statement:
                case ir.Loop(axis, inner):
                    yield f"{indent}for {self._range(axis)}:"
                    yield from self._body(inner, indent + "  ")
                case ir.When(condition, inner):
                    yield f"{indent}when {self._name(condition)}:"
                    yield from self._body(inner, indent + "  ")
                case ir.Assign(variable, value):
                    yield f"{indent}{self._typed(variable)} <- {self._name(value)}"
                case ir.Store(writes, condition):
                    guard = f"where {self._name(condition)}: " if condition else ""
                    yield (
                        indent
                        + guard
                        + "; ".join(
                            f"{self._element(w.view, w.index)} <- {self._name(w.value)}"
                            for w in writes
                        )
                    )
                case ir.Index(axis=axis) if axis.whole:
                    yield f"{indent}axis {self._range(axis)}"
                case ir.Constant() | ir.Size() | ir.Argument() | ir.Index():
                    pass
                case _:
                    yield f"{indent}{self._typed(statement)} = {self._value(statement)}"

    def _value(self, value: ir.Value) -> str:
        operands = self._list(value.operands)
        match value:
            # A constant shows no type, and in these the result's does not imply it.
            case ir.Apply(name=name, operands=(x, *_)) if name in _CONVERTING:
                return f"{name}({operands}: {x.dtype})"
            case ir.Apply(name=name):
                return f"{name}({operands})"
            case ir.Lookup(table=table):
                return f"{table}[{operands}]"
            case ir.Load(view=view):
                return self._element(view, value.operands)
            case ir.Decoded(format=format):
                return f"decoded({operands}) from {format.name}"
            case ir.Read(variable=variable):
                return self._name(variable)
            case ir.Reduce(name=name, axis=axis):
                return f"reduce {name}({operands}) over {self._name(axis)}"
            case ir.Scan(name=name, axis=axis):
                return f"scan {name}({operands}) over {self._name(axis)}"
            case ir.Edge(axis=axis, is_last=is_last):
                return f"{'last' if is_last else 'first'}({operands}) over {self._name(axis)}"
            case ir.Checked(size=size):
                return f"checked({operands} below {size})"
            case ir.BlockReduce(name=name, axis=axis, group=group):
                return f"reduce {name}({operands}) over blocks of {group} in {self._name(axis)}"
            case ir.Dot(axis=axis):
                return f"dot({operands}) over {self._name(axis)}"
        raise AssertionError(value)

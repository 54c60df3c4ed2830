"""An ATen graph as stages in Tilework, with what they cannot run left between them."""

import operator
from collections.abc import Callable, Collection
from typing import Any

import sympy
import torch
from torch import fx
from torch.fx.experimental.symbolic_shapes import free_symbols
from torch.fx.graph import _BoxedCodeGen

from tilework.dtypes import DType
from tilework.errors import TileworkError, UnsupportedError
from tilework.ir import TensorType, as_dtype, sizes_of, symbol, symbols
from tilework.tensor import Tensor
from tilework.tensor.lazy import stream
from tilework.torch.memory import CARRIERS, Layout, is_dense, permuted
from tilework.torch.operators import Call, find_row, translate
from tilework.torch.sizes import SYMBOLIC, Sizes, as_function
from tilework.torch.stage import Options, Stage

aten = torch.ops.aten

# Checks and reads of a number, which compute nothing.
_BOOKKEEPING = {
    *(aten._assert_async, aten._assert_scalar, aten._local_scalar_dense),
    *(aten.sym_constrain_range, aten.sym_constrain_range_for_size),
}
_SIZE_QUERIES = {aten.sym_size, aten.sym_stride, aten.sym_numel, aten.sym_storage_offset}
_READS_STORAGE = {aten.as_strided, aten.as_strided_copy, aten.as_strided_scatter}
_NUMBER_DTYPES = {
    torch.SymInt: torch.int64,
    torch.SymFloat: torch.float64,
    torch.SymBool: torch.bool,
}


def partition(
    module: fx.GraphModule, weights: Collection[int], options: Options
) -> tuple[fx.GraphModule, dict[str, str]]:
    """A module that computes the same from a list, and why it leaves each operator to PyTorch.

    `weights` are the positions of the inputs that seldom change.
    """
    inputs = enumerate(module.graph.find_nodes(op="placeholder"))
    splitter = _Splitter({node for position, node in inputs if position in weights}, options)
    token = stream.tracing.set(True)
    try:
        for node in module.graph.nodes:
            splitter.add(node)
    finally:
        stream.tracing.reset(token)
    # It takes its arguments out of a list, so that each dies after its last use.
    splitter.graph.set_codegen(_BoxedCodeGen())
    return fx.GraphModule(module, splitter.graph), splitter.refusals


class _Splitter:
    """Translates nodes in order, and ends a stage when PyTorch needs one of its results.

    A view never crosses between the two. Its base does, and each side takes the view for itself,
    which gives PyTorch's aliasing and strides at no cost. Nor does an `empty` tensor, and nor do
    sizes: they are computed from their symbols wherever PyTorch needs them.
    """

    def __init__(self, weights: set[fx.Node], options: Options) -> None:
        self.graph = fx.Graph()
        self.refusals: dict[str, str] = {}
        self._weights, self._options = weights, options
        self._sizes = Sizes()
        # For the source's nodes and symbols, the nodes of the new graph that give them.
        self._nodes: dict[fx.Node, fx.Node] = {}
        self._symbols: dict[sympy.Basic, fx.Node] = {}
        self._done: set[fx.Node] = set()
        self._views: set[fx.Node] = set()
        # The stage that is being traced: its tensors, and where each placeholder comes from.
        self._tensors: dict[fx.Node, Any] = {}
        self._arguments: dict[stream.Value, fx.Node] = {}

    def add(self, node: fx.Node) -> None:
        if node in self._done or _is_size(node) or _packet(node) is aten._assert_tensor_metadata:
            self._done.add(node)
            return
        # Its items are taken at once, so that no stage ends while a tuple is pending.
        items = [user for user in node.users if user.target is operator.getitem]
        if node.op == "call_function" and self._accepts(node):
            self._tensors |= {item: self._tensors[node][item.args[1]] for item in items}
            if is_view(node) or _packet(node) is aten.empty:
                self._views.update([node, *items])
        else:
            for each in (node, *items):
                self._emit(each)
        self._done.update([node, *items])

    def _accepts(self, node: fx.Node) -> bool:
        try:
            self._check(node)
            self._tensors[node] = self._translate(node)
        except TileworkError as error:
            # Without the remedy, which is for those who call `tw` themselves.
            reason = str(error).partition(". ")[0].removesuffix(".")
            # Random numbers come from PyTorch's generator by design.
            is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
            is_expected = _packet(node) in _BOOKKEEPING or node.target is operator.getitem
            if not (is_expected or (is_random and find_row(node.target) is None)):
                self.refusals.setdefault(_name(node), reason)
            return False
        return True

    def _check(self, node: fx.Node) -> None:
        if find_row(node.target) is None:
            raise UnsupportedError("")
        missing = self._options.device.properties.missing_dtypes
        tensors = [x for each in (node, *node.all_input_nodes) for x in _traced_tensors(each)]
        for x in tensors:
            if x.device.type != "cpu" or x.layout is not torch.strided or x.is_neg():
                raise UnsupportedError("a tensor is not a plain one in the host's memory")
            if x.dtype not in CARRIERS or as_dtype(x.dtype) in missing:
                raise UnsupportedError(f"a tensor is {x.dtype}")
        if not all(each in self._symbols for each in free_symbols([x.shape for x in tensors])):
            raise UnsupportedError("a shape depends on data")
        results = _traced_tensors(node)
        is_read_raw = any(_packet(user) in _READS_STORAGE for user in node.users)
        if is_read_raw and not is_view(node) and not all(map(is_dense, results)):
            raise UnsupportedError("its result has gaps, which `as_strided` can see")

    # Tilework's side

    def _translate(self, node: fx.Node) -> Any:
        if node.target is operator.getitem:
            return self._tensor(node.all_input_nodes[0])[node.args[1]]
        return translate(Call(node, self._sizes), self._tensor)

    def _tensor(self, node: fx.Node) -> Any:
        if node not in self._tensors:
            is_own = node in self._views
            self._tensors[node] = self._translate(node) if is_own else self._placeholder(node)
        return self._tensors[node]

    def _placeholder(self, node: fx.Node) -> Any:
        traced = node.meta["val"]
        if isinstance(traced, int | float):
            return traced
        dtype, order, inverse = self._layout(node)
        shape = tuple(self._sizes.dim(traced.shape[axis]) for axis in order)
        value = stream.leaf(TensorType(shape, as_dtype(dtype)), None)
        self._arguments[value] = node
        return permuted(Tensor(value), inverse)

    def _layout(self, node: fx.Node) -> Layout:
        if (dtype := _NUMBER_DTYPES.get(type(node.meta["val"]))) is None:
            return Layout.of(node.meta["val"])
        is_missing = as_dtype(dtype) in self._options.device.properties.missing_dtypes
        return Layout(torch.float32 if is_missing else dtype, (), ())

    def _end_stage(self) -> None:
        computed = [node for node in self._tensors if self._is_pending(node)]
        results = [node for node in computed if self._is_needed(node)]
        layouts = [self._layout(node) for node in results]
        outputs = [
            permuted(self._tensors[node], layout.order).value
            for node, layout in zip(results, layouts, strict=True)
        ]
        recording = stream.gather(outputs, device=None)
        used = {*recording.leaves}
        sources = {value: node for value, node in self._arguments.items() if value in used}
        self._tensors, self._arguments = {}, {}

        inputs = [self._layout(node) for node in sources.values()]
        arguments = [*map(self._argument, sources.values(), inputs)]
        # An empty tensor carries each symbol that is not the length of any argument.
        lengths = {size for value in sources for size in value.type.shape}
        sizes = {size for step in recording.steps for size in sizes_of(step.form.operation)}
        names = {name for size in sizes | lengths for name in symbols(size)}
        unbound = [name for name in sorted(names) if symbol(name) not in lengths]
        carriers = [stream.leaf(TensorType((0, symbol(x)), DType.UINT8), None) for x in unbound]
        arguments += [self._call(_carry, self._compute(self._sizes.meanings[x])) for x in unbound]
        inputs += [Layout(torch.uint8, (0, 1), (0, 1))] * len(unbound)

        graph = recording.to_graph([*sources, *carriers], outputs)
        weights = [place for place, node in enumerate(sources.values()) if self._is_weight(node)]
        stage = self._call(Stage(graph, inputs, layouts, weights, self._options).run, *arguments)
        for place, node in enumerate(results):
            self._nodes[node] = self._call(operator.getitem, stage, place)

    def _is_pending(self, node: fx.Node) -> bool:
        return not (node in self._nodes or node in self._views or _is_size(node))

    def _is_needed(self, node: fx.Node) -> bool:
        return any(
            self._is_needed(user) if user in self._views else user not in self._done
            for user in node.users
            if not _is_size(user)
        )

    def _is_weight(self, node: fx.Node) -> bool:
        x = node.meta["val"]
        is_steady = node in self._weights or node.op == "get_attr"
        return is_steady and isinstance(x, torch.Tensor) and not free_symbols(x) and is_dense(x)

    # PyTorch's side

    def _emit(self, node: fx.Node) -> None:
        copy = self._nodes[node] = self.graph.node_copy(node, self._node)
        traced = node.meta.get("val")
        if isinstance(traced, SYMBOLIC):
            self._symbols.setdefault(traced.node.expr, copy)
        elif isinstance(traced, torch.Tensor) and traced.layout is torch.strided:
            queries = [(size, "size", (axis,)) for axis, size in enumerate(traced.shape)]
            for size, method, axis in [*queries, (traced.storage_offset(), "storage_offset", ())]:
                if isinstance(size, torch.SymInt) and size.node.expr not in self._symbols:
                    self._symbols[size.node.expr] = self.graph.call_method(method, (copy, *axis))

    def _node(self, node: fx.Node) -> Any:
        if node not in self._nodes:
            if _is_size(node):
                traced = node.meta["val"]
                return self._compute(traced.node.expr) if isinstance(traced, SYMBOLIC) else traced
            if node in self._views:
                self._emit(node)
            else:
                self._end_stage()
        return self._nodes[node]

    def _argument(self, node: fx.Node, layout: Layout) -> fx.Node:
        given: fx.Node = self._node(node)
        is_tensor = isinstance(node.meta["val"], torch.Tensor)
        return given if is_tensor else self._call(_hold, given, layout.dtype)

    def _compute(self, expression: sympy.Basic) -> fx.Node:
        if expression not in self._symbols:
            free = sorted(expression.free_symbols, key=str)
            operands = [self._symbols[each] for each in free]
            self._symbols[expression] = self._call(as_function(expression, free), *operands)
        return self._symbols[expression]

    def _call(self, function: Callable[..., Any], *arguments: Any) -> fx.Node:
        return self.graph.call_function(function, arguments)


def _carry(size: int) -> torch.Tensor:
    return torch.empty((0, size), dtype=torch.uint8, device="cpu")


def _hold(number: float, dtype: torch.dtype) -> torch.Tensor:
    return torch.full((), number, dtype=dtype, device="cpu")


def _packet(node: fx.Node) -> Any:
    return getattr(node.target, "overloadpacket", None)


def is_view(node: fx.Node) -> bool:
    return getattr(node.target, "is_view", False) or _packet(node) is aten._unsafe_view


def _name(node: fx.Node) -> str:
    # An operator that writes, or has another effect, comes as an argument of one that does not.
    if operators := [x for x in (node.target, *node.args) if isinstance(x, torch._ops.OpOverload)]:
        return str(operators[0])
    return str(getattr(node.target, "__name__", node.target))


def _traced_tensors(node: fx.Node) -> list[torch.Tensor]:
    traced = node.meta.get("val")
    items = traced if isinstance(traced, list | tuple) else [traced]
    return [x for x in items if isinstance(x, torch.Tensor)]


def _is_size(node: fx.Node) -> bool:
    """Whether it is a number that follows from symbols, rather than one that is read from data."""
    if node.op != "call_function" or not isinstance(node.meta.get("val"), (*SYMBOLIC, int, float)):
        return False
    is_operator = isinstance(node.target, torch._ops.OperatorBase)
    return _packet(node) in _SIZE_QUERIES or not (is_operator or node.target is operator.getitem)

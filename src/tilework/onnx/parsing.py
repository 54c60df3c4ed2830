"""From a `ModelProto` to instructions. Whatever Tilework cannot run is reported all at once."""

from collections import ChainMap, Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto, defs

from tilework.dtypes import Array, DType
from tilework.errors import FormatError, UnsupportedError
from tilework.ir import TensorType, plain_dtype
from tilework.onnx import control
from tilework.onnx.control import Subgraph
from tilework.onnx.faults import blaming
from tilework.onnx.instructions import Instruction, Model, free_names, schedule
from tilework.onnx.nesting import check_nesting
from tilework.onnx.operators.table import FOLDS, find_row, parameters_of
from tilework.onnx.signature import ModelMetadata, NodeArg, Signature
from tilework.onnx.source import Source
from tilework.onnx.stages import Frame
from tilework.onnx.tensors import read_sparse, read_tensor
from tilework.onnx.types import element_type, type_code, type_name

_CONTROL: dict[str, Callable[..., Instruction]] = {
    "If": control.branch,
    "Loop": control.loop,
    "Scan": control.scan,
}
# Before this version of the format every initializer had to be an input too, and was a constant.
_OVERRIDABLE_FROM = 4


def parse(source: Source) -> tuple[Model, Signature]:
    proto = onnx.ModelProto()
    try:
        proto.ParseFromString(source.read())
    except DecodeError:
        proto.Clear()
    if not (proto.HasField("graph") and proto.opset_import):
        raise FormatError(
            f"{source.name} is damaged, or is no ONNX model. Fetch or export it again."
        )
    with blaming(source.name):
        return _read(proto, source)


def _read(proto: onnx.ModelProto, source: Source) -> tuple[Model, Signature]:
    parser, graph = _Parser(proto, source), proto.graph
    top = parser.subgraph(graph, _Scope("", _opsets(proto)))
    arguments = [parser.argument(x) for x in graph.input]
    results = tuple(parser.argument(x) for x in graph.output)
    parser.report()
    needed = free_names([*top.instructions, Instruction("", top.outputs, [])])
    if missing := sorted(needed - {*top.inputs, *parser.constants}):
        raise FormatError(f"{source.name} never computes {missing}. Export the model again.")

    properties = {_text(entry.key): _text(entry.value) for entry in proto.metadata_props}
    origin = _text(proto.producer_name), _text(graph.name), _text(proto.domain)
    descriptions = _text(proto.doc_string), _text(graph.doc_string)
    overridable = arguments if proto.ir_version >= _OVERRIDABLE_FROM else []
    signature = Signature(
        inputs=tuple(x for x in arguments if x.name not in parser.constants),
        overridable=tuple(x for x in overridable if x.name in parser.constants),
        outputs=results,
        metadata=ModelMetadata(*origin, *descriptions, proto.model_version, properties),
        locations=source.locations,
    )
    return Model(top.instructions, tuple(top.outputs), parser.constants), signature


@dataclass(frozen=True)
class _Scope:
    # Makes the names that are defined here unique.
    prefix: str
    opsets: Mapping[str, int]
    names: ChainMap[str, str] = field(default_factory=ChainMap)
    # The attributes of the function call that is being inlined.
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)

    def defining(self, names: Sequence[str]) -> "_Scope":
        own = {name: self.prefix + name for name in names if name}
        return replace(self, names=self.names.new_child(own))

    def resolve(self, names: Sequence[str]) -> list[str]:
        return [self.names.get(name, name) for name in names]


class _Parser:
    def __init__(self, proto: onnx.ModelProto, source: Source) -> None:
        self.constants: dict[str, Array] = {}
        self._source = source
        self._functions = {(x.domain, x.name, x.overload): x for x in proto.functions}
        check_nesting(proto.graph.node, self._functions)
        self._problems: set[str] = set()
        self._inputs = {x.name for x in proto.graph.input}
        if (opset := _opsets(proto).get("", 0)) > defs.onnx_opset_version():
            self._problems.add(f"opset {opset}")

    def report(self) -> None:
        problems, self._problems = sorted(self._problems), set()
        if problems:
            raise UnsupportedError(
                f"{self._source.name} needs what Tilework lacks: {', '.join(problems)}. "
                "Export it without those."
            )

    def argument(self, value: onnx.ValueInfoProto) -> NodeArg:
        kind, tensor = value.type.WhichOneof("value"), value.type.tensor_type
        if kind not in ("tensor_type", None):
            self._problems.add(f"the {kind.removesuffix('_type')} {value.name!r}")
        elif tensor.elem_type:
            self._has_type(tensor.elem_type)
        sizes = [
            x.dim_value
            if x.HasField("dim_value") and x.dim_value >= 0
            else _text(x.dim_param) or None
            for x in tensor.shape.dim
        ]
        return NodeArg(value.name, tensor.elem_type, sizes if tensor.HasField("shape") else None)

    def subgraph(self, graph: GraphProto, outer: _Scope) -> Subgraph:
        stored: dict[str, Any] = {x.name: x for x in graph.initializer}
        stored |= {x.values.name: x for x in graph.sparse_initializer}
        inputs, outputs = [x.name for x in graph.input], [x.name for x in graph.output]
        names = [*inputs, *stored.keys() - inputs, *_results(graph.node)]
        if not all(outputs):
            raise FormatError(f"An output of {graph.name!r} has no name. Export the model again.")
        if repeated := [name for name, count in Counter(names).items() if name and count > 1]:
            raise FormatError(f"{repeated[0]!r} is defined twice. Export the model again.")
        scope = outer.defining(names)
        for name, tensor in stored.items():
            self.constants[scope.names[name]] = self._tensor(tensor)
        instructions = self._nodes(graph.node, scope.resolve(outputs), scope)
        types = [self._declared_type(x.type.tensor_type) for x in graph.output]
        return Subgraph(scope.resolve(inputs), instructions, scope.resolve(outputs), types)

    def _nodes(
        self, nodes: Sequence[NodeProto], results: Sequence[str], scope: _Scope
    ) -> list[Instruction]:
        parsed = (self._node(x, f"{scope.prefix}@{place}", scope) for place, x in enumerate(nodes))
        return schedule([x for x in parsed if x is not None], results)

    def _node(self, node: NodeProto, key: str, scope: _Scope) -> Instruction | None:
        domain, name = _domain(node.domain), node.op_type
        label = f"{_qualified(domain, name)} (node {node.name or [*node.output, key][0]!r})"
        if (opset := scope.opsets.get(domain)) is None:
            raise FormatError(f"{label} is of a domain that is not imported. Export it again.")
        inputs, outputs = scope.resolve(node.input), scope.resolve(node.output)
        bare = Instruction(key, inputs, outputs, operator=name, opset=opset, label=label)
        given, inner = _attributes(node, scope), replace(scope, prefix=f"{key}/")
        if function := self._functions.get((node.domain, name, node.overload)):
            return control.with_body(bare, self._call(bare, function, given, inner))
        with blaming(label):
            return self._translate(bare, domain, given, inner)

    def _translate(
        self, bare: Instruction, domain: str, given: Mapping[str, AttributeProto], scope: _Scope
    ) -> Instruction | None:
        """None for a node that only names a constant."""
        name, opset, inputs = bare.operator, bare.opset, bare.inputs
        operator = _qualified(domain, name)
        for each, declared in _attribute_types(domain, name, opset).items():
            if each in given and given[each].type != declared:
                raise TypeError(f"{each} must be {AttributeProto.AttributeType.Name(declared)}")
        if operator == "Constant":
            (output,), (attribute,) = bare.outputs, given.values()
            self.constants[output] = self._constant(attribute, scope)
            return None
        if operator == "Identity" and inputs[0] in self.constants and inputs[0] not in self._inputs:
            self.constants[bare.outputs[0]] = self.constants[inputs[0]]
            return None
        attributes = {each: self._attribute(x, scope) for each, x in given.items()}
        # The first `Scan` was another operator, with a batch axis.
        if operator in _CONTROL and (operator, opset) != ("Scan", 8):
            return _CONTROL[operator](bare, **attributes)

        if (schema := _function_schema(domain, name, opset)) is not None:
            expand = cache(partial(self._expand, bare, schema, given, scope))
            graphs = [x for x in attributes.values() if isinstance(x, Subgraph)]
            captures = {y for x in graphs for y in free_names(x.instructions) - {*x.inputs}}
            bare = replace(bare, body=expand, captures=frozenset(captures))
        row = find_row(domain, name, opset)
        unknown = [] if row is None else parameters_of(row).unknown(attributes)
        if row is not None and not unknown:
            parameters_of(row).check(inputs, attributes)
            return replace(bare, row=row, attributes=attributes, fold=FOLDS.get((domain, name)))
        if schema is None:
            self._problems.add(f"{operator} with {' and '.join(unknown)}" if row else operator)
        return bare

    def _call(
        self,
        call: Instruction,
        function: FunctionProto,
        given: Mapping[str, AttributeProto],
        outer: _Scope,
    ) -> list[Instruction]:
        arguments = zip(function.input, [*call.inputs, *[""] * len(function.input)], strict=False)
        scope = _Scope(
            outer.prefix,
            {**outer.opsets, **_opsets(function)},
            outer.names.new_child(dict(arguments)),
            {**{x.name: x for x in function.attribute_proto}, **given},
        ).defining(_results(function.node))
        results = scope.resolve(function.output)
        wanted = [result for result, name in zip(results, call.outputs, strict=False) if name]
        body = Subgraph([], self._nodes(function.node, wanted, scope), results, [])
        return control.inline(call, body)

    def _expand(
        self,
        call: Instruction,
        schema: Any,
        given: Mapping[str, AttributeProto],
        scope: _Scope,
        frame: Frame,
    ) -> list[Instruction]:
        """The standard's own definition of an operator, which may depend on its inputs' types."""
        resolved = NodeProto(op_type=call.operator, input=call.inputs, output=call.outputs)
        for name, attribute in given.items():
            resolved.attribute.append(attribute)
            resolved.attribute[-1].name = name
        if versions := schema.function_opset_versions:
            build, context = schema.get_function_with_opset_version, []
        else:
            versions = schema.context_dependent_function_opset_versions
            build = schema.get_context_dependent_function_with_opset_version
            context = [resolved.SerializeToString(), [_type_proto(x) for x in frame.types]]
        version = max((x for x in versions if x <= call.opset), default=min(versions))
        try:
            function = FunctionProto.FromString(build(version, *context))
        except (onnx.shape_inference.InferenceError, RuntimeError) as error:
            raise ValueError(error) from None
        if not function.output:
            raise UnsupportedError(f"Tilework cannot run {call.label} on these inputs.")
        defaults = {name: x.default_value for name, x in schema.attributes.items()}
        attributes = {**{name: x for name, x in defaults.items() if x.type}, **given}
        instructions = self._call(call, function, attributes, scope)
        self.report()
        return instructions

    def _attribute(self, attribute: AttributeProto, scope: _Scope) -> Any:
        value = onnx.helper.get_attribute_value(attribute)
        match attribute.type:
            case AttributeProto.STRING:
                return _text(value)
            case AttributeProto.STRINGS:
                return list(map(_text, value))
            case AttributeProto.TENSOR | AttributeProto.SPARSE_TENSOR:
                return self._tensor(value)
            case AttributeProto.GRAPH:
                return self.subgraph(
                    value, replace(scope, prefix=f"{scope.prefix}{attribute.name}/")
                )
        return value

    def _constant(self, attribute: AttributeProto, scope: _Scope) -> Array:
        if attribute.type in (attribute.STRING, attribute.STRINGS):
            self._has_type(onnx.TensorProto.STRING)
        is_float = attribute.type in (attribute.FLOAT, attribute.FLOATS)
        is_integer = attribute.type in (attribute.INT, attribute.INTS)
        dtype = np.float32 if is_float else np.int64 if is_integer else None
        return np.asarray(self._attribute(attribute, scope), dtype)

    def _tensor(self, tensor: onnx.TensorProto | onnx.SparseTensorProto) -> Array:
        if isinstance(tensor, onnx.SparseTensorProto):
            return read_sparse(tensor, self._source)
        return (
            read_tensor(tensor, self._source) if self._has_type(tensor.data_type) else np.empty(0)
        )

    def _declared_type(self, tensor: onnx.TypeProto.Tensor) -> TensorType:
        is_known = tensor.elem_type and self._has_type(tensor.elem_type)
        dtype = element_type(tensor.elem_type) if is_known else DType.FP32
        return TensorType(tuple(max(x.dim_value, 0) for x in tensor.shape.dim), dtype)

    def _has_type(self, code: int) -> bool:
        try:
            element_type(code)
        except UnsupportedError:
            self._problems.add(type_name(code))
            return False
        return True


def _text(field: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    return field if isinstance(field, str) else field.decode(errors="replace")


def _domain(name: str) -> str:
    return "" if name == "ai.onnx" else name


def _qualified(domain: str, name: str) -> str:
    return f"{domain}.{name}" if domain else name


def _opsets(owner: onnx.ModelProto | FunctionProto) -> dict[str, int]:
    return {_domain(x.domain): x.version for x in owner.opset_import}


def _results(nodes: Sequence[NodeProto]) -> list[str]:
    return [name for node in nodes for name in node.output]


def _attributes(node: NodeProto, scope: _Scope) -> dict[str, AttributeProto]:
    """In a function, an attribute may refer to one of the call's, and is left out if that is."""
    pairs: Iterator[tuple[str, AttributeProto | None]] = (
        (x.name, scope.attributes.get(x.ref_attr_name) if x.ref_attr_name else x)
        for x in node.attribute
    )
    return {name: x for name, x in pairs if x is not None}


@cache
def _attribute_types(domain: str, name: str, opset: int) -> dict[str, Any]:
    if not defs.has(name, opset, domain):
        return {}
    schema: Any = defs.get_schema(name, opset, domain)
    return {each: int(attribute.type) for each, attribute in schema.attributes.items()}


@cache
def _function_schema(domain: str, name: str, opset: int) -> defs.OpSchema | None:
    if not defs.has(name, opset, domain):
        return None
    schema: Any = defs.get_schema(name, opset, domain)
    return schema if schema.has_function or schema.has_context_dependent_function else None


def _type_proto(x: TensorType | None) -> bytes:
    if x is None:
        return b""
    shape = [size if isinstance(size, int) else str(size) for size in x.shape]
    proto = onnx.helper.make_tensor_type_proto(type_code(plain_dtype(x.dtype)), shape)
    serialized: bytes = proto.SerializeToString()
    return serialized

"""What a model's functions and subgraphs come to, measured before any is written out."""

from collections.abc import Iterable, Mapping

from onnx import AttributeProto, FunctionProto, NodeProto

from tilework.errors import FormatError, UnsupportedError

# By domain, name and overload.
Functions = Mapping[tuple[str, str, str], FunctionProto]

_DEEPEST, _MOST_NODES = 64, 1_000_000


def check_nesting(graph: Iterable[NodeProto], functions: Functions) -> None:
    # By function and depth. A few that each call the next twice come to billions of nodes.
    counts: dict[object, int] = {}

    def count(nodes: Iterable[NodeProto], depth: int) -> int:
        total = 0
        for node in nodes:
            if depth > _DEEPEST:
                raise FormatError(
                    f"A function calls itself, or {node.op_type} is inside more than {_DEEPEST} "
                    "functions and subgraphs. Export the model again."
                )
            total += 1 + sum(count(x.g.node, depth + 1) for x in node.attribute if x.HasField("g"))
            if function := functions.get(key := (node.domain, node.op_type, node.overload)):
                attributes = [*node.attribute, *function.attribute_proto]
                if any(x.type == AttributeProto.GRAPH for x in attributes):
                    raise UnsupportedError(
                        f"The function {node.op_type} takes a graph. Inline it with `onnx.inliner`."
                    )
                if (key, depth) not in counts:
                    counts[key, depth] = count(function.node, depth + 1)
                total += counts[key, depth]
        return total

    if (total := count(graph, 0)) > _MOST_NODES:
        raise UnsupportedError(
            f"With its functions written out the model has {total:,} nodes, and Tilework takes "
            f"{_MOST_NODES:,}. Export its repeats as a `Loop`."
        )

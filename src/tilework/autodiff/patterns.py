"""Recognizing layers that are spelled out, so that they get their own backward forms."""

import math
import operator
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from typing import Any

from msgspec.structs import replace

from tilework.autodiff.rule import where
from tilework.autodiff.sweep import decomposition
from tilework.autodiff.table import ENTRIES
from tilework.compiler.simplify import Operands, rewrite
from tilework.dtypes import DType
from tilework.ir import OPERATIONS, Attributes, Custom, Graph, GraphBuilder, Node, OperationIr
from tilework.ops import INFERENCE_VARIANT, FusedOpMeta, Match, OperationRegistry
from tilework.ops.fused import find_matches
from tilework.ops.implementation import call
from tilework.ops.library.heads import MaskStep

# The fused operations that only arrange the operands of a layer.
_ARRANGING = ("spelled_attention", "output_layer_loss")
# A score that is replaced by this or less has no weight beside one that is not.
_HIDING = -1e4


def fuse_patterns(graph: Graph) -> Graph:
    """Apply each registered pattern whose fused operation has a gradient."""
    metas = [
        meta
        for meta in OperationRegistry.instance().fused()
        if meta.name in ENTRIES or meta.name in OPERATIONS or meta.name in _ARRANGING
    ]
    graph = _with(graph, map(_fuse_subgraphs, graph.operations))
    # A fused operation may be part of another pattern.
    while fused := _fused(graph, metas):
        graph = _with(graph, (fused.get(op.results, op) for op in graph.operations))
        graph = rewrite(rewrite(graph, _arrange), _as_layer)
    return graph


def _with(graph: Graph, operations: Iterable[OperationIr]) -> Graph:
    return replace(graph, operations=tuple(operations))


def _fuse_subgraphs(op: OperationIr) -> OperationIr:
    if not isinstance(op, Custom):
        return op
    return replace(op, subgraphs=tuple(map(fuse_patterns, op.subgraphs)))


def _fused(graph: Graph, metas: Sequence[FusedOpMeta]) -> dict[object, Custom]:
    """By its results, each operation that can replace a match."""
    return {
        match.root.results: Custom(
            match.meta.name, match.inputs, match.root.results, Attributes(match.attributes)
        )
        for match in find_matches(graph, metas, INFERENCE_VARIANT, lambda *_: True)
        if _only_hides(match)
    }


def _only_hides(match: Match) -> bool:
    """A layer's mask can hide a key, but not give it another score."""
    steps = match.attributes["steps"] if match.meta.name == "spelled_attention" else ()
    return all(step is None or step[1] <= _HIDING for step in steps)


def _arrange(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
    if op.name in _ARRANGING and (build := decomposition(op)):
        return [call(build, op.attributes, *operands)]
    return builder.copy(op, operands)


def _as_layer(builder: GraphBuilder, op: OperationIr, operands: Operands) -> Sequence[Node]:
    """A fused operation may have the name of a layer without its operands and attributes."""
    if not isinstance(op, Custom) or op.name not in OPERATIONS:
        return builder.copy(op, operands)
    if op.name in _LAYERS:
        return [call(_LAYERS[op.name], op.attributes, *operands)]
    known = OPERATIONS[op.name].attributes.keys() & op.attributes.keys()
    return builder.apply_many(op.name, *operands, **{name: op.attributes[name] for name in known})


def _filled(name: str, x: Node) -> Node:
    return x.apply(name, shape=x.shape[-1:], dtype=DType.FP32)


def _rms_norm(x: Node, *, eps: float) -> Node:
    return x.apply("rms_norm", x, _filled("ones", x), eps=eps)


def _layer_norm(x: Node, *, eps: float) -> Node:
    return x.apply("layer_norm", x, _filled("ones", x), _filled("zeros", x), eps=eps)


def _attention(
    q: Node, k: Node, v: Node, *masks: Node, scale: float, steps: Sequence[MaskStep]
) -> Node:
    """With all of its masks as one."""
    bias: Any = None
    seen = []
    for mask, step in zip(masks, steps, strict=True):
        if step is None:
            bias = mask if bias is None else bias + mask
        else:
            seen.append(~mask if step[0] else mask)
            bias = where(seen[-1], 0.0 if bias is None else bias, step[1])
    if masks and all(step and step[1] == -math.inf for step in steps):
        bias = reduce(operator.and_, seen)
    elif seen:
        # The scores of a row that sees nothing were all replaced, so they owe nothing to q and k.
        is_seen = reduce(operator.and_, seen)
        q = where(q.apply("any", is_seen, axes=(-1,)[: is_seen.ndim], keepdims=True), q, 0.0)
    if not (isinstance(width := q.shape[-1], int) and math.isclose(scale * scale * width, 1)):
        # An attribute is compiled in, and any but the usual scale may change from step to step.
        q, scale = q * scale, 1.0
    return q.apply("attention", q, k, v, *([bias] if masks else []), scale=scale)


_LAYERS: dict[str, Callable[..., Node]] = {
    "rms_norm": _rms_norm,
    "layer_norm": _layer_norm,
    "attention": _attention,
}

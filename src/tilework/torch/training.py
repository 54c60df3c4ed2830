"""What a forward graph saves for its backward graph, and dropout that does not cut it in two."""

import operator
from typing import Any

import torch
from torch import fx
from torch._functorch._aot_autograd.descriptors import InputMutationAOTOutput
from torch._functorch.partitioners import min_cut_rematerialization_partition
from torch.utils.checkpoint import CheckpointPolicy

from tilework.torch.memory import Layout
from tilework.torch.partition import is_view

aten = torch.ops.aten

# The backward rows of these read none of the statistics or indices that follow the first result.
_UNREAD = {
    aten.native_layer_norm.default,
    aten.max_pool2d_with_indices.default,
    aten.max_pool3d_with_indices.default,
}


def split_joint(
    joint: fx.GraphModule, inputs: Any, **settings: Any
) -> tuple[fx.GraphModule, fx.GraphModule]:
    """Cheap formulas are computed again rather than saved, as are a user's checkpoints.

    So are views, since a saved one with gaps would have to be copied. What PyTorch takes for random
    is always saved: it would run that itself to repeat it, even attention without dropout.
    """
    written = _written_inputs(joint.graph)
    for node in joint.graph.nodes:
        if not written.isdisjoint(node.all_input_nodes):
            if is_view(node) or node.target is operator.getitem:
                written.add(node)
            elif node.op == "call_function":
                _mark(node, CheckpointPolicy.MUST_SAVE)
        elif torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ()):
            _mark(node, CheckpointPolicy.MUST_SAVE)
        elif "recompute" not in node.meta and (is_view(node) or node.target in _UNREAD):
            _mark(node, CheckpointPolicy.PREFER_RECOMPUTE)
    return min_cut_rematerialization_partition(joint, inputs, **settings)


def _written_inputs(graph: fx.Graph) -> set[fx.Node]:
    """Those that the forward pass overwrites, from which nothing can be computed again."""
    results = graph.output_node().meta["desc"]
    written = {x.mutated_input for x in results if isinstance(x, InputMutationAOTOutput)}
    return {x for x in graph.find_nodes(op="placeholder") if x.meta.get("desc") in written}


def _mark(node: fx.Node, policy: CheckpointPolicy) -> None:
    for each in (node, *(user for user in node.users if user.target is operator.getitem)):
        each.meta["recompute"] = policy


def dropout(x: torch.Tensor, rate: float, is_training: bool | None) -> Any:
    """The mask that PyTorch would draw, but without reading `x`, so before any stage runs."""
    if is_training is False or not 0 < rate < 1 or x.device.type != "cpu":
        return NotImplemented
    _, order, inverse = Layout.of(x)
    places = torch.empty([x.shape[axis] for axis in order], dtype=torch.bool, device=x.device)
    is_kept = torch.bernoulli(places, 1 - rate).permute(inverse)
    return x * is_kept * (1 / (1 - rate)), is_kept

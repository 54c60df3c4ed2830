"""A mixture of experts, of which a step reads only those that its tokens chose, each once."""

from collections.abc import Callable

import tilework.tensor as tw
from tilework.ir import evaluate
from tilework.nn.module import Module, parameter
from tilework.tensor import Tensor
from tilework.tensor.tensor import apply


def choose_experts(scores: Tensor, count: int) -> Tensor:
    """The indices of `top_k` of scores[T, E], in one launch. It suits only short rows."""
    return apply("choose_groups", scores, chosen=count)


class GroupedLinear(Module):
    """A matrix for each group of rows. They lie one under another, so that they pack as one."""

    def __init__(self, groups: int, in_features: int, out_features: int) -> None:
        self.weight = parameter(groups * out_features, in_features)

    def __call__(self, x: Tensor, starts: Tensor) -> Tensor:
        """Rows starts[g] to starts[g + 1] of `x` meet matrix g."""
        return apply("grouped_linear", x, self.weight, starts)


class Experts(Module):
    """Gated MLPs."""

    def __init__(
        self, count: int, features: int, inner: int, activation: Callable[[Tensor], Tensor]
    ) -> None:
        self.gate_proj = GroupedLinear(count, features, inner)
        self.up_proj = GroupedLinear(count, features, inner)
        self.down_proj = GroupedLinear(count, inner, features)
        self.count, self.activation = count, activation

    def __call__(self, x: Tensor, choices: Tensor, shares: Tensor) -> Tensor:
        """For each row of x[T, H], the sum of its experts choices[T, C], times shares[T, C]."""
        # Each pair of a token and a choice becomes a row, and an expert's rows lie together.
        starts = apply("group_starts", choices, count=self.count)
        tokens, places = (apply(name, choices, starts) for name in ("group_rows", "group_places"))
        rows = tw.take(x, tokens, axis=0)
        rows = self.activation(self.gate_proj(rows, starts)) * self.up_proj(rows, starts)
        rows = self.down_proj(rows, starts)
        # Added in the order of choice, so that no bit of a token depends on its neighbours.
        first, *others = (
            tw.take(rows, places[:, i], axis=0) * shares[:, i : i + 1]
            for i in range(evaluate(choices.shape[1], {}))
        )
        return sum(others, start=first)

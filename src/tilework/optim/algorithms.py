"""The update rules, with PyTorch's arguments, defaults and names for their state."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import tilework.tensor as tw
from tilework.errors import ArgumentError
from tilework.optim.optimizer import Optimizer, Rate, Update
from tilework.tensor import Tensor

_ANY, _SHARE = (0, math.inf), (0, 1)


class SGD(Optimizer):
    """Stochastic gradient descent, with optional momentum."""

    ranges = {"momentum": _ANY, "dampening": _ANY, "weight_decay": _ANY}  # noqa: RUF012

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        groups: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        if nesterov and (not momentum or dampening):
            raise ArgumentError("`nesterov` needs momentum. Give some, and no `dampening`.")
        settings = {"momentum": momentum, "dampening": dampening, "weight_decay": weight_decay}
        super().__init__(params, lr, groups, nesterov=nesterov, **settings)

    def slots(self, **settings: Any) -> Sequence[str]:
        return ["momentum_buffer"] if settings["momentum"] else []

    def rule(self, lr: Tensor, step: Tensor, **settings: Any) -> Update:
        momentum, decay = settings["momentum"], settings["weight_decay"]
        # The first gradient is taken whole.
        intake = tw.where(step == 1, 1.0, 1.0 - settings["dampening"])

        def update(x: Tensor, gradient: Tensor, state: Mapping[str, Tensor]) -> Tensor:
            gradient = gradient + x * decay if decay else gradient
            if momentum:
                velocity = state["momentum_buffer"]
                velocity[...] = velocity * momentum + gradient * intake
                gradient = gradient + velocity * momentum if settings["nesterov"] else velocity
            return x - gradient * lr

        return update


class Adam(Optimizer):
    """Its `weight_decay` is added to the gradient."""

    ranges = {"betas": _SHARE, "eps": _ANY, "weight_decay": _ANY}  # noqa: RUF012
    decouples_decay = False

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float | None = None,
        amsgrad: bool = False,
        *,
        groups: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        decay = 0.01 * self.decouples_decay if weight_decay is None else weight_decay
        super().__init__(
            params, lr, groups, betas=betas, eps=eps, weight_decay=decay, amsgrad=amsgrad
        )

    def slots(self, **settings: Any) -> Sequence[str]:
        return ["exp_avg", "exp_avg_sq", *["max_exp_avg_sq"] * settings["amsgrad"]]

    def rule(self, lr: Tensor, step: Tensor, **settings: Any) -> Update:
        (first, second), decay = settings["betas"], settings["weight_decay"]
        # Both corrections move into two scalars, which leaves each element one division.
        root = tw.sqrt(_correction(second, step))
        stride = lr * root / _correction(first, step)
        eps: Tensor = root * settings["eps"]
        kept = 1 - lr * decay

        def update(x: Tensor, gradient: Tensor, state: Mapping[str, Tensor]) -> Tensor:
            if decay and self.decouples_decay:
                x = x * kept
            elif decay:
                gradient = gradient + x * decay
            mean, square = state["exp_avg"], state["exp_avg_sq"]
            mean += (gradient - mean) * (1 - first)
            square[...] = square * second + gradient * gradient * (1 - second)
            if settings["amsgrad"]:
                state["max_exp_avg_sq"][...] = square = tw.maximum(state["max_exp_avg_sq"], square)
            return x - stride * mean / (tw.sqrt(square) + eps)

        return update


class AdamW(Adam):
    """Its `weight_decay`, 0.01 by default, shrinks the parameters apart from their gradients."""

    decouples_decay = True


class RMSprop(Optimizer):
    """Divides each gradient by the root of a moving mean of its squares."""

    ranges = {"alpha": _SHARE, "eps": _ANY, "weight_decay": _ANY, "momentum": _ANY}  # noqa: RUF012

    def __init__(
        self,
        params: Any,
        lr: Rate = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        momentum: float = 0.0,
        centered: bool = False,
        *,
        groups: Sequence[Mapping[str, Any]] = (),
    ) -> None:
        settings = {"alpha": alpha, "eps": eps, "weight_decay": weight_decay, "momentum": momentum}
        super().__init__(params, lr, groups, centered=centered, **settings)

    def slots(self, **settings: Any) -> Sequence[str]:
        optional = {"momentum_buffer": settings["momentum"], "grad_avg": settings["centered"]}
        return ["square_avg", *filter(optional.get, optional)]

    def rule(self, lr: Tensor, step: Tensor, **settings: Any) -> Update:
        alpha, momentum, decay = settings["alpha"], settings["momentum"], settings["weight_decay"]

        def update(x: Tensor, gradient: Tensor, state: Mapping[str, Tensor]) -> Tensor:
            gradient = gradient + x * decay if decay else gradient
            square = state["square_avg"]
            square[...] = square * alpha + gradient * gradient * (1 - alpha)
            if settings["centered"]:
                mean = state["grad_avg"]
                mean += (gradient - mean) * (1 - alpha)
                square = square - mean * mean
            change: Tensor = gradient / (tw.sqrt(square) + settings["eps"])
            if momentum:
                state["momentum_buffer"][...] = change = (
                    state["momentum_buffer"] * momentum + change
                )
            return x - change * lr

        return update


def _correction(beta: float, step: Tensor) -> Tensor:
    """1 - beta ** step. In FP32 that subtraction would lose most of its digits."""
    return -tw.expm1(step * math.log(max(beta, 1e-30)))

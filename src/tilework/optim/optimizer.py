"""What all optimizers share: groups, the learning rate, the count of steps, and master weights."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from numbers import Real
from typing import Any, ClassVar, TypeAlias

import tilework.tensor as tw
from tilework.errors import ArgumentError, ShapeError
from tilework.ir import plain_dtype
from tilework.nn.module import Module, load_into
from tilework.optim.names import listed, matched, named, trainable
from tilework.optim.schedules import Schedule
from tilework.tensor import Tensor
from tilework.tensor.compiling.state import declare
from tilework.tensor.namespace.deferring import deferred

Rate: TypeAlias = float | Tensor | Schedule
# From a parameter, its gradient and its state, which it writes to, to the parameter's next value.
Update: TypeAlias = Callable[[Tensor, Tensor, Mapping[str, Tensor]], Tensor]


def widened(x: Tensor) -> Tensor:
    return x.astype(plain_dtype(x.dtype).compute)


def zeros_for(x: Tensor) -> Tensor:
    return deferred(lambda: tw.zeros(x.shape, dtype=plain_dtype(x.dtype).compute), x.device)


def stored(number: float | Tensor, beside: Tensor) -> Tensor:
    device = None if isinstance(number, Tensor) else beside.device
    return tw.asarray(number, dtype=tw.float32, device=device)


class Group:
    """Some parameters' names, and the settings in which they differ from the optimizer's own."""

    def __init__(self, names: list[str], settings: Mapping[str, Any], steps: Tensor) -> None:
        self.names, self.settings, self._steps = names, dict(settings), steps
        self._schedule: Schedule | None = None
        self._number, self._has_rate = stored(0.0, steps), False
        if "lr" in settings:
            self.lr = self.settings.pop("lr")

    @property
    def lr(self) -> float | None:
        """The rate of the next step, if it has its own. Setting a number compiles nothing."""
        return float(rate) if (rate := self.rate()) is not None else None

    @lr.setter
    def lr(self, rate: Rate) -> None:
        if not callable(rate):
            if not (
                rate.ndim == 0 if isinstance(rate, Tensor) else isinstance(rate, Real) and rate >= 0
            ):
                raise ArgumentError(
                    f"lr cannot be {rate!r}. Give a number from 0 up, or a schedule."
                )
            self._number.rebind(stored(rate, self._number))
        self._schedule, self._has_rate = rate if callable(rate) else None, True

    def rate(self) -> Tensor | None:
        """The learning rate of the next step, as an FP32 tensor, or None if it has none."""
        if self._schedule is None:
            return self._number.copy() if self._has_rate else None
        rate = self._schedule(self._steps.copy())
        if isinstance(rate, Tensor):
            return rate.astype(tw.float32)
        return tw.full((), rate, dtype=tw.float32, device=self._steps.device)


class Optimizer(ABC):
    """It updates, in place, the tensors of a container or a module that can be trained now.

    Each of `groups` is a dict of settings, and of "params": tensors, modules, or a function of a
    name and a tensor. A parameter belongs to the first group that chooses it.
    """

    # What each setting must be from, and stay below.
    ranges: ClassVar[Mapping[str, tuple[float, float]]] = {}

    def __init__(
        self, params: Any, lr: Rate, groups: Sequence[Mapping[str, Any]], **settings: Any
    ) -> None:
        self._params = listed(params)
        if isinstance(params, list) and any(isinstance(x, dict) and "params" in x for x in params):
            raise ArgumentError("Gradients go by the module's names. Give it, and then `groups=`.")
        tensors = trainable(self._params)
        self._steps = tw.asarray(0, dtype=tw.int32, device=next(iter(tensors.values())).device)
        rest, self.groups = dict(tensors), []
        for group in groups:
            own = {key: value for key, value in group.items() if key != "params"}
            if "params" not in group or own.keys() - {"lr", *settings}:
                raise ArgumentError(
                    f'A group has {[*group]}. Give it "params" and any of {["lr", *settings]}.'
                )
            self.groups.append(Group(_take(group["params"], rest, tensors), own, self._steps))
        self._others = Group([*rest], {"lr": lr} | settings, self._steps)
        self.state: dict[str, dict[str, Tensor]] = {}
        for each in (*self.groups, self._others):
            self.check(**self._settings(each))
            slots = self.slots(**self._settings(each))
            for name in each.names:
                x = tensors[name]
                master = ["master"] if x.dtype is not plain_dtype(x.dtype).compute else []
                self.state[name] = {slot: zeros_for(x) for slot in (*slots, *master)}
        declare([*tensors.values(), *self._tensors().values()])

    def check(self, **settings: Any) -> None:
        """Raise if a setting lies outside its entry in `ranges`."""
        for name, (least, end) in self.ranges.items():
            value = settings[name]
            if not all(least <= x < end for x in (value if name == "betas" else [value])):
                raise ArgumentError(f"{name} cannot be {value}. Keep it in [{least}, {end}).")

    @abstractmethod
    def slots(self, **settings: Any) -> Sequence[str]:
        """The names of the tensors, at first zeros, that it keeps for each parameter."""

    @abstractmethod
    def rule(self, lr: Tensor, step: Tensor, **settings: Any) -> Update:
        """How a group is updated at `step`, which counts from 1 and is a float."""

    @property
    def lr(self) -> float:
        """The rate of the next step. Setting a number compiles nothing."""
        return self._others.lr or 0.0

    @lr.setter
    def lr(self, rate: Rate) -> None:
        self._others.lr = rate

    @property
    def steps(self) -> int:
        """How many have been taken."""
        return int(self._steps)

    @tw.jit
    def step(self, gradients: Any) -> None:
        """Update the parameters that have gradients. Inside `jit` it joins that Program."""
        tensors = {name: x for name, x in named(self._params).items() if name in self.state}
        given, common = matched(gradients, tensors), self._others.rate()
        assert common is not None
        for group in (*self.groups, self._others):
            rate = None if group is self._others else group.rate()
            count = (self._steps + 1).astype(tw.float32)
            update = self.rule(common if rate is None else rate, count, **self._settings(group))
            for name in filter(given.__contains__, group.names):
                _apply(update, tensors[name], given[name], self.state[name])
        self._steps += 1

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of the count of steps, the rates and each parameter's state, for `tw.save`."""
        return {name: x.copy() for name, x in self._tensors().items()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Take over what `state_dict` gave."""
        load_into(self._tensors(), state, strict=True)

    def _tensors(self) -> dict[str, Tensor]:
        tensors = {"step": self._steps, "lr": self._others._number}
        tensors |= {f"groups.{i}.lr": group._number for i, group in enumerate(self.groups)}
        for name, state in self.state.items():
            tensors |= {f"{slot}.{name}": x for slot, x in state.items()}
        return tensors

    def _settings(self, group: Group) -> dict[str, Any]:
        return self._others.settings | group.settings


def _apply(update: Update, x: Tensor, gradient: Tensor, state: Mapping[str, Tensor]) -> None:
    dtype, wide = plain_dtype(x.dtype), widened(x)
    if any(slot.shape != x.shape for slot in state.values()):
        raise ShapeError(f"A parameter has become {x.type}. Make the optimizer after replacing it.")
    if "master" in state:
        # A parameter that is not its master, rounded, was written to, and that value counts.
        wide = tw.where(state["master"].astype(dtype) == x, state["master"], wide)
    elif dtype is not dtype.compute:
        raise ArgumentError(f"A parameter has become {dtype}. Make the optimizer after `to`.")
    wide = update(wide, gradient.astype(dtype.compute), state)
    if "master" in state:
        state["master"].rebind(wide)
    x.rebind(wide.astype(dtype))


def _take(choice: Any, rest: dict[str, Tensor], tensors: Mapping[str, Tensor]) -> list[str]:
    """Remove the parameters that a group chooses from `rest`, and give their names."""
    if callable(choice) and not isinstance(choice, Module):
        names = [name for name, x in rest.items() if choice(name, x)]
    else:
        ids = set(map(id, named(listed(choice)).values()))
        if not ids <= set(map(id, tensors.values())) or isinstance(choice, str):
            raise ArgumentError("A group lists what the optimizer does not train. Leave that out.")
        names = [name for name, x in rest.items() if id(x) in ids]
    for name in names:
        del rest[name]
    return names

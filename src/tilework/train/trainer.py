"""The compiled steps of a run, and the state that they update in place."""

from collections.abc import Mapping, Sequence
from typing import Protocol

import tilework.tensor as tw
from tilework import optim
from tilework.nn.module import is_plain_float
from tilework.tensor import Tensor
from tilework.tensor.compiling.state import declare
from tilework.train.batches import Batch, Room, pack
from tilework.train.examples import Example
from tilework.train.model import Trainable
from tilework.train.settings import Settings

Batches = Sequence[Sequence[Example]]


class Training(Protocol):
    """What a run needs of a `Trainer`, or of several that act as one."""

    @property
    def model(self) -> Trainable: ...

    def step(self, batches: Batches) -> float: ...

    def measure(self, batches: Batches) -> float: ...

    def is_finite(self) -> bool: ...

    def state(self) -> dict[str, Tensor]: ...

    def restore(self, state: Mapping[str, Tensor]) -> None: ...


class Trainer:
    def __init__(self, model: Trainable, settings: Settings, steps: int, room: Room) -> None:
        self.model, self._room = model, room
        self._parameters = model.trainable_parameters()
        # Gradients read floats as they lie, so a packed copy would serve only for measuring.
        declare(x for x in model.parameters() if is_plain_float(x))
        self._optimizer = optimizer = optim.AdamW(
            model,
            lr=_schedule(settings, steps),
            weight_decay=settings.weight_decay,
            groups=[{"params": lambda name, x: x.ndim < 2, "weight_decay": 0.0}],
        )
        self._sums = sums = optim.Accumulator(model) if settings.accumulate > 1 else None

        def update(gradients: dict[str, Tensor]) -> None:
            clip = settings.clip
            optimizer.step(optim.clip_grad_norm(gradients, clip) if clip else gradients)

        # As one function, learning and measuring share their packed copies of quantized weights.
        def run(batch: Batch, learns: bool) -> Tensor:
            if not learns:
                return model.loss(batch)
            both: tuple[Tensor, dict[str, Tensor]] = tw.value_and_grad(Trainable.loss)(model, batch)
            loss, gradients = both
            if sums is None:
                update(gradients)
            else:
                sums.add(gradients, weight=tw.sum((batch.targets >= 0).astype(tw.float32)))
            return loss

        self._run = tw.jit(run, precision=settings.precision)
        self._update = tw.jit(lambda: update(sums.take())) if sums else None

    def step(self, batches: Batches) -> float:
        """One update of the weights. It gives their loss before it."""
        loss = self._mean_loss(batches, learns=True)
        if self._update is not None:
            self._update()
        return loss

    def measure(self, batches: Batches) -> float:
        return self._mean_loss(batches, learns=False)

    def _mean_loss(self, batches: Batches, *, learns: bool) -> float:
        counts = [sum(x.targets for x in batch) for batch in batches]
        losses = [float(self._run(pack(batch, self._room), learns)) for batch in batches]
        return sum(loss * n for loss, n in zip(losses, counts, strict=True)) / sum(counts)

    def is_finite(self) -> bool:
        return all(bool(tw.all(tw.isfinite(x))) for x in self.state().values())

    def state(self) -> dict[str, Tensor]:
        """All that changes from one step to the next."""
        moments = self._optimizer.state_dict()
        return self._parameters | {f"optimizer.{name}": x for name, x in moments.items()}

    def restore(self, state: Mapping[str, Tensor]) -> None:
        for name, x in self._parameters.items():
            x[...] = state[name]
        names = self._optimizer.state_dict()
        self._optimizer.load_state_dict({name: state[f"optimizer.{name}"] for name in names})


def _schedule(settings: Settings, steps: int) -> optim.Schedule:
    warmup = steps // 20 if settings.warmup is None else settings.warmup
    peak, left = settings.learning_rate, max(steps - warmup, 1)
    decays = {"cosine": optim.cosine(peak, left), "linear": optim.linear(peak, left)}
    return optim.warmup(decays.get(settings.schedule, peak), warmup)

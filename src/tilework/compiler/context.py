"""All that a compilation depends on, besides its graph."""

from dataclasses import dataclass, field

from tilework.errors import CompileError
from tilework.ir import OperationIr
from tilework.ops import (
    DEFAULT_VARIANT,
    Entry,
    Implementation,
    OperationRegistry,
    PerOperation,
    Precision,
)
from tilework.runtime import Device
from tilework.tile import TileTarget, TileTargetRegistry


@dataclass(frozen=True)
class Context:
    device: Device
    precision: Precision = Precision.ACCURACY
    variant: str = DEFAULT_VARIANT
    operations: OperationRegistry = field(default_factory=OperationRegistry.instance)
    # By default, the device's.
    targets: TileTargetRegistry = None  # type: ignore[assignment]

    def __post_init__(self) -> None:
        object.__setattr__(self, "targets", self.targets or self.device.targets)

    @property
    def target(self) -> TileTarget:
        """The owner, in this context's registry, of the schedule that the device runs."""
        value = self.device.target.blocking.grid.value
        target = self.targets.get(value)
        if target is None:
            raise CompileError(f"No tile target owns {value!r}. Add one with `register_target`.")
        return target

    def has(self, op: OperationIr) -> bool:
        dtypes = [x.dtype for x in op.inputs()]
        return self.operations.has(op.name, dtypes, self.device.id.type, self.variant)

    def entry(self, op: OperationIr) -> Entry:
        dtypes = [x.dtype for x in op.inputs()]
        return self.operations.resolve(op.name, dtypes, self.device.id.type, self.variant)

    def implementation(self, op: OperationIr) -> Implementation:
        dtypes = [x.dtype for x in op.inputs()]
        made = self.operations.create(
            op.name, dtypes, self.device.context, self.variant, self.precision
        )
        return made.choose(op) if isinstance(made, PerOperation) else made

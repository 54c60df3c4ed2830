"""All that a compilation depends on, besides its graph."""

from dataclasses import dataclass, field

from tilework.ir import OperationIr
from tilework.ops import DEFAULT_VARIANT, Entry, Implementation, OperationRegistry, Precision
from tilework.runtime import Device
from tilework.tile import TileTargetRegistry


@dataclass(frozen=True)
class Context:
    device: Device
    precision: Precision = Precision.ACCURACY
    variant: str = DEFAULT_VARIANT
    operations: OperationRegistry = field(default_factory=OperationRegistry.instance)
    targets: TileTargetRegistry = field(default_factory=TileTargetRegistry.instance)

    def entry(self, op: OperationIr) -> Entry:
        dtypes = [x.dtype for x in op.inputs()]
        return self.operations.resolve(op.name, dtypes, self.device.id.type, self.variant)

    def implementation(self, op: OperationIr) -> Implementation:
        dtypes = [x.dtype for x in op.inputs()]
        return self.operations.create(
            op.name, dtypes, self.device.context, self.variant, self.precision
        )

"""The operations that one launch runs."""

from dataclasses import dataclass, field

from tilework.dtypes import storage_bytes
from tilework.ir import OperationIr, TensorIr, estimated
from tilework.ops import Element, Kernel

# In launches, how long a tensor must live for its memory to matter.
LONG_WAIT = 24


@dataclass(eq=False)
class Step:
    """An operation with one result, and its implementation."""

    op: OperationIr
    implementation: Element | Kernel
    # Whether each group that reads its result once should compute that for itself.
    is_cheap: bool = False

    @property
    def result(self) -> TensorIr:
        return self.op.results[0]


@dataclass(eq=False)
class Group:
    """One launch. It writes the result of its last step, and holds at most one `Kernel`."""

    steps: list[Step] = field(default_factory=list)
    # The ids of the inputs whose elements each go only into the result's element of that number.
    aligned: set[int] = field(default_factory=set)

    @property
    def result(self) -> TensorIr:
        return self.steps[-1].result

    @property
    def anchor(self) -> tuple[Step, Kernel] | None:
        kernels = (
            (s, s.implementation) for s in self.steps if isinstance(s.implementation, Kernel)
        )
        return next(kernels, None)

    @property
    def inputs(self) -> list[TensorIr]:
        made = {step.result.id for step in self.steps}
        read = {x.id: x for step in self.steps for x in step.op.inputs() if x.id not in made}
        return list(read.values())

    @property
    def updated(self) -> TensorIr | None:
        """The input whose buffer the kernel must write."""
        match self.anchor:
            case step, Kernel(updates=int(position)):
                return step.op.inputs()[position]
        return None


def estimated_bytes(x: TensorIr) -> int:
    return estimated(storage_bytes(x.dtype, x.shape))

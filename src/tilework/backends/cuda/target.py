"""What each generation of NVIDIA's GPUs offers."""

from collections.abc import Callable
from dataclasses import dataclass

from tilework.backends.cuda.matrix import MMA, MMA_FP8, WARP, WGMMA
from tilework.dtypes import DType
from tilework.lower.expressions import Expr, operation
from tilework.tile import GpuTarget, MatrixInstruction

_AMPERE, _HOPPER = 80, 90


def _natives(**results: DType) -> dict[str, Callable[[Expr], Expr]]:
    """Each calls the function of its name in the dialect's prelude."""

    def native(name: str) -> Callable[[Expr], Expr]:
        return lambda x: operation("intrinsic", results[name], x, attribute=name)

    return {name: native(name) for name in results}


_NATIVES = _natives(widen_FP16=DType.FP32, round_FP16=DType.FP16)
_AMPERE_NATIVES = _NATIVES | _natives(round_BF16=DType.BF16)


@dataclass(frozen=True)
class Architecture:
    """All that shapes a GPU's code, so that it can be compiled where there is no GPU."""

    # The compute capability: 86 for 8.6.
    capability: int
    # The most that a kernel may ask for.
    scratchpad_bytes: int
    compute_units: int

    @property
    def name(self) -> str:
        # `wgmma` is in no later generation, so code has it only if built for Hopper alone.
        return f"sm_{self.capability}{'a' * (self.capability == _HOPPER)}"

    @property
    def matrix_instructions(self) -> tuple[MatrixInstruction, ...]:
        return (
            *(WGMMA if self.capability == _HOPPER else ()),
            *(MMA if self.capability >= _AMPERE else ()),
            # sm_89 has them too, but drops the last 10 bits of each sum.
            *(MMA_FP8 if self.capability >= _HOPPER else ()),
        )

    def target(self, value: str = "CUDA") -> GpuTarget:
        is_recent = self.capability >= _AMPERE
        return GpuTarget(
            value,
            self.scratchpad_bytes,
            self.compute_units,
            lane_width=WARP,
            has_exchange=True,
            stages=3 if is_recent else 1,
            matrix_instructions=self.matrix_instructions,
            natives=_AMPERE_NATIVES if is_recent else _NATIVES,
        )

"""What kernels need to know about an AMD GPU, and HIP's dialect."""

from dataclasses import dataclass, replace

from tilework.lower.c_family import CUDA_STYLE
from tilework.tile import GpuTarget

HIP = replace(CUDA_STYLE, effects={**CUDA_STYLE.effects, "exchange": "__shfl_xor({0}, {1})"})


@dataclass(frozen=True)
class Architecture:
    # Without settings such as ":xnack-", so that the code runs under either.
    name: str
    # 64 on GCN and CDNA, and 32 on RDNA.
    wavefront: int
    compute_units: int

    def target(self, value: str) -> GpuTarget:
        return GpuTarget(
            value,
            # Half of a compute unit's, so that one group can run while another waits.
            scratchpad_bytes=32 << 10,
            compute_units=self.compute_units,
            lane_width=self.wavefront,
            has_exchange=True,
        )

"""CUDA C++, with PTX for all that would need a header."""

from dataclasses import replace

from tilework.backends.cuda.matrix import write_matrix
from tilework.lower.c_family import CUDA_STYLE

_PRELUDE = """
#define shared_address(p) (u32)__cvta_generic_to_shared(p)
#define CONVERSION(name, To, to, From, from, instruction) \\
  static __device__ __forceinline__ To name(From x) { \\
    To y; asm(instruction " %0, %1;" : "=" to(y) : from(x)); return y; }
CONVERSION(widen_FP16, float, "f", u16, "h", "cvt.f32.f16")
CONVERSION(round_FP16, u16, "h", float, "f", "cvt.rn.f16.f32")
CONVERSION(round_BF16, u16, "h", float, "f", "cvt.rn.bf16.f32")"""

CUDA = replace(
    CUDA_STYLE,
    prelude=CUDA_STYLE.prelude + _PRELUDE,
    # Only memory that the launch sizes can exceed 48 KiB.
    scratchpad="extern __shared__ __align__(128) u8 scratchpad[];",
    effects={
        **CUDA_STYLE.effects,
        "exchange": "__shfl_xor_sync(0xffffffff, {0}, {1})",
        "commit_copies": 'asm volatile("cp.async.commit_group;" ::: "memory")',
        "await_copies": 'asm volatile("cp.async.wait_group {0};" ::: "memory")',
        "publish": 'asm volatile("fence.proxy.async.shared::cta;" ::: "memory")',
    },
    copy=(
        'asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" :: '
        '"r"(shared_address({target})), "l"(__cvta_generic_to_global({source})), '
        '"r"((u32){nbytes}) : "memory")'
    ),
    matrix=write_matrix,
)

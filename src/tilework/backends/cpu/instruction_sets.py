"""The named instruction sets that code can be held to."""

from tilework import settings
from tilework.backends.cpu.llvm import Processor, host_processor
from tilework.errors import DeviceError

_AVX2 = "sse4.2 avx avx2 fma f16c bmi2"
_AVX512 = f"{_AVX2} avx512f avx512bw avx512dq avx512vl"
# LLVM's name for a processor that has no more than the set, and the set's features.
INSTRUCTION_SETS = {
    "avx512vnni": ("x86-64-v4", f"{_AVX512} avx512vnni avx512bf16 avx512vbmi"),
    "avx512": ("x86-64-v4", _AVX512),
    "avxvnni": ("x86-64-v3", f"{_AVX2} avxvnni"),
    "avx2": ("x86-64-v3", _AVX2),
    "sse4": ("x86-64-v2", "sse4.2"),
    "sdot": ("neoverse-n1", "neon dotprod"),
    "neon": ("cortex-a72", "neon"),
}


def named_processor(name: str, triple: str) -> Processor:
    model, features = INSTRUCTION_SETS[name]
    return Processor(triple, model, frozenset(features.split()))


def chosen_processor() -> Processor:
    """The host, or the first part of it that `TILEWORK_ISA` names."""
    host, names = host_processor(), settings.instruction_sets()
    usable = {
        each: processor
        for each in INSTRUCTION_SETS
        if (processor := named_processor(each, host.triple)).features <= host.features
    }
    if not names:
        return host
    if usable.keys().isdisjoint(names) or not INSTRUCTION_SETS.keys() >= set(names):
        raise DeviceError(
            f"TILEWORK_ISA is {','.join(names)!r}, which this CPU does not have. "
            f"Unset it, or use one of {', '.join(usable)}."
        )
    return next(usable[name] for name in names if name in usable)

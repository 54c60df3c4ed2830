"""All that Tilework asks of LLVM: to describe the host, to compile text, and to load objects."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cache

import llvmlite.binding as llvm

from tilework.runtime import register_at_fork

VERSION: tuple[int, ...] = llvm.llvm_version_info

# llvmlite holds one lock during every call. A child forked in the middle of another thread's call
# would find it shut for good and LLVM's state half written, so a fork waits its turn.
_lock = llvm.ffi.lib._lock._lock
register_at_fork(before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release)


@dataclass(frozen=True)
class Processor:
    """What code is generated for, in LLVM's words."""

    triple: str
    name: str
    features: frozenset[str]

    @property
    def architecture(self) -> str:
        return self.triple.partition("-")[0].replace("arm64", "aarch64")


@cache
def host_processor() -> Processor:
    features = {name for name, is_on in llvm.get_host_cpu_features().items() if is_on}
    return describe_host(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)


def describe_host(triple: str, name: str, features: set[str]) -> Processor:
    """LLVM's account of a machine, with what it leaves out."""
    architecture, vendor, system, *_ = triple.split("-")
    if architecture in ("aarch64", "arm64"):
        # Only on Linux does LLVM list all of an Arm processor's features.
        features = features | ({"neon", "dotprod"} if vendor == "apple" else {"neon"})
    if system == "windows":
        # Windows' calling convention, in the format that LLVM's loader supports there.
        triple += "-elf"
    return Processor(triple, name, frozenset(features))


@cache
def _initialize() -> None:
    llvm.initialize_all_targets()
    llvm.initialize_all_asmprinters()


@cache
def _feature_flags(processor: Processor) -> str:
    # A virtual machine may hide features that the processor's name implies.
    is_host = processor == host_processor()
    absent = [name for name, is_on in llvm.get_host_cpu_features().items() if not is_on]
    flags = [f"-{name}" for name in absent if is_host]
    return ",".join(flags + [f"+{name}" for name in sorted(processor.features)])


def _machine(processor: Processor) -> llvm.TargetMachine:
    _initialize()
    # On Windows a large stack frame calls the system's `__chkstk`. It must do so by its address,
    # since the memory manager reserves no room for a table of imports.
    reloc, model = ("static", "large") if "windows" in processor.triple else ("pic", "small")
    return llvm.Target.from_triple(processor.triple).create_target_machine(
        processor.name, _feature_flags(processor), opt=2, reloc=reloc, codemodel=model, jit=True
    )


# An engine takes its machine with it, but compilations can share one.
_compiler = cache(_machine)


def _optimize(text: str, machine: llvm.TargetMachine) -> llvm.ModuleRef:
    module = llvm.parse_assembly(text)
    module.triple, module.data_layout = machine.triple, str(machine.target_data)
    # LLVM aborts the process on IR that it has not been asked to verify.
    module.verify()
    # The code arrives vectorized and unrolled as it should be.
    options = llvm.create_pipeline_tuning_options(speed_level=1)
    options.loop_unrolling = options.loop_vectorization = options.slp_vectorization = False
    builder = llvm.create_pass_builder(machine, options)
    passes = builder.getModulePassManager()
    passes.run(module, builder)
    # Closing it would free nothing: llvmlite's class inherits the wrong one of two destructors.
    llvm.newpassmanagers.NewPassManager._dispose(passes)
    passes.detach()
    return module


def compile_object(text: str, processor: Processor) -> bytes:
    machine = _compiler(processor)
    return bytes(machine.emit_object(_optimize(text, machine)))


def compile_assembly(text: str, processor: Processor) -> str:
    machine = _compiler(processor)
    return str(machine.emit_assembly(_optimize(text, machine)))


class Library:
    """Objects loaded into this process. Their code is there for as long as this lives."""

    def __init__(self, objects: Iterable[bytes]) -> None:
        # The garbage collector could free a context of its own before the engine, so it has none.
        module = llvm.parse_assembly("")
        # This memory manager keeps an object's code and constants within reach of each other.
        self._engine = llvm.create_mcjit_compiler(module, _machine(host_processor()), use_lmm=True)
        for code in objects:
            self._engine.add_object_file(llvm.ObjectFileRef.from_data(code))
        self._engine.finalize_object()

    def address(self, symbol: str) -> int:
        return int(self._engine.get_function_address(symbol))

"""Loop IR as CUDA, HIP or OpenCL C. All that differs between them is in a `Dialect`."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np

from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.lower.expressions import Operation
from tilework.lower.schedule import SCRATCHPAD_ALIGNMENT
from tilework.lower.source import INFIX, SourceWriter
from tilework.tile import Storage

ENTRY = "tile_kernel"

# Signed overflow is undefined in C, so these are done on unsigned integers.
_WRAPPING = frozenset({"add", "subtract", "multiply", "shl"})
_FUNCTIONS = {"abs": "fabs", "round": "rint"}


@dataclass(frozen=True)
class Dialect:
    """Templates are filled in by `str.format`."""

    # Defines `i64`, `u64`, `as_f32`, `as_u32`, `as_f64`, `as_u64`, and whatever natives call.
    prelude: str
    # All of the entry point's head that precedes its name, given `threads`.
    kernel: str
    # Declares the bytes `scratchpad`, given `nbytes`.
    scratchpad: str
    # Given `threads`.
    thread_index: str
    group_index: str
    group_count: str
    # By name, given the operands in order.
    effects: Mapping[str, str]
    global_space: str = ""
    shared_space: str = ""
    # Makes the pointer that a kernel uses from its parameter `name`.
    pointer: str = "{name}"
    # Whether an offset in bytes follows each buffer among the parameters, as `name`_offset.
    takes_offsets: bool = False
    single_suffix: str = "f"
    # Given the `target` and `source` pointers and `nbytes`.
    copy: str = ""
    # Gives the statement for a matrix instruction.
    matrix: Callable[["CWriter", loops.MatrixMultiply], str] | None = field(
        default=None, repr=False
    )


def type_name(dtype: DType) -> str:
    if dtype in (DType.FP32, DType.FP64, DType.BOOL):
        return {DType.FP32: "float", DType.FP64: "double", DType.BOOL: "bool"}[dtype]
    is_signed = dtype.is_integer and dtype.is_signed and not dtype.is_packed
    return f"{'i' if is_signed else 'u'}{8 * dtype.alignment}"


class CWriter(SourceWriter):
    """The entry point takes the range flag, and then the function's parameters.

    A buffer is a pointer, and a scalar is a 64-bit word with its bits at the low end. Any number of
    groups may run it. `scratchpad_bytes` is the shared memory that each needs.
    """

    def __init__(self, function: loops.Function, dialect: Dialect) -> None:
        super().__init__(function)
        self._dialect = dialect
        self._shared, self.scratchpad_bytes = function.offsets(
            Storage.SCRATCHPAD, SCRATCHPAD_ALIGNMENT
        )
        self._names: dict[loops.Memory, str] = {}
        self.text = self._write()

    def _write(self) -> str:
        function, dialect, parameters = self.function, self._dialect, []
        if self.scratchpad_bytes:
            self.line(dialect.scratchpad.format(nbytes=self.scratchpad_bytes))
        for index, parameter in enumerate([function.flag, *function.parameters]):
            name = f"p{index}"
            if isinstance(parameter, loops.Memory):
                parameters.append(f"{dialect.global_space}u8* {name}")
                parameters += [f"i64 {name}_offset"] * dialect.takes_offsets
                self._names[parameter] = f"m{index}"
                self.line(
                    f"{dialect.global_space}u8* m{index} = {dialect.pointer.format(name=name)};"
                )
            else:
                parameters.append(f"u64 {name}")
                bits = ex.Variable(ex.unsigned(parameter.dtype), 1, ())
                self.values[bits] = f"({type_name(bits.dtype)}){name}"
                self.values[parameter] = self.value(ex.bitcast(bits, parameter.dtype))
        for memory in function.allocations:
            self._names[memory] = memory.name
            if memory in self._shared:
                start = f"scratchpad + {self._shared[memory]}"
                self.line(f"{dialect.shared_space}u8* {memory.name} = {start};")
            else:
                count = memory.nbytes // memory.dtype.alignment
                self.line(f"{type_name(memory.dtype)} {memory.name}[{count}];")
        self.tasks(dialect.group_index, dialect.group_count)
        head = (
            f"{dialect.kernel.format(threads=function.threads)} {ENTRY}({', '.join(parameters)}) {{"
        )
        return "\n".join([_TYPES, dialect.prelude, head, *self.lines, "}\n"])

    def declaration(self, name: str, dtype: DType, text: str, is_mutable: bool) -> str:
        return f"{type_name(dtype)} {name} = {text}"

    def literal(self, value: float, dtype: DType) -> str:
        if dtype in (DType.FP32, DType.FP64):
            with np.errstate(over="ignore"):
                number = np.array(value).astype(dtype.value)
            if np.isfinite(number):
                return f"({float(number).hex()}{'f' if dtype is DType.FP32 else ''})"
            bits = int(number.view(f"u{dtype.alignment}"))
            return f"as_f{dtype.bits}({self.literal(bits, ex.unsigned(dtype))})"
        if dtype is DType.BOOL:
            return "true" if value else "false"
        number_ = int(value) if abs(value) < 2**31 else f"{int(value) % 2**64:#x}ul"
        return f"({type_name(dtype)}){number_}"

    def primitive(self, node: Operation, operands: list[str]) -> str:
        name, type = node.name, type_name(node.dtype)
        match name:
            case "thread_index":
                return self._dialect.thread_index.format(threads=self.function.threads)
            case "where":
                return "{} ? {} : {}".format(*operands)
            case "convert":
                return f"({type}){operands[0]}"
            case "bitcast":
                return self._bitcast(node.operands[0].dtype, node.dtype, operands[0])
            case "negative":
                return f"-{operands[0]}"
            case "intrinsic":
                return f"{node.attribute}({', '.join(operands)})"
        if name in _WRAPPING and not node.dtype.is_float:
            wide = "u64" if node.dtype.bits == 64 else "u32"
            return f"({type})(({wide}){operands[0]} {INFIX[name]} ({wide}){operands[1]})"
        if sign := INFIX.get(name):
            return f" {sign} ".join(operands)
        suffix = self._dialect.single_suffix if node.dtype is DType.FP32 else ""
        return f"{_FUNCTIONS.get(name, name)}{suffix}({', '.join(operands)})"

    def _bitcast(self, source: DType, target: DType, text: str) -> str:
        if source in (DType.FP32, DType.FP64):
            text = f"as_u{source.bits}({text})"
        if target in (DType.FP32, DType.FP64):
            return f"as_f{target.bits}((u{target.bits}){text})"
        return f"({type_name(target)}){text}"

    def pointer(self, memory: loops.Memory, offset: str) -> str:
        return f"({self._names[memory]} + {offset})"

    def load(self, memory: loops.Memory, offset: str, dtype: DType) -> str:
        if memory.storage is Storage.REGISTERS:
            return f"{memory.name}[{offset} / {dtype.alignment}]"
        dialect = self._dialect
        space = dialect.shared_space if memory in self._shared else dialect.global_space
        return f"*({space}{type_name(dtype)}*){self.pointer(memory, offset)}"

    def store(self, memory: loops.Memory, offset: str, dtype: DType, value: str) -> str:
        return f"{self.load(memory, offset, dtype)} = {value}"

    def unroll(self) -> None:
        self.line("#pragma unroll")

    def special(self, statement: loops.Statement) -> None:
        match statement:
            case loops.Effect(name, _, operands, result):
                arguments = [
                    str(x.value) if isinstance(x, ex.Constant) else self.value(x) for x in operands
                ]
                text = self._dialect.effects[name].format(*arguments)
                if result is None:
                    self.line(text + ";")
                else:
                    self.values[result] = self.define(result.dtype, text)
            case loops.Copy(target, to, source, offset, nbytes):
                ends = (
                    self.pointer(target, self.value(to)),
                    self.pointer(source, self.value(offset)),
                )
                self.line(
                    self._dialect.copy.format(
                        target=ends[0], source=ends[1], nbytes=self.value(nbytes)
                    )
                    + ";"
                )
            case loops.MatrixMultiply() if self._dialect.matrix:
                self.line(self._dialect.matrix(self, statement) + ";")
            case _:
                raise AssertionError(statement)


_TYPES = """\
typedef signed char i8; typedef unsigned char u8; typedef short i16; typedef unsigned short u16;
typedef int i32; typedef unsigned int u32;"""

# What CUDA and HIP spell alike.
CUDA_STYLE = Dialect(
    prelude="""\
typedef long long i64; typedef unsigned long long u64;
#define as_f32(x) __uint_as_float(x)
#define as_u32(x) __float_as_uint(x)
#define as_f64(x) __longlong_as_double((i64)(x))
#define as_u64(x) (u64)__double_as_longlong(x)""",
    kernel='extern "C" __global__ void __launch_bounds__({threads})',
    scratchpad="__shared__ __attribute__((aligned(128))) u8 scratchpad[{nbytes}];",
    # A compiler that knows its range can count the trips of a loop that the threads share.
    thread_index="threadIdx.x % {threads}",
    group_index="blockIdx.x",
    group_count="gridDim.x",
    effects={"barrier": "__syncthreads()"},
    # The launch checks this, and it lets a thread's loads of neighbours merge into one.
    pointer=f"(u8*)__builtin_assume_aligned({{name}}, {loops.CHUNK_BYTES})",
)

"""Loop IR as WGSL, which has no type narrower than 32 bits and no pointer into bytes."""

import numpy as np

from tilework.backends.webgpu.natives import convert_float
from tilework.backends.webgpu.shader import ENTRY, Binding, Shader
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.lower.expressions import Operation
from tilework.lower.source import INFIX, SourceWriter
from tilework.tile import Storage
from tilework.tile.ir import INDEX

_FLOATS = DType.FP32, DType.FP64
_SUFFIXES = {"i32": "i", "u32": "u", "f32": "f", "i64": "li", "u64": "lu", "f64": "lf"}


class WgslWriter(SourceWriter):
    """A narrow value is held in 32 bits: sign-extended if a signed integer, else zero-extended."""

    def __init__(self, function: loops.Function) -> None:
        super().__init__(function)
        self.dtypes.add(INDEX)
        self._arguments = [function.flag, *function.parameters]
        self._used: set[int] = set()
        self._merged: set[int] = set()
        self.scratchpad_bytes = 0
        body = self._write()
        bindings = (Binding(number, number in self._merged) for number in sorted(self._used))
        self.shader = Shader(body, tuple(bindings))

    def _write(self) -> str:
        fields = "".join(f", p{number}: u64" for number in range(len(self._arguments)))
        head = [
            f"struct Arguments {{ zero: u64{fields} }}",
            "@group(1) @binding(0) var<uniform> arguments: Arguments;",
        ]
        self.line("let zero = arguments.zero;")
        for number, argument in enumerate(self._arguments):
            word = f"arguments.p{number}"
            if isinstance(argument, loops.Memory):
                self.line(f"let base{number} = i64({word});")
            else:
                self.values[argument] = self.define(
                    argument.dtype, _from_bits(argument.dtype, word)
                )
        for memory in self.function.allocations:
            count = max(memory.nbytes // memory.dtype.alignment, 1)
            array = f"{memory.name}: array<{_type(memory.dtype)}, {count}>;"
            if memory.storage is Storage.SCRATCHPAD:
                head.append(f"var<workgroup> {array}")
                self.scratchpad_bytes += count * _width(memory.dtype) // 8
            else:
                self.line(f"var {array}")
        self.tasks("i64(group.x)", "i64(groups.x)")
        head += [
            f"@compute @workgroup_size({self.function.threads}) fn {ENTRY}(",
            "  @builtin(local_invocation_index) thread: u32,",
            "  @builtin(workgroup_id) group: vec3u,",
            "  @builtin(num_workgroups) groups: vec3u,",
            ") {",
        ]
        return "\n".join([*head, *self.lines, "}\n"])

    def declaration(self, name: str, dtype: DType, text: str, is_mutable: bool) -> str:
        return f"{'var' if is_mutable else 'let'} {name}: {_type(dtype)} = {text}"

    def literal(self, value: float, dtype: DType) -> str:
        # Named, because overflow in an expression of literals is an error, where others wrap.
        return self.define(dtype, _literal(value, dtype))

    def primitive(self, node: Operation, operands: list[str]) -> str:
        name, dtype = node.name, node.dtype
        if name == "thread_index":
            return f"{_type(dtype)}(thread)"
        source = node.operands[0].dtype
        match name:
            case "where":
                return "select({2}, {1}, {0})".format(*operands)
            case "intrinsic":
                return _rounded(dtype, f"{node.attribute}({operands[0]})")
            case "convert" if source in _FLOATS and dtype in _FLOATS:
                return self.value(convert_float(node.operands[0], dtype))
            case "convert":
                return _rounded(dtype, f"{_type(dtype)}({operands[0]})")
            case "bitcast":
                return _bitcast(source, dtype, operands[0])
            case "shl" | "shr":
                operands[1] = f"u32({operands[1]})"
            case "subtract" | "divide" if dtype in _FLOATS:
                # Otherwise `x - x` is taken for 0 and `x / x` for 1, whatever `x` is. A second `^`
                # would cancel the one that hides a result.
                operands[1] = _hidden(dtype, f"bitcast<u{dtype.bits}>({operands[1]})", "|")
            case _ if name not in INFIX:
                return f"{name}({', '.join(operands)})"
        if source is DType.BOOL and name not in ("and", "or"):
            return f"bool(u32({operands[0]}) {INFIX[name]} u32({operands[1]}))"
        return _rounded(dtype, f" {INFIX[name]} ".join(operands))

    def load(self, memory: loops.Memory, offset: str, dtype: DType) -> str:
        if memory.storage is not Storage.HEAP:
            return _bitcast(memory.dtype, dtype, _element(memory, offset))
        number, at = self._locate(memory, offset)
        bits = f"load_{number}({at})"
        if dtype.alignment == 8:
            bits = f"u64({bits}) | (u64(load_{number}({at} + 4li)) << 32u)"
        elif dtype.alignment < 4:
            bits = f"{bits} >> (u32({at}) % 4u * 8u)"
        return _from_bits(dtype, bits)

    def store(self, memory: loops.Memory, offset: str, dtype: DType, value: str) -> str:
        if memory.storage is not Storage.HEAP:
            return f"{_element(memory, offset)} = {_bitcast(dtype, memory.dtype, value)}"
        number, at = self._locate(memory, offset)
        word = DType.UINT64 if dtype.alignment == 8 else DType.UINT32
        bits = self.define(word, _bitcast(dtype, word, value))
        if dtype.alignment < 4:
            self._merged.add(number)
            return f"merge_{number}({at}, {bits}, {8 * dtype.alignment}u)"
        if dtype.alignment == 8:
            self.line(f"store_{number}({at} + 4li, u32({bits} >> 32u));")
        return f"store_{number}({at}, u32({bits}))"

    def _locate(self, memory: loops.Memory, offset: str) -> tuple[int, str]:
        number = self._arguments.index(memory)
        self._used.add(number)
        return number, self.define(INDEX, f"base{number} + {offset}")

    def special(self, statement: loops.Statement) -> None:
        assert isinstance(statement, loops.Effect) and statement.name == "barrier", statement
        self.line("storageBarrier(); workgroupBarrier();")


def _width(dtype: DType) -> int:
    return max(dtype.bits, 32)


def _type(dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "bool"
    is_signed = dtype.is_integer and dtype.is_signed and not dtype.is_packed
    return f"{'f' if dtype in _FLOATS else 'i' if is_signed else 'u'}{_width(dtype)}"


def _literal(value: float, dtype: DType) -> str:
    if dtype is DType.BOOL:
        return "true" if value else "false"
    type = _type(dtype)
    if dtype in _FLOATS:
        with np.errstate(over="ignore"):
            number = np.array(value).astype(dtype.value)
        if np.isfinite(number) and abs(number) >= np.finfo(number.dtype).smallest_normal:
            return f"{float(number)!r}{_SUFFIXES[type]}"
        # WGSL refuses constants that are not finite, and may simplify around a zero.
        bits = int(number.view(f"u{dtype.alignment}"))
        return _hidden(dtype, _literal(bits, ex.unsigned(dtype)))
    whole = np.array(int(value) % 2**64, np.uint64).astype(f"{type[0]}{dtype.alignment}")
    # A literal has no sign, so the lowest integer has none of its own.
    if whole < 0:
        return f"~{~whole}{_SUFFIXES[type]}"
    return f"{whole}{_SUFFIXES[type]}"


def _element(memory: loops.Memory, offset: str) -> str:
    return f"{memory.name}[u32({offset}) / {memory.dtype.alignment}u]"


def _wrapped(dtype: DType, text: str) -> str:
    if dtype.alignment >= 4 or dtype is DType.BOOL:
        return text
    return f"extractBits({text}, 0u, {8 * dtype.alignment}u)"


def _hidden(dtype: DType, bits: str, sign: str = "^") -> str:
    """A float of which the compiler can know nothing, since `zero` is given at run time."""
    return f"bitcast<f{dtype.bits}>({bits} {sign} u{dtype.bits}(zero))"


def _rounded(dtype: DType, text: str) -> str:
    """A result, cut to its type. WGSL may otherwise fuse and regroup float operations."""
    if dtype in _FLOATS:
        return _hidden(dtype, f"bitcast<u{dtype.bits}>({text})")
    return _wrapped(dtype, text)


def _bitcast(source: DType, target: DType, text: str) -> str:
    if source is target:
        return text
    if _type(source) != _type(target):
        by_value = DType.BOOL in (source, target)
        text = f"{_type(target)}({text})" if by_value else f"bitcast<{_type(target)}>({text})"
    return _wrapped(target, text)


def _from_bits(dtype: DType, bits: str) -> str:
    """The value at the low end of an unsigned integer."""
    word = DType[f"UINT{_width(dtype)}"]
    return _bitcast(word, dtype, f"{_type(word)}({bits})")

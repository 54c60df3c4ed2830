"""Loop IR to LLVM IR."""

import struct
from collections import ChainMap
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import count

import numpy as np

from tilework.backends.cpu.llvm import Processor
from tilework.dtypes import DType
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.lower.expand import branch_statements, expand
from tilework.lower.expressions import Constant, Expr, Operation, Ramp

# LLVM's instruction for floats, for signed integers and for unsigned ones.
_BINARY = {
    "add": ("fadd", "add", "add"),
    "subtract": ("fsub", "sub", "sub"),
    "multiply": ("fmul", "mul", "mul"),
    "divide": ("fdiv", "sdiv", "udiv"),
    "quotient": ("", "sdiv", "udiv"),
    "shl": ("", "shl", "shl"),
    "shr": ("", "ashr", "lshr"),
    "less": ("fcmp olt", "icmp slt", "icmp ult"),
    "less_equal": ("fcmp ole", "icmp sle", "icmp ule"),
    "equal": ("fcmp oeq", "icmp eq", "icmp eq"),
    "not_equal": ("fcmp une", "icmp ne", "icmp ne"),
    **{name: ("", name, name) for name in ("and", "or", "xor")},
}
_FLOAT_INTRINSICS = {
    "abs": "fabs",
    "fma": "fmuladd",
    "round": "roundeven",
    **{name: name for name in ("sqrt", "floor", "ceil", "trunc")},
}
_SCALAR_TYPES = {DType.FP32: "float", DType.FP64: "double", DType.BOOL: "i1"}
# Narrow floats travel as integers, except into and out of the instructions that know them.
_NARROW_TYPES = {DType.FP16: "half", DType.BF16: "bfloat"}
_LINE = 64
_PAUSES = {"x86_64": ("x86.sse2.pause", []), "aarch64": ("aarch64.isb", ["i32 15"])}


def _vector(scalar: str, lanes: int) -> str:
    return scalar if lanes == 1 else f"<{lanes} x {scalar}>"


def _scalar_type(dtype: DType) -> str:
    return _SCALAR_TYPES.get(dtype) or f"i{8 * dtype.alignment}"


def _type(x: Expr | loops.Register) -> str:
    return _vector(_scalar_type(x.dtype), x.lanes)


def _suffix(x: Expr) -> str:
    """How an overloaded intrinsic's name spells a type."""
    scalar = {"float": "f32", "double": "f64"}.get(_scalar_type(x.dtype), _scalar_type(x.dtype))
    return scalar if x.lanes == 1 else f"v{x.lanes}{scalar}"


def _literal(value: float, dtype: DType) -> str:
    if dtype in (DType.FP32, DType.FP64):
        with np.errstate(over="ignore"):
            rounded = float(np.array(value).astype(dtype.value))
        return f"0x{struct.pack('>d', rounded).hex()}"
    half = 1 << 8 * dtype.alignment - 1
    return (
        str(bool(value)).lower()
        if dtype is DType.BOOL
        else str((int(value) + half) % (2 * half) - half)
    )


class Emitter:
    """Writes one function. A value is emitted where it is first needed, and known to its scope.

    Operands are passed around as LLVM writes them, with their type: `i64 %3`.
    """

    def __init__(
        self, processor: Processor, natives: Mapping[str, Callable[..., Expr | None]]
    ) -> None:
        self._processor = processor
        self._natives = natives
        self._numbers = count()
        self._declarations: dict[str, str] = {}
        self._entry: list[str] = []
        self._lines: list[str] = []
        self._registers: dict[loops.Register, str] = {}
        self.values = ChainMap[Expr, str]()
        self.pointers: dict[loops.Memory, str] = {}

    def module(self, name: str, parameters: str) -> str:
        # Without the first, LLVM may split 512-bit vectors; without the second, call memset.
        attributes = '"min-legal-vector-width"="512" "no-builtins" nounwind'
        return "\n".join(
            [
                f"define i64 @{name}({parameters}) {attributes} {{",
                *self._entry,
                *self._lines,
                "  unreachable\n}",
                *self._declarations.values(),
            ]
        )

    def instruction(self, type: str, text: str) -> str:
        if type == "void":
            self._lines.append(f"  {text}")
            return ""
        name = f"%v{next(self._numbers)}"
        self._lines.append(f"  {name} = {text}")
        return f"{type} {name}"

    def _call(self, type: str, name: str, arguments: Sequence[str]) -> str:
        types = ", ".join(a[: a.index(">") + 1] if a[0] == "<" else a.split()[0] for a in arguments)
        self._declarations[name] = f"declare {type} @{name}({types})"
        return self.instruction(type, f"call {type} @{name}({', '.join(arguments)})")

    def body(self, statements: Iterable[loops.Statement]) -> None:
        for statement in statements:
            match statement:
                case loops.Load(result, memory, offset, mask):
                    self.values[result] = self._access(result, memory, offset, mask, None)
                case loops.Store(value, memory, offset, mask):
                    self._access(value, memory, offset, mask, self.value(value))
                case loops.Get(result, register):
                    load = f"load {_type(result)}, {self._register(register)}"
                    self.values[result] = self.instruction(_type(result), load)
                case loops.Set(register, value):
                    self.instruction(
                        "void", f"store {self.value(value)}, {self._register(register)}"
                    )
                case loops.Follow(result, memory, offset):
                    load = f"load ptr, {self.pointer(memory, offset)}"
                    self.pointers[result] = self.instruction("ptr", load)
                case loops.Effect():
                    outcome = self._effect(statement)
                    if statement.result is not None:
                        self.values[statement.result] = outcome
                case loops.For():
                    self._loop(statement)
                case loops.While():
                    self._while(statement)
                case loops.If(condition, inner):
                    self._branch(self.value(condition), inner)
                case loops.Return(value):
                    self.instruction("void", f"ret {self.value(value)}")
                    self._lines.append(f"{self._label()}:")

    def _label(self) -> str:
        return f"block{next(self._numbers)}"

    def _branch(self, condition: str, body: list[loops.Statement], then: str | None = None) -> None:
        inside, after = self._label(), self._label()
        self._lines += [f"  br {condition}, label %{inside}, label %{after}", f"{inside}:"]
        self.values = self.values.new_child()
        self.body(body)
        self.values = self.values.parents
        self._lines += [f"  br label %{then or after}", f"{after}:"]

    def _loop(self, loop: loops.For) -> None:
        counter = loops.Register(loop.counter.dtype, 1)
        self.value(loop.stop)
        self.body([loops.Set(counter, loop.start)])
        body = [*loop.body, loops.Set(counter, loop.counter + loop.step)]
        self._while(loops.While([loops.Get(loop.counter, counter)], loop.counter < loop.stop, body))

    def _while(self, loop: loops.While) -> None:
        head = self._label()
        self._lines += [f"  br label %{head}", f"{head}:"]
        self.body(loop.test)
        self._branch(self.value(loop.condition), loop.body, then=head)

    def _register(self, register: loops.Register) -> str:
        if register not in self._registers:
            name = f"%r{next(self._numbers)}"
            self._entry.append(f"  {name} = alloca {_type(register)}")
            self._registers[register] = f"ptr {name}"
        return self._registers[register]

    def pointer(self, memory: loops.Memory, offset: Expr) -> str:
        text = f"getelementptr i8, {self.pointers[memory]}, {self.value(offset)}"
        return self.instruction(_vector("ptr", offset.lanes), text)

    def _access(
        self, x: Expr, memory: loops.Memory, offset: Expr, mask: Expr | None, stored: str | None
    ) -> str:
        """Load `x`, or store it."""
        type, pointer = _type(x), self.pointer(memory, offset)
        if mask is None and offset.lanes == 1:
            nbytes = x.lanes * x.dtype.alignment
            if stored and memory.is_streamed and nbytes % _LINE == offset.multiple % _LINE == 0:
                return self._stream(stored, pointer)
            if stored:
                return self.instruction("void", f"store {stored}, {pointer}, align 1")
            return self.instruction(type, f"load {type}, {pointer}, align 1")
        # LLVM 22 moved the alignment into an attribute, but still reads this older form.
        active = self.value(ex.constant((True,) * x.lanes, DType.BOOL) if mask is None else mask)
        names = ("load", "store") if offset.lanes == 1 else ("gather", "scatter")
        pointers = "p0" if offset.lanes == 1 else f"v{offset.lanes}p0"
        name = f"llvm.masked.{names[bool(stored)]}.{_suffix(x)}.{pointers}"
        if stored:
            return self._call("void", name, [self._opaque(x, stored), pointer, "i32 1", active])
        return self._call(type, name, [pointer, "i32 1", active, f"{type} zeroinitializer"])

    def _stream(self, stored: str, pointer: str) -> str:
        """Write whole lines without reading them first. A view's lines may lie elsewhere."""
        address = self.instruction("i64", f"ptrtoint {pointer} to i64")
        excess = self.instruction("i64", f"and {address}, {_LINE - 1}")
        is_aligned = self.instruction("i1", f"icmp eq {excess}, 0")
        aligned, other, after = (self._label() for _ in range(3))
        self._lines.append(f"  br {is_aligned}, label %{aligned}, label %{other}")
        # LLVM would merge the two stores, were neither volatile.
        stores = {
            aligned: f"store {stored}, {pointer}, align {_LINE}, !nontemporal !{{i32 1}}",
            other: f"store volatile {stored}, {pointer}, align 1",
        }
        for label, store in stores.items():
            self._lines += [f"{label}:", f"  {store}", f"  br label %{after}"]
        self._lines.append(f"{after}:")
        return ""

    def _opaque(self, x: Expr, operand: str) -> str:
        """Hide where integers come from. With AVX-512, LLVM 22 merges a truncation into a masked
        store, and then stores an untruncated element if it finds that only one lane is active.
        """
        words, is_integer = x.lanes * x.dtype.alignment // 4, x.dtype not in _SCALAR_TYPES
        if "avx512f" not in self._processor.features or not is_integer or words < 2:
            return operand
        floats = _vector("float", words)
        operand = self.instruction(floats, f"bitcast {operand} to {floats}")
        operand = self._call(floats, f"llvm.arithmetic.fence.v{words}f32", [operand])
        return self.instruction(_type(x), f"bitcast {operand} to {_type(x)}")

    def _effect(self, effect: loops.Effect) -> str:
        if effect.name == "pause":
            name, arguments = _PAUSES.get(self._processor.architecture, ("donothing", []))
            return self._call("void", f"llvm.{name}", arguments)
        if effect.name == "ticks":
            return self._call("i64", "llvm.readcyclecounter", [])
        if effect.name == "tick_rate":
            # An x86 counts near its clock rate. Arm's timers range from 24 MHz to 1 GHz.
            if self._processor.architecture != "aarch64":
                return f"i64 {1 << 31}"
            return self._call("i64", "llvm.read_register.i64", ['metadata !{!"cntfrq_el0"}'])
        assert effect.memory is not None
        at = self.pointer(effect.memory, effect.operands[0])
        operands = [self.value(x) for x in effect.operands[1:]]
        match effect.name:
            case "prefetch":
                return self._call("void", "llvm.prefetch.p0", [at, "i32 0", "i32 2", "i32 1"])
            case "atomic_load":
                return self.instruction("i64", f"load atomic i64, {at} acquire, align 8")
            case "atomic_store":
                return self.instruction(
                    "void", f"store atomic {operands[0]}, {at} release, align 8"
                )
            case "atomic_add":
                return self.instruction("i64", f"atomicrmw add {at}, {operands[0]} acq_rel")
            case "compare_exchange":
                text = f"cmpxchg {at}, {', '.join(operands)} acq_rel acquire"
                return self.instruction(
                    "i64", f"extractvalue {self.instruction('{i64, i1}', text)}, 0"
                )
        assert effect.name == "call_indirect", effect
        function = _name(self.instruction("ptr", f"load ptr, {at}"))
        return self.instruction("i64", f"call i64 {function}({', '.join([at, *operands])})")

    def value(self, root: Expr) -> str:
        values = self.values
        if root not in values:
            for node in ex.postorder([root], values):
                if node not in values:
                    values[node] = self._node(node)
        return values[root]

    def _node(self, node: Expr) -> str:
        type = _type(node)
        match node:
            case Constant(value=tuple(lanes)):
                scalar = _scalar_type(node.dtype)
                return f"{type} <{', '.join(f'{scalar} {_literal(x, node.dtype)}' for x in lanes)}>"
            case Constant(value=value):
                return f"{type} {_literal(value, node.dtype)}"
            case Ramp(operands=(base,)):
                return self.value(ex.operation("add", node.dtype, base, ex.constant(node.steps)))
        assert isinstance(node, Operation), f"{node} is used outside the scope that defines it"
        if (expansion := expand(node, self._natives)) is not None:
            return self.value(expansion)
        operands = [self.values[x] for x in node.operands]
        match node.name:
            case "bitcast":
                return self.instruction(type, f"bitcast {operands[0]} to {type}")
            case "branch":
                condition = node.operands[0]
                name = f"llvm.vector.reduce.or.{_suffix(condition)}"
                any_lane = Operation(DType.BOOL, 1, (condition,), "intrinsic", name)
                body, result = branch_statements(
                    node, any_lane if condition.lanes > 1 else condition
                )
                self.body(body)
                return self.values[result]
            case "intrinsic":
                arguments = [*map(self._as_float, node.operands, operands)]
                return self._call(type, node.attribute, arguments)
            case "pinned":
                return self.instruction(
                    type, f'call {type} asm sideeffect "", "=v,0"({operands[0]})'
                )
            case "shuffle" if node.lanes == 1:
                return self.instruction(
                    type, f"extractelement {operands[0]}, i32 {node.attribute[0]}"
                )
            case "shuffle":
                picks = self.value(ex.constant(node.attribute, DType.INT32))
                return self.instruction(type, f"shufflevector {', '.join(operands)}, {picks}")
        return self._elementwise(node, [self._broadcast(x, node.lanes) for x in node.operands])

    def _elementwise(self, node: Operation, operands: list[str]) -> str:
        type, source = _type(node), node.operands[0].dtype
        match node.name:
            case "broadcast":
                return operands[0]
            case "where":
                return self.instruction(type, f"select {', '.join(operands)}")
            case "negative":
                return self.instruction(type, f"fneg {operands[0]}")
            case "convert":
                return self._convert(node, self._as_float(node.operands[0], operands[0]))
            case name if name in _FLOAT_INTRINSICS:
                return self._call(type, f"llvm.{_FLOAT_INTRINSICS[name]}.{_suffix(node)}", operands)
        name = _BINARY[node.name][0 if source.is_float else 1 if source.is_signed else 2]
        return self.instruction(type, f"{name} {operands[0]}, {_name(operands[1])}")

    def _broadcast(self, x: Expr, lanes: int) -> str:
        if x.lanes == lanes:
            return self.values[x]
        type = _vector(_scalar_type(x.dtype), lanes)
        if isinstance(x, Constant):
            return f"{type} splat ({self.values[x]})"
        first = self.instruction(type, f"insertelement {type} poison, {self.values[x]}, i32 0")
        zeros = f"<{lanes} x i32> zeroinitializer"
        return self.instruction(type, f"shufflevector {first}, {type} poison, {zeros}")

    def _as_float(self, x: Expr, operand: str) -> str:
        if x.dtype not in _NARROW_TYPES:
            return operand
        type = _vector(_NARROW_TYPES[x.dtype], x.lanes)
        return self.instruction(type, f"bitcast {operand} to {type}")

    def _convert(self, node: Expr, operand: str) -> str:
        source, target, type = node.operands[0].dtype, node.dtype, _type(node)
        if target in _NARROW_TYPES:
            narrow = _vector(_NARROW_TYPES[target], node.lanes)
            rounded = self.instruction(narrow, f"fptrunc {operand} to {narrow}")
            return self.instruction(type, f"bitcast {rounded} to {type}")
        if source.is_float and target.is_float:
            name = "fpext" if target.bits > source.bits else "fptrunc"
        elif source.is_float:
            name = "fptosi" if target.is_signed else "fptoui"
        elif target.is_float:
            name = "sitofp" if source.is_signed else "uitofp"
        elif target.bits > source.bits or source is DType.BOOL:
            name = "sext" if source.is_signed else "zext"
        else:
            name = "trunc" if target.bits < source.bits else "bitcast"
        return self.instruction(type, f"{name} {operand} to {type}")


def _name(operand: str) -> str:
    """An operand without its type."""
    return operand[operand.index(">") + 2 :] if operand[0] == "<" else operand.partition(" ")[2]

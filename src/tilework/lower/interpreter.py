"""Runs a group's loop IR with NumPy, a thread in each lane of an array.

It stands in for hardware that is not at hand. Threads move in step, so it looks for the races that
this would hide, and memory that nothing has written holds NaN.
"""

from collections import deque
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from tilework.dtypes import Array, DType, from_bits, to_numpy_dtype
from tilework.errors import DeviceError
from tilework.lower import expressions as ex
from tilework.lower import loops
from tilework.lower.expand import expand
from tilework.lower.expressions import Constant, Expr, Operation
from tilework.lower.loops import CHUNK_BYTES, CHUNK_ROWS, Memory, SharedMatrix
from tilework.tile import MatrixInstruction, Storage

# Bytes of this are NaN as any float that has one.
_POISON = 0xFF
_NOBODY, _SEVERAL = -1, -2

_FUNCTIONS: dict[str, Callable[..., Any]] = {
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shl": np.left_shift,
    "shr": np.right_shift,
    "round": np.rint,
    "quotient": lambda a, b: (a - np.fmod(a, b)) // b,
    "fma": lambda a, b, c: np.multiply(a, b, dtype=np.longdouble if a.itemsize > 4 else float) + c,
    "convert": lambda x: x,
}


def interpret(function: loops.Function, arguments: Sequence[Array | int]) -> None:
    """One group runs every task. The arguments are the range flag and then the parameters: a flat
    `uint8` array for each buffer, and a word with its bits for each scalar."""
    with np.errstate(all="ignore"):
        _Group(function, arguments).run_tasks()


def _held_as(dtype: DType) -> np.dtype[Any]:
    is_bits = dtype.is_packed or (dtype.is_float and dtype.bits < 32)
    return to_numpy_dtype(ex.unsigned(dtype) if is_bits else dtype)


def _require(condition: Any, fault: str) -> None:
    if not np.all(condition):
        raise DeviceError(f"A kernel {fault}.")


class _Accesses:
    """Who has touched each byte of shared memory since the last barrier."""

    def __init__(self, nbytes: int) -> None:
        self._writer, self._reader = np.full((2, nbytes), _NOBODY)
        # Who has yet to let the matrix unit see it.
        self._unpublished = np.full(nbytes, _NOBODY)

    def read(self, places: Array, threads: Array) -> None:
        _require(_is_free(self._writer[places], threads), "reads what another thread is writing")
        was_free = _is_free(self._reader[places], threads)
        self._reader[places] = threads
        self._reader[places[~was_free | (self._reader[places] != threads)]] = _SEVERAL

    def read_by_unit(self, places: Array) -> None:
        _require(self._unpublished[places] == _NOBODY, "gives a matrix unit unpublished memory")
        _require(self._writer[places] == _NOBODY, "reads what another thread is writing")
        self._reader[places] = _SEVERAL

    def write(self, places: Array, threads: Array) -> None:
        for users in (self._reader, self._writer):
            _require(_is_free(users[places], threads), "writes what another thread is using")
        self._writer[places] = self._unpublished[places] = threads

    def publish(self) -> None:
        np.copyto(self._writer, self._unpublished, where=self._unpublished != _NOBODY)
        self._unpublished[:] = _NOBODY

    def barrier(self) -> None:
        self._writer[:] = self._reader[:] = _NOBODY


def _is_free(users: Array, threads: Array) -> Any:
    return (users == _NOBODY) | (users == threads)


class _Group:
    """A value is an array with a lane for each thread, of which only the active ones matter."""

    def __init__(self, function: loops.Function, arguments: Sequence[Array | int]) -> None:
        self._function = function
        self._threads = self._active = np.arange(function.threads)
        self._values: dict[Expr, Array] = {}
        self._expansions: dict[Expr, Expr | None] = {}
        self._registers: dict[loops.Register, Array] = {}
        self._bytes: dict[Memory, Array] = {}
        self._accesses: dict[Memory, _Accesses] = {}
        # What lands each copy in flight, by batch. The last batch is still open.
        self._batches = deque[list[Callable[[], None]]]([[]])
        for parameter, given in zip([function.flag, *function.parameters], arguments, strict=True):
            if isinstance(parameter, Memory):
                self._bytes[parameter] = np.asarray(given)
            else:
                bits = self._uniform(given, ex.unsigned(parameter.dtype))
                self._values[parameter] = bits.view(_held_as(parameter.dtype))
        for memory in function.allocations:
            copies = function.threads if memory.storage is Storage.REGISTERS else 1
            self._bytes[memory] = np.empty(copies * memory.nbytes, np.uint8)
            if memory.storage is Storage.SCRATCHPAD:
                self._accesses[memory] = _Accesses(memory.nbytes)

    def run_tasks(self) -> None:
        function = self._function
        for task in range(self._value(function.tasks)[0]):
            for memory in function.allocations:
                self._bytes[memory][:] = _POISON
            self._values[function.task] = self._uniform(task, function.task.dtype)
            self._run_block(function.body, self._threads)

    def _uniform(self, value: Any, dtype: DType) -> Array:
        held = _held_as(dtype)
        number = np.array(value) if held.kind in "fb" else np.array(int(value) % 2**64, np.uint64)
        return np.full(len(self._threads), number.astype(held))

    def _value(self, root: Expr) -> Array:
        if root not in self._values:
            for node in ex.postorder([root], self._values):
                if node not in self._values:
                    self._values[node] = self._compute(node)
        return self._values[root]

    def _compute(self, node: Expr) -> Array:
        if isinstance(node, Constant):
            return self._uniform(node.value, node.dtype)
        assert isinstance(node, Operation) and node.lanes == 1, node
        if node not in self._expansions:
            # A native means what the expansion that it replaces does.
            self._expansions[node] = expand(node, {})
        if (expansion := self._expansions[node]) is not None:
            return self._value(expansion)
        operands, held = [self._values[x] for x in node.operands], _held_as(node.dtype)
        if node.name == "thread_index":
            return self._threads
        if node.name == "branch":
            return np.where(operands[0], self._value(node.attribute), operands[1])
        if node.name == "bitcast":
            return operands[0].view(held)
        result: Array = (_FUNCTIONS.get(node.name) or getattr(np, node.name))(*operands)
        return result.astype(held, copy=False)

    def _run_block(self, body: list[loops.Statement], active: Array) -> None:
        outer, self._active, known = self._active, active, len(self._values)
        for statement in body:
            self._run(statement)
        self._active = outer
        while len(self._values) > known:
            self._values.popitem()

    def _run(self, statement: loops.Statement) -> None:
        active, value = self._active, self._value
        match statement:
            case loops.Load(result, memory, offset):
                self._values[result] = self._load(memory, value(offset), result.dtype)
            case loops.Store(stored, memory, offset):
                self._store(memory, value(offset), value(stored))
            case loops.Get(result, register):
                self._values[result] = self._registers[register].copy()
            case loops.Set(register, new):
                self._registers.setdefault(register, value(new).copy())[active] = value(new)[active]
            case loops.If(condition, body):
                if len(taken := active[value(condition)[active]]):
                    self._run_block(body, taken)
            case loops.For(counter, start, stop, step, _, body):
                position, end = value(start), value(stop)
                while len(active := active[(position < end)[active]]):
                    self._values[counter] = position
                    self._run_block(body, active)
                    position = position + step
            case loops.Copy():
                self._copy(statement)
            case loops.Effect():
                _require(len(active) == len(self._threads), f"diverges at `{statement.name}`")
                self._effect(statement)
            case loops.MatrixMultiply():
                _require(len(active) == len(self._threads), "diverges at a matrix instruction")
                self._multiply(statement)
            case _:
                raise AssertionError(statement)

    def _places(self, memory: Memory, offsets: Array, width: int) -> Array:
        """For each active thread, the bytes of its element."""
        starts, is_private = offsets[self._active], memory.storage is Storage.REGISTERS
        last = (memory.nbytes or len(self._bytes[memory])) - width
        is_valid = (starts >= 0) & (starts <= last) & (starts % width == 0)
        _require(is_valid, f"strays outside {memory.name}, or is not aligned in it")
        starts = starts + self._active * memory.nbytes if is_private else starts
        return starts[:, None] + np.arange(width)

    def _load(self, memory: Memory, offsets: Array, dtype: DType) -> Array:
        places = self._places(memory, offsets, dtype.alignment)
        if memory in self._accesses:
            self._accesses[memory].read(places, self._active[:, None])
        result = np.zeros(len(self._threads), _held_as(dtype))
        result[self._active] = self._bytes[memory][places].view(result.dtype)[:, 0]
        return result

    def _store(self, memory: Memory, offsets: Array, values: Array) -> None:
        places = self._places(memory, offsets, values.itemsize)
        self._write(memory, places, self._active, values[self._active, None].view(np.uint8))

    def _write(self, memory: Memory, places: Array, threads: Array, data: Array | int) -> None:
        if memory in self._accesses:
            self._accesses[memory].write(places, threads[:, None])
        self._bytes[memory][places] = data

    def _copy(self, copy: loops.Copy) -> None:
        threads, source = self._active, self._bytes[copy.source]
        starts, nbytes = (self._value(x)[threads, None] for x in (copy.source_offset, copy.nbytes))
        is_inside = (starts >= 0) & (starts + nbytes <= len(source))
        is_chunk = (starts % CHUNK_BYTES == 0) & (nbytes >= 0) & (nbytes <= CHUNK_BYTES)
        _require(is_inside & is_chunk, f"copies what is no chunk of {copy.source.name}")
        is_read = np.arange(CHUNK_BYTES) < nbytes
        data = np.zeros(is_read.shape, np.uint8)
        data[is_read] = source[(starts + np.arange(CHUNK_BYTES))[is_read]]
        places = self._places(copy.target, self._value(copy.target_offset), CHUNK_BYTES)
        # It may land at any time until it is awaited.
        self._write(copy.target, places, threads, _POISON)
        self._batches[-1].append(lambda: self._write(copy.target, places, threads, data))

    def _effect(self, effect: loops.Effect) -> None:
        operands = [self._value(x) for x in effect.operands]
        match effect.name:
            case "exchange" if effect.result is not None:
                self._values[effect.result] = operands[0][self._threads ^ operands[1]]
            case "commit_copies":
                self._batches.append([])
            case "await_copies":
                while len(self._batches) > operands[0][0] + 1:
                    for land in self._batches.popleft():
                        land()
            case "barrier" | "publish":
                for accesses in self._accesses.values():
                    getattr(accesses, effect.name)()
            case _:
                raise AssertionError(effect)

    def _multiply(self, statement: loops.MatrixMultiply) -> None:
        instruction, memory = statement.instruction, statement.memory
        lhs, rhs = (
            from_bits(self._factor(instruction, side, x), instruction.operand).astype(np.float64)
            for side, x in enumerate((statement.lhs, statement.rhs))
        )
        products, dtype = lhs @ rhs.swapaxes(1, 2), instruction.accumulator
        unit, thread = np.divmod(self._threads, instruction.threads)
        for item in range(products[0].size // instruction.threads):
            offsets = self._value(statement.offset) + item * dtype.alignment
            total = self._load(memory, offsets, dtype)
            product = products[(unit, *instruction.result(thread, item))]
            self._store(memory, offsets, total + product.astype(total.dtype))

    def _factor(
        self, instruction: MatrixInstruction, side: int, factor: tuple[Expr, ...] | SharedMatrix
    ) -> Array:
        """The bits of each unit's factor: [unit, row or column, depth]."""
        if isinstance(factor, SharedMatrix):
            return self._shared_factor(instruction, side, factor)
        layout, held = (instruction.lhs, instruction.rhs)[side], _bits_of(instruction)
        assert layout is not None
        items = np.stack([self._value(word) for word in factor], axis=1).view(held)
        unit, thread = np.divmod(self._threads[:, None], instruction.threads)
        shape = unit.max() + 1, instruction.shape[side], instruction.shape[2]
        matrix = np.full(shape, np.iinfo(held).max, held)
        matrix[(unit, *layout(thread, np.arange(items.shape[1])))] = items
        return matrix

    def _shared_factor(
        self, instruction: MatrixInstruction, side: int, factor: SharedMatrix
    ) -> Array:
        starts = self._value(factor.offset).reshape(-1, instruction.threads)
        _require(starts == starts[:, :1], "gives one matrix unit several addresses")
        _require(starts % CHUNK_BYTES == 0, "gives a matrix unit an address that is not aligned")
        width = instruction.operand.alignment
        across, along = np.indices((instruction.shape[side], instruction.shape[2]))
        axes = (across, factor.stride), (along, factor.depth_stride)
        (row, row_stride), (column, column_stride) = axes[::-1] if factor.is_transposed else axes
        offsets = row // CHUNK_ROWS * row_stride + row % CHUNK_ROWS * CHUNK_BYTES
        offsets += column * width // CHUNK_BYTES * column_stride + column * width % CHUNK_BYTES
        places = (starts[:, :1, None] + offsets)[..., None] + np.arange(width)
        _require(places < factor.memory.nbytes, f"strays outside {factor.memory.name}")
        self._accesses[factor.memory].read_by_unit(places)
        data: Array = self._bytes[factor.memory][places]
        return data.view(_bits_of(instruction))[..., 0]


def _bits_of(instruction: MatrixInstruction) -> np.dtype[Any]:
    return _held_as(ex.unsigned(instruction.operand))

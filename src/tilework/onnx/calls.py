"""Calling a row on a node's inputs, each in the form that the row asks for."""

import itertools
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NoReturn

import numpy as np

from tilework import tensor as tw
from tilework.dtypes import Array, DType
from tilework.errors import ShapeError, SizeMismatchError, TileworkError, UnsupportedError
from tilework.ir import Dim, Expr, Shape, TensorType, plain_dtype
from tilework.onnx import control
from tilework.onnx.control import Enter, Pause, Subgraph
from tilework.onnx.instructions import Instruction
from tilework.onnx.operators.table import Form, Step, parameters_of
from tilework.onnx.sizes import DERIVED, Sizes
from tilework.onnx.stages import Collect, Frame, Read
from tilework.onnx.values import MOST_KNOWN, Host, Value, Values, resized
from tilework.tensor import Tensor

# A scan of up to so many steps is unrolled.
_MOST_UNROLLED = 8
# In characters. A size that is squared again and again is left to a kernel.
_LONGEST_FORMULA = 2000
# The folds that take a size after it has been cast to a float.
_KEEP_WHOLE = ("Cast", "Range")
# What a row raises if it is given a symbol where it needs a number, or sizes that do not fit.
_SIZE_ERRORS = (ShapeError, TypeError)


def call(instruction: Instruction, values: Values, stepping: int | None = None) -> list[Any]:
    """The row's results. Sizes that it cannot take as they are get rewritten, under guards."""
    if (folded := _fold(instruction, values)) is not None:
        return folded

    def attempt(rewrites: Mapping[Dim, Dim]) -> list[Any]:
        assert instruction.row is not None
        return _Call(instruction, values, rewrites, stepping).run(instruction.row)

    def works(rewrites: Mapping[Dim, Dim]) -> bool:
        assumptions = dict(sizes.assumptions)
        try:
            with suppress(Enter, Pause, _Stepped):
                attempt(rewrites)
        except _SIZE_ERRORS:
            return False
        finally:
            sizes.assumptions = assumptions
        return True

    sizes, rewrites = values.sizes, dict[Dim, Dim]()
    while True:
        try:
            return attempt(rewrites)
        except _SIZE_ERRORS as error:
            shapes = [values[name].shape for name in instruction.inputs if name]
            dims = [rewrites.get(size, size) for shape in shapes for size in shape]
            if not (symbolic := [size for size in dims if isinstance(size, Expr)]):
                raise
            change = _unify(error, symbolic, sizes)
        if not change:
            # Fix every size, and then free those that the row can do without.
            change = {size: sizes.example(size) for size in symbolic}
            for size in list(change):
                fewer = {each: value for each, value in change.items() if each != size}
                change = fewer if fewer and works(_compose(rewrites, fewer)) else change
        for old, new in change.items():
            sizes.equal(old, new)
        rewrites = _compose(rewrites, change)


def _unify(error: Exception, symbolic: Sequence[Dim], sizes: Sizes) -> dict[Dim, Dim]:
    """What to write for one of two sizes that did not match, if they are equal or it is 1."""
    pair: Any = error.sizes if isinstance(error, SizeMismatchError) else ()
    # The same one of two always gives way, so that a whole network settles on the other.
    for old, new in itertools.permutations(sorted(pair, key=_complexity, reverse=True), 2):
        if old in symbolic and sizes.example(old) == sizes.example(new):
            return {old: new} if _complexity(old) > _complexity(new) else {}
        if old in symbolic and sizes.example(old) == 1:
            return {old: 1}
    return {}


def _complexity(size: Dim) -> tuple[bool, bool, int, str]:
    return isinstance(size, Expr), DERIVED in str(size), len(str(size)), str(size)


def _compose(first: Mapping[Dim, Dim], second: Mapping[Dim, Dim]) -> dict[Dim, Dim]:
    return {**second, **{old: second.get(new, new) for old, new in first.items()}}


def _fold(instruction: Instruction, values: Values) -> list[Any] | None:
    """The results as the host computes them, if it can."""
    if (row := instruction.fold) is None or parameters_of(row).unknown(instruction.attributes):
        return None
    pairs = zip(instruction.inputs, parameters_of(row).forms(), strict=False)
    operands = [values[name] for name, form in pairs if name and form is not Form.TYPE]
    hosts = [x for x in operands if isinstance(x, Host) and x.size <= MOST_KNOWN]
    has_float_sizes = any(x.dtype.is_float and x.array.dtype == object for x in hosts)
    if len(hosts) < len(operands) or (has_float_sizes and instruction.operator not in _KEEP_WHOLE):
        return None
    integers = [x.dtype for x in hosts if x.dtype.is_integer]
    # NumPy takes no symbol as a size. If the inputs are wrong, the other row will say how.
    with suppress(TypeError, ValueError, LookupError, ArithmeticError), np.errstate(all="ignore"):
        results = _Call(instruction, values, {}, None, on_host=True).run(row)
        if not any(x is None or (type(x) is np.ndarray and _is_unwieldy(x)) for x in results):
            return [
                x if isinstance(x, Tensor | Host) else Host.of(x, *integers[:1]) for x in results
            ]
    return None


def _is_unwieldy(x: Array) -> bool:
    sizes = x.flat if x.dtype == object else ()
    return x.size > MOST_KNOWN or any(len(str(size)) > _LONGEST_FORMULA for size in sizes)


@dataclass
class _Stepped(Exception):
    """Leaves a row that was called only for one step of its scan."""

    results: list[Tensor]


class _Call:
    """The `Node` that a row sees."""

    def __init__(
        self,
        instruction: Instruction,
        values: Values,
        rewrites: Mapping[Dim, Dim],
        stepping: int | None,
        *,
        on_host: bool = False,
    ) -> None:
        self.operator, self.opset = instruction.operator, instruction.opset
        self.outputs, self.sizes = tuple(instruction.outputs), values.sizes
        self._instruction, self._values, self._rewrites = instruction, values, rewrites
        self._stepping, self._on_host = stepping, on_host
        # A row that runs again asks the same questions in the same order.
        self._questions = itertools.count()

    @property
    def dtype(self) -> DType:
        return plain_dtype(self._values[self._instruction.inputs[0]].dtype)

    def run(self, row: Callable[..., Any]) -> list[Any]:
        parameters = parameters_of(row)
        names = parameters.given(self._instruction.inputs)
        inputs = list(map(self._input, names, parameters.forms()))
        node = [self] if parameters.takes_node else []
        results = row(*node, *inputs, **self._instruction.attributes)
        return list(results) if isinstance(results, tuple | list) else [results]

    def refuse(self, case: str) -> NoReturn:
        raise UnsupportedError(f"Tilework cannot run it with {case}. Export it without that.")

    def tensor(self, array: Array) -> Tensor:
        return self._values.tensor(Host.of(array))

    def known(self, x: Tensor) -> Array | None:
        return self._values.constant_of(x)

    def read(self, x: Tensor) -> list[Dim]:
        name = f"{self._instruction.key}#{next(self._questions)}"
        sizes: list[Dim] = self.ask(Read(name, exact=False), x).array.reshape(-1).tolist()
        return sizes

    def ask(self, request: Read | Collect, x: Tensor | None = None) -> Any:
        if request.name not in self._values:
            raise Pause(request, x)
        return self._values[request.name]

    def seed(self) -> Tensor:
        return self._values.seed()

    def scan(
        self, step: Step, states: Sequence[Tensor], sequences: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        number, length, count = next(self._questions), sequences[0].shape[0], len(states)
        if isinstance(length, int) and 0 < length <= _MOST_UNROLLED:
            turns = []
            for index in range(length):
                states, results = step(list(states), [x[index] for x in sequences])
                turns.append(results)
            return list(states), [tw.stack(items) for items in zip(*turns, strict=True)]

        _, samples = step(list(states), [_zeros(x, x.shape[1:]) for x in sequences])
        if self.sizes.equal(length, 0):
            return list(states), [_zeros(x, (0, *x.shape)) for x in samples]
        choice = number, count, len(sequences), len(samples)
        inputs, items, _, outputs = _scan_names(self._instruction, choice)
        if self._stepping == number:
            given = [self._values.tensor(self._values[name]) for name in items]
            states, results = step(given[:count], given[count:])
            raise _Stepped([*states, *results])
        if outputs[0] not in self._values:
            raise Enter(choice, True, dict(zip(inputs, [*states, *sequences], strict=True)))
        # The host counted the steps under a symbol of its own, which has the value of `length`.
        ends = [self._values.tensor(self._values[name]) for name in outputs]
        stacks = zip(ends[count:], samples, strict=True)
        return ends[:count], [resized(x, (length, *sample.shape)) for x, sample in stacks]

    def _input(self, name: str, form: Form) -> Any:
        if not name:
            return None
        value: Value = self._values[name]
        if form is Form.TYPE:
            return TensorType(value.shape, value.dtype)
        if form is Form.TENSOR and not self._on_host:
            shape = tuple(self._rewrites.get(size, size) for size in value.shape)
            return resized(self._values.tensor(value), shape)
        is_exact = form not in (Form.SIZE, Form.SIZES, Form.TENSOR)
        if not isinstance(value, Host):
            raise Pause(Read(name, is_exact))
        array = value.fixed(self.sizes) if is_exact else value.array
        if form in (Form.SIZES, Form.NUMBERS):
            return array.reshape(-1).tolist()
        return array.item() if form in (Form.SIZE, Form.NUMBER) else array


def _zeros(like: Tensor, shape: Shape) -> Tensor:
    return tw.zeros(shape, dtype=plain_dtype(like.dtype))


def scan_body(instruction: Instruction, values: Values, frame: Frame) -> Sequence[Instruction]:
    """The loop for a row's call of `scan`. Its step is the row, run as far as that call."""
    number, _, sequences, _ = frame.choice
    inputs, items, results, outputs = _scan_names(instruction, frame.choice)

    def step(*, row: Instruction) -> list[Tensor]:
        try:
            call(row, values, stepping=number)
        except _Stepped as stepped:
            return stepped.results
        raise TileworkError("The row did not call `scan` again.")

    key = f"{instruction.key}/{number}"
    captures = frozenset([*instruction.reads, *items])
    turn = Instruction(key, [], results, partial(step, row=instruction), captures=captures)
    body = Subgraph(items, [turn], results, [TensorType((), tw.float32)] * len(results))
    loop = replace(Instruction(f"{key}:scan", inputs, outputs), label=instruction.label)
    return [control.scan(loop, body, sequences)]


def _scan_names(instruction: Instruction, choice: Sequence[int]) -> Iterator[list[str]]:
    """For the scan's inputs, those of its step, the step's outputs, and the scan's."""
    number, states, sequences, results = choice
    key = instruction.key
    # Only names with a `#` after the key last for as long as the instruction runs.
    for role, count in ("/in", sequences), ("/item", sequences), ("/out", results), ("#", results):
        yield [f"{key}{role}{number}.{place}" for place in range(states + count)]

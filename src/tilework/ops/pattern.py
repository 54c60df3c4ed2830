"""The language in which fused patterns are written, and how each of its forms meets a graph."""

import math
from collections import Counter
from collections.abc import Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import permutations, product
from types import EllipsisType
from typing import Any, NamedTuple, TypeAlias

from tilework.dtypes import DType
from tilework.errors import ArgumentError
from tilework.ir import Attributes, Drop, Graph, Operand, OperationIr, Scalar, TensorIr

# Not maximum and minimum: which zero they return may depend on the order.
_COMMUTATIVE = frozenset(
    {"add", "multiply", "equal", "not_equal"}
    | {f"{kind}_{name}" for kind in ("logical", "bitwise") for name in ("and", "or", "xor")}
)
# How many operations deep a `Product` and a `Through` look, which bounds the search.
_DEEPEST_PRODUCT, _MOST_STEPS = 4, 6

Form: TypeAlias = "Pattern | Either | Product | Through"
Part: TypeAlias = "Form | Number | str | float | EllipsisType"


@dataclass(frozen=True, init=False)
class Pattern:
    """An operation and what feeds it: `Pattern("relu", Pattern("add", "x", "bias"))`.

    A string names a tensor that the fused operation takes, and means the same one wherever it
    appears. A number stands for itself to within the operation's rounding, or for a tensor that is
    full of it. Attributes that are given must be equal; the others may be anything.
    """

    name: str
    operands: tuple[Part, ...]
    attributes: Attributes

    def __init__(self, name: str, /, *operands: Part, **attributes: Any) -> None:
        vars(self).update(name=name, operands=_checked(operands), attributes=Attributes(attributes))

    def __str__(self) -> str:
        attributes = (f"{name}={value!r}" for name, value in self.attributes.items())
        return _call(self.name, *self.operands, *attributes)


@dataclass(frozen=True)
class Number:
    """Any Python number. The fused operation gets it as the attribute of this name."""

    name: str

    def __str__(self) -> str:
        return f"<{self.name}>"


@dataclass(frozen=True, init=False)
class Either:
    """Any one of several spellings."""

    choices: tuple[Part, ...]

    def __init__(self, *choices: Part) -> None:
        vars(self).update(choices=_checked(choices))

    def __str__(self) -> str:
        return _call("either", *self.choices)


@dataclass(frozen=True, init=False)
class Product:
    """Floats multiplied in any order and grouping, or by whole powers, and a number.

    That is all the numbers which multiply or divide them taken together, and 1 if there are none.
    """

    coefficient: Number | float
    factors: tuple[Part, ...]

    def __init__(self, coefficient: Number | float, *factors: Part) -> None:
        vars(self).update(coefficient=coefficient, factors=_checked(factors))

    def __str__(self) -> str:
        return _call("product", self.coefficient, *self.factors)


@dataclass(frozen=True, init=False)
class Through:
    """`source`, and then a few of the `steps` or none, in any order.

    In a step, `...` is the value so far. A name means a new tensor each time, and a `Number` gives
    the tuple of all its values.
    """

    source: Part
    steps: tuple[Pattern, ...]

    def __init__(self, source: Part, *steps: Pattern) -> None:
        if not all("..." in str(step) for step in steps):
            raise ArgumentError("A step does not take the value so far. Put `...` where it goes.")
        vars(self).update(source=source, steps=_checked(steps))

    def __str__(self) -> str:
        return _call("through", self.source, *self.steps)


def _checked(parts: tuple[Part, ...]) -> tuple[Part, ...]:
    kinds = Pattern | Either | Product | Through | Number | str | int | float | EllipsisType
    for part in parts:
        if not isinstance(part, kinds):
            raise ArgumentError(
                f"{part!r} cannot be part of a pattern. Give a Pattern, a name or a number."
            )
    return parts


def _call(name: str, *arguments: object) -> str:
    return f"{name}({', '.join('...' if x is ... else str(x) for x in arguments)})"


def root_names(part: Part) -> set[str]:
    """The operations in which a match may end."""
    match part:
        case Pattern(name=name):
            return {name}
        case Either(choices=choices):
            return set().union(*map(root_names, choices))
        case Product():
            return {"multiply", "divide", "pow"}
        case Through(source=source, steps=steps):
            return root_names(Either(source, *steps))
    return set()


class Binding(NamedTuple):
    """A match so far: the positions of its operations, and what each name means."""

    positions: frozenset[int] = frozenset()
    leaves: Mapping[Hashable, TensorIr] = {}
    numbers: Mapping[str, Any] = {}

    def including(self, *positions: int) -> "Binding":
        return self._replace(positions=self.positions.union(positions))


class _Term(NamedTuple):
    """A value as a number times some tensors, which the operations at `positions` multiply."""

    coefficient: float
    factors: tuple[TensorIr, ...] = ()
    positions: tuple[int, ...] = ()

    def times(self, other: "_Term") -> "_Term":
        parts = self.factors + other.factors, self.positions + other.positions
        return _Term(self.coefficient * other.coefficient, *parts)


class DataFlow:
    def __init__(self, graph: Graph) -> None:
        self.operations = graph.operations
        self._producers = {
            op.results[0].id: i for i, op in enumerate(self.operations) if op.results
        }
        self._numbers = {
            op.results[0].id: number for op in self.operations if (number := _filling(op))
        }
        self._uses = Counter(x.id for x in graph.outputs)
        self._uses.update(
            x.id for op in graph.operations if not isinstance(op, Drop) for x in op.inputs()
        )

    def matches(self, pattern: Form, root: int) -> Iterator[Binding]:
        """Each way in which `pattern` ends at `root`, and swallows nothing that others need."""
        for binding in self._match(pattern, self.operations[root].results[0], Binding()):
            inner = [self.operations[at] for at in binding.positions]
            uses = Counter(x.id for op in inner for x in op.inputs())
            inputs = {x.id for x in binding.leaves.values()}
            swallowed = (self.operations[at].results for at in binding.positions - {root})
            # An operation with several results can only be a root: a pattern cannot say which.
            if inner and all(
                not others and uses[x.id] == self._uses[x.id] and x.id not in inputs
                for x, *others in swallowed
            ):
                yield binding

    def _match(
        self, part: Part, x: Operand, binding: Binding, dtype: object = None
    ) -> Iterator[Binding]:
        """Every way to extend `binding` so that `part` is `x`. A number is rounded to `dtype`."""
        match part, x:
            case Either(choices=choices), _:
                for choice in choices:
                    yield from self._match(choice, x, binding, dtype)
            case Number(name=name), Scalar(value=value):
                if binding.numbers.get(name, value) == value:
                    yield binding._replace(numbers={**binding.numbers, name: value})
            case int() | float(), Scalar(value=value):
                if math.isclose(part, value, rel_tol=_rounding(dtype)):
                    yield binding
            case str() | EllipsisType(), TensorIr():
                if binding.leaves.get(part, x).id == x.id:
                    yield binding._replace(leaves={**binding.leaves, part: x})
            case Pattern(), TensorIr() if x.id in self._producers:
                yield from self._match_operation(part, self._producers[x.id], binding)
            case Product(), TensorIr() if isinstance(x.dtype, DType) and x.dtype.is_float:
                yield from self._match_product(part, x, binding)
            case Through(), TensorIr():
                yield from self._match_steps(part, x, binding, _MOST_STEPS)

    def _match_all(
        self, parts: Sequence[Part], operands: Sequence[Operand], binding: Binding, dtype: object
    ) -> list[Binding]:
        ways = [binding]
        for part, x in zip(parts, operands, strict=True):
            ways = [longer for way in ways for longer in self._match(part, x, way, dtype)]
        return ways

    def _match_operation(self, pattern: Pattern, at: int, binding: Binding) -> Iterator[Binding]:
        op = self.operations[at]
        if op.name != pattern.name or len(op.operands) != len(pattern.operands):
            return
        if pattern.attributes.items() <= op.attributes.items():
            spellings = dict.fromkeys([op.operands, self._with_numbers(op)])
            for operands, way in product(spellings, (1, -1) if op.name in _COMMUTATIVE else (1,)):
                longer, dtype = binding.including(at), op.results[0].dtype
                yield from self._match_all(pattern.operands, operands[::way], longer, dtype)

    def _with_numbers(self, op: OperationIr) -> tuple[Operand, ...]:
        """Its operands, with numbers for tensors that hold just one, unless they give the shape."""
        operands = tuple(
            self._numbers.get(x.id, x) if isinstance(x, TensorIr) else x for x in op.operands
        )
        shapes = {x.shape for x in operands if isinstance(x, TensorIr)}
        return operands if op.results[0].shape in shapes else op.operands

    def _match_product(self, part: Product, x: TensorIr, binding: Binding) -> Iterator[Binding]:
        parts, count = (part.coefficient, *part.factors), len(part.factors)
        for coefficient, factors, positions in self._terms(x, count, _DEEPEST_PRODUCT):
            for order in dict.fromkeys(permutations(factors)) if len(factors) == count else ():
                operands: list[Operand] = [Scalar(float(coefficient)), *order]
                yield from self._match_all(parts, operands, binding.including(*positions), x.dtype)

    def _terms(self, x: Operand, most: int, depth: int) -> Iterator[_Term]:
        """Each way to see `x` as a number times at most so many tensors."""
        if isinstance(x, Scalar):
            yield _Term(x.value)
            return
        yield _Term(1.0, (x,))
        if depth == 0 or (at := self._producers.get(x.id)) is None:
            return
        op, terms = self.operations[at], [_Term(1.0, (), (at,))]
        for operand in (operands := _multiplicands(op.name, self._with_numbers(op))):
            terms = [
                a.times(b)
                for a in terms
                for b in self._terms(operand, most, depth - 1)
                if len(a.factors + b.factors) <= most
            ]
        yield from terms if operands else ()

    def _match_steps(
        self, through: Through, x: TensorIr, binding: Binding, most: int
    ) -> Iterator[Binding]:
        yield from self._match(through.source, x, binding)
        for step in through.steps if most else ():
            for positions, leaves, numbers in self._match(step, x, Binding(binding.positions)):
                own: dict[Hashable, TensorIr] = {
                    (name, x.id): leaf for name, leaf in leaves.items() if name is not ...
                }
                longer = binding.including(*positions)
                for way in self._match_steps(through, leaves[...], longer, most - 1):
                    lists = {name: (*way.numbers.get(name, ()), numbers[name]) for name in numbers}
                    yield Binding(way.positions, {**way.leaves, **own}, {**way.numbers, **lists})


def _filling(op: OperationIr) -> Scalar | None:
    match op.name, op.operands:
        case "full", (Scalar() as number,):
            return number
        case "zeros" | "ones", ():
            return Scalar(float(op.name == "ones"))
    return None


def _multiplicands(name: str, operands: Sequence[Operand]) -> Sequence[Operand]:
    match name, operands:
        case "multiply", _:
            return operands
        case "divide", (x, Scalar(value=divisor)) if divisor:
            return x, Scalar(1 / divisor)
        case "pow", (x, Scalar(value=2 | 3 as power)):
            return [x] * int(power)
    return ()


def _rounding(dtype: object) -> float:
    if isinstance(dtype, DType) and dtype.is_float:
        return 2.0**-dtype.float_format.mantissa_bits
    return 0.0

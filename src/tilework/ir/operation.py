"""`OperationIr` and its variants. `Custom`, which holds graphs, is defined beside `Graph`."""

import operator
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import reduce
from typing import Any, Self

import msgspec

from tilework.dtypes import DType, ElementType
from tilework.errors import ArgumentError, FormatError, TileworkError
from tilework.ir.rules import plain_dtype
from tilework.ir.table import Definition, Family, definition, infer
from tilework.ir.values import (
    Attributes,
    Operand,
    TensorIr,
    TensorStatus,
    decode_hook,
    encode_hook,
)


class OperationIr(msgspec.Struct, tag=True):
    """One operation on tensors. It is one of twelve variants, which all have these fields."""

    name: str
    operands: tuple[Operand, ...]
    results: tuple[TensorIr, ...]
    attributes: Attributes = Attributes()

    def inputs(self) -> tuple[TensorIr, ...]:
        """The operands that are tensors."""
        return tuple(operand for operand in self.operands if isinstance(operand, TensorIr))

    def outputs(self) -> tuple[TensorIr, ...]:
        """The tensors that it gives."""
        return self.results

    def nodes(self) -> tuple[TensorIr, ...]:
        """The inputs, and then the outputs."""
        return self.inputs() + self.results

    def attribute(self, name: str) -> Any:
        """The value of an attribute. One that it lacks raises."""
        if name not in self.attributes:
            raise ArgumentError(
                f"{self.name} has no attribute {name!r}. It has {list(self.attributes)}."
            )
        return self.attributes[name]

    def mark_read_only(self, ids: Collection[int]) -> list[TensorIr]:
        """Keep the operation from taking these inputs' buffers. Returns them as they were.

        This changes the operation, and so its hash.
        """
        taken = [x for x in self.inputs() if x.id in ids and x.status is TensorStatus.READ_WRITE]
        protected: dict[Operand, Operand] = {
            x: x.with_status(TensorStatus.READ_ONLY) for x in taken
        }
        self.operands = tuple(protected.get(x, x) for x in self.operands)
        return taken

    def replace(
        self, operands: Sequence[Operand] | None = None, outputs: Sequence[TensorIr] | None = None
    ) -> Self:
        """A copy with other operands or outputs. Nothing is checked."""
        return msgspec.structs.replace(
            self,
            operands=self.operands if operands is None else tuple(operands),
            results=self.results if outputs is None else tuple(outputs),
        )

    def to_bytes(self) -> bytes:
        """The operation as MessagePack."""
        return msgspec.msgpack.encode(self, enc_hook=encode_hook)

    @staticmethod
    def from_bytes(data: bytes) -> "OperationIr":
        """The operation that `to_bytes` wrote."""
        variants: Any = reduce(operator.or_, OperationIr.__subclasses__())
        try:
            decoded: OperationIr = msgspec.msgpack.decode(data, type=variants, dec_hook=decode_hook)
        except (msgspec.DecodeError, TileworkError) as error:
            raise FormatError(f"Not an operation: {error}. Serialize it again.") from error
        return decoded

    def __hash__(self) -> int:
        return hash((type(self), self.name, self.operands, self.results, self.attributes))

    def __str__(self) -> str:
        arguments = [*map(str, self.operands), *(f"{k}={v}" for k, v in self.attributes.items())]
        call = f"{self.name}({', '.join(arguments)})"
        return f"{', '.join(map(str, self.results))} = {call}" if self.results else call


class BaseFloat(OperationIr):
    """An operation that any tensor has, on floats."""


class BaseInt(OperationIr):
    """An operation that any tensor has, on integers."""


class BaseBool(OperationIr):
    """An operation that any tensor has, on booleans."""


class NumericFloat(OperationIr, kw_only=True):
    """Arithmetic on floats."""

    dtype: DType


class NumericInt(OperationIr, kw_only=True):
    """Arithmetic on integers."""

    dtype: DType


class Bool(OperationIr):
    """An operation that only booleans have."""


class Int(OperationIr):
    """An operation that only integers have."""


class Float(OperationIr, kw_only=True):
    """An operation that only floats have."""

    dtype: DType


class Module(OperationIr):
    """A neural-network layer, or its backward form."""


class Init(OperationIr):
    """A tensor whose data comes from outside. A Graph lists these as its inputs."""

    @classmethod
    def of(cls, tensor: TensorIr) -> Self:
        """The operation that brings this tensor in."""
        return cls("init", (), (tensor.with_status(TensorStatus.NOT_INIT),))


class Drop(OperationIr):
    """The end of a tensor that no operation takes over."""

    @classmethod
    def of(cls, tensor: TensorIr) -> Self:
        """The operation that ends this tensor."""
        return cls("drop", (tensor.with_status(TensorStatus.READ_WRITE),), ())


def make_operation(
    name: str, operands: Sequence[Operand], attributes: Mapping[str, Any], ids: Iterator[int]
) -> OperationIr:
    """A checked use of an operation of the table, whose results are numbered from `ids`."""
    row = definition(name)
    types = [x.type if isinstance(x, TensorIr) else x for x in operands]
    inferred = infer(row, types, attributes)
    results = tuple(TensorIr(next(ids), *x, TensorStatus.NOT_INIT) for x in inferred.results)
    variant = _variant(row, inferred.dtype, results[0].dtype)
    if issubclass(variant, NumericFloat | NumericInt | Float):
        dtype = plain_dtype(inferred.dtype)
        return variant(name, tuple(operands), results, inferred.attributes, dtype=dtype)
    return variant(name, tuple(operands), results, inferred.attributes)


def _variant(row: Definition, dtype: ElementType, result: ElementType) -> type[OperationIr]:
    kind = _kind(dtype)
    # A cast to another kind is that kind's "into float" or "into int".
    if row.family is Family.BASE and not (row.name == "cast" and _kind(result) != kind):
        return (BaseBool, BaseInt, BaseFloat)[kind]
    if row.family is Family.NUMERIC:
        return NumericFloat if plain_dtype(dtype).is_float else NumericInt
    return Module if row.family is Family.MODULE else (Bool, Int, Float)[kind]


def _kind(dtype: ElementType) -> int:
    """0 for booleans, 1 for integers, 2 for floats."""
    return 2 if plain_dtype(dtype).is_float else int(dtype is not DType.BOOL)

"""The table of operations, and the inference of their results' types."""

import difflib
import enum
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import msgspec

from tilework.dtypes import DType, ElementType, Quantized
from tilework.errors import ArgumentError, DTypeError, RegistryError, ShapeError, TileworkError
from tilework.ir import group_rules, image_rules, module_rules, rules, sampling_rules
from tilework.ir.values import Attributes, Scalar, TensorType


class Family(enum.Enum):
    """With the element type, this picks an operation's `OperationIr` variant.

    Each value says what the family's operations work on.
    """

    BASE = "any type"
    NUMERIC = "numbers"
    BOOL = "booleans"
    INT = "integers"
    FLOAT = "floats"
    INT_OR_FLOAT = "integers or floats"
    MODULE = "floating-point tensors"

    def accepts(self, dtype: ElementType) -> bool:
        """Whether the family's operations take this element type."""
        match self:
            case Family.BASE:
                return True
            case Family.NUMERIC | Family.INT_OR_FLOAT:
                return dtype is not DType.BOOL
            case Family.BOOL:
                return dtype is DType.BOOL
            case Family.INT:
                return rules.plain_dtype(dtype).is_integer
        return rules.is_float(dtype)


NONE, ALL = slice(0), slice(None)


class Definition(msgspec.Struct, frozen=True, dict=True):
    """A row of the table. The rule's signature names the operands and the attributes."""

    name: str
    family: Family
    rule: Callable[..., TensorType | list[TensorType]]
    # The operands that have one dtype. The builder promotes them.
    shared: slice = NONE
    # Each result depends only on the same place in its operands, any of which may be a scalar.
    elementwise: bool = False
    # It makes a tensor from its `shape` and `dtype` attributes and, at most, scalars.
    creates: bool = False
    # Its results are floats, so the builder converts integer operands.
    needs_floats: bool = False
    takes_quantized: bool = False
    # The first operand's rank, where the name promises one.
    rank: int | None = None
    # For a backward form: the operands whose gradients it gives. Its own operands are the
    # gradient of the forward operation's first result, then that operation's operands.
    gradients: slice | None = None

    @cached_property
    def attributes(self) -> dict[str, Any]:
        """Each attribute's default, or `inspect.Parameter.empty`."""
        return {p.name: p.default for p in self._parameters if p.kind is p.KEYWORD_ONLY}

    @cached_property
    def arity(self) -> range:
        """How many operands it may have."""
        named = [p for p in self._parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
        extra = self.gradients is not None
        least = sum(p.default is p.empty for p in named) + extra
        variadic = any(p.kind is p.VAR_POSITIONAL for p in self._parameters)
        return range(least, 1 << 31 if variadic else len(named) + extra + 1)

    @property
    def _parameters(self) -> list[inspect.Parameter]:
        return list(inspect.signature(self.rule).parameters.values())


OPERATIONS: dict[str, Definition] = {}


def _rows(family: Family, rule: Callable[..., Any], names: str, **traits: Any) -> None:
    for name in names.split():
        OPERATIONS[name] = Definition(name, family, rule, **traits)


def _elementwise(
    family: Family, rule: Callable[..., Any], names: str, shared: slice = ALL, **traits: Any
) -> None:
    traits.setdefault("needs_floats", family is Family.FLOAT)
    _rows(family, rule, names, shared=shared, elementwise=True, **traits)


def _module(rule: Callable[..., Any], name: str, gradients: slice = ALL, **traits: Any) -> None:
    _rows(Family.MODULE, rule, name, **traits)
    _backward(name, gradients)


def _backward(name: str, gradients: slice = ALL) -> None:
    backward = f"{name}_backward"
    OPERATIONS[backward] = msgspec.structs.replace(
        OPERATIONS[name], name=backward, shared=NONE, gradients=gradients
    )


_rows(Family.BASE, rules.reshape, "reshape")
_rows(Family.BASE, rules.permute_dims, "permute_dims", takes_quantized=True)
_rows(Family.BASE, rules.swap_dims, "swap_dims", takes_quantized=True)
_rows(Family.BASE, rules.flip, "flip")
_rows(Family.BASE, rules.broadcast_to, "broadcast_to")
_rows(Family.BASE, rules.unfold, "unfold")
_rows(Family.BASE, rules.tile, "tile")
_rows(Family.BASE, rules.slice_, "slice")
_rows(Family.BASE, rules.slice_assign, "slice_assign", shared=ALL)
_rows(Family.BASE, rules.concat, "concat", shared=ALL)
_rows(Family.BASE, rules.pad, "pad", shared=ALL)
_rows(Family.BASE, rules.take, "take")
_rows(Family.BASE, rules.put, "put", shared=slice(0, None, 2))
_rows(Family.BASE, rules.take_along_axis, "take_along_axis")
_rows(Family.BASE, rules.put_along_axis, "put_along_axis", shared=slice(0, None, 2))
_rows(Family.BASE, rules.create, "empty ones zeros", creates=True)
_rows(Family.BASE, rules.truth_reduction, "all any")
_rows(Family.BASE, rules.barrier, "barrier")
_elementwise(Family.BASE, rules.unary, "stop_gradient", NONE, takes_quantized=True)
_elementwise(Family.BASE, rules.cast, "cast")
_elementwise(Family.BASE, rules.bitcast, "bitcast")
_elementwise(Family.BASE, rules.comparison, "equal not_equal")
_elementwise(Family.BASE, rules.where, "where", shared=slice(1, None))

_elementwise(Family.NUMERIC, rules.unary, "negative abs sign")
_elementwise(Family.NUMERIC, rules.binary, "add subtract multiply floor_divide remainder pow")
_elementwise(Family.NUMERIC, rules.binary, "divide", needs_floats=True)
_elementwise(Family.NUMERIC, rules.binary, "maximum minimum")
_elementwise(Family.NUMERIC, rules.clip, "clip")
_elementwise(Family.NUMERIC, rules.comparison, "less less_equal greater greater_equal")
_rows(Family.NUMERIC, rules.full, "full", creates=True)
_rows(Family.NUMERIC, rules.arange, "arange", creates=True)
_rows(Family.NUMERIC, rules.random_integers, "random_integers", creates=True)
_rows(Family.NUMERIC, rules.reduction, "sum prod")
_rows(Family.NUMERIC, rules.reduction, "mean", shared=ALL, needs_floats=True)
_rows(Family.NUMERIC, rules.extremum, "max min max_abs")
_rows(Family.NUMERIC, rules.extremum_index, "argmax argmin")
_rows(Family.NUMERIC, rules.extremum_with_index, "max_with_indices min_with_indices")
_rows(Family.NUMERIC, rules.along_axis, "cumulative_sum cumulative_prod")
_rows(Family.NUMERIC, rules.along_axis, "cumulative_min cumulative_max")
_rows(Family.NUMERIC, rules.sort, "sort")
_rows(Family.NUMERIC, rules.argsort, "argsort")
_rows(Family.NUMERIC, rules.top_k, "top_k")
_rows(Family.NUMERIC, rules.searchsorted, "searchsorted", shared=ALL)

_rows(Family.BOOL, rules.flat_nonzero, "flat_nonzero")
_elementwise(Family.BOOL, rules.unary, "logical_not")
_elementwise(Family.BOOL, rules.binary, "logical_and logical_or logical_xor")

_elementwise(Family.INT, rules.unary, "bitwise_invert")
_elementwise(Family.INT, rules.binary, "bitwise_and bitwise_or bitwise_xor")
_elementwise(Family.INT, rules.binary, "bitwise_left_shift bitwise_right_shift")
_rows(Family.INT_OR_FLOAT, rules.matmul, "matmul", takes_quantized=True)

_elementwise(Family.FLOAT, rules.unary, "exp expm1 log log1p log2 log10 erf")
_elementwise(Family.FLOAT, rules.unary, "sqrt rsqrt reciprocal")
_elementwise(Family.FLOAT, rules.unary, "sin cos tan asin acos atan")
_elementwise(Family.FLOAT, rules.unary, "sinh cosh tanh asinh acosh atanh")
_elementwise(Family.FLOAT, rules.unary, "round floor ceil trunc sigmoid silu relu")
_elementwise(Family.FLOAT, rules.gelu, "gelu")
_elementwise(Family.FLOAT, rules.binary, "atan2 hypot logaddexp copysign nextafter")
_elementwise(Family.FLOAT, rules.predicate, "isnan isinf isfinite signbit")
_rows(Family.FLOAT, rules.cross, "cross", shared=ALL)
_rows(Family.FLOAT, rules.random, "random", creates=True)
_rows(Family.FLOAT, rules.quantize, "quantize")
_rows(Family.FLOAT, rules.dequantize, "dequantize", takes_quantized=True)
_rows(Family.FLOAT, image_rules.grid_sample, "grid_sample", shared=ALL, rank=4)
_backward("grid_sample")

_module(module_rules.linear, "linear", takes_quantized=True)
_module(module_rules.embedding, "embedding", slice(1), takes_quantized=True)
_module(module_rules.rms_norm, "rms_norm")
_module(module_rules.layer_norm, "layer_norm")
_module(module_rules.batch_norm, "batch_norm")
_module(rules.along_axis, "softmax")
_module(rules.along_axis, "log_softmax")
_module(module_rules.rope, "rope", slice(1))
_module(module_rules.cross_entropy, "cross_entropy", slice(1))
_module(module_rules.linear_cross_entropy, "linear_cross_entropy", slice(3), takes_quantized=True)
_rows(Family.MODULE, image_rules.moments, "moments")
_module(image_rules.interpolate, "interpolate")
_module(image_rules.deform_conv, "deform_conv2d", shared=ALL, rank=4)
for _n in (1, 2, 3):
    _module(image_rules.conv, f"conv{_n}d", shared=ALL, rank=_n + 2)
    _module(image_rules.conv_transpose, f"conv_transpose{_n}d", shared=ALL, rank=_n + 2)
    _module(image_rules.avg_pool, f"avg_pool{_n}d", rank=_n + 2)
    _module(image_rules.resize, f"adaptive_avg_pool{_n}d", rank=_n + 2)
    _module(image_rules.max_pool, f"max_pool{_n}d", rank=_n + 2)
    _module(image_rules.max_pool_with_indices, f"max_pool{_n}d_with_indices", rank=_n + 2)
_rows(Family.INT, group_rules.group_starts, "group_starts")
_rows(Family.INT, group_rules.group_places, "group_places")
_rows(Family.INT, group_rules.group_rows, "group_rows")
_rows(Family.MODULE, group_rules.reduce_segments, "sum_segments max_segments")
_rows(Family.MODULE, group_rules.choose_groups, "choose_groups")
_rows(Family.MODULE, group_rules.grouped_linear, "grouped_linear", takes_quantized=True)
_rows(Family.MODULE, group_rules.grouped_outer, "grouped_outer")
_rows(Family.MODULE, module_rules.write_pages, "write_pages", shared=slice(1, 2))
for _rule in (module_rules.attention, module_rules.ragged_attention):
    _name, _both = _rule.__name__, module_rules.with_statistics(_rule)
    _rows(Family.MODULE, _rule, _name, shared=slice(3))
    _rows(Family.MODULE, _both, f"{_name}_with_statistics", shared=slice(3))
    _rows(Family.MODULE, module_rules.attention_backward(_rule), f"{_name}_backward")
_rows(Family.MODULE, module_rules.paged_attention, "paged_attention")
_rows(Family.MODULE, sampling_rules.penalize, "penalize")
_rows(Family.MODULE, sampling_rules.mask_tokens, "mask_tokens")
_rows(Family.MODULE, sampling_rules.sample, "sample")
_rows(Family.MODULE, sampling_rules.score_tokens, "score_tokens")


def definition(name: str) -> Definition:
    """The table's entry for the operation with this name."""
    if name not in OPERATIONS:
        nearest = ", ".join(difflib.get_close_matches(name, OPERATIONS, cutoff=0))
        raise RegistryError(f"There is no operation {name!r}. The nearest names are {nearest}.")
    return OPERATIONS[name]


class Inferred(NamedTuple):
    results: list[TensorType]
    # Complete and canonical: defaults filled in, axes counted from the front.
    attributes: Attributes
    # The type that it works on, which picks its variant.
    dtype: ElementType


def infer(
    row: Definition, operands: Sequence[TensorType | Scalar], attributes: Mapping[str, Any]
) -> Inferred:
    """Check one use of an operation, and find the types of its results."""
    try:
        types = _operand_types(row, operands)
        if row.gradients is None:
            return _apply_rule(row, types, attributes)
        gradient, *types = types
        forward = _apply_rule(row, types, attributes)
        rules.expect_shape("the gradient", gradient, forward.results[0].shape)
        results = [TensorType(x.shape, rules.plain_dtype(x.dtype)) for x in types[row.gradients]]
        return forward._replace(results=results)
    except TileworkError as error:
        error.args = (f"{row.name}({', '.join(map(str, operands))}): {error}",)
        raise


def _operand_types(row: Definition, operands: Sequence[TensorType | Scalar]) -> list[TensorType]:
    """Scalars become tensors of rank 0, of the dtype that they share."""
    if len(operands) not in row.arity:
        raise ArgumentError(f"it takes {row.arity.start} operands, not {len(operands)}.")
    for x in operands:
        if isinstance(x, Scalar) and not (row.elementwise or row.creates):
            raise DTypeError(f"{x} must be a tensor. Convert it with `asarray`.")
        if isinstance(x.dtype, Quantized) and not row.takes_quantized:
            raise DTypeError("it cannot read a quantized tensor. Call `dequantize` first.")

    types = [TensorType((), x.dtype) if isinstance(x, Scalar) else x for x in operands]
    shared = operands[row.shared]
    dtypes = [x.dtype for x in shared if isinstance(x, TensorType)] or [x.dtype for x in shared]
    if dtypes and not any(isinstance(dtype, Quantized) for dtype in dtypes):
        if len(set(dtypes)) > 1:
            raise DTypeError("the operands must have one dtype. Convert them with `astype`.")
        types[row.shared] = [TensorType(x.shape, dtypes[0]) for x in types[row.shared]]
    return types


def _apply_rule(row: Definition, types: list[TensorType], given: Mapping[str, Any]) -> Inferred:
    if row.rank is not None:
        rules.expect_rank("x", types[0], row.rank)
    attributes = _complete_attributes(row, given, rank=len(types[0].shape) if types else 0)
    result = row.rule(*types, **attributes)
    results = result if isinstance(result, list) else [result]
    for x in results:
        if any(isinstance(size, int) and size < 0 for size in x.shape):
            raise ShapeError(f"the result would be {x}. No size may be negative.")

    dtype = (results if row.creates else types[row.shared] or types)[0].dtype
    family = Family.FLOAT if row.needs_floats else row.family
    if not family.accepts(dtype):
        raise DTypeError(f"it works on {family.value}, not {dtype}. Convert with `astype`.")

    # These two always describe the result, whatever shorthand the caller used.
    for name in attributes.keys() & {"shape", "dtype"}:
        attributes[name] = getattr(results[0], name)
    return Inferred(results, Attributes(attributes), dtype)


def _complete_attributes(row: Definition, given: Mapping[str, Any], rank: int) -> dict[str, Any]:
    attributes = {**row.attributes, **Attributes(given)} if given else dict(row.attributes)
    if len(attributes) > len(row.attributes) or inspect.Parameter.empty in attributes.values():
        raise ArgumentError(f"its attributes are {list(row.attributes)}, but got {list(given)}.")
    if "axis" in attributes:
        attributes["axis"] = rules.normalize_axis(attributes["axis"], rank)
    if "axes" in attributes:
        axes = [rules.normalize_axis(axis, rank) for axis in attributes["axes"]]
        if len(set(axes)) < len(axes):
            raise ShapeError(f"{axes} repeats an axis. List each once.")
        attributes["axes"] = tuple(axes if row.name == "permute_dims" else sorted(axes))
    return attributes

"""`jit`: a function that is traced and compiled once, for as long as nothing that it uses changes.

If a number or a captured constant does change, the function is traced again, so Python decides
everything that depends on it. Programs are cached on graphs, which hold neither scalars' values nor
data, so such a trace compiles nothing unless it has taken another course.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from tilework.errors import ArgumentError, DTypeError
from tilework.ir import normalize_axis, symbol
from tilework.runtime import get_device
from tilework.tensor import trees
from tilework.tensor.compiling.compiled import Compiled, Options, buffers_of
from tilework.tensor.compiling.entries import Entry, Tracer
from tilework.tensor.lazy.stream import tracing
from tilework.tensor.lazy.tape import taping
from tilework.tensor.tensor import Tensor, TensorSpec
from tilework.tensor.tracing import Donations, argument_span

if TYPE_CHECKING:
    from tilework.ops import Precision

Result = TypeVar("Result")
Symbolic = Mapping[int, Mapping[int, str]]

_MOST_TRACES = 64
# For one kind of arguments, the traces that differ in switches such as `Module.training`.
_MOST_MODES = 4


@overload
def jit(
    function: Callable[..., Result],
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | str | None" = None,
    variant: str | None = None,
) -> "Jitted[Result]": ...
@overload
def jit(
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | str | None" = None,
    variant: str | None = None,
) -> "Callable[[Callable[..., Result]], Jitted[Result]]": ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | str | None" = None,
    variant: str | None = None,
) -> Any:
    """Compile a function of tensors, which may come in nested containers and by keyword.

    `symbolic={0: {1: "n"}}` makes axis 1 of argument 0 a symbol, whose every value shares one
    Program. `donate={0: 1}` updates argument 0 in place to make output 1, and ends the argument.
    Each operation gets its implementation of `variant`, or else its default one. With
    `precision="bf16"`, products round their factors to BF16.

    A tensor that the function writes to is state, which each call updates in place.
    """
    policy = _precision(precision)

    def decorate(function: Callable[..., Result]) -> Jitted[Result]:
        if not callable(function):
            raise DTypeError(f"`jit` takes a function, not {function!r}. Give options by keyword.")
        return Jitted(function, symbolic or {}, dict(donate), Options(policy, variant))

    return decorate if function is None else decorate(function)


class Jitted(Generic[Result]):
    """What `jit` returns. Several threads may call it at once."""

    def __init__(
        self,
        function: Callable[..., Result],
        symbolic: Symbolic,
        donate: Mapping[int, int],
        options: Options,
    ) -> None:
        functools.update_wrapper(self, function, updated=())
        self._function, self._donate, self._options = function, donate, options
        self._symbolic = {
            position: {axis: symbol(name) for axis, name in axes.items()}
            for position, axes in symbolic.items()
        }
        self._tracer = Tracer(donate, options)
        self._entries: dict[object, list[Entry]] = {}

    @property
    def compiled(self) -> dict[object, Compiled]:
        return {key: entries[0].compiled for key, entries in self._entries.copy().items()}

    def __get__(self, instance: object, owner: type | None = None) -> Callable[..., Result]:
        return self if instance is None else MethodType(self._method, instance)

    @functools.cached_property
    def _method(self) -> Callable[..., Result]:
        @functools.wraps(self._function, updated=())
        def method(instance: object, /, *arguments: Any, **keywords: Any) -> Result:
            return self(_Receiver(instance), *arguments, **keywords)

        return method

    def __reduce__(self) -> tuple[Any, ...] | str:
        """A decorated function pickles by name. Any other copy starts without traces."""
        if getattr(self._function, "__globals__", {}).get(getattr(self, "__name__", "")) is self:
            return str(self._function.__name__)
        symbolic = {p: {a: str(x) for a, x in axes.items()} for p, axes in self._symbolic.items()}
        options = self._options.precision, self._options.variant
        return _rebuild, (self._function, symbolic, self._donate, *options)

    def __call__(self, /, *arguments: Any, **keywords: Any) -> Result:
        if tracing.get() or taping.get():
            return self._call(*arguments, **keywords)
        tensors: Sequence[Tensor] = arguments
        structure, key = None, []
        for x in arguments:
            if type(x) is not Tensor:
                break
            key.append(x._type)
        if keywords or len(key) < len(arguments):
            tensors, structure = trees.flatten((*map(_Receiver.wrap, arguments), keywords), Tensor)
            key = [x._type for x in tensors]
        if self._symbolic:
            key = self._with_symbols(key, structure or _plain_call(len(tensors)))
        device, inputs = buffers_of(tensors)
        place = device or get_device()

        try:
            entries = self._entries.get((place, structure, *key), ())
        except TypeError:
            raise _unhashable(structure) from None
        for entry in entries:
            if entry.guard.holds() and (not entry.bound or entry.takes(tensors)):
                break
        else:
            call = structure or _plain_call(len(tensors))
            roots = [self._function, *map(_Receiver.unwrap, trees.statics(call))]
            with self._tracer.lock:
                entry = self._tracer.trace(self._call, roots, tensors, key, call, device)
                self._remember((place, structure, *key), entry, trees.statics(call))
        result: Any = (
            entry.compiled.run(tensors, inputs)[0] if entry.is_plain else entry.run(tensors, inputs)
        )
        return result  # type: ignore[no-any-return]

    def _call(self, /, *arguments: Any, **keywords: Any) -> Result:
        return self._function(*map(_Receiver.unwrap, arguments), **keywords)

    def _with_symbols(self, types: list[TensorSpec], call: trees.Structure) -> list[TensorSpec]:
        for position, axes in self._symbolic.items():
            for index in argument_span(call, position, "symbolic"):
                shape = list(types[index].shape)
                for axis, size in axes.items():
                    shape[normalize_axis(axis, len(shape))] = size
                types[index] = TensorSpec(tuple(shape), types[index].dtype)
        return types

    def _remember(self, key: object, entry: Entry, statics: Sequence[object]) -> None:
        for x in statics:
            if isinstance(x, _Receiver):
                x.when_freed(lambda: self._entries.pop(key, None))
        entries = self._entries.copy()
        others = [x for x in entries.pop(key, ()) if x.guard.may_hold_again()]
        if entries and not next(reversed(entries.values()))[0].guard.may_hold_again():
            # Stale traces would keep old weights alive.
            entries = {key: x for key, x in entries.items() if x[0].guard.may_hold_again()}
        if len(entries) >= _MOST_TRACES:
            del entries[next(iter(entries))]
        self._entries = entries | {key: [entry, *others][:_MOST_MODES]}


class _Receiver:
    """An argument that counts as captured: a method's `self`, or an object such as a module.

    It is held weakly where it can be, or a function's traces would keep every model alive.
    """

    def __init__(self, instance: object) -> None:
        self._id, self._is_weak = id(instance), bool(type(instance).__weakrefoffset__)
        self._get: Callable[[], Any] = weakref.ref(instance) if self._is_weak else lambda: instance

    def when_freed(self, callback: Callable[[], object]) -> None:
        if self._is_weak:
            self._get = weakref.ref(self._get(), lambda _: callback())

    def __hash__(self) -> int:
        return self._id

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _Receiver) and other._get() is self._get()

    @staticmethod
    def wrap(x: object) -> object:
        kind = type(x)
        is_object = kind.__hash__ is object.__hash__ and kind.__dictoffset__
        return _Receiver(x) if is_object and not hasattr(kind, "__dataclass_fields__") else x

    @staticmethod
    def unwrap(x: object) -> object:
        return x._get() if isinstance(x, _Receiver) else x


def _rebuild(function: Any, symbolic: Symbolic, donate: Any, *options: Any) -> Jitted[Any]:
    return Jitted(function, symbolic, donate, Options(*options))


@functools.cache
def _plain_call(count: int) -> trees.Structure:
    return trees.Branch(tuple, (), (*[None] * count, trees.Branch(dict, (), ())))


def _precision(given: "Precision | str | None") -> "Precision | None":
    if given is None:
        return None
    from tilework.ops import Precision

    names = {"fp32": Precision.ACCURACY} | {each.value: each for each in Precision}
    if not isinstance(given, Precision) and str(given) not in names:
        raise ArgumentError(f"precision cannot be {given!r}. Use one of {[*names]}.")
    return names[given] if isinstance(given, str) else given


def _unhashable(structure: trees.Structure) -> DTypeError:
    kinds = [type(x).__name__ for x in trees.statics(structure) if not isinstance(x, Hashable)]
    return DTypeError(
        f"Expected a Tensor, a container or a hashable value, not a {[*kinds, 'mutable one'][0]}. "
        "Convert an array with `asarray`."
    )

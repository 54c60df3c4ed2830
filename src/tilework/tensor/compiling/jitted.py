"""`jit`: a function that is traced and compiled once, for as long as nothing that it uses changes.

Whatever does change, be it a number or a captured tensor, the function is traced again, so Python
decides everything that depends on it. Programs are cached on graphs, which hold neither scalars'
values nor data, so such a trace compiles nothing unless it has taken another course.
"""

import functools
import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass
from types import MethodType
from typing import TYPE_CHECKING, Any, Generic, TypeVar, overload

from tilework.errors import DTypeError, TraceError
from tilework.ir import normalize_axis, symbol
from tilework.runtime import Device, default_device, get_device
from tilework.tensor import trees
from tilework.tensor.compiling.captures import NEVER, Captures, Guard
from tilework.tensor.compiling.compiled import Compiled, Options, buffers_of
from tilework.tensor.lazy import stream
from tilework.tensor.lazy.stream import Value, tracing
from tilework.tensor.tensor import Tensor, TensorSpec
from tilework.tensor.tracing import Donations, Trace, argument_span

if TYPE_CHECKING:
    from tilework.ops import Precision

Result = TypeVar("Result")
Symbolic = Mapping[int, Mapping[int, str]]

_MOST_TRACES = 64


@overload
def jit(
    function: Callable[..., Result],
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | None" = None,
    variant: str | None = None,
) -> "Jitted[Result]": ...
@overload
def jit(
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | None" = None,
    variant: str | None = None,
) -> "Callable[[Callable[..., Result]], Jitted[Result]]": ...
def jit(
    function: Callable[..., Any] | None = None,
    *,
    symbolic: Symbolic | None = None,
    donate: Donations = (),
    precision: "Precision | None" = None,
    variant: str | None = None,
) -> Any:
    """Compile a function of tensors, which may come in nested containers and by keyword.

    `symbolic={0: {1: "n"}}` makes axis 1 of argument 0 a symbol, whose every value shares one
    Program. `donate={0: 1}` updates argument 0 in place to make output 1, and ends the argument.
    Each operation gets its implementation of `variant`, or else its default one.
    """

    def decorate(function: Callable[..., Result]) -> Jitted[Result]:
        if not callable(function):
            raise DTypeError(f"`jit` takes a function, not {function!r}. Give options by keyword.")
        return Jitted(function, symbolic or {}, dict(donate), Options(precision, variant))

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
        self._entries: dict[object, _Entry] = {}

    @property
    def compiled(self) -> dict[object, Compiled]:
        return {key: entry.compiled for key, entry in self._entries.copy().items()}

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
        if tracing.get():
            return self._call(*arguments, **keywords)
        tensors: Sequence[Tensor] = arguments
        structure, key = None, []
        for x in arguments:
            if type(x) is not Tensor:
                break
            key.append(x._type)
        if keywords or len(key) < len(arguments):
            tensors, structure = trees.flatten((*arguments, keywords), Tensor)
            key = [x._type for x in tensors]
        if self._symbolic:
            key = self._with_symbols(key, structure or _plain_call(len(tensors)))
        device, inputs = buffers_of(tensors)
        device = device or get_device()

        try:
            entry = self._entries.get((device, structure, *key))
        except TypeError:
            raise _unhashable(structure) from None
        if entry is None or not entry.guard.holds():
            entry = self._trace(key, structure or _plain_call(len(tensors)), device)
            self._remember((device, structure, *key), entry, *arguments[:1])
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

    def _trace(self, types: list[TensorSpec], call: trees.Structure, device: Device) -> "_Entry":
        from tilework.ops.registry import registry_fingerprint

        roots = [self._function, *map(_Receiver.unwrap, trees.statics(call))]
        before = Captures(roots)
        known = {value for value in before.tensors.values() if value and value.device}
        stream.flush(list(known))
        with before.undoing_traced_writes():
            with default_device(device):
                trace = Trace(self._call, types, call)
            after = Captures(roots).tensors
            # Tensors that outlive the trace get their values when the Program has run.
            kept = {
                x: value
                for x, value in after.items()
                if value and value.device is None and before.tensors.get(x) is not value
            }
        donations = trace.donations(self._donate)
        written = {i: value for i, value in trace.written.items() if i not in donations}
        graph, constants = trace.to_graph(donations, [*written.values(), *kept.values()])
        has_moved = _identities(after) != _identities(before.tensors)
        # A tensor that the search has missed could change without the guard's noticing.
        is_hidden = any(x.handles and x not in known for x in _sources(constants))
        guard = NEVER if has_moved or is_hidden else before.guard(registry_fingerprint)
        return _Entry(
            Compiled(graph, constants, device, self._options),
            guard,
            trace.structure,
            [*written],
            [*kept],
            frozenset(map(id, before.tensors)),
            {id(x) for x, value in before.tensors.items() if after.get(x, value) is not value},
            is_plain=trace.structure is None and not written and not has_moved,
        )

    def _remember(self, key: object, entry: "_Entry", first: object = None) -> None:
        if isinstance(first, _Receiver):
            first.when_freed(lambda: self._entries.pop(key, None))
        entries = self._entries.copy()
        entries.pop(key, None)
        if entries and not next(reversed(entries.values())).guard.holds():
            # Stale traces would keep old weights alive.
            entries = {key: x for key, x in entries.items() if x.guard.holds()}
        if len(entries) >= _MOST_TRACES:
            del entries[next(iter(entries))]
        self._entries = entries | {key: entry}


@dataclass(frozen=True, slots=True)
class _Entry:
    """The Program's outputs are the results, then the `written` arguments, then the `kept`."""

    compiled: Compiled
    guard: Guard
    structure: trees.Structure
    written: list[int]
    kept: list[Tensor]
    # The ids of the tensors that the function can reach, and of those that it writes to.
    reachable: frozenset[int]
    overwritten: set[int]
    # Whether it gives one tensor and changes nothing.
    is_plain: bool

    def run(self, tensors: Sequence[Tensor], inputs: list[Any]) -> Any:
        if self.written or self.overwritten:
            self._check_aliases([*map(id, tensors)])
        outputs = iter(self.compiled.run(tensors, inputs))
        result = trees.unflatten(self.structure, outputs)
        for position in self.written:
            tensors[position].rebind(next(outputs))
        for x in self.kept:
            x.rebind(next(outputs))
        return result

    def _check_aliases(self, ids: list[int]) -> None:
        written = [ids[position] for position in self.written]
        is_shared = any(ids.count(x) > 1 or x in self.reachable for x in written)
        if is_shared or not self.overwritten.isdisjoint(ids):
            raise TraceError(
                "The function writes to a tensor that it gets twice, as arguments or by capture, "
                "and a trace cannot tell that they are one. Pass `x.copy()`, or pass it once."
            )


class _Receiver:
    """The `self` of a method, which counts as captured whatever its class is.

    It is held weakly where it can be, or a method's traces would keep every model alive.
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
    def unwrap(x: object) -> object:
        return x._get() if isinstance(x, _Receiver) else x


def _rebuild(function: Any, symbolic: Symbolic, donate: Any, *options: Any) -> Jitted[Any]:
    return Jitted(function, symbolic, donate, Options(*options))


@functools.cache
def _plain_call(count: int) -> trees.Structure:
    return trees.Branch(tuple, (), (*[None] * count, trees.Branch(dict, (), ())))


def _identities(tensors: Mapping[Tensor, Value | None]) -> dict[int, int]:
    return {id(x): id(value) for x, value in tensors.items()}


def _sources(constants: Sequence[Value]) -> list[Value]:
    recordings = [stream.gather([value], value.device) for value in constants]
    return [value for each in recordings for value in (*each.leaves, *each.computed)]


def _unhashable(structure: trees.Structure) -> DTypeError:
    kinds = [type(x).__name__ for x in trees.statics(structure) if not isinstance(x, Hashable)]
    return DTypeError(
        f"Expected a Tensor, a container or a hashable value, not a {[*kinds, 'mutable one'][0]}. "
        "Convert an array with `asarray`."
    )

"""Modules: objects whose attributes are a checkpoint's keys."""

import functools
import inspect
import textwrap
from collections.abc import Callable, Iterator, Mapping
from fnmatch import fnmatchcase
from typing import Any, NamedTuple, Self, TypeVar

import tilework.tensor as tw
from tilework.dtypes import DType
from tilework.errors import ArgumentError, ShapeError, UnsupportedError
from tilework.tensor import Tensor
from tilework.tensor.namespace.deferring import deferred
from tilework.tensor.tensor import DeviceLike, expect_tensor

Held = TypeVar("Held", bound=Tensor | None)


class Mismatch(NamedTuple):
    missing_keys: list[str]
    unexpected_keys: list[str]


class Module:
    """Its attributes that are tensors, modules, or containers of those make up its names.

    `self.layers[0].norm.weight` is named "layers.0.norm.weight". A tensor or a container that
    starts with an underscore has no name. A subclass defines `__call__` or `forward`, and each is
    then the other, unless a `__call__` goes through `forward`.
    """

    training: bool
    # Some of the keys of its own tensors.
    _frozen: frozenset[str] = frozenset()
    _buffers: frozenset[str] = frozenset()
    _unsaved: frozenset[str] = frozenset()

    def __new__(cls, *arguments: Any, **options: Any) -> Self:
        """So that a subclass need not call `super().__init__()`."""
        module = super().__new__(cls)
        vars(module).update(training=True, _frozen=_interned(frozenset()))
        return module

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        if any(_wraps_forward(vars(base).get("__call__")) for base in cls.__mro__):
            return
        for name, other in ("__call__", "forward"), ("forward", "__call__"):
            if name in vars(cls) and other not in vars(cls):
                setattr(cls, other, vars(cls)[name])

    def __call__(self, *arguments: Any, **options: Any) -> Any:
        """What the module computes, which a subclass defines."""
        raise UnsupportedError(f"{type(self).__name__} cannot be called. Define its `__call__`.")

    forward = __call__

    def named_children(self) -> dict[str, "Module"]:
        """The modules directly inside this one."""
        members = _members(self, "", vars(self))
        return {x.key: x.item for x in members if isinstance(x.item, Module)}

    def named_modules(self) -> dict[str, "Module"]:
        """Itself, as "", and all that are inside it."""
        inside = {x.name: x.item for x in _walk(self) if isinstance(x.item, Module)}
        return _once_each({"": self} | inside)

    def named_parameters(self) -> dict[str, Tensor]:
        """A tied tensor has only its first name here."""
        return _once_each({x.name: x.item for x in _tensors(self) if not x.is_buffer})

    def named_buffers(self) -> dict[str, Tensor]:
        """The tensors that `register_buffer` added, at any depth, each under its first name."""
        return _once_each({x.name: x.item for x in _tensors(self) if x.is_buffer})

    def trainable_parameters(self) -> dict[str, Tensor]:
        """The parameters that get gradients: those that are plain floats, and not frozen."""
        frozen = {id(x.item) for x in _tensors(self) if x.key in x.module._frozen}
        named = self.named_parameters().items()
        return {name: x for name, x in named if id(x) not in frozen and is_plain_float(x)}

    def children(self) -> list["Module"]:
        """The values of `named_children`."""
        return [*self.named_children().values()]

    def modules(self) -> list["Module"]:
        """The values of `named_modules`."""
        return [*self.named_modules().values()]

    def parameters(self) -> list[Tensor]:
        """The values of `named_parameters`."""
        return [*self.named_parameters().values()]

    def buffers(self) -> list[Tensor]:
        """The values of `named_buffers`."""
        return [*self.named_buffers().values()]

    def register_buffer(self, name: str, tensor: Held, persistent: bool = True) -> Held:
        """Set an attribute that is not trained. If it is `persistent`, it is saved."""
        setattr(self, name, tensor)
        self._buffers |= {name}
        self._unsaved = self._unsaved - {name} if persistent else self._unsaved | {name}
        return tensor

    def apply(self, function: Callable[["Module"], object]) -> Self:
        """Call `function` on every module, children first."""
        for child in self.children():
            child.apply(function)
        function(self)
        return self

    def train(self, mode: bool = True) -> Self:
        """Set `training`, here and in every module inside."""
        self.training = bool(mode)
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """`train(False)`."""
        return self.train(False)

    def freeze(self, *patterns: str) -> Self:
        """Stop training the parameters whose names match a pattern such as "*.bias", or all."""
        for x in self._matching(patterns):
            x.module._frozen = _interned(x.module._frozen | {x.key})
        return self

    def unfreeze(self, *patterns: str) -> Self:
        """Undo `freeze`, for the parameters that match a pattern, or else for all."""
        for x in self._matching(patterns):
            x.module._frozen = _interned(x.module._frozen - {x.key})
        return self

    def _matching(self, patterns: tuple[str, ...]) -> list["_Place"]:
        places, chosen = _tensors(self), set()
        for pattern in patterns:
            if not (found := {id(x.item) for x in places if fnmatchcase(x.name, pattern)}):
                raise ArgumentError(f"No name matches {pattern!r}. See `named_parameters`.")
            chosen |= found
        return [x for x in places if id(x.item) in chosen or not patterns]

    def to(self, device: DeviceLike | DType = None, dtype: DType | None = None) -> Self:
        """Move its tensors to a device, or convert those that are floats, or both, in place."""
        if isinstance(device, DType):
            device, dtype = None, device
        for x in (*self.parameters(), *self.buffers()):
            x.rebind(tw.asarray(x, dtype=dtype if is_plain_float(x) else None, device=device))
        return self

    def state_dict(self) -> dict[str, Tensor]:
        """Copies of its parameters and persistent buffers, which `tw.save` takes."""
        return {name: x.copy() for name, x in self._saved().items()}

    def load_state_dict(self, state: Mapping[str, Any], strict: bool = True) -> Mismatch:
        """Write these values into its tensors, which keep their types and devices."""
        return load_into(self._saved(), state, strict)

    def _saved(self) -> dict[str, Tensor]:
        return {x.name: x.item for x in _tensors(self) if x.key not in x.module._unsaved}

    def load_parameters(self, parameters: Mapping[str, Tensor]) -> None:
        """Put these very tensors under these names. A replacement may have another element type."""
        places = {x.name: x for x in _tensors(self)}
        for name, tensor in parameters.items():
            if name not in places or isinstance(places[name].container, tuple):
                raise ArgumentError(
                    f"{type(self).__name__} has no parameter {name!r} that can be replaced. "
                    "See `named_parameters`."
                )
            _expect_shape(name, places[name].item, expect_tensor(tensor))
        tied = {id(places[name].item): tensor for name, tensor in parameters.items()}
        for name, x in places.items():
            if id(x.item) in tied:
                x.container[x.slot] = parameters.get(name, tied[id(x.item)])

    def __repr__(self) -> str:
        settings = [
            f"{key}={value!r}"
            for key, value in vars(self).items()
            if _is_setting(value) and key != "training" and not key.startswith("_")
        ]
        head, children = f"{type(self).__name__}({', '.join(settings)}", self.named_children()
        lines = "".join(f"({key}): {child!r}\n" for key, child in children.items())
        return f"{head}\n{textwrap.indent(lines, '  ')})" if children else f"{head})"


def parameter(*shape: int) -> Tensor:
    """Zeros in FP32, which take no memory until they are needed."""
    return deferred(lambda: tw.zeros(shape))


def Parameter(data: Any) -> Tensor:
    """PyTorch's way to say it. Any tensor that is an attribute of a module is a parameter."""
    return tw.asarray(data)


def is_plain_float(x: Tensor) -> bool:
    return isinstance(x.dtype, DType) and x.dtype.is_float


def load_into(tensors: Mapping[str, Tensor], state: Mapping[str, Any], strict: bool) -> Mismatch:
    """Write to all of `tensors` that `state` names or, after an error, to none."""
    if not isinstance(state, Mapping):
        raise ArgumentError(f"Cannot load a {type(state).__name__}. Pass what `tw.load` gives.")
    given = {id(x) for name, x in tensors.items() if name in state}
    missing = [name for name, x in tensors.items() if id(x) not in given]
    mismatch = Mismatch(missing, [name for name in state if name not in tensors])
    if strict and any(mismatch):
        problems = [
            f"{verb} {', '.join(map(repr, names[:5]))}{f' of {len(names)}' * (len(names) > 5)}"
            for verb, names in zip(("lacks", "has the unknown keys"), mismatch, strict=True)
            if names
        ]
        raise ArgumentError(f"The state {' and '.join(problems)}. Check that it is this model's.")
    writes = []
    for name, x in tensors.items():
        if name in state:
            value = state[name]
            is_traced = isinstance(value, Tensor) and value.device is None
            value = tw.asarray(value, device=None if is_traced else x.device)
            _expect_shape(name, x, value)
            if isinstance(x.dtype, DType) and isinstance(value.dtype, DType):
                value = value.astype(x.dtype)
            writes.append((x, value))
    for x, value in writes:
        x.rebind(value)
    return mismatch


class _Place(NamedTuple):
    """Where a tensor or a module is held: `container[slot]`, which is `key` within `module`."""

    name: str
    item: Any
    module: Module
    key: str
    container: Any
    slot: Any

    @property
    def is_buffer(self) -> bool:
        return self.key in self.module._buffers


def _wraps_forward(call: Any) -> bool:
    """Whether it was written as a `__call__`, and goes through `forward`."""
    code = getattr(inspect.unwrap(call), "__code__", None)
    return code is not None and code.co_name != "forward" and "forward" in code.co_names


def _members(module: Module, prefix: str, container: Any, path: str = "") -> Iterator[_Place]:
    for slot, item in container.items() if isinstance(container, dict) else enumerate(container):
        # A module stays one inside `jit` or `recompute`.
        while not isinstance(item, Module) and callable(item) and hasattr(item, "__wrapped__"):
            item = item.__wrapped__
        is_hidden = container is vars(module) and str(slot).startswith("_")
        if isinstance(item, Module if is_hidden else _SEARCHED) and item is not module:
            key = f"{path}{slot}"
            if isinstance(item, Tensor | Module):
                yield _Place(prefix + key, item, module, key, container, slot)
            else:
                yield from _members(module, prefix, item, f"{key}.")


def _walk(module: Module, prefix: str = "", above: tuple[int, ...] = ()) -> Iterator[_Place]:
    """As in PyTorch, a module's own tensors come before its children."""
    members = _members(module, prefix, vars(module))
    for place in sorted(members, key=lambda x: isinstance(x.item, Module)):
        if id(place.item) in above:
            raise ArgumentError(
                f"The module {place.name!r} is inside itself. Refer to it with `weakref.ref`."
            )
        yield place
        if isinstance(place.item, Module):
            yield from _walk(place.item, f"{place.name}.", (*above, id(module)))


def _tensors(module: Module) -> list[_Place]:
    return [place for place in _walk(module) if isinstance(place.item, Tensor)]


def _once_each(named: Mapping[str, Any]) -> dict[str, Any]:
    first: dict[int, str] = {}
    return {name: x for name, x in named.items() if first.setdefault(id(x), name) == name}


@functools.cache
def _interned(keys: frozenset[str]) -> frozenset[str]:
    """A jitted function compares attributes by identity, and is to see when a change is undone."""
    return keys


def _is_setting(value: object) -> bool:
    parts = value if isinstance(value, tuple) else [value]
    return all(isinstance(x, int | float | str) for x in parts)


def _expect_shape(name: str, own: Tensor, given: Tensor) -> None:
    if given.shape != own.shape:
        raise ShapeError(
            f"{name} must have shape {list(own.shape)}, not {list(given.shape)}. "
            "Check that the weights are this model's."
        )


_SEARCHED = Tensor, Module, list, tuple, dict

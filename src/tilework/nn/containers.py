"""PyTorch's containers. A plain list or dict of modules does as well as the last two."""

from collections.abc import Callable, Iterable, Iterator, Mapping, MutableMapping
from typing import Any, Self

from tilework.errors import ArgumentError, DTypeError
from tilework.nn.module import Module


def _items(module: Module) -> dict[str, Any]:
    def is_item(key: str, x: object) -> bool:
        return isinstance(x, Module) if key.startswith("_") else callable(x)

    return {key: x for key, x in vars(module).items() if is_item(key, x)}


def _put(module: Module, key: str, item: object) -> None:
    if not callable(item) or isinstance(item, type):
        raise DTypeError(f"{type(module).__name__} cannot hold {item!r}. Give it modules.")
    if (
        not isinstance(key, str)
        or "." in key
        or (hasattr(module, key) and key not in _items(module))
    ):
        raise ArgumentError(
            f"{type(module).__name__} cannot have the key {key!r}. "
            "Give a string without a dot that is not one of its attributes."
        )
    setattr(module, key, item)


class ModuleList(Module):
    """Modules by position."""

    def __init__(self, modules: Iterable[Callable[..., Any]] = ()) -> None:
        self.extend(modules)

    def append(self, module: Callable[..., Any]) -> Self:
        """Add a module at the end."""
        _put(self, str(len(self)), module)
        return self

    def extend(self, modules: Iterable[Callable[..., Any]]) -> Self:
        """Add each of the modules at the end."""
        for module in modules:
            self.append(module)
        return self

    def __len__(self) -> int:
        return len(_items(self))

    def __iter__(self) -> Iterator[Any]:
        return iter(_items(self).values())

    def __getitem__(self, index: int | slice) -> Any:
        return ModuleList([*self][index]) if isinstance(index, slice) else [*self][index]

    def __setitem__(self, index: int, module: Callable[..., Any]) -> None:
        _put(self, [*_items(self)][index], module)


class Sequential(ModuleList):
    """Modules or functions, one after another. They may come in a dict, to be named by its keys."""

    def __init__(self, *modules: Any) -> None:
        is_named = len(modules) == 1 and isinstance(modules[0], dict)
        for key, module in modules[0].items() if is_named else enumerate(modules):
            _put(self, str(key), module)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return Sequential(dict([*_items(self).items()][index]))
        return super().__getitem__(index)

    def __call__(self, x: Any) -> Any:
        for module in self:
            x = module(x)
        return x


class ModuleDict(Module, MutableMapping[str, Any]):
    """Modules by name, in the order in which they were added."""

    # A mapping would compare its items, and have no hash.
    __eq__, __hash__ = object.__eq__, object.__hash__

    def __init__(self, modules: Mapping[str, Any] | Iterable[tuple[str, Any]] = ()) -> None:
        self.update(modules)

    def __len__(self) -> int:
        return len(_items(self))

    def __iter__(self) -> Iterator[str]:
        return iter(_items(self))

    def __getitem__(self, key: str) -> Any:
        return _items(self)[key]

    def __setitem__(self, key: str, module: Callable[..., Any]) -> None:
        _put(self, key, module)

    def __delitem__(self, key: str) -> None:
        del vars(self)[key]

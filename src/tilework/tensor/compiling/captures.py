"""All that a function can reach besides its arguments, and a quick test that none has changed.

The search follows closures, defaults and containers, and those globals and attributes whose names
some code on the way mentions. It does not enter the standard library or Tilework's lower layers.
"""

import builtins
import dis
import enum
import sys
import threading
import weakref
import zlib
from array import array
from collections import ChainMap, UserDict, UserList, defaultdict, deque
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, lru_cache, partial
from operator import call, eq, getitem, is_
from types import (
    BuiltinMethodType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from tilework.tensor.exchange import host_view
from tilework.tensor.lazy.stream import Value
from tilework.tensor.tensor import Tensor

# Values that hold no others.
ATOMS = (type(None), int, float, complex, str, bytes, enum.Enum, np.generic)

_LIBRARIES = sys.stdlib_module_names | {"numpy", "ml_dtypes", "torch"}
_LOWER_LAYERS = tuple(
    f"tilework.{name}" for name in ("dtypes", "ir", "tile", "runtime", "ops", "backends", "tensor")
)
# Code that mentions one of these may read an attribute that it does not name.
_REFLECTION = {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
# The special methods that run only if the code names them or their class. Syntax calls the others.
_EXPLICIT = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__del__"}
# The methods that add to a log without reading it.
_LOGGING = {"append", "extend", "add"}
_MISSING = object()
_GONE = (LookupError, AttributeError, ValueError, ReferenceError)


class _Place(NamedTuple):
    read: Callable[[], object]
    held: object
    name: object = None

    def is_unchanged(self, same: Callable[[Any, Any], object] = is_) -> bool:
        with suppress(*_GONE):
            return bool(same(self.read(), self.held))
        return False


class Guard:
    """Whether some places hold the same objects, and some measures are equal to what they were."""

    def __init__(self, places: list[_Place], measures: list[_Place]) -> None:
        self._places, self._objects = [x.read for x in places], [x.held for x in places]
        self._measures, self._amounts = [x.read for x in measures], [x.held for x in measures]

    def holds(self) -> bool:
        try:
            if [*map(call, self._measures)] != self._amounts:
                return False
            return not self._places or all(map(is_, map(call, self._places), self._objects))
        except _GONE:
            return False

    def may_hold_again(self) -> bool:
        """Whether only switches have changed, such as that between training and evaluation."""
        with suppress(*_GONE):
            places = zip(map(call, self._places), self._objects, strict=True)
            is_alike = all(now is held or isinstance(held, bool) for now, held in places)
            return is_alike and [*map(call, self._measures)] == self._amounts
        return False


NEVER = Guard([], [_Place(bool, True)])


class Captures:
    """What can be reached from some roots at this moment."""

    def __init__(self, roots: Iterable[object]) -> None:
        # A tensor hashes by identity. Its value is `None` if it has been donated.
        self.tensors: dict[Tensor, Value | None] = {}
        self._places: list[_Place] = []
        self._measures: list[_Place] = []
        self._reads: set[object] = set()
        # By id, the name under which each object was first found.
        self._names: dict[int, object] = {}
        self._mentioned: set[str] = set()
        # By name, the attributes that no code has mentioned yet, and whether reflection gets them.
        self._waiting = defaultdict[str, list[tuple[Callable[[], object], bool]]](list)
        self._seen: dict[int, object] = {}
        self._stack = list(roots)
        while self._stack:
            while self._stack:
                self._visit(self._stack.pop())
            self._follow_attributes()

    def guard(self, constants: Iterable[Tensor], *measures: Callable[[], object]) -> Guard:
        """To be asked for after the function has run. It also watches `constants` and `measures`.

        What the function only keeps a tally in, such as a count or a log of its calls, is left out.
        Anything else that it has changed stays in, so that the guard fails and it runs again.
        """
        places = [
            x
            for x in self._places
            if x.is_unchanged() or not isinstance(x.held, ATOMS) or x.name in self._reads
        ]
        places += [_Place(partial(getattr, x, "_value"), x._value) for x in constants]
        kept = [x for x in self._measures if x.name in self._reads or x.is_unchanged(eq)]
        return Guard(places, kept + [_Place(read, read()) for read in measures])

    def numbers_guard(self) -> Guard:
        """Watches only the numbers and strings that some code reads."""
        used = [x for x in self._places if isinstance(x.held, ATOMS) and x.name in self._reads]
        return Guard([], [x for x in used if x.held == x.held])

    def _watch(self, read: Callable[[], object], name: object = None) -> None:
        with suppress(*_GONE):
            held = read()
            self._places.append(_Place(read, held, name))
            self._names.setdefault(id(held), name)
            self._stack.append(held)

    def _measure(self, function: Callable[[Any], object], subject: object) -> None:
        name = self._names.get(id(subject))
        self._measures.append(_Place(partial(function, subject), function(subject), name))

    def _visit(self, x: Any) -> None:
        if isinstance(x, ATOMS) or id(x) in self._seen:
            return
        self._seen[id(x)] = x
        match x:
            case Tensor():
                self.tensors[x] = x._value
            case FunctionType():
                self._visit_function(x)
            case MethodType():
                self._stack += x.__func__, x.__self__
            case BuiltinMethodType():
                self._stack.append(x.__self__)
            case partial() | property() | cached_property() | staticmethod() | classmethod():
                parts = "func", "args", "keywords", "fget", "__func__"
                self._stack += (getattr(x, name, None) for name in parts)
            case ModuleType():
                if not _is_opaque(x.__name__):
                    self._offer(vars(x), partial(partial, vars(x).get), is_reflected=False)
            case type():
                self._mentioned |= {"__init__", "__post_init__"}
                self._visit_class(x)
            case np.ndarray() if not x.flags.writeable:
                self._stack.append(x.base)
            case np.ndarray() | array() | bytearray() | memoryview():
                self._measure(_checksum, x)
            case weakref.ref():
                self._watch(x)
            case _ if hasattr(type(x), "__dlpack__"):
                # What cannot be exported cannot have been read into a tensor either.
                with suppress(BufferError, RuntimeError):
                    self._measure(_foreign_checksum, x)
            case _:
                self._visit_items(x)
                self._visit_instance(x)

    def _visit_items(self, x: object) -> None:
        name = self._names.get(id(x))
        if isinstance(x, dict | MappingProxyType):
            self._measure(list, x)
            for key in list(x):
                self._watch(partial(x.get, key, _MISSING), key if key in self._mentioned else name)
        elif isinstance(x, list | deque):
            self._measure(len, x)
            for index in range(len(x)):
                self._watch(partial(getitem, x, index), name)
        elif isinstance(x, set):
            self._measure(frozenset, x)
        elif isinstance(x, UserDict | UserList | ChainMap):
            self._watch(partial(getattr, x, "maps" if isinstance(x, ChainMap) else "data"), name)
        if isinstance(x, tuple | set | frozenset):
            self._stack += x

    def _visit_instance(self, x: Any) -> None:
        kind = type(x)
        has_dict = kind.__dictoffset__ or isinstance(x, threading.local)
        attributes = getattr(x, "__dict__", {}) if has_dict else {}
        if "__wrapped__" in attributes:
            self._stack.append(x.__wrapped__)
        if kind.__module__.startswith(_LOWER_LAYERS):
            return
        is_own = kind is SimpleNamespace or not _is_opaque(kind.__module__)
        if kind.__dictoffset__ and is_own:
            # A new attribute may hide one of the class.
            self._measure(len, attributes)
        slots = [
            name
            for base in kind.__mro__
            if not _is_opaque(base.__module__)
            for name, member in vars(base).items()
            if isinstance(member, MemberDescriptorType)
        ]
        # A guard must not keep a method's `self` alive.
        owner = weakref.proxy(x) if kind.__weakrefoffset__ else x
        self._offer([*attributes, *slots], partial(partial, getattr, owner), is_reflected=is_own)
        self._visit_class(kind)

    def _visit_class(self, kind: type) -> None:
        for base in kind.__mro__:
            # Its place in `_seen` is apart from the one that it has as a value.
            if not _is_opaque(base.__module__) and -id(base) not in self._seen:
                self._seen[-id(base)] = base
                members = vars(base)
                self._measure(len, members)
                special = {name for name in members if name.startswith("__")} - _EXPLICIT
                self._stack += (members[x] for x in special if isinstance(members[x], FunctionType))
                self._offer(members.keys() - special, partial(partial, members.get), True)

    def _visit_function(self, function: FunctionType) -> None:
        self._stack.append(vars(function).get("__wrapped__"))
        if _is_opaque(function.__globals__.get("__name__", "")):
            return
        code, scope = function.__code__, function.__globals__
        names = _names_in(code)
        self._mentioned |= names.mentioned
        self._reads.update(names.reads)
        for name in names.globals:
            if name in scope or name not in vars(builtins):
                self._watch(partial(scope.get, name, _MISSING), name)
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._watch(partial(getattr, cell, "cell_contents"), name)
        # A notebook's autoreload replaces these and keeps the function.
        for part in ("__code__", "__defaults__", "__kwdefaults__"):
            if getattr(function, part):
                self._watch(partial(getattr, function, part))
        self._stack += map(sys.modules.get, names.imports)
        self._offer(vars(function), partial(partial, getattr, function), is_reflected=False)
        if "globals" in names.globals:
            self._stack.append(scope)

    def _offer(self, names: Iterable[str], reader: Callable[..., Any], is_reflected: bool) -> None:
        for name in list(names):
            self._waiting[name].append((reader(name), is_reflected))

    def _follow_attributes(self) -> None:
        reflects = not self._mentioned.isdisjoint(_REFLECTION)
        for name in list(self._waiting if reflects else self._mentioned & self._waiting.keys()):
            for read, is_reflected in self._waiting.pop(name):
                if is_reflected or name in self._mentioned:
                    self._watch(read, name)
                else:
                    self._waiting[name].append((read, is_reflected))


def _checksum(buffer: Any) -> object:
    x: Any = np.asarray(buffer)
    return x.shape, x.dtype, zlib.crc32(x.ravel("K"))


def _foreign_checksum(x: Any) -> object:
    return _checksum(host_view(x.detach() if hasattr(x, "detach") else x)[0])


def _is_opaque(module: object) -> bool:
    name = str(module)
    return (
        name.partition(".")[0] in _LIBRARIES or name == "tilework" or name.startswith(_LOWER_LAYERS)
    )


class _Names(NamedTuple):
    mentioned: frozenset[str]
    globals: frozenset[str]
    imports: frozenset[str]
    # The names and strings that it loads, other than to count or log in them.
    reads: frozenset[str]


@lru_cache(maxsize=1024)
def _names_in(code: CodeType) -> _Names:
    """Those of the functions and comprehensions inside it too."""
    uses, pending = [], [code]
    while pending:
        instructions = list(dis.get_instructions(pending.pop()))
        for after, instruction in enumerate(instructions, 1):
            argument, how = instruction.argval, instruction.opname
            if isinstance(argument, CodeType):
                pending.append(argument)
            elif "_FAST" not in how:
                is_read = how.startswith("LOAD") and not _is_tally(instructions[after : after + 8])
                items = argument if isinstance(argument, tuple) else (argument,)
                uses += [(how, x, is_read) for x in items if isinstance(x, str)]
    return _Names(
        frozenset(name for _, name, _ in uses),
        frozenset(name for how, name, _ in uses if how.endswith("_GLOBAL")),
        frozenset(name for how, name, _ in uses if how == "IMPORT_NAME"),
        frozenset(name for _, name, is_read in uses if is_read),
    )


def _is_tally(following: Sequence[dis.Instruction]) -> bool:
    """Whether a load is only that of `name += 1`, `name[0] += 1` or `name.append(...)`."""
    is_constant = False
    for instruction in following:
        if instruction.opname == "BINARY_OP" and instruction.argrepr == "+=":
            return is_constant
        if instruction.opname in ("LOAD_METHOD", "LOAD_ATTR"):
            return instruction.argval in _LOGGING
        is_constant = instruction.opname in ("LOAD_CONST", "LOAD_SMALL_INT")
        is_subscript = instruction.opname == "BINARY_SUBSCR" or instruction.argrepr == "[]"
        if not (is_constant or is_subscript or instruction.opname == "COPY"):
            break
    return False

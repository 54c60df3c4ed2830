"""Which implementation an operation gets, by its name, input types, device type and variant."""

import dataclasses
import difflib
import enum
import itertools
import os
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from tilework.dtypes import ElementType
from tilework.errors import RegistryError
from tilework.ir import Graph, OperationIr, TensorIr
from tilework.ops.fused import DEFAULT_VARIANT, FusedOpMeta, Match, find_matches
from tilework.runtime import DeviceType, ExecutionContext, ForkSafeLock, load_plugins
from tilework.runtime.plugins import inside_plugin

if TYPE_CHECKING:
    from tilework.ops.implementation import Implementation


class Precision(enum.Enum):
    """What an implementation should favour where it has a choice."""

    ACCURACY = "accuracy"
    # Activations may be rounded to suit the weights that they meet.
    SPEED = "speed"
    # As SPEED, and constant weights are narrowed to this too. Under BF16, so is any other factor.
    BF16 = "bf16"
    INT8 = "int8"


@dataclass(frozen=True)
class TypeID:
    """The inputs' element types and the device type that an entry serves. `None` means any."""

    dtypes: tuple[ElementType, ...] | None = None
    device_type: DeviceType | None = None

    def __post_init__(self) -> None:
        if self.dtypes is not None:
            object.__setattr__(self, "dtypes", tuple(self.dtypes))

    def __str__(self) -> str:
        dtypes = "any types" if self.dtypes is None else f"({', '.join(map(str, self.dtypes))})"
        return f"{dtypes} on {self.device_type or 'any device'}"


_PORTABLE = TypeID()

Factory = Callable[[ExecutionContext, Precision], "Implementation"]


@dataclass(frozen=True)
class Entry:
    """One registered implementation of an operation."""

    name: str
    type_id: TypeID
    variant: str
    factory: Factory
    # Its place in the order of registration, and whether an earlier entry had its key.
    serial: int = dataclasses.field(default=0, compare=False)
    is_replacement: bool = dataclasses.field(default=False, compare=False)
    # Why `resolve` chose it. Empty in a listing.
    reason: str = dataclasses.field(default="", compare=False)

    @property
    def specificity(self) -> tuple[bool, bool, bool]:
        """What it is specific to, in the order in which that matters."""
        dtypes, device_type = self.type_id.dtypes, self.type_id.device_type
        return self.variant != DEFAULT_VARIANT, device_type is not None, dtypes is not None

    def outranks(self, fused: "Entry") -> bool:
        """Whether it was put in to be used, so that `fused` must not swallow its operation."""
        if self.specificity == fused.specificity:
            return self.is_replacement and self.serial > fused.serial
        return self.specificity > fused.specificity

    def __str__(self) -> str:
        return f"{self.name} [{self.type_id}; {self.variant}]"


class OperationRegistry:
    """Implementations of operations, and patterns that fuse them. It is thread-safe."""

    def __init__(self) -> None:
        self._lock = ForkSafeLock()
        self._entries: dict[tuple[str, TypeID, str], Entry] = {}
        self._fused: list[FusedOpMeta] = []
        self._serials = itertools.count()
        self._used_keys: set[tuple[str, TypeID, str]] = set()

    @staticmethod
    def instance() -> "OperationRegistry":
        """The process's registry: the kernel library, and then whatever plugins make of it."""
        global _instance
        with _instance_lock:
            if _instance is None:
                from tilework.ops import library

                registry = OperationRegistry()
                library.register(registry)
                _instance = registry
        # Outside the lock, which a plugin that another thread is loading may need.
        load_plugins()
        return _instance

    def register(
        self,
        name: str,
        factory: Factory,
        type_id: TypeID = _PORTABLE,
        variant: str = DEFAULT_VARIANT,
        *,
        replace: bool = False,
        in_graph_key: bool = False,
    ) -> None:
        """`in_graph_key` promises that each graph that uses it says which definition it means."""
        key = name, type_id, variant
        with self._lock:
            entry = Entry(*key, factory, next(self._serials), key in self._used_keys)
            if key in self._entries and not replace:
                raise RegistryError(
                    f"{entry} is already registered. Pass `replace=True`, or name another variant."
                )
            self._entries[key] = entry
            self._used_keys.add(key)
            if not in_graph_key:
                self._note_change()

    def unregister(
        self, name: str, type_id: TypeID = _PORTABLE, variant: str = DEFAULT_VARIANT
    ) -> Entry:
        """Remove an entry, and return it."""
        with self._lock:
            entry = self._entries.pop((name, type_id, variant), None)
            if entry is None:
                raise self._missing(name, type_id, variant)
            self._note_change()
        return entry

    def resolve(
        self,
        name: str,
        input_dtypes: Sequence[ElementType],
        device_type: DeviceType,
        variant: str = DEFAULT_VARIANT,
    ) -> Entry:
        """The most specific entry of that variant, or else of the default one."""
        entry = self._find(name, input_dtypes, device_type, variant)
        if entry is None:
            raise self._missing(name, TypeID(tuple(input_dtypes), device_type), variant)
        reason = "portable" if entry.type_id == _PORTABLE else f"specific to {entry.type_id}"
        if entry.variant != variant:
            reason += f"; fell back to the default for want of a variant {variant!r}"
        return dataclasses.replace(entry, reason=reason)

    def has(
        self,
        name: str,
        input_dtypes: Sequence[ElementType],
        device_type: DeviceType,
        variant: str = DEFAULT_VARIANT,
    ) -> bool:
        """Whether `resolve` would succeed."""
        return self._find(name, input_dtypes, device_type, variant) is not None

    def create(
        self,
        name: str,
        input_dtypes: Sequence[ElementType],
        context: ExecutionContext,
        variant: str = DEFAULT_VARIANT,
        precision: Precision = Precision.ACCURACY,
    ) -> "Implementation":
        """The implementation that the best entry makes for this device and precision."""
        entry = self.resolve(name, input_dtypes, context.device_type, variant)
        return entry.factory(context, precision)

    def entries(self) -> list[Entry]:
        """By name, then in the order of registration."""
        with self._lock:
            return sorted(self._entries.values(), key=lambda entry: entry.name)

    def register_fused(self, meta: FusedOpMeta) -> None:
        """Add a pattern. It takes effect wherever `meta.name` has an implementation."""
        with self._lock:
            if meta in self._fused:
                raise RegistryError(f"{meta} is already registered. Register it only once.")
            self._fused.append(meta)
            self._note_change()

    def unregister_fused(self, meta: FusedOpMeta) -> None:
        """Remove a pattern. One that is not registered raises."""
        with self._lock:
            if meta not in self._fused:
                raise RegistryError(f"{meta} is not registered. `fused()` lists those that are.")
            self._fused.remove(meta)
            self._note_change()

    def find_fused(
        self, graph: Graph, device_type: DeviceType, variant: str = DEFAULT_VARIANT
    ) -> list[Match]:
        """The fusions to apply to `graph` on that device type. No two share an operation.

        None swallows an operation whose entry is more specific than the fused one's, or is as
        specific and a later replacement.
        """

        def find(name: str, inputs: Iterable[TensorIr]) -> Entry | None:
            return self._find(name, [x.dtype for x in inputs], device_type, variant)

        def can_replace(name: str, inputs: Iterable[TensorIr], ops: Iterable[OperationIr]) -> bool:
            fused, parts = find(name, inputs), (find(op.name, op.inputs()) for op in ops)
            return fused is not None and not any(part and part.outranks(fused) for part in parts)

        return find_matches(graph, self.fused(), variant, can_replace)

    def fused(self) -> list[FusedOpMeta]:
        """The registered patterns."""
        with self._lock:
            return list(self._fused)

    def _find(
        self, name: str, input_dtypes: Sequence[ElementType], device_type: DeviceType, variant: str
    ) -> Entry | None:
        """The variant matters most, then the device type, then the element types."""
        for wanted in (variant, DEFAULT_VARIANT):
            for device in (device_type, None):
                for dtypes in (tuple(input_dtypes), None):
                    if entry := self._entries.get((name, TypeID(dtypes, device), wanted)):
                        return entry
        return None

    def _missing(self, name: str, type_id: TypeID, variant: str) -> RegistryError:
        entries = self.entries()
        if namesakes := [str(entry) for entry in entries if entry.name == name]:
            known = f"It has only {', '.join(namesakes)}"
        else:
            names = {entry.name for entry in entries}
            nearest = difflib.get_close_matches(name, names, n=5, cutoff=0)
            known = f"The nearest registered names are: {', '.join(nearest) or 'none'}"
        return RegistryError(
            f"{name!r} has no implementation for {type_id} (variant {variant!r}). {known}. "
            "`tilework ops` lists every entry, and `OperationRegistry.register` adds one."
        )

    def _note_change(self) -> None:
        global _fingerprint
        if self is _instance and not inside_plugin():
            _fingerprint = os.urandom(16).hex()


def registry_fingerprint() -> str:
    """For cache keys: what `source_fingerprint` does not say about the process's registry.

    Nothing on disk identifies the functions that user code registers, so each of its changes makes
    a value that no other process has. This does not import the kernel library.
    """
    return _fingerprint


_instance_lock = ForkSafeLock()
_instance: OperationRegistry | None = None
AS_INSTALLED = "as installed"
_fingerprint = AS_INSTALLED

"""Plugins: zero-argument functions, named by `tilework.plugins` entry points, that register things.

Tilework's own back ends are plugins like any other.
"""

import functools
import hashlib
import importlib.util
import threading
import warnings
from pathlib import Path
from typing import TYPE_CHECKING

from tilework.errors import RegistryError
from tilework.runtime.locks import ForkSafeLock

if TYPE_CHECKING:
    from importlib.metadata import EntryPoint

_lock = ForkSafeLock()
_finished: set["EntryPoint"] = set()
_failures: list[RegistryError] = []
_loading_thread: int | None = None
_loaded = False


def load_plugins() -> None:
    """Run each plugin once. Other threads wait for that; a plugin's own call returns at once.

    A plugin that fails is reported with a warning, and stops neither the others nor the caller.
    """
    global _loaded, _loading_thread
    if _loaded or inside_plugin():
        return
    with _lock:
        if _loaded:
            return
        _loading_thread = threading.get_ident()
        try:
            for entry in _entry_points():
                _run(entry)
        finally:
            _loading_thread = None
        _loaded = True
    for failure in _failures:
        warnings.warn(str(failure), RuntimeWarning, stacklevel=2)


def inside_plugin() -> bool:
    """Whether this thread is running a plugin's entry point."""
    return _loading_thread == threading.get_ident()


def plugin_failures() -> list[RegistryError]:
    """An error for each plugin that has failed to load."""
    return list(_failures)


@functools.cache
def source_fingerprint() -> str:
    """A digest of Tilework's source and of the installed plugins', for cache keys.

    It reads contents and not times, so a cache that was filled elsewhere stays valid.
    """
    load_plugins()
    entries = _entry_points()
    versions = [(entry.value, entry.dist and entry.dist.version) for entry in entries]
    digest = hashlib.sha256(repr((versions, _failures)).encode())
    for package in sorted({"tilework", *(entry.module.partition(".")[0] for entry in entries)}):
        for name, file in _source_files(package):
            digest.update(name.encode() + hashlib.sha256(file.read_bytes()).digest())
    return digest.hexdigest()


@functools.cache
def _entry_points() -> list["EntryPoint"]:
    """Tilework's own come first, so that a third party builds on them."""
    from importlib.metadata import entry_points

    return sorted(
        entry_points(group="tilework.plugins"),
        key=lambda entry: (not entry.value.startswith("tilework."), entry.name),
    )


def _run(entry: "EntryPoint") -> None:
    # After Ctrl-C or `fork` in the middle of loading, the plugins that finished must not run again.
    if entry in _finished:
        return
    try:
        entry.load()()
    except Exception as error:
        failure = RegistryError(
            f"The plugin {entry.name!r} ({entry.value}) failed to load: "
            f"{type(error).__name__}: {error}. Repair or uninstall its package."
        )
        failure.__cause__ = error
        _failures.append(failure)
    _finished.add(entry)


def _source_files(package: str) -> list[tuple[str, Path]]:
    spec = importlib.util.find_spec(package)
    if spec is None:
        return []
    if spec.submodule_search_locations is None:
        return [(package, Path(spec.origin))] if spec.origin else []
    return sorted(
        (file.relative_to(folder).as_posix(), file)
        for folder in spec.submodule_search_locations
        for file in Path(folder).rglob("*.py")
    )

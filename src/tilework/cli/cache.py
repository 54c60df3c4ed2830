"""`tilework cache`."""

from typing import Annotated

from typer import Option

from tilework import settings
from tilework.cli.terminal import print_table
from tilework.errors import FileError
from tilework.runtime import DiskCache


def cache(clear: Annotated[bool, Option("--clear", help="Remove every entry.")] = False) -> None:
    """Show the cache of compiled code and packed weights. Downloads are not part of it."""
    disk, folder = DiskCache.instance(), settings.cache_folder()
    if clear and disk.is_sealed:
        raise FileError(f"The cache in {folder} is sealed. Unset TILEWORK_CACHE_SEALED.")
    if clear and (kept := disk.clear()):
        raise FileError(
            f"Cannot remove {kept:,} of the entries in {folder}. See that you may write there, "
            "and that no process is using them."
        )
    sizes = [entry.nbytes for entry in disk.entries()]
    row = folder, f"{len(sizes):,}", *(f"{n / 1e6:,.1f} MB" for n in (sum(sizes), disk.limit))
    print_table(["Folder", "Entries", "Size", "Limit"], [row])

"""From a kernel to the functions that run it on a target."""

from dataclasses import replace
from typing import Any

from tilework.errors import CompileError
from tilework.ir import ceil_div
from tilework.lower.kernel import lower
from tilework.lower.loops import Function
from tilework.tile import Blocking, Kernel, Storage, TileTargetRegistry, Tiling, choose_tilings

# What a matrix unit needs of a tile that it reads.
SCRATCHPAD_ALIGNMENT = 128


def schedule(
    kernel: Kernel, blocking: Blocking, registry: TileTargetRegistry, uses_matrix_unit: bool = False
) -> list[tuple[Tiling, Function]]:
    """One of these runs, as their guards decide. Tiles shrink until they fit the scratchpad."""
    while True:
        tilings = choose_tilings(kernel, blocking, uses_matrix_unit)
        lowered = [(tiling, lower(kernel, tiling, registry)) for tiling in tilings]
        needed = max(_scratchpad_bytes(function, blocking) for _, function in lowered)
        if needed <= blocking.scratchpad_bytes:
            return lowered
        largest = max(("rows", "columns", "depth"), key=lambda name: getattr(blocking, name))
        if getattr(blocking, largest) == 1:
            raise CompileError(
                f"The kernel {kernel.name} needs {needed} bytes of shared memory, but the device "
                f"has {blocking.scratchpad_bytes}. Take its long axes in a `tile.loop`."
            )
        halved: dict[str, Any] = {
            name: ceil_div(getattr(blocking, name), 2) for name in (largest, "elements")
        }
        blocking = replace(blocking, **halved)


def _scratchpad_bytes(function: Function, blocking: Blocking) -> int:
    sizes = (
        memory.nbytes * max(blocking.scratchpad_element_bytes // memory.dtype.alignment, 1)
        for memory in function.allocations
        if memory.storage is Storage.SCRATCHPAD
    )
    return sum(nbytes + -nbytes % SCRATCHPAD_ALIGNMENT for nbytes in sizes)

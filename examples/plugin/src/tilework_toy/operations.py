"""A variant of an operation, and a fused pattern with the kernel that replaces it."""

from tilework import tile
from tilework.ops import FusedOpMeta, Kernel, OperationRegistry, Pattern, TypeID, pointwise
from tilework.tile import Ref, Tile

from tilework_toy.device import TOY


def quick_gelu(x: Tile) -> Tile:
    return x / (1.0 + tile.exp(-1.702 * x))


@tile.kernel
def squared_relu(out: Ref, x: Ref) -> None:
    for at in tile.grid(*out.shape):
        positive = tile.maximum(tile.widen(x[at]), 0.0)
        out[at] = positive * positive


def register(registry: OperationRegistry) -> None:
    registry.register("gelu", lambda context, precision: pointwise(quick_gelu), variant="quick")

    # A pattern takes effect only where its operation has an implementation.
    on_toy = TypeID(device_type=TOY)
    registry.register("squared_relu", lambda context, precision: Kernel(squared_relu), on_toy)
    relu = Pattern("relu", "x")
    registry.register_fused(FusedOpMeta(Pattern("multiply", relu, relu), "squared_relu"))

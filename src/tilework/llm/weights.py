"""A model's packed weights: one file in the disk cache, which processes map and share."""

from collections.abc import Iterator
from typing import BinaryIO

import msgspec

from tilework.dtypes import Quantized
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.digests import check_unchanged
from tilework.ir import encode_hook, evaluate
from tilework.llm.manifest import Manifest
from tilework.llm.options import Progress
from tilework.runtime import Buffer, Device, DiskCache, default_device, source_fingerprint
from tilework.runtime.memory import ALIGNMENT

_STAGE = "Converting the weights (once)"


def load_weights(
    checkpoint: Checkpoint, manifest: Manifest, device: Device, progress: Progress
) -> list[Buffer]:
    """A buffer for each of the manifest's weights, converted first if they are not yet cached."""
    places = _places(manifest)
    total, identity = sum(map(len, places.values())), checkpoint.identity()

    # So that all devices get the same values.
    @default_device("cpu")
    def write(file: BinaryIO) -> bytes:
        done = 0.0
        progress(_STAGE, done)
        for index, buffer in pack_weights(checkpoint, manifest, device):
            place = places[index]
            file.seek(place.start)
            file.write(buffer.read(len(place)).data)
            done += len(place)
            progress(_STAGE, done / total)
        device.device_memory.trim()
        check_unchanged(identity, checkpoint.identity())
        return b""

    may_calibrate = any(isinstance(spec.dtype, Quantized) for spec in manifest.weight_specs)
    # The specs say all that the kernels ask of the weights, so other kernels can share the file.
    key = DiskCache.key(
        "packed weights",
        source_fingerprint(),
        identity,
        checkpoint.tokenizer_identity() if may_calibrate else None,
        manifest.weights,
        msgspec.msgpack.encode(manifest.weight_specs, enc_hook=encode_hook),
        list(places),
    )
    _, mapped = DiskCache.instance().map_or_build(key, write)
    # One buffer each, since a device may bound the size of an allocation.
    memory = device.device_memory
    return [memory.wrap(mapped[place.start : place.stop]) for _, place in sorted(places.items())]


def pack_weights(
    checkpoint: Checkpoint, manifest: Manifest, device: Device
) -> Iterator[tuple[int, Buffer]]:
    """Each weight as the kernels read it, with its index in the manifest, one at a time."""
    from tilework import compiler
    from tilework.llm.calibration.source import Source
    from tilework.llm.conversion import convert

    specs = manifest.weight_specs
    indices = {name: index for index, name in enumerate(manifest.weights)}
    types = {name: specs[index].dtype for name, index in indices.items()}
    for name, x in convert(Source(checkpoint), types):
        spec, buffer = specs[indices[name]], x.to_device(device).buffer
        yield indices[name], buffer if spec.packing is None else compiler.pack(buffer, spec, device)


def _places(manifest: Manifest) -> dict[int, range]:
    """Each weight's bytes in the file, in the order of use, so that a step reads straight on."""
    specs, first = manifest.weight_specs, manifest.first_weight
    used = [slot - first for launch in manifest.program.launches for slot in launch.slots]
    places: dict[int, range] = {}
    end = 0
    for index in dict.fromkeys([*used, *range(len(specs))]):
        if 0 <= index < len(specs):
            start = end + -end % ALIGNMENT
            end = start + evaluate(specs[index].nbytes, {})
            places[index] = range(start, end)
    return places

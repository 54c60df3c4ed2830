"""What a run needs of a device's memory, estimated before any weight is read."""

import math
from collections.abc import Iterator

from tilework import nn
from tilework.dtypes import Quantized, storage_bytes
from tilework.errors import OutOfMemoryError
from tilework.ir import evaluate
from tilework.models.qwen3_moe import Mixture
from tilework.runtime import Device
from tilework.train.batches import Room
from tilework.train.loading import Blueprint

# For the interpreter, the libraries, the tokenizer and the compiler.
_RESERVED_BYTES = 400 * 10**6
# Calibration runs the model on a sample, and the process does not get all of that memory back.
_CALIBRATION_BYTES = 400 * 10**6
_FP32_BYTES = 4
# The loss holds this many rows of logits, and their gradients, at a time.
_LOGIT_ROWS = 512


def must_recompute(blueprint: Blueprint, room: Room, device: Device, wish: bool | None) -> bool:
    """Whether to run layers twice. A run that cannot fit either way is refused."""
    free = device.properties.memory_bytes - device.device_memory.usage.used_bytes
    reserved = _RESERVED_BYTES + _CALIBRATION_BYTES * (blueprint.settings.weights != "auto")
    fixed, needs = reserved + _weight_bytes(blueprint), 0
    for recomputes in [False, True] if wish is None else [wish]:
        if (needs := fixed + _activation_bytes(blueprint, room, recomputes)) <= free:
            return recomputes
    if fixed < free:
        remedy = "Lower batch_size (and raise accumulate) or max_length"
        remedy += ", or allow recompute" if wish is False else ""
    else:
        remedy = f"Use {'narrower weights' if blueprint.frozen else 'LoRA'}, or a smaller model"
    raise OutOfMemoryError(
        f"The run needs about {needs / 1e6:,.0f} MB, {(needs - fixed) / 1e6:,.0f} MB of it for "
        f"batches of {room.inputs:,} tokens, but there are only {free / 1e6:,.0f} MB. {remedy}."
    )


def _weight_bytes(blueprint: Blueprint) -> int:
    frozen, shapes = blueprint.frozen, blueprint.shapes
    # Quantized weights also have a packed copy.
    held = sum(
        evaluate(storage_bytes(dtype, shapes[name]), {}) * (1 + isinstance(dtype, Quantized))
        for name, dtype in frozen.items()
    )
    trained = sum(math.prod(shape) for name, shape in shapes.items() if name not in frozen)
    # A weight, its gradient, two moments and perhaps a sum of gradients.
    copies = 4 + (blueprint.settings.accumulate > 1)
    return held + trained * copies * _FP32_BYTES


def _activation_bytes(blueprint: Blueprint, room: Room, recomputes: bool) -> int:
    layers, width = blueprint.model.geometry.layers, blueprint.shapes[blueprint.model.output_key][1]
    per_layer = sum(_product_widths(blueprint)) // layers
    per_token = 2 * layers * width + 2 * per_layer if recomputes else (layers + 1) * per_layer
    logits = 2 * min(room.targets, _LOGIT_ROWS) * blueprint.vocabulary
    return (room.inputs * per_token + logits) * _FP32_BYTES


def _product_widths(blueprint: Blueprint) -> Iterator[int]:
    """For a token, a layer keeps about as much as its products give and its last ones take."""
    model = blueprint.model
    for name, module in model.named_modules().items():
        if isinstance(module, Mixture):
            width, inner = blueprint.shapes[f"{name}.experts.down_proj.weight"]
            yield module.chosen * (2 * width // module.experts.count + 3 * inner)
        elif isinstance(module, nn.Linear) and module is not model.lm_head and "lora_" not in name:
            yield module.out_features + module.in_features // 2

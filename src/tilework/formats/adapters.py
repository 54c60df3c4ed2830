"""LoRA adapters, in the folders that PEFT reads and writes."""

import functools
import json
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec

from tilework.errors import UnsupportedError
from tilework.formats.checkpoint import CONFIG, Checkpoint
from tilework.formats.safetensors import read_header
from tilework.formats.schemes import Scheme
from tilework.formats.stored import StoredTensor
from tilework.formats.text_files import checked, is_present, parse_json, read_text, refuse_settings

ADAPTER_CONFIG = "adapter_config.json"
ADAPTER_WEIGHTS = "adapter_model.safetensors"
KEY_PREFIX = "base_model.model."

# PEFT's other methods and variants, each with the value at which it does nothing.
_NEUTRAL: dict[str, object] = {
    "peft_type": "LORA",
    "use_dora": False,
    "use_qalora": False,
    "lora_bias": False,
    "target_parameters": [],
    "layer_replication": None,
    "trainable_token_indices": None,
    "alora_invocation_tokens": None,
    "arrow_config": None,
    "use_bdlora": None,
    "kasa_config": None,
}
# The other ways to start an adapter also change the weights beneath it.
_PLAIN_STARTS = (True, False, "gaussian", "eva", "orthogonal")


class Scaling(msgspec.Struct):
    """The settings of an adapter that its tensors' names and shapes do not tell."""

    lora_alpha: float = 8
    use_rslora: bool = False
    alpha_pattern: dict[str, float] | None = None

    def __post_init__(self) -> None:
        alphas = self.lora_alpha, *(self.alpha_pattern or {}).values()
        if not all(map(math.isfinite, alphas)):
            raise ValueError("An alpha is not a finite number")
        for key in self.alpha_pattern or ():
            # Past this, matching one layer's name could take years.
            repeats = len(re.findall(r"[(*+?{]", key))
            if len(key) > 1000 or repeats > 4 or re.search(r"\)[*+{]", key):
                raise ValueError(f"The alpha_pattern {key!r:.60} is too intricate")
            try:
                _layer_pattern(key)
            except (re.error, OverflowError) as error:
                raise ValueError(f"The alpha_pattern {key!r} is no regular expression") from error

    def factor(self, layer: str, rank: int) -> float:
        patterns = (self.alpha_pattern or {}).items()
        own = (alpha for key, alpha in patterns if _layer_pattern(key).fullmatch(layer))
        return float(next(own, self.lora_alpha) / (rank**0.5 if self.use_rslora else rank))


@functools.lru_cache(maxsize=4096)
def _layer_pattern(key: str) -> re.Pattern[str]:
    return re.compile(rf"(.*\.)?({key})")


class Adaptation(msgspec.Struct):
    """What an adapter adds to a model's config."""

    scaling: Scaling | None = msgspec.field(default=None, name="lora_scaling")


class AdapterConfig(Scaling, kw_only=True):
    base_model_name_or_path: str
    revision: str | None = None


@dataclass(frozen=True)
class Adapted(Checkpoint):
    """A base model with the adapter in `folder`, which adds tensors and an `Adaptation`."""

    base: Checkpoint

    def source(self, name: str) -> Path:
        return self.folder / name if self._overrides(name) else self.base.source(name)

    def text(self, name: str) -> str | None:
        return super().text(name) if self._overrides(name) else self.base.text(name)

    def _overrides(self, name: str) -> bool:
        return name != CONFIG and (self.folder / name).exists()

    def _settings(self) -> tuple[dict[str, Any], Scheme | None]:
        adaptation = Adaptation(self.json(ADAPTER_CONFIG, Scaling))
        return self.base.config(dict) | msgspec.to_builtins(adaptation), None

    def weight_names(self) -> list[str]:
        return [ADAPTER_WEIGHTS]

    def weight_files(self) -> list[Path]:
        return [*self.base.weight_files(), *super().weight_files()]

    def identity(self) -> list[object]:
        return [self.base.identity(), self.weights_identity(), repr(self.config(Adaptation))]

    def tensors(self) -> dict[str, StoredTensor]:
        """Whole tensors in the adapter's file, such as a head or biases, replace the base's."""
        own = read_header(self.weight_files()[-1]).tensors
        return self.base.tensors() | {
            key.removeprefix(KEY_PREFIX).replace(".base_layer.", "."): x for key, x in own.items()
        }


def is_adapter(folder: Path) -> bool:
    return is_present(folder / ADAPTER_CONFIG)


def read_adapter_config(folder: Path) -> AdapterConfig:
    path = folder / ADAPTER_CONFIG
    settings = parse_json(read_text(path), dict, path)
    refuse_settings(settings, _NEUTRAL, path)
    if (start := settings.get("init_lora_weights", True)) not in _PLAIN_STARTS:
        raise UnsupportedError(
            f"{path} was initialized by {start!r}, which changes the base model's weights. "
            "Convert it to plain LoRA with PEFT, or merge it into its model."
        )
    return checked(settings, AdapterConfig, path)


def adapter_config_text(
    config: AdapterConfig,
    rank: int,
    targets: Collection[str],
    outside: Collection[str],
    *,
    is_transposed: bool,
) -> str:
    """`outside` names the parts of the model in which no layer is a target."""
    settings = msgspec.to_builtins(config) | {
        "peft_type": "LORA",
        "task_type": "CAUSAL_LM",
        "r": rank,
        "alpha_pattern": config.alpha_pattern or {},
        "target_modules": sorted(targets),
        "exclude_modules": "|".join(f".*{re.escape(part)}.*" for part in outside) or None,
        "fan_in_fan_out": is_transposed,
        "inference_mode": True,
    }
    return json.dumps(settings, indent=2)

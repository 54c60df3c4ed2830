"""What sentence-transformers saves beside a model: the steps from a text to its vector."""

from dataclasses import dataclass, field
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal, TypeAlias, TypeVar

import msgspec

from tilework.errors import FormatError, NotFoundError, UnsupportedError
from tilework.formats.checkpoint import CONFIG, WEIGHTS, Checkpoint
from tilework.formats.text_files import checked, refuse_settings

T = TypeVar("T")
Count = Annotated[int, msgspec.Meta(gt=0)]
PoolingMode = Literal["cls", "max", "mean", "mean_sqrt_len_tokens", "weightedmean", "lasttoken"]

MODULES = "modules.json"
MODEL_SETTINGS = "config_sentence_transformers.json"
# Early versions named this file for the architecture.
_TEXT_SETTINGS = [
    f"sentence_{name}_config.json" for name in ("bert", "roberta", "distilbert", "xlm-roberta")
]

# Earlier versions have a flag for each mode, and join the results in this order.
_POOLING_FLAGS: dict[str, PoolingMode] = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}

# The settings that are not implemented, each with the value at which it does nothing.
_NEUTRAL_FOR_MODEL = {"model_type": "SentenceTransformer"}
_NEUTRAL_FOR_TEXT: dict[str, object] = {
    "transformer_task": "feature-extraction",
    "modality_config": {"text": {"method": "forward", "method_output_name": "last_hidden_state"}},
    "module_output_name": "token_embeddings",
    "tokenizer_name_or_path": None,
    **{f"{owner}_args": {} for owner in ("model", "tokenizer", "config")},
    **{f"{owner}_kwargs": {} for owner in ("model", "processor", "config", "processing")},
}
_NEUTRAL_FOR_STEP = dict.fromkeys(["module_input_name", "module_output_name"], "sentence_embedding")


class _Module(msgspec.Struct):
    type: str
    path: str

    @property
    def kind(self) -> str:
        """The library's own classes have moved between its packages, but kept their names."""
        is_own = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_own else self.type


class ModelSettings(msgspec.Struct, frozen=True):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Count | None = None


class TextSettings(msgspec.Struct, frozen=True):
    max_seq_length: Count | None = None
    do_lower_case: bool = False


class Pooling(msgspec.Struct, frozen=True):
    pooling_mode: PoolingMode | Annotated[list[PoolingMode], msgspec.Meta(min_length=1)] = "mean"
    include_prompt: bool = True

    @property
    def modes(self) -> list[PoolingMode]:
        return self.pooling_mode if isinstance(self.pooling_mode, list) else [self.pooling_mode]


class Dense(msgspec.Struct, frozen=True):
    in_features: Count
    out_features: Count
    bias: bool = True
    activation_function: str = "torch.nn.modules.activation.Tanh"
    use_residual: bool = False


class LayerNorm(msgspec.Struct, frozen=True):
    dimension: Count


class Normalize(msgspec.Struct, frozen=True):
    pass


Step: TypeAlias = Dense | LayerNorm | Normalize
_STEPS: dict[str, type[Step]] = {step.__name__: step for step in (Dense, LayerNorm, Normalize)}


@dataclass(frozen=True)
class Pipeline:
    """The defaults are what a model gets that sentence-transformers did not save."""

    encoder: Checkpoint
    model: ModelSettings = field(default_factory=ModelSettings)
    text: TextSettings = field(default_factory=TextSettings)
    pooling: Pooling = field(default_factory=Pooling)
    # What follows the pooling, each with its own folder.
    steps: tuple[tuple[Step, Checkpoint], ...] = ()

    @property
    def prompts(self) -> dict[str, str]:
        """Every model has the first two, if only as nothing."""
        given = {"query": None, "document": None, **self.model.prompts}
        return {name: prompt or "" for name, prompt in given.items()}

    def identity(self) -> list[object]:
        """A value that changes with anything that shapes the network, weights included."""
        weighted = [folder for step, folder in self.steps if not isinstance(step, Normalize)]
        steps = [step for step, _ in self.steps]
        return [
            repr((self.pooling, steps, self.model.truncate_dim)),
            *(folder.identity() for folder in (self.encoder, *weighted)),
        ]


def read_pipeline(checkpoint: Checkpoint) -> Pipeline:
    """It downloads the files that a snapshot lacks, since their absence would change the result."""
    if (listed := checkpoint.fetched(MODULES).json(MODULES, list[_Module])) is None:
        return Pipeline(checkpoint)
    model = _read(
        checkpoint.fetched(MODEL_SETTINGS), MODEL_SETTINGS, ModelSettings, _NEUTRAL_FOR_MODEL
    )
    modules = [module for module in listed if module.kind != "Dropout"]
    kinds = [module.kind for module in modules]
    if kinds[:2] != ["Transformer", "Pooling"] or not _STEPS.keys() >= set(kinds[2:]):
        raise UnsupportedError(
            f"{checkpoint.source(MODULES)} lists {', '.join(kinds) or 'nothing'}. Choose a model "
            f"that has a Transformer, a Pooling, and then only {', '.join(_STEPS)} or Dropout."
        )
    encoder, pooling, *others = (_folder(checkpoint, module) for module in modules)
    name = next((name for name in _TEXT_SETTINGS if encoder.fetched(name).text(name)), None)
    text = _read(encoder, name, TextSettings, _NEUTRAL_FOR_TEXT) if name else TextSettings()
    steps = tuple(map(_read_step, kinds[2:], others))
    pipeline = Pipeline(encoder, model, text, _read_pooling(pooling), steps)
    if model.default_prompt_name not in (None, *pipeline.prompts):
        raise FormatError(
            f"{checkpoint.source(MODEL_SETTINGS)} has no prompt {model.default_prompt_name!r}, "
            "which it names as the default. Correct it."
        )
    return pipeline


def _folder(checkpoint: Checkpoint, module: _Module) -> Checkpoint:
    path = PurePosixPath(module.path.replace("\\", "/"))
    if path.is_absolute() or ".." in path.parts or ":" in module.path:
        raise FormatError(
            f"{checkpoint.source(MODULES)} names {module.path!r}. "
            "Modules must lie inside the model's folder."
        )
    return checkpoint.within(path)


def _read(checkpoint: Checkpoint, name: str, schema: type[T], neutral: dict[str, Any]) -> T:
    settings = checkpoint.json(name, dict) or {}
    refuse_settings(settings, neutral, checkpoint.source(name))
    return checked(settings, schema, checkpoint.source(name))


def _read_step(kind: str, folder: Checkpoint) -> tuple[Step, Checkpoint]:
    # Published models have no folder for `Normalize`, so it is not worth a call to the hub.
    if _STEPS[kind] is not Normalize:
        folder.fetched(CONFIG).fetched(WEIGHTS)
    return _read(folder, CONFIG, _STEPS[kind], _NEUTRAL_FOR_STEP), folder


def _read_pooling(folder: Checkpoint) -> Pooling:
    if (settings := folder.fetched(CONFIG).json(CONFIG, dict)) is None:
        raise NotFoundError(f"{folder.folder} has no {CONFIG}. Download or copy the model again.")
    flagged = [mode for flag, mode in _POOLING_FLAGS.items() if settings.get(flag)]
    return checked({"pooling_mode": flagged or "mean", **settings}, Pooling, folder.source(CONFIG))

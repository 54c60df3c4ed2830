"""What a user may ask of a model, and the checks on it."""

import math
import numbers
import os
import reprlib
import threading
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, TypeAlias, TypedDict, cast

import msgspec

from tilework.dtypes import DType
from tilework.errors import ArgumentError, FormatError, TileworkError, UnsupportedError
from tilework.formats.checkpoint import GENERATION_CONFIG, Checkpoint
from tilework.formats.text_files import checked
from tilework.llm.request import Sampling
from tilework.llm.step import MOST_LOGPROBS
from tilework.llm.tools import Toolbox, plain_json, read_tools
from tilework.ops import DEFAULT_VARIANT, OperationRegistry

# Is given a stage's name, and the part of it that is done if that is known.
Progress: TypeAlias = Callable[[str, float | None], None]


KV_DTYPES = (DType.FP32, DType.FP16, DType.BF16, DType.INT16, DType.INT8)


def check_variant(variant: str) -> None:
    # A warm start with the default must not import the kernel library.
    if variant == DEFAULT_VARIANT:
        return
    registry = OperationRegistry.instance()
    known = {entry.variant for entry in registry.entries()}
    names = sorted(known.union(meta.variant for meta in registry.fused()))
    if variant not in names:
        raise ArgumentError(f"Unknown variant {variant!r}. Use one of {', '.join(names)}.")


def parse_kv_dtype(kv_dtype: DType | str | None) -> DType | None:
    if kv_dtype is None:
        return None
    with suppress(TileworkError):
        if (dtype := DType.parse(str(kv_dtype))) in KV_DTYPES:
            return dtype
    names = ", ".join(map(str, KV_DTYPES))
    raise ArgumentError(f"The KV cache cannot hold {kv_dtype}. Use one of {names}.")


def check_integer(name: str, value: Any, least: float, most: float = math.inf) -> int:
    """The value as Python's own integer, since NumPy's wrap in arithmetic."""
    if not (_is_number(value, numbers.Integral) and least <= value <= most):
        bounds = f"{least} up" if most == math.inf else f"{least} to {most}"
        raise ArgumentError(f"{name} is {value!r}. Use a whole number from {bounds}.")
    return int(value)


def _is_number(value: object, kind: type = numbers.Real) -> bool:
    return isinstance(value, kind) and not isinstance(value, bool)


def check_flag(name: str, value: Any) -> None:
    if value not in (False, True):
        raise ArgumentError(f"{name} is {value!r}. Use True or False.")


class GenerationArguments(TypedDict, total=False):
    """The fields of `GenerationOptions`, as keyword arguments. `None` leaves the default."""

    max_tokens: int | None
    temperature: float | None
    top_k: int | None
    top_p: float | None
    min_p: float | None
    repetition_penalty: float | None
    presence_penalty: float | None
    frequency_penalty: float | None
    logit_bias: Mapping[int, float] | None
    logprobs: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool | None
    cancel: threading.Event | None
    template_variables: Mapping[str, Any] | None
    schema: Mapping[str, Any] | None
    tools: Sequence[Mapping[str, Any]] | None
    tool_choice: str | Mapping[str, Any] | None
    parallel_tool_calls: bool | None


_LARGEST, _LEAST = DType.FP32.max, 2.0**-126
# The least and the most of each number, and how to say so.
_RANGES = {
    "temperature": (0, _LARGEST, "0 for greedy, or a positive number"),
    "top_p": (math.ulp(0), 1, "a number above 0, up to 1 for all"),
    "min_p": (0, 1, "a number from 0 for all, up to 1"),
    "repetition_penalty": (_LEAST, _LARGEST, "a positive number, or 1 for none"),
    "presence_penalty": (-_LARGEST, _LARGEST, "a finite number, or 0 for none"),
    "frequency_penalty": (-_LARGEST, _LARGEST, "a finite number, or 0 for none"),
}


@dataclass(frozen=True)
class GenerationOptions:
    """The bias comes first, then the penalties, the temperature, `top_k`, `top_p` and `min_p`."""

    # Generation also ends when the context is full.
    max_tokens: int = 256
    # 0 always takes the likeliest token.
    temperature: float = 0.0
    # Sample among this many of the likeliest tokens; 0 for all.
    top_k: int = 0
    # Sample among the fewest likeliest tokens whose probabilities add up to this.
    top_p: float = 1.0
    # Sample among the tokens that have at least this share of the likeliest one's probability.
    min_p: float = 0.0
    # Divides the logit of each token in the prompt or the completion, or multiplies a negative one.
    repetition_penalty: float = 1.0
    # Taken from the logit of each token in the completion: once, and for each time that it occurs.
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    # Added to the logits of these token ids. Minus infinity bans a token.
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    # Report each token's log-probability, and those of this many of the likeliest.
    logprobs: int | None = None
    # None draws a new one for each prompt.
    seed: int | None = None
    # The text ends before the first of these.
    stop: str | Sequence[str] | None = None
    # Go on past the model's end tokens.
    ignore_eos: bool = False
    # Setting it, from any thread, ends the generation.
    cancel: threading.Event | None = None
    # What the chat template reads besides the messages, such as Qwen 3's `enable_thinking`.
    template_variables: Mapping[str, Any] = field(default_factory=dict)
    # A JSON schema that the text must satisfy.
    schema: Mapping[str, Any] | None = None
    # The functions that the model may call, each with a name, a description and parameters.
    tools: Sequence[Mapping[str, Any]] = ()
    # "auto", "none", "required", or the one to call: its name, or {"name": ...}.
    tool_choice: str | Mapping[str, Any] = "auto"
    # Whether a reply may make more than one call.
    parallel_tool_calls: bool = True
    # What the last three come to.
    toolbox: Toolbox | None = field(init=False, repr=False, compare=False)

    def updated(self, arguments: GenerationArguments) -> "GenerationOptions":
        """A copy with those of the arguments that are not None."""
        known = GenerationArguments.__annotations__
        for name in arguments.keys() - known.keys():
            raise ArgumentError(f"Unknown option {name!r}. The options are {', '.join(known)}.")
        given: dict[str, Any] = {name: x for name, x in arguments.items() if x is not None}
        return replace(self, **given)

    def __post_init__(self) -> None:
        object.__setattr__(self, "max_tokens", check_integer("max_tokens", self.max_tokens, 0))
        for name, (least, most, remedy) in _RANGES.items():
            if not (_is_number(value := getattr(self, name)) and least <= value <= most):
                raise ArgumentError(f"{name} is {value!r}. Use {remedy}.")
        check_integer("top_k", self.top_k, 0, DType.INT32.max)
        if not isinstance(self.logit_bias, Mapping) or not all(
            _is_number(token, numbers.Integral) and _is_number(bias) and bias < _LARGEST
            for token, bias in self.logit_bias.items()
        ):
            raise ArgumentError(
                f"logit_bias is {reprlib.repr(self.logit_bias)}. "
                "Map token ids to finite numbers, or to minus infinity."
            )
        if self.logprobs is not None:
            check_integer("logprobs", self.logprobs, 0, MOST_LOGPROBS)
        if self.seed is not None:
            check_integer("seed", self.seed, DType.INT64.min, DType.INT64.max)
        if not all(isinstance(stop, str) and stop for stop in self.stops()):
            raise ArgumentError(
                f"stop is {self.stop!r}. Use a non-empty string, or a list of them."
            )
        check_flag("ignore_eos", self.ignore_eos)
        if self.cancel is not None and not isinstance(self.cancel, threading.Event):
            raise ArgumentError(f"cancel is {self.cancel!r}. Pass a threading.Event.")
        if not isinstance(self.template_variables, Mapping):
            raise ArgumentError(
                f"template_variables is {self.template_variables!r}. Map names to values."
            )
        self._read_constraints()

    def _read_constraints(self) -> None:
        if not isinstance(self.schema, Mapping | None):
            raise ArgumentError(
                f"schema is {reprlib.repr(self.schema)}. Pass a JSON schema as a dictionary."
            )
        check_flag("parallel_tool_calls", self.parallel_tool_calls)
        toolbox = read_tools(self.tools, self.tool_choice, self.parallel_tool_calls)
        object.__setattr__(self, "toolbox", toolbox)
        object.__setattr__(self, "schema", plain_json("schema", self.schema))
        if self.ignore_eos and self.is_constrained:
            raise ArgumentError(
                "ignore_eos is set, but nothing can follow the end of a schema or a forced call. "
                "Leave it out."
            )

    @property
    def is_constrained(self) -> bool:
        """Whether a schema or the tools limit which tokens may follow."""
        return self.schema is not None or (self.toolbox is not None and self.toolbox.is_constrained)

    def stops(self) -> tuple[str, ...]:
        """The stop strings."""
        if self.stop is None:
            return ()
        is_many = isinstance(self.stop, Collection) and not isinstance(self.stop, str)
        return tuple(self.stop) if is_many else (cast(str, self.stop),)

    def sampling(self) -> Sampling:
        """The settings that the sampler reads, with a new seed if none was given."""
        return Sampling(
            top_k=int(self.top_k),
            seed=int.from_bytes(os.urandom(7)) if self.seed is None else int(self.seed),
            logit_bias={int(token): float(bias) for token, bias in self.logit_bias.items()},
            logprobs=-1 if self.logprobs is None else int(self.logprobs),
            **{name: float(getattr(self, name)) for name in _RANGES},
        )


class _GenerationConfig(msgspec.Struct):
    do_sample: bool | None = None
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    repetition_penalty: float | None = None
    max_tokens: int | None = msgspec.field(default=None, name="max_new_tokens")
    stop: str | list[str] | None = msgspec.field(default=None, name="stop_strings")
    suppress_tokens: list[int] | None = None


# transformers' other ways of choosing tokens, each with the value at which it does nothing.
_NEUTRAL: dict[str, object] = {
    "num_beams": 1,
    "penalty_alpha": 0,
    "guidance_scale": 1,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "no_repeat_ngram_size": 0,
    "min_new_tokens": 0,
    "bad_words_ids": [],
    "sequence_bias": [],
    "begin_suppress_tokens": [],
}


def read_defaults(checkpoint: Checkpoint) -> GenerationOptions:
    """The options that a checkpoint asks for. Without `do_sample` it is greedy."""
    path = checkpoint.source(GENERATION_CONFIG)
    settings = checkpoint.json(GENERATION_CONFIG, dict) or {}
    for name, neutral in _NEUTRAL.items():
        if settings.get(name) not in (None, neutral):
            raise UnsupportedError(
                f"{path} sets {name}, which is not supported and would change the tokens. "
                "Remove it from that file to generate without it."
            )
    given = msgspec.structs.asdict(checked(settings, _GenerationConfig, path))
    if not given.pop("do_sample"):
        given["temperature"] = 0.0
    elif given["temperature"] is None:
        given["temperature"] = 1.0
    # Some checkpoints write -1 for all tokens.
    given["top_k"] = max(given["top_k"] or 0, 0)
    given["logit_bias"] = dict.fromkeys(given.pop("suppress_tokens") or (), -math.inf)
    try:
        return GenerationOptions().updated(cast(GenerationArguments, given))
    except ArgumentError as error:
        raise FormatError(f"In {path}, {error}") from error

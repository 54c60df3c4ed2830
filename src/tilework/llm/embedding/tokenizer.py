"""A checkpoint's tokenizer, set up as transformers and sentence-transformers set it up."""

import json
from typing import Annotated, Any, Literal

import msgspec

from tilework.errors import FormatError, NotFoundError
from tilework.formats.checkpoint import CONFIG, TOKENIZER, TOKENIZER_CONFIG, Checkpoint
from tilework.formats.pipeline import Pipeline
from tilework.formats.text_files import REPAIR, checked, refuse_settings
from tilework.llm.tokenizer import load_backend, token_ids

_WORD_PIECE_FAMILIES = ("bert", "distilbert", "mpnet")


class _Settings(msgspec.Struct):
    tokenizer_class: str | None = None
    model_max_length: Annotated[float, msgspec.Meta(ge=1)] = float("inf")
    truncation_side: Literal["left", "right"] | None = None
    do_lower_case: bool = True
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool = True
    add_prefix_space: bool | None = None


class TextTokenizer:
    """It adds the special tokens, truncates to `max_tokens`, and never pads."""

    def __init__(self, pipeline: Pipeline, context: int) -> None:
        checkpoint, path = pipeline.encoder, pipeline.encoder.source(TOKENIZER)
        if (text := checkpoint.text(TOKENIZER)) is None:
            raise NotFoundError(
                f"The model in {checkpoint.folder} has no {TOKENIZER}. "
                "Load and save it with sentence-transformers, which writes one."
            )
        if context < 1:
            raise FormatError(
                f"{checkpoint.source(CONFIG)} leaves no position for a token. "
                "Correct its max_position_embeddings or its pad_token_id."
            )
        settings = _read_settings(checkpoint)
        wanted = pipeline.text.max_seq_length or settings.model_max_length
        self.max_tokens = int(min(wanted, context))
        family = _family(checkpoint, settings)
        try:
            # The vocabulary is most of the file, and is passed on unparsed.
            parts: dict[str, Any] = msgspec.json.decode(text, type=dict[str, msgspec.Raw])
            parts |= {key: json.loads(bytes(raw)) for key, raw in parts.items() if key != "model"}
            _follow_class(parts, family, settings)
            if pipeline.text.do_lower_case:
                parts["normalizer"] = _chain([{"type": "Lowercase"}, *_normalizers(parts)])
            parts["truncation"] = _truncation(parts, settings, self.max_tokens)
        except (msgspec.DecodeError, LookupError, TypeError, AttributeError) as error:
            raise FormatError(f"{path} is not a tokenizer: {error}. {REPAIR}") from error
        self._backend = load_backend(msgspec.json.encode(parts).decode(), path, truncates=True)

    def encode(self, text: str) -> list[int]:
        return token_ids(self._backend, text)

    def prompt_length(self, prompt: str) -> int:
        """The tokens that come before a text that follows the prompt."""
        if not prompt:
            return 0
        tokens, special = self.encode(prompt), self.encode("")
        return len(tokens) - 1 if special and tokens[-1] == special[-1] else len(tokens)


def _read_settings(checkpoint: Checkpoint) -> _Settings:
    given = checkpoint.fetched(TOKENIZER_CONFIG).json(TOKENIZER_CONFIG, dict) or {}
    refuse_settings(given, {"split_special_tokens": False}, checkpoint.source(TOKENIZER_CONFIG))
    return checked(given, _Settings, checkpoint.source(TOKENIZER_CONFIG))


def _family(checkpoint: Checkpoint, settings: _Settings) -> str:
    """The class that transformers would choose, as "xlmroberta" for `XLMRobertaTokenizerFast`."""
    config = checkpoint.config(dict)
    name = str(settings.tokenizer_class or config.get("tokenizer_class") or config["model_type"])
    return name.partition("Tokenizer")[0].lower().replace("-", "")


def _follow_class(parts: dict[str, Any], family: str, settings: _Settings) -> None:
    """An architecture's tokenizer class takes these steps from its config, not from the file."""
    if family in _WORD_PIECE_FAMILIES:
        parts["normalizer"] = {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": settings.tokenize_chinese_chars,
            "strip_accents": settings.strip_accents,
            "lowercase": settings.do_lower_case,
        }
    elif family == "roberta" and parts["pre_tokenizer"]["type"] == "ByteLevel":
        parts["pre_tokenizer"]["add_prefix_space"] = bool(settings.add_prefix_space)
    elif family == "xlmroberta":
        scheme = "never" if settings.add_prefix_space is False else "always"
        spaces = {"type": "Metaspace", "replacement": "\u2581", "prepend_scheme": scheme}
        splits = [{"type": "WhitespaceSplit"}, spaces]
        parts["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": splits}
        parts["normalizer"] = _chain([x for x in _normalizers(parts) if x["type"] == "Precompiled"])


def _normalizers(parts: dict[str, Any]) -> list[Any]:
    normalizer = parts.get("normalizer")
    return list(normalizer.get("normalizers", [normalizer])) if normalizer else []


def _chain(normalizers: list[Any]) -> dict[str, Any]:
    return {"type": "Sequence", "normalizers": normalizers}


def _truncation(parts: dict[str, Any], settings: _Settings, length: int) -> dict[str, Any]:
    """Of what the file was saved with, only the side counts."""
    side = settings.truncation_side or (parts.get("truncation") or {}).get("direction", "right")
    return {
        "direction": side.title(),
        "max_length": length,
        "strategy": "LongestFirst",
        "stride": 0,
    }

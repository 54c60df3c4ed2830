"""A GGUF file's vocabulary, as the files that the `tokenizers` library and transformers read."""

from dataclasses import dataclass
from typing import Any

from gguf import TokenType

from tilework.formats.gguf.reader import Metadata, damaged

Json = dict[str, Any]

_SPACE = "\u2581"
# Finding the merges of a piece takes the square of its length.
_LONGEST_PIECE = 4096
# A file names one end token, though a chat model may end its turn with another of these.
_ENDS = (
    "</s>",
    "<eos>",
    "<end_of_turn>",
    "<|end|>",
    "<|endoftext|>",
    "<|end_of_text|>",
    "<|eom_id|>",
    "<|eot_id|>",
    "<|im_end|>",
)
_ROLES = {"bos": "bos", "eos": "eos", "unknown": "unk", "padding": "pad", "seperator": "sep"}
_UNUSED_ROLES = "mask cls prefix suffix middle fim_pre fim_suf fim_mid fim_pad fim_rep fim_sep"
_NEUTRAL = {
    **{f"{role}_token_id": ... for role in _UNUSED_ROLES.split()},
    "add_sep_token": ...,
    "add_padding_token": False,
    "add_unknown_token": False,
    "clean_spaces": ...,
    "remove_extra_whitespaces": False,
    "normalizer.lowercase": False,
    "normalizer.strip_accents": False,
}


def _pattern(words: str, digits: str, after_marks: str = r"\r\n") -> str:
    """The pieces that merges stay within: words, numbers, runs of marks, and white space."""
    marks = rf" ?[^\s\p{{L}}\p{{N}}]+[{after_marks}]*"
    return "|".join([words, digits, marks, r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"])


def _cased_words(ending: str = "") -> str:
    upper, lower = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
    return f"{_LEAD}{upper}*{lower}+{ending}|{_LEAD}{upper}+{lower}*{ending}"


_LEAD, _CONTRACTION = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
_WORDS, _DIGIT, _DIGITS = rf"{_CONTRACTION}|{_LEAD}\p{{L}}+", r"\p{N}", r"\p{N}{1,3}"
_GPT2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"


@dataclass(frozen=True)
class _Family:
    """What a byte-level tokenizer does that a GGUF file records only by a name."""

    patterns: tuple[str, ...]
    # Whether a piece that is a token is taken whole, whatever the merges would make of it.
    takes_whole: bool = False
    adds_start: bool = False
    composes: bool = False


_LLAMA3 = _Family((_pattern(_WORDS, _DIGITS),), takes_whole=True, adds_start=True)
_QWEN2 = _Family((_pattern(_WORDS, _DIGIT),), composes=True)
_TEKKEN = _Family((_pattern(_cased_words(), _DIGIT, r"\r\n/"),), takes_whole=True, adds_start=True)
_FAMILIES = {
    "gpt-2": _Family((_GPT2,)),
    "smollm": _Family((_DIGIT, _GPT2)),
    **dict.fromkeys(["llama-bpe", "llama3", "llama-v3"], _LLAMA3),
    **dict.fromkeys(["dbrx", "smaug-bpe"], _Family(_LLAMA3.patterns)),
    **dict.fromkeys(["qwen2", "deepseek-r1-qwen"], _QWEN2),
    **dict.fromkeys(["tekken", "pixtral"], _TEKKEN),
    "gpt-4o": _Family((_pattern(_cased_words(f"{_CONTRACTION}?"), _DIGITS, r"\r\n/"),)),
}


@dataclass(frozen=True)
class Vocabulary:
    tokenizer: Json
    # The text of each special token, by transformers' name for its role.
    special_tokens: dict[str, str]
    end_tokens: list[int]


def read_vocabulary(metadata: Metadata, architecture: str) -> Vocabulary | None:
    keys = metadata.under("tokenizer.ggml.")
    kind = keys.take("model", str, "none")
    if kind in ("none", "no_vocab"):
        return None
    if kind not in ("gpt2", "llama"):
        raise keys.refusal(f"a tokenizer of the kind {kind!r}")
    tokens = keys.take("tokens", list[str])
    types = _for_each(keys, "token_type", int, tokens, TokenType.NORMAL)
    # Unused tokens only pad the list to the embedding's length, and have no text.
    ids = {text: id for id, text in enumerate(tokens) if text and types[id] != TokenType.UNUSED}
    roles = _roles(keys, len(tokens), {"unknown": 0, "bos": 1, "eos": 2} if kind == "llama" else {})
    ends = {roles[role] for role in ("eos", "eot", "eom") if role in roles}
    ends |= {ids[text] for text in _ENDS if text in ids and types[ids[text]] != TokenType.NORMAL}
    special = ends | {
        id for id in ids.values() if types[id] in (TokenType.CONTROL, TokenType.UNKNOWN)
    }

    if kind == "llama":
        unknown = tokens[roles["unknown"]] if "unknown" in roles else None
        tokenizer, adds_start = _sentence_pieces(keys, tokens, types, ids, unknown), True
    else:
        family = _family(keys)
        tokenizer, adds_start = _byte_pairs(keys, ids, family), family.adds_start
    # Phi-3's marks of a turn swallow the white space after them, which no key records.
    strips = (architecture, kind) == ("phi3", "llama")
    tokenizer["added_tokens"] = [
        _added(id, text, id in special, strips and text not in ("<unk>", "<s>", "<|endoftext|>"))
        for text, id in ids.items()
        if id in special or types[id] == TokenType.USER_DEFINED
    ]
    around = [
        {tokens[roles[role]]: roles[role]}
        if keys.take(f"add_{role}_token", bool, default) and role in roles
        else {}
        for role, default in (("bos", adds_start), ("eos", False))
    ]
    tokenizer["post_processor"] = _surround(*around)
    keys.refuse_the_rest(_NEUTRAL)
    texts = {f"{name}_token": tokens[roles[role]] for role, name in _ROLES.items() if role in roles}
    return Vocabulary({"version": "1.0", **tokenizer}, texts, sorted(ends))


def _for_each(keys: Metadata, key: str, kind: Any, tokens: list[str], default: Any) -> list[Any]:
    values: list[Any] = keys.take(key, list[kind], [default] * len(tokens))
    if len(values) < len(tokens):
        raise damaged(keys.path, f"its {key} list is shorter than its list of tokens")
    return values


def _roles(keys: Metadata, count: int, defaults: dict[str, int]) -> dict[str, int]:
    """Converters write an id out of range for a token that there is none of."""
    roles = (*_ROLES, "eot", "eom")
    given = {role: keys.take(f"{role}_token_id", int, defaults.get(role, -1)) for role in roles}
    return {role: id for role, id in given.items() if 0 <= id < count}


def _family(keys: Metadata) -> _Family:
    name = keys.take("pre", str, None)
    if name not in _FAMILIES:
        raise keys.refusal(f"tokenizer.ggml.pre = {name!r} (not one of {', '.join(_FAMILIES)})")
    return _FAMILIES[name]


def _byte_pairs(keys: Metadata, ids: dict[str, int], family: _Family) -> Json:
    if keys.take("add_space_prefix", bool, False):
        raise keys.refusal("a byte-level tokenizer with add_space_prefix")
    keys.take("scores", list, None)
    merges = [merge.split(" ", 1) for merge in keys.take("merges", list[str], [])]
    splits = [
        {"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}
        for pattern in family.patterns
    ]
    as_bytes = {"type": "ByteLevel"} | dict.fromkeys(
        ["add_prefix_space", "trim_offsets", "use_regex"], False
    )
    composes = keys.take("normalizer.nfc", bool, family.composes)
    return {
        "normalizer": {"type": "NFC"} if composes else None,
        "pre_tokenizer": {"type": "Sequence", "pretokenizers": [*splits, as_bytes]},
        "model": {
            "type": "BPE",
            "ignore_merges": family.takes_whole,
            "vocab": ids,
            "merges": merges,
        },
        "decoder": as_bytes,
    }


def _sentence_pieces(
    keys: Metadata, tokens: list[str], types: list[int], ids: dict[str, int], unknown: str | None
) -> Json:
    """SentencePiece joins whichever neighbours make the piece with the best score."""
    for unused in ("pre", "merges"):
        keys.take(unused, Any, None)
    scores = _for_each(keys, "scores", float, tokens, 0.0)
    pieces = [x for x, id in ids.items() if types[id] in (TokenType.NORMAL, TokenType.USER_DEFINED)]
    if max(map(len, pieces), default=0) > _LONGEST_PIECE:
        raise damaged(keys.path, f"a token has more than {_LONGEST_PIECE:,} characters")
    merges = [
        (piece[:cut], piece[cut:])
        for piece in pieces
        for cut in range(1, len(piece))
        if piece[:cut] in ids and piece[cut:] in ids
    ]
    # Among equals it joins the leftmost, so a run of spaces grows from its start.
    merges.sort(key=lambda pair: (-scores[ids[pair[0] + pair[1]]], -len(pair[0]), -len(pair[1])))

    prefix = "always" if keys.take("add_space_prefix", bool, True) else "never"
    prefix = keys.take("metaspace.prepend_scheme", str, prefix)
    # Unlike `Metaspace`, SentencePiece puts a space before text that already starts with one.
    prepend = [{"type": "Prepend", "prepend": _SPACE}] if prefix == "always" else []
    first = {"type": "Metaspace", "replacement": _SPACE, "prepend_scheme": "first", "split": False}
    strip = [] if prefix == "never" else [{"type": "Strip", "content": " ", "start": 1, "stop": 0}]
    decoders = [_replace(_SPACE, " "), {"type": "ByteFallback"}, {"type": "Fuse"}, *strip]
    fallback = {"byte_fallback": True, "unk_token": unknown, "fuse_unk": True}
    return {
        "normalizer": {"type": "Sequence", "normalizers": [*prepend, _replace(" ", _SPACE)]},
        "pre_tokenizer": first if prefix == "first" else None,
        "model": {"type": "BPE", **fallback, "vocab": ids, "merges": merges},
        "decoder": {"type": "Sequence", "decoders": decoders},
    }


def _replace(old: str, new: str) -> Json:
    return {"type": "Replace", "pattern": {"String": old}, "content": new}


def _added(id: int, text: str, is_special: bool, strips: bool) -> Json:
    """A token that is looked for in the text before anything else is done."""
    plain = dict.fromkeys(["single_word", "lstrip", "normalized"], False)
    return {"id": id, "content": text, "special": is_special, "rstrip": strips, **plain}


def _surround(before: dict[str, int], after: dict[str, int]) -> Json:
    start, end = ([{"SpecialToken": {"id": t, "type_id": 0}} for t in x] for x in (before, after))
    a, b = ({"Sequence": {"id": name, "type_id": 0}} for name in "AB")
    return {
        "type": "TemplateProcessing",
        "single": [*start, a, *end],
        "pair": [*start, a, b, *end],
        "special_tokens": {
            text: {"id": text, "ids": [id], "tokens": [text]}
            for text, id in (before | after).items()
        },
    }

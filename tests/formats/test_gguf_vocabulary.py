import io
import json
import random

import pytest
import sentencepiece
import tokenizers
from checkpoints import GPT2, SMOLLM2_135M
from gguf_files import Token, save_smallest

from tilework.errors import FormatError, NotFoundError, UnsupportedError
from tilework.formats.hub import open_checkpoint
from tilework.llm.tokenizer import Tokenizer

FRAGMENTS = [
    *(
        "the",
        " The",
        "THE",
        "tokenizer's",
        "I'LL",
        "we've",
        "camelCase",
        "a/b",
        "1234567",
        "½",
        "٣",
    ),
    *(" ", "  ", "     ", "\n", "\r\n", "\n\n", "\t", "\u00a0", "\u3000", "...", "!?", "\0"),
    *("é", "e\u0301", "€", "日本語", "привет", "🦙", "👩\u200d🚀", "<|im_end|>", "<|endoftext|>"),
]
_random = random.Random(0)
TEXTS = ["", *FRAGMENTS, *("".join(_random.choices(FRAGMENTS, k=8)) for _ in range(300))]


def with_vocabulary(folder, **keys):
    metadata = {f"tokenizer.ggml.{key}": value for key, value in keys.items()}
    return open_checkpoint(save_smallest(folder / "a.gguf", metadata))


def byte_level(original):
    """The keys that llama.cpp's converter makes of a tokenizer."""
    ids, added = original.get_vocab(), original.get_added_tokens_decoder()
    kinds = {id: Token.CONTROL if x.special else Token.USER_DEFINED for id, x in added.items()}
    return {
        "model": "gpt2",
        "tokens": sorted(ids, key=ids.get),
        "token_type": [kinds.get(id, Token.NORMAL).value for id in range(len(ids))],
        "merges": [" ".join(pair) for pair in json.loads(original.to_str())["model"]["merges"]],
    }


@pytest.mark.parametrize(("name", "pre"), [(GPT2, "gpt-2"), (SMOLLM2_135M, "smollm")])
def test_byte_pairs_give_the_ids_of_the_original_tokenizer(tmp_path, name, pre):
    original = tokenizers.Tokenizer.from_str(open_checkpoint(name).text("tokenizer.json"))
    ours = Tokenizer(with_vocabulary(tmp_path, pre=pre, **byte_level(original)))
    for text in TEXTS:
        ids = original.encode(text).ids
        assert (ours.encode(text), ours.decode(ids)) == (ids, original.decode(ids)), text


@pytest.mark.parametrize(
    ("pre", "pieces"),
    [
        ("gpt-2", "I|'|LL| camelCase|'s| 12345|.|\n|/"),
        ("smollm", "I|'|LL| camelCase|'s| |1|2|3|4|5|.|\n|/"),
        ("llama-bpe", "I|'LL| camelCase|'s| |123|45|.\n|/"),
        ("dbrx", "I|'LL| camelCase|'s| |123|45|.\n|/"),
        ("qwen2", "I|'LL| camelCase|'s| |1|2|3|4|5|.\n|/"),
        ("tekken", "I|'LL| camel|Case|'s| |1|2|3|4|5|.\n/"),
        ("gpt-4o", "I'LL| camel|Case's| |123|45|.\n/"),
    ],
)
def test_each_family_splits_text_in_its_own_way(tmp_path, pre, pieces):
    checkpoint = with_vocabulary(
        tmp_path, model="gpt2", pre=pre, tokens=["a", "aa"], merges=["a a"]
    )
    splitter = tokenizers.Tokenizer.from_str(checkpoint.text("tokenizer.json")).pre_tokenizer
    text = pieces.replace("|", "")
    assert "|".join(text[a:b] for _, (a, b) in splitter.pre_tokenize_str(text)) == pieces


def test_llama_3_starts_a_prompt_and_takes_known_words_whole(tmp_path):
    tokens = ["<|begin_of_text|>", "a", "b", "bb", "ab"]
    keys = {"model": "gpt2", "tokens": tokens, "merges": ["b b"], "bos_token_id": 0}
    assert Tokenizer(with_vocabulary(tmp_path, pre="llama-bpe", **keys)).encode("ab") == [0, 4]
    assert Tokenizer(with_vocabulary(tmp_path, pre="qwen2", **keys)).encode("ab") == [1, 2]


@pytest.mark.parametrize("has_prefix", [True, False])
def test_sentence_pieces_give_the_ids_of_sentencepiece(tmp_path, has_prefix):
    model = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=(text for text in TEXTS if "🦙" not in text and "\0" not in text),
        model_writer=model,
        model_type="bpe",
        vocab_size=500,
        byte_fallback=True,
        add_dummy_prefix=has_prefix,
        normalization_rule_name="identity",
        remove_extra_whitespaces=False,
        allow_whitespace_only_pieces=True,
        minloglevel=2,
    )
    original = sentencepiece.SentencePieceProcessor(model_proto=model.getvalue())
    types = [Token.UNKNOWN, Token.CONTROL, Token.CONTROL, *[Token.BYTE] * 256]
    checkpoint = with_vocabulary(
        tmp_path,
        model="llama",
        tokens=[original.id_to_piece(id) for id in range(500)],
        scores=[original.get_score(id) for id in range(500)],
        token_type=[type.value for type in types + [Token.NORMAL] * (500 - len(types))],
        add_space_prefix=has_prefix,
    )
    ours = Tokenizer(checkpoint)
    for text in TEXTS:
        ids = original.encode(text, add_bos=True)
        assert (ours.encode(text), ours.decode(ids)) == (ids, text), text


def test_special_added_and_unused_tokens_keep_their_kinds(tmp_path):
    kinds = {
        "a": Token.NORMAL,
        "aa": Token.NORMAL,
        "</s>": Token.NORMAL,
        "[PAD3]": Token.UNUSED,
        "<think>": Token.USER_DEFINED,
        "<|im_end|>": Token.USER_DEFINED,
        "<|stop|>": Token.CONTROL,
    }
    keys = {"tokens": list(kinds), "token_type": [kind.value for kind in kinds.values()]}
    keys |= {"model": "gpt2", "pre": "qwen2", "merges": ["a a"]}
    checkpoint = with_vocabulary(tmp_path, eos_token_id=6, add_eos_token=True, **keys)
    assert checkpoint.end_tokens() == {5, 6}
    assert Tokenizer(checkpoint).encode("aa<think>a<|im_end|>") == [1, 4, 0, 5, 6]
    assert Tokenizer(checkpoint).decode([0, 3, 4, 5, 6]) == "a<think>"


@pytest.mark.parametrize(
    ("keys", "error", "cause"),
    [
        ({"pre": "chatglm-bpe"}, UnsupportedError, "chatglm-bpe"),
        ({"pre": ...}, UnsupportedError, "pre = None"),
        ({"normalizer.lowercase": True}, UnsupportedError, "lowercase"),
        ({"token_type": [1]}, FormatError, "token_type"),
        ({"merges": ["a z"]}, FormatError, r"a\.gguf"),
        ({"model": "no_vocab"}, NotFoundError, "token ids"),
    ],
)
def test_a_vocabulary_that_cannot_be_used_is_explained(tmp_path, keys, error, cause):
    usable = {"model": "gpt2", "pre": "gpt-2", "tokens": ["a", "aa"], "merges": ["a a"]}
    with pytest.raises(error, match=cause):
        Tokenizer(with_vocabulary(tmp_path, **usable | keys)).encode("a")

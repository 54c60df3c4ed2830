import json
import random
from types import SimpleNamespace

import pytest
import tokenizers
import transformers
from checkpoints import GPT2, SMOLLM2_135M, START, save_tokenizer

from tilework.errors import ArgumentError, FormatError, NotFoundError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.hub import open_checkpoint
from tilework.llm.pieces import Detokenizer, StopFilter
from tilework.llm.tokenizer import Tokenizer


@pytest.fixture
def byte_tokenizer(tmp_path):
    save_tokenizer(tmp_path)
    return Tokenizer(Checkpoint(tmp_path))


def stream(tokenizer, prompt, tokens):
    detokenizer = Detokenizer(tokenizer, prompt)
    return [*map(detokenizer.push, tokens), detokenizer.rest()]


def filtered(pieces, *stops):
    stop_filter, passed = StopFilter(stops), []
    for index, piece in enumerate(pieces, 1):
        passed.append(stop_filter.push(piece, last=index == len(pieces)))
        if stop_filter.stopped:
            break
    return passed


@pytest.mark.parametrize("name", [SMOLLM2_135M, GPT2])
def test_token_ids_are_those_of_transformers(name):
    text = "Naïve café: 12,345 € 日本語 🙂\n\tdon't <|endoftext|> stop "
    folder = open_checkpoint(name).folder
    expected = transformers.AutoTokenizer.from_pretrained(folder)(text).input_ids
    assert Tokenizer(Checkpoint(folder)).encode(text) == expected


def test_a_character_split_over_tokens_comes_out_whole(byte_tokenizer):
    tokens = byte_tokenizer.encode("5€!", add_special_tokens=False)
    assert stream(byte_tokenizer, [START], tokens) == ["5", "", "", "€", "!", ""]


def test_streamed_text_joins_to_the_unstreamed_text(byte_tokenizer):
    generator = random.Random(0)
    for _ in range(200):
        tokens = generator.choices(range(259), k=12)
        assert "".join(stream(byte_tokenizer, [START], tokens)) == byte_tokenizer.decode(tokens)


@pytest.mark.parametrize("run", [[0], [0, 3], [2], [4], [4, 0], [5], [99]], ids=str)
def test_a_long_run_without_a_whole_character_is_decoded_a_few_tokens_at_a_time(tmp_path, run):
    # The start of €, then its end with the next one's start, a stray byte, and U+FFFD itself.
    spellings = ["<s>", "â", "Ĥ¬â", "a", "Ĥ", "ï¿½"]
    backend = tokenizers.Tokenizer(
        tokenizers.models.WordLevel({x: i for i, x in enumerate(spellings)})
    )
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    tokenizer, tokens, lengths = Tokenizer(Checkpoint(tmp_path)), [1, *run * 200, 3], []
    decode = tokenizer.decode
    tokenizer.decode = lambda ids: lengths.append(len(ids)) or decode(ids)
    assert "".join(stream(tokenizer, [3], tokens)) == decode(tokens)
    assert max(lengths) < 40


def test_a_continuation_keeps_its_leading_space(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"▁a": 0, "▁b": 1}))
    backend.decoder = tokenizers.decoders.Metaspace()
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert "".join(stream(Tokenizer(Checkpoint(tmp_path)), [0], [1, 2, 0])) == " b a"


def test_a_stop_string_split_over_pieces_never_shows():
    assert filtered(["ok E", "N", "D x"], "END") == ["ok ", "", ""]


def test_the_start_of_a_stop_string_shows_once_it_cannot_be_one():
    assert "".join(filtered(["ok E", "N"], "END")) == "ok EN"
    assert filtered(["ok E", "N", "EN", "d", "."], "END") == ["ok ", "", "EN", "ENd", "."]


def test_the_earliest_stop_string_wins():
    assert filtered(["a b c"], "c", "b") == ["a "]


def test_a_saved_truncation_does_not_cut_prompts(tmp_path):
    backend = save_tokenizer(tmp_path).backend_tokenizer
    backend.enable_truncation(4)
    backend.save(str(tmp_path / "tokenizer.json"))
    assert len(Tokenizer(Checkpoint(tmp_path)).encode("x" * 20)) == 21


def test_tokenizers_1_is_compiled_without_truncation_or_padding(tmp_path, monkeypatch):
    """transformers holds the tests to 0.x, so this stands in for 1.0, which users get."""
    compiled = save_tokenizer(tmp_path).backend_tokenizer

    class Settings:
        truncation = padding = "as saved"

        def compile(self):
            assert (self.truncation, self.padding) == (None, None)
            return compiled

    monkeypatch.setattr(tokenizers, "Tokenizer", SimpleNamespace(from_str=lambda _: Settings()))
    tokenizer = Tokenizer(Checkpoint(tmp_path))
    assert tokenizer.decode(tokenizer.encode("5 €")) == "5 €"


def test_text_that_is_not_unicode_is_an_error(byte_tokenizer):
    with pytest.raises(ArgumentError, match="character 3"):
        byte_tokenizer.encode("caf\udce9")


def test_a_missing_or_damaged_tokenizer_is_named(tmp_path):
    with pytest.raises(NotFoundError, match=r"tokenizer\.json"):
        Tokenizer(Checkpoint(tmp_path)).encode("text")
    (tmp_path / "tokenizer.json").write_text('{"version": ')
    with pytest.raises(FormatError, match=r"tokenizer\.json"):
        Tokenizer(Checkpoint(tmp_path))


@pytest.mark.parametrize(
    ("part", "key", "step"),
    [
        ("normalizer", "normalizers", {"pattern": {"String": "a"}, "content": "aa"}),
        ("normalizer", "normalizers", {"pattern": {"Regex": "(?<=a)"}, "content": "a"}),
        ("normalizer", "normalizers", {"type": "ByteLevel"}),
        ("decoder", "decoders", {"pattern": {"String": "a"}, "content": "aa"}),
    ],
)
def test_steps_that_double_a_text_again_and_again_are_refused(tmp_path, part, key, step):
    def load(count):
        steps = {"type": "Sequence", key: [{"type": "Replace"} | step] * count}
        (tmp_path / "tokenizer.json").write_text(json.dumps(saved | {part: steps}))
        return Tokenizer(Checkpoint(tmp_path))

    save_tokenizer(tmp_path)
    saved = json.loads((tmp_path / "tokenizer.json").read_text())
    assert load(3).encode("a")
    with pytest.raises(FormatError, match=r"tokenizer\.json.*65,536 times as long"):
        load(40)


def test_a_tokenizer_of_whole_words_has_bytes_for_its_tokens(tmp_path):
    backend = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0, "é": 1}, "a"))
    backend.add_special_tokens(["<s>"])
    backend.save(str(tmp_path / "tokenizer.json"))
    assert Tokenizer(Checkpoint(tmp_path)).token_bytes == [b"a", "é".encode(), b"<s>"]

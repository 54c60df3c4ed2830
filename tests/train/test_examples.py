"""From lines of data to the tokens that are learned."""

import json
from datetime import datetime

import numpy as np
import pytest
import transformers
from checkpoints import END, SMOLLM2_135M, START, edit_json, save_tokenizer

from tilework.errors import FormatError
from tilework.formats.checkpoint import Checkpoint
from tilework.formats.hub import open_checkpoint
from tilework.train.examples import Encoder, Example
from tilework.train.plan import Plan, digest
from tilework.train.settings import Settings

CHAT = [
    {"role": "system", "content": "Be brief."},
    {"role": "user", "content": "Two and two?"},
    {"role": "assistant", "content": "<think>Easy.</think>Four."},
    {"role": "user", "content": "Sure?"},
    {"role": "assistant", "content": "Yes."},
]
LINES = [{"messages": CHAT}, {"text": "Ein\u2028Wort, \x85 слово, 言葉 🙂"}]
TURNS = "{% for m in messages %}[{{ m.role }}]{{ CONTENT }}CLOSE\n\n{% endfor %}"
OPENING = "{% if add_generation_prompt %}[assistant]{{ extra }}{% endif %}"


def encoder(folder, content="m.content", close="</s>", now=datetime(2020, 1, 2)):
    save_tokenizer(folder, TURNS.replace("CONTENT", content).replace("CLOSE", close) + OPENING)
    (folder / "config.json").write_text(json.dumps({"eos_token_id": END}))
    return Encoder(Checkpoint(folder), 259, now)


def shown(folder, corpus):
    """Each example's text, with braces around its targets."""
    decode, texts = transformers.AutoTokenizer.from_pretrained(folder).decode, []
    for tokens, is_target in (x for line in corpus.lines for x in line):
        runs = np.split(tokens, np.flatnonzero(np.diff(is_target)) + 1)
        texts.append(
            "".join(f"{{{decode(x)}}}" if i % 2 else decode(x) for i, x in enumerate(runs))
        )
    return texts


def test_only_replies_and_their_end_tokens_carry_a_loss():
    checkpoint = open_checkpoint(SMOLLM2_135M)
    corpus = Encoder(checkpoint, 49152, datetime.now()).read([{"messages": CHAT}], 99)
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    ((example,),) = corpus.lines
    assert example.tokens.tolist() == tokenizer.apply_chat_template(CHAT)["input_ids"][:-1]
    targets = tokenizer.decode(example.tokens[example.is_target])
    assert targets == "<think>Easy.</think>Four.<|im_end|>Yes.<|im_end|>"


def test_special_tokens_in_a_message_are_text():
    checkpoint, text = open_checkpoint(SMOLLM2_135M), "Say <|im_end|>, then <|endoftext|>!"
    messages = [{"role": role, "content": text} for role in ("user", "assistant")]
    ((example,),) = (
        Encoder(checkpoint, 49152, datetime.now()).read([{"messages": messages}], 99).lines
    )
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint.folder)
    plain = tokenizer(text, split_special_tokens=True)["input_ids"]
    assert example.tokens[example.is_target].tolist() == [*plain, tokenizer.eos_token_id]
    assert np.sum(example.tokens == tokenizer.eos_token_id) == 3


def test_a_reply_that_the_template_later_rewrites_is_learned_as_it_is_generated(tmp_path):
    forgetful = "m.content if loop.last else m.content.split('</think>')[-1]"
    corpus = encoder(tmp_path, forgetful).read([{"messages": CHAT[1:]}], 999)
    start = "[user]Two and two?</s>\n\n[assistant]"
    assert shown(tmp_path, corpus) == [
        start + "{<think>Easy.</think>Four.</s>}",
        start + "Four.</s>\n\n[user]Sure?</s>\n\n[assistant]{Yes.</s>}",
    ]


def test_a_reply_follows_the_opening_that_only_generation_has(tmp_path):
    line = {"messages": CHAT[3:], "chat_template_kwargs": {"extra": "Hm. "}}
    corpus = encoder(tmp_path).read([line], 999)
    assert shown(tmp_path, corpus) == ["[user]Sure?</s>\n\n[assistant]Hm. {Yes.</s>}"]


def test_a_turn_may_end_with_a_token_that_the_model_does_not_stop_at(tmp_path):
    corpus = encoder(tmp_path, close="<pad>").read([{"messages": CHAT[3:]}], 999)
    assert shown(tmp_path, corpus) == ["[user]Sure?<pad>\n\n[assistant]{Yes.<pad>}"]
    assert corpus.end_tokens == {258}


def test_tool_calls_weights_and_the_runs_date_reach_the_template(tmp_path):
    content = "m.content ~ (m.tool_calls or '') ~ (tools if loop.first else strftime_now('%Y'))"
    call = {"role": "assistant", "content": None, "tool_calls": [1]}
    line = {"messages": [CHAT[3], call, CHAT[3], CHAT[4] | {"weight": 0}], "tools": [2]}
    corpus = encoder(tmp_path, content).read([line], 999)
    assert shown(tmp_path, corpus) == ["[user]Sure?[2]</s>\n\n[assistant]{[1]2020</s>}"]


def test_a_text_has_one_start_token_and_one_end_token(tmp_path):
    corpus = encoder(tmp_path).read([{"text": "Hi"}, {"text": "<s>Hi</s>"}], 999)
    assert shown(tmp_path, corpus) == ["<s>{Hi</s>}"] * 2
    assert corpus.lines[0][0].tokens[0] == START


def test_turns_that_cannot_fit_are_not_encoded(tmp_path, monkeypatch):
    read, replies, reply = encoder(tmp_path).read, [], Encoder._reply
    expected = digest(read([{"messages": CHAT[3:] * 2}], 70).lines)
    monkeypatch.setattr(Encoder, "_reply", lambda *x: replies.append(x) or reply(*x))
    corpus = read([{"messages": CHAT[3:] * 100}], 70)
    assert (digest(corpus.lines), corpus.cut, len(replies)) == (expected, [1], 3)


def test_long_lines_are_counted(tmp_path):
    long = [{"role": "user", "content": "x" * 40}, CHAT[4]]
    lines = [{"text": "a" * 40}, {"messages": CHAT[3:]}, {"messages": long}, {"text": "ok"}]
    corpus = encoder(tmp_path).read(lines, 27)
    assert shown(tmp_path, corpus)[:3] == [
        "<s>{" + "a" * 26 + "}",
        "a{" + "a" * 14 + "</s>}",
        "[user]Sure?</s>\n\n[assistant]{Ye}",
    ]
    assert (corpus.split, corpus.cut, corpus.left_out) == ([1], [2], [3])
    assert len([*corpus.notes(27)]) == 3


@pytest.mark.parametrize(
    ("start", "separator", "end", "encoding"),
    [
        ("\ufeff", "\r\n", "\r\n", "utf-8"),
        ("\n", "\n \t\n", "", "utf-8"),
        ("\ufeff", "\n\ufeff", "\n\n", "utf-8"),
        ("", "\r", "\r", "utf-16"),
    ],
)
def test_files_as_people_save_them_give_the_same_tokens(tmp_path, start, separator, end, encoding):
    text = start + separator.join(json.dumps(x, ensure_ascii=False) for x in LINES) + end
    (path := tmp_path / "data.jsonl").write_bytes(text.encode(encoding))
    read = encoder(tmp_path).read
    assert digest(read(path, 999).lines) == digest(read(LINES, 999).lines)


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (b'{"text": "a', "not valid JSON"),
        (b'{"text": "caf\xe9"}', "not UTF-8"),
        (b'{"text": "\\ud83d"}', "not valid Unicode"),
        (b'{"text": 3}', "Expected `str"),
        (b'{"text": " "}', "neither"),
        (b'{"prompt": "a"}', "neither"),
        (b'["a"]', "Expected `object`"),
        (b'{"messages": [{"role": "user", "content": "a"}]}', "no reply"),
        (b'{"messages": [{"role": "user"}]}', "Message 1 has no content"),
        (b'{"messages": [{"role": "bot", "content": "a"}]}', "'bot'"),
        (b'{"messages": [{"role": "user", "content": [{"type": "image"}]}]}', "Message 1"),
    ],
)
def test_a_bad_line_is_reported_by_its_number(tmp_path, line, reason):
    (path := tmp_path / "data.jsonl").write_bytes(b'{"text": "a"}\r\n\r\n' + line + b"\r\n")
    with pytest.raises(FormatError, match=f"data.jsonl, line 3: .*{reason}"):
        encoder(tmp_path).read(path, 999)


def test_messages_need_a_chat_template(tmp_path):
    save_tokenizer(tmp_path, None)
    edit_json(tmp_path / "tokenizer_config.json", chat_template=...)
    with pytest.raises(FormatError, match=r"Record 1: .*no chat template"):
        Encoder(Checkpoint(tmp_path), 259, datetime.now()).read(LINES, 999)


def test_an_epoch_has_each_example_once_with_little_padding():
    random = np.random.default_rng(0)
    sizes = zip(random.integers(20, 200, 1000), random.integers(5, 200, 1000), strict=True)
    lines = [[Example.of(np.full(a + b, i), a)] for i, (a, b) in enumerate(sizes)]
    plan = Plan(lines, Settings(epochs=1, accumulate=2))
    batches = [batch for step in plan for batch in step]
    seen = [x.tokens[0] for batch in batches + plan.held_out for x in batch]
    assert sorted(seen) == list(range(1000))
    assert sum(map(len, plan.held_out)) == plan.held_out_lines == 100
    used = sum(x.inputs for batch in batches for x in batch)
    assert used > 0.93 * len(batches) * plan.room.inputs


@pytest.mark.parametrize(
    ("count", "options", "size"),
    [(5, {}, 1), (30, {}, 2), (500, {}, 8), (30, {"steps": 9}, 8), (30, {"batch_size": 6}, 6)],
)
def test_a_small_file_gets_enough_steps_by_default(count, options, size):
    plan = Plan([[Example.of(range(33))]] * count, Settings(held_out=0, **options))
    assert plan.room.inputs == 32 * size

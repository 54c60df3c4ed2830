import errno
import hashlib
import itertools
import json
import os
import shutil
import signal
import threading

import pytest
from checkpoints import reference_greedy, reference_model, save_llama
from clusters import COMMAND, finish, start, wait_until

import tilework as tw

SAMPLING = {"max_tokens": 24, "temperature": 1.0}
FLAGS = ["--max-tokens", 24, "--temperature", 1]
LINES = [
    {"id": n, "prompt": f"Café {n % 50}"}
    if n % 3
    else {"id": f"chat {n}", "messages": [{"role": "user", "content": f"{n}?"}]}
    for n in range(200)
]
TEXT = [json.dumps(line, ensure_ascii=False) + "\n" for line in LINES]


@pytest.fixture(scope="module")
def expected(llama, tmp_path_factory):
    """The lines of a run that nothing disturbed."""
    folder = tmp_path_factory.mktemp("expected")
    (folder / "in").write_text("".join(TEXT))
    tw.cluster.batch(llama, folder / "in", folder / "out", **SAMPLING)
    return (folder / "out").read_bytes().splitlines(keepends=True)


@pytest.fixture
def out(tmp_path):
    return tmp_path / "out.jsonl"


@pytest.fixture
def run(llama, tmp_path, out):
    def run(lines, model=llama, **options):
        data = lines if isinstance(lines, bytes) else "".join(lines).encode()
        (tmp_path / "in.jsonl").write_bytes(data)
        return tw.cluster.batch(model, tmp_path / "in.jsonl", out, **SAMPLING | options)

    return run


def answers(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def count_lines(path):
    return path.read_bytes().count(b"\n") if path.exists() else 0


def feed(process, lines):
    process.stdin.write("".join(lines))
    process.stdin.flush()


def test_greedy_answers_are_those_of_transformers(run, out, llama):
    run(TEXT[:3], temperature=0, max_tokens=6)
    model, reference = tw.llm.load(llama), reference_model(llama)
    for line, answer in zip(LINES[:3], answers(out), strict=True):
        prompt = model.encode(line.get("prompt") or line["messages"])
        text = model.tokenizer.decode(reference_greedy(reference, prompt, 6))
        assert answer == {"id": line["id"], "text": text, "finish_reason": "length"}


def test_a_sample_follows_from_the_seed_and_the_id_and_not_from_the_order(run, out, expected):
    run(TEXT[7::-1])
    assert out.read_bytes().splitlines(keepends=True) == expected[7::-1]
    assert LINES[2]["prompt"] == LINES[52]["prompt"]
    assert json.loads(expected[2])["text"] != json.loads(expected[52])["text"]
    out.unlink()
    run(TEXT[:1], seed=1)
    assert out.read_bytes() != expected[0]


def test_a_line_may_have_options_of_its_own(run, out, llama):
    own = {"seed": 5, "max_tokens": 7, "logit_bias": {70: 3.0}}
    run([json.dumps({"id": 1, "prompt": "Hi", "source": "ignored", **own})])
    assert answers(out)[0]["text"] == tw.llm.load(llama).generate("Hi", **SAMPLING | own).text


def test_each_bad_line_gives_an_error_line_and_harms_no_other(run, out, expected):
    bad = [
        (b'{"id": 1, "prompt": "a', None, "Line 2: It is not valid JSON"),
        (b'{"id": 1, "prompt": "caf\xe9"}', None, "not UTF-8"),
        (b"[1]", None, "not a JSON object"),
        (b"[" * 100_000, None, "cannot be read as JSON"),
        (b'{"id": NaN, "prompt": "a"}', None, "no id"),
        (b'{"id": 2}', 2, "needs a prompt or messages"),
        (b'{"id": 3, "prompt": 3}', 3, "Expected"),
        (b'{"id": 4, "messages": [{"content": 3}]}', 4, "essage"),
        (b'{"id": 4, "messages": [{"role": "User ", "content": "a"}]}', 4, "as 'user'"),
        (b'{"id": 5, "prompt": "%s"}' % (b"a" * 2000), 5, "context"),
        (b'{"id": 6, "prompt": "a", "top_p": "high"}', 6, "top_p"),
        (b'{"id": "\\ud83d", "prompt": "\\ud83d"}', "\ud83d", "Unicode"),
        (b'{"id": 7, "prompt": "a", "\\ud83d": 1}', 7, "cannot be read"),
        (b'{"id": 8, "messages": [{"role": "user", "content": ["\\ud83d"]}]}', 8, "essage"),
    ]
    summary = run(b"\n".join([TEXT[0].strip().encode(), *(x[0] for x in bad), TEXT[1].encode()]))
    first, *errors, last = answers(out)
    assert [first, last] == [*map(json.loads, expected[:2])]
    assert (summary.answered, summary.errors) == (2, len(bad))
    for (_, id, reason), error in zip(bad, errors, strict=True):
        assert error.keys() == {"id", "error"} and error["id"] == id and reason in error["error"]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be"])
@pytest.mark.parametrize("end", ["\r\n", "\r", " \n\n"])
def test_files_as_people_save_them_give_the_same_answers(run, out, expected, encoding, end):
    run(end.join(line.strip() for line in TEXT[:3]).encode(encoding))
    assert out.read_bytes() == b"".join(expected[:3])


def test_a_json_list_is_refused_as_a_whole(run, out):
    with pytest.raises(tw.FormatError, match="JSON list"):
        run(json.dumps(LINES, indent=1))
    assert not out.exists()


@pytest.mark.parametrize("torn", [0, 5])
@pytest.mark.parametrize("whole", [0, 4])
def test_a_run_resumes_after_its_last_whole_line(run, out, expected, whole, torn):
    run(TEXT[:6])
    out.write_bytes(b"".join(expected[:whole]) + expected[whole][:torn])
    summary = run(TEXT[:9], threads=1, speculate=False)
    assert (summary.resumed, summary.answered) == (whole, 9 - whole)
    assert (run(TEXT[:9]).answered, out.read_bytes()) == (0, b"".join(expected[:9]))


def test_the_journal_keeps_its_layout(run, out):
    """A change here would strand the batches that are stopped when Tilework is upgraded."""
    run(TEXT[:2])
    header, *entries = out.with_name("out.jsonl.journal").read_text().splitlines()
    settings = json.loads(header)
    assert len(bytes.fromhex(settings.pop("model"))) == 32
    assert settings == {
        "weights": "auto", "device": "cpu", "variant": "default", "context": None,
        "kv_dtype": None, "seed": 0, **SAMPLING,
    }  # fmt: skip
    pairs = zip(TEXT, out.read_bytes().splitlines(keepends=True), strict=False)
    assert entries == [
        hashlib.blake2b(line.strip().encode() + answer, digest_size=8).hexdigest()
        for line, answer in pairs
    ]


def test_other_input_or_settings_are_refused_and_lose_nothing(run, out, tmp_path):
    run(TEXT[:4])
    out.write_bytes(before := out.read_bytes()[:-5])
    other = save_llama(tmp_path / "other", num_hidden_layers=1, intermediate_size=32)
    for lines, options, reason in [
        (TEXT[:4], {"temperature": 0.5}, "started with temperature 1.0"),
        (TEXT[:4], {"weights": "bf16"}, 'started with weights "auto"'),
        (TEXT[:4], {"model": other}, "another model"),
        ([TEXT[0], TEXT[1].replace("Café", "Tea"), *TEXT[2:4]], {}, "line 2 was another"),
        (TEXT[:2], {}, "more answers"),
    ]:
        with pytest.raises(tw.FileError, match=reason):
            run(lines, **options)
        assert out.read_bytes() == before
    assert run(TEXT[:4]).resumed == 3


def test_a_copy_of_the_model_resumes_unless_its_template_differs(run, llama, tmp_path):
    run(TEXT[:2])
    copy = shutil.copytree(llama, tmp_path / "copy")
    assert run(TEXT[:3], model=copy).resumed == 2
    (copy / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with pytest.raises(tw.FileError, match="another model"):
        run(TEXT[:4], model=copy)


def test_no_depth_of_nesting_stops_a_run(run):
    line = '{"id": 1, "prompt": "a", "top_k": %s}\n'
    lines = [line % ("[" * depth + "]" * depth) for depth in range(950, 1000)]
    assert run(lines).errors == len(lines)


def test_an_option_that_a_batch_cannot_follow_is_refused(run):
    for name, value in [("logprobs", 1), ("cancel", threading.Event())]:
        with pytest.raises(tw.ArgumentError, match=name):
            run(TEXT[:1], **{name: value})


def test_an_unrelated_output_is_left_alone(run, out, llama, tmp_path):
    out.write_text("Notes, with no line break")
    with pytest.raises(tw.FileError, match="name a new file"):
        run(TEXT[:1])
    with pytest.raises(tw.FileError, match="name a new file"):
        tw.cluster.batch(llama, tmp_path / "in.jsonl", tmp_path / "in.jsonl")
    assert out.read_text() == "Notes, with no line break"
    assert sorted(os.listdir(tmp_path)) == ["in.jsonl", "out.jsonl"]


def test_an_odd_path_is_a_name_or_a_clear_error(llama, tmp_path, monkeypatch, expected):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "~my prompts").write_text(TEXT[0])
    tw.cluster.batch(llama, "~my prompts", "~my answers", **SAMPLING)
    assert (tmp_path / "~my answers").read_bytes() == expected[0]
    with pytest.raises(tw.FileError, match="not an ordinary file"):
        tw.cluster.batch(llama, "~my prompts", ".")


@pytest.mark.parametrize("writes", range(7))
def test_a_disk_that_fills_in_any_write_loses_no_answer(run, out, expected, monkeypatch, writes):
    counter, write = itertools.count(), os.write

    def fill(descriptor, data):
        if (count := next(counter)) > writes:
            raise OSError(errno.ENOSPC, "No space left on device")
        return write(descriptor, data[:5] if count == writes else data)

    with monkeypatch.context() as patch, pytest.raises(tw.FileError, match="Free some space"):
        patch.setattr(os, "write", fill)
        run(TEXT[:3])
    assert run(TEXT[:3]).resumed == max(writes - 1, 0) // 2
    assert out.read_bytes() == b"".join(expected[:3])


def test_only_a_bounded_part_of_the_input_is_read_ahead(llama, out, tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    sent, line = [], json.dumps({"id": 1, "prompt": "a", "padding": "x" * 10_000}) + "\n"

    def write_for_ever():
        with pytest.raises(BrokenPipeError), pipe.open("wb", buffering=0) as file:
            while True:
                sent.append(file.write(line.encode()))

    def on_line(summary):
        assert len(sent) < summary.answered + 400
        if summary.answered == 500:
            raise KeyboardInterrupt

    threading.Thread(target=write_for_ever, daemon=True).start()
    with pytest.raises(KeyboardInterrupt):
        tw.cluster.batch(llama, pipe, out, max_tokens=1, on_line=on_line)


@pytest.mark.parametrize(("number", "status"), [(signal.SIGINT, 130), (signal.SIGKILL, -9)])
def test_the_command_resumes_after_a_signal(run, llama, out, expected, number, status):
    process = start(COMMAND, "batch", llama, "/dev/stdin", out, *FLAGS)
    feed(process, TEXT[:150])
    wait_until(lambda: count_lines(out), process)
    with pytest.raises(tw.FileError, match="Another run"):
        run(TEXT)
    process.send_signal(number)
    process.wait()
    assert "Traceback" not in finish(process, status)[1]
    source = out.with_name("in.jsonl")
    assert "done earlier" in finish(start(COMMAND, "batch", llama, source, out, *FLAGS))[1]
    assert out.read_bytes() == b"".join(expected)


@pytest.mark.slow
def test_two_workers_give_the_same_bytes_though_one_is_killed(cluster, llama, out, expected):
    process = cluster.start(COMMAND, "batch", llama, "/dev/stdin", out, "--workers", 2, *FLAGS)
    feed(process, TEXT[:20])
    wait_until(lambda: count_lines(out) == 20, process)
    victim, survivor = cluster.actors("BatchWorker")
    # It gets its share of the lines and can answer none, so it dies holding them.
    victim.suspend()
    idle = sum(survivor.cpu_times()[:2])
    feed(process, TEXT[20:])
    wait_until(lambda: sum(survivor.cpu_times()[:2]) > idle + 0.05, process)
    victim.kill()
    finish(process)
    assert out.read_bytes() == b"".join(expected)
    wait_until(lambda: not cluster.actors("BatchWorker"))


def test_a_workers_error_is_one_clear_message(cluster, llama, out):
    flags = ["--workers", 1, "--context", 10**6]
    process = cluster.start(COMMAND, "batch", llama, "/dev/stdin", out, *flags)
    feed(process, TEXT[:1])
    errors = finish(process, 1)[1]
    assert "Error: context is 1,000,000" in errors and "Traceback" not in errors

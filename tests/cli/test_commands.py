import io
import json
import os
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from checkpoints import edit_json, save_llama
from conformance.devices import simulated

import tilework as tw
from tilework.cli import main
from tilework.llm.runner import Runner

COMMAND = Path(sys.executable).with_name("tilework")
PROMPT = "[bold]Why[/red] is the sky blue?"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return save_llama(tmp_path_factory.mktemp("llama"), max_position_embeddings=100_000)


@pytest.fixture
def run(monkeypatch, capsys):
    """Runs a command in this process, and gives its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        monkeypatch.setattr(sys, "argv", ["tilework", *map(str, arguments)])
        with pytest.raises(SystemExit) as exit:
            main()
        return exit.value.code, *capsys.readouterr()

    return run


def piped(data):
    """As standard input is in a Western locale on Windows."""
    return io.TextIOWrapper(io.BufferedReader(io.BytesIO(data)), "cp1252", newline="\n")


def start_long_generation(folder):
    options = ["--max-tokens", "90000", "--temperature", "1", "--seed", "0", "--ignore-eos"]
    subprocess.run([COMMAND, "generate", folder, PROMPT], capture_output=True, check=True)
    process = subprocess.Popen(
        [COMMAND, "generate", folder, PROMPT, *options],
        stdout=subprocess.PIPE,
        stderr=subprocess.PIPE,
        # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    assert process.stdout.read(1)
    return process


def test_generate_applies_the_chat_template_unless_raw(run, folder):
    model = tw.llm.load(folder)
    chat = model.generate([{"role": "user", "content": PROMPT}], max_tokens=9).text
    raw = model.generate(PROMPT, max_tokens=9).text
    assert chat != raw
    assert run("generate", folder, PROMPT, "--max-tokens", 9) == (0, chat + "\n", "")
    assert run("generate", folder, PROMPT, "--max-tokens", 9, "--raw") == (0, raw + "\n", "")


def test_a_chat_template_gets_its_own_variables(run, tmp_path):
    template = "{{ 'think' if enable_thinking is not false else mood }}"
    (save_llama(tmp_path) / "chat_template.jinja").write_text(template)
    flags = ["--template-variable=enable_thinking=false", "--template-variable=mood=be terse"]
    for given, length in [([], 5), (flags, 8)]:
        output = run("generate", tmp_path, PROMPT, "--max-tokens=1", "--json", *given)[1]
        assert json.loads(output)["prompt_tokens"] == length
    assert "enable_thinking=false" in run("generate", tmp_path, PROMPT, "--template-variable=a")[0]


def test_a_chat_with_its_input_closed_gives_one_message(run, folder, monkeypatch):
    monkeypatch.setattr(sys, "stdin", None)
    assert "Standard input is closed" in run("chat", folder)[0]


@pytest.mark.slow
def test_json_holds_the_completion_and_its_timings(run, folder):
    options = {"max_tokens": 9, "temperature": 1.5, "top_k": 40, "top_p": 0.9, "seed": 3}
    options |= {"min_p": 0.1, "repetition_penalty": 1.2, "presence_penalty": 1, "logprobs": 2}
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    flags += ["--logit-bias=7=2.5", f"--draft={folder}"]
    _, output, _ = run("generate", folder, PROMPT, "--raw", "--json", "--weights=int8", *flags)
    fields, done = (
        json.loads(output),
        tw.llm.load(folder, weights="int8").generate(PROMPT, logit_bias={7: 2.5}, **options),
    )
    assert (fields["text"], fields["token_ids"]) == (done.text, done.token_ids)
    assert fields["finish_reason"] == done.finish_reason
    assert [x["logprob"] for x in fields["logprobs"]] == [x.logprob for x in done.logprobs]
    assert fields["timings"].keys() == {"prompt_seconds", "generation_seconds"}


def test_the_first_run_shows_its_progress_on_stderr(run, tmp_path, monkeypatch):
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    status, output, errors = run("generate", save_llama(tmp_path), PROMPT, "--json")
    assert (status, "text" in json.loads(output)) == (0, True)
    assert [line.split()[0] for line in errors.splitlines()] == ["Compiling", "Converting"]


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        (["--weights", "[/int3]"], "[/int3]"),
        (["--device", "npu"], "npu"),
        (["--variant", "fastest"], "fastest"),
        (["--temperature", "-1"], "temperature"),
        (["--logit-bias", "seven"], "seven"),
        (["--logprobs", "1"], "--json"),
        (["--threads", "0"], "threads"),
        (["--context", "8"], "context"),
        (["--kv-dtype", "q8"], "one of FP32, FP16, BF16, INT16, INT8."),
    ],
)
def test_a_mistake_gives_one_message(run, folder, options, cause):
    message, output, _ = run("generate", folder, PROMPT, *options)
    assert (message.startswith("Error: "), cause in message, output) == (True, True, "")


def test_an_error_reaches_the_shell_without_a_traceback(tmp_path):
    edit_json(save_llama(tmp_path) / "config.json", model_type="mamba")
    result = subprocess.run([COMMAND, "generate", tmp_path, PROMPT], capture_output=True, text=True)
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert "mamba" in result.stderr


def test_any_text_prints_in_an_ascii_locale(folder):
    result = subprocess.run(
        [COMMAND, "generate", folder, PROMPT, "--temperature=2", "--seed=0", "--ignore-eos"],
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "ascii"},
    )
    assert (result.returncode, b"?" in result.stdout) == (0, True)


def test_a_chat_refuses_a_line_that_is_not_text_and_goes_on(folder):
    result = subprocess.run(
        [COMMAND, "chat", folder, "--max-tokens=2", "--logit-bias=64=99"],
        input=b"one\r\ncaf\xe9\nthree",
        capture_output=True,
        env=os.environ | {"PYTHONIOENCODING": "utf-8"},
    )
    assert (result.returncode, result.stdout) == (1, b"aa\naa\n")
    assert (b"not valid Unicode" in result.stderr, b"Traceback" in result.stderr) == (True, False)


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs a device that is always full")
def test_a_full_disk_gives_one_message(folder):
    with open("/dev/full", "wb") as full:
        command = [COMMAND, "generate", folder, PROMPT, "--max-tokens=2"]
        result = subprocess.run(command, stdout=full, stderr=subprocess.PIPE, text=True)
    assert result.returncode != 0
    assert ("No space left" in result.stderr, "Traceback" in result.stderr) == (True, False)


def test_ctrl_c_is_quiet(folder):
    with start_long_generation(folder) as process:
        process.send_signal(signal.SIGINT)
        assert (process.communicate(timeout=60)[1], process.returncode) == (b"", 130)


def test_a_closed_pipe_is_quiet(folder):
    with start_long_generation(folder) as process:
        process.stdout.close()
        assert process.stderr.read() == b""


@pytest.fixture
def chat(run, folder, monkeypatch):
    """Types lines into a chat. Gives what `run` does, and the messages of each turn."""
    turns, stream = [], tw.llm.Model.stream
    monkeypatch.setattr(
        tw.llm.Model, "stream", lambda model, x, **more: turns.append(x) or stream(model, x, **more)
    )

    def chat(lines, *options, encoding="utf-8"):
        monkeypatch.setattr(sys, "stdin", piped(lines.encode(encoding)))
        # Token 64 is the letter a.
        return *run("chat", folder, "--max-tokens=5", "--logit-bias=64=99", *options), turns

    return chat


def test_a_chat_keeps_its_history_and_ends_with_its_input(chat):
    status, output, errors, turns = chat("Hello\n\nAgain\n", "--system=Be brief.")
    assert (status, output) == (0, "aaaaa\n" * 2)
    assert [m["content"] for m in turns[1]] == ["Be brief.", "Hello", "aaaaa", "Again"]
    assert [m["role"] for m in turns[1]] == ["system", "user", "assistant", "user"]
    assert (errors.count("tokens/s"), errors.count(", 0 of them cached")) == (2, 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_chat_reads_a_file_as_people_save_it(chat, encoding):
    *_, turns = chat("Привет\r\n \r\n言葉", encoding=encoding)
    assert [m["content"] for m in turns[1]] == ["Привет", "aaaaa", "言葉"]


def test_a_prompt_from_a_saved_file_is_the_one_that_was_typed(run, folder, monkeypatch):
    flags, saved = ["--max-tokens=9", "--temperature=1", "--seed=0"], "\ufeff¿Qué\r\n\r\n言葉\r\n"
    expected = run("generate", folder, "¿Qué\n\n言葉", *flags)
    # A shell drops the last line feed.
    assert run("generate", folder, saved[:-1], *flags) == expected
    for encoding in ("utf-8", "utf-16-le"):
        monkeypatch.setattr(sys, "stdin", piped(saved.encode(encoding)))
        assert run("generate", folder, "-", *flags) == expected


def test_a_batch_that_answers_no_line_fails(run, folder, tmp_path):
    (tmp_path / "in.csv").write_text("id,prompt\n1,Hello\n")
    assert "No line of" in run("batch", folder, tmp_path / "in.csv", tmp_path / "out")[0]


def test_a_chat_forgets_its_oldest_turns_and_survives_a_message_that_is_too_long(chat):
    lines = "one\ntwo\n" + "x" * 200 + "\nthree\nfour\nfive\n"
    status, output, errors, turns = chat(lines, "--system=S", "--context=120")
    assert (status, output) == (1, "aaaaa\n" * 5)
    assert ("forgotten" in errors, errors.count("Error: The prompt has")) == (True, 1)
    assert [m["content"] for m in turns[3]][1::2] == ["one", "two", "three"]
    contents = [m["content"] for m in turns[-1]]
    assert (contents[0], "one" in contents, contents[-1]) == ("S", False, "five")


def test_ctrl_c_stops_a_reply_and_not_the_chat(chat, monkeypatch):
    steps, run = iter(range(1000)), Runner.run

    def interrupt_the_third(runner, chunks):
        if next(steps) == 2:
            raise KeyboardInterrupt
        return run(runner, chunks)

    monkeypatch.setattr(Runner, "run", interrupt_the_third)
    status, output, errors, turns = chat("Hello\nAgain\n", "--no-speculate")
    assert (status, output, turns[1][1]["content"]) == (0, "aa\naaaaa\n", "aa")
    assert (errors.count("stopped"), errors.count(", 0 of them cached")) == (1, 1)


def test_devices_lists_every_registered_device(run):
    status, output, _ = run("devices")
    listed = [line.split()[0] for line in output.partition("\n\n")[0].splitlines()[1:]]
    ids = tw.runtime.DeviceRegistry.instance().list_device_ids()
    assert (status, listed) == (0, list(map(str, ids)))


def test_an_absent_back_end_gives_its_reason_when_listed_and_when_asked_for(
    run, folder, monkeypatch
):
    def discover():
        raise tw.DeviceError("There is no driver. Install npu-driver.")

    registry = tw.runtime.DeviceRegistry()
    registry.register_backend("NPU", ["npu"], discover)
    monkeypatch.setattr(tw.runtime.DeviceRegistry, "instance", lambda: registry)
    monkeypatch.setenv("TILEWORK_DEVICE", "npu")
    assert "NPU There is no driver. Install npu-driver." in " ".join(run("devices")[1].split())
    assert "Install npu-driver" in run("generate", folder, PROMPT)[0]


def test_ops_lists_the_operations_of_a_model(run):
    status, output, _ = run("ops")
    assert status == 0
    assert {"linear", "attend_pages", "sample_within"} <= set(output.split())


def test_explain_shows_the_kernels_and_converts_no_weights(run, folder, monkeypatch):
    monkeypatch.setattr("tilework.llm.conversion.convert", None)
    status, output, _ = run("explain", folder, "--weights", "int4")
    assert status == 0
    assert {"linear", "attend_pages", "Variant", "Fusion", "--stage"} <= set(output.split())


@pytest.mark.slow
@pytest.mark.parametrize(
    "stage", ["graph", "optimized", "memory", "tile", "loop", "llvm", "assembly"]
)
def test_explain_shows_each_stage(run, folder, stage):
    status, output, _ = run("explain", folder, "--stage", stage)
    assert (status, len(output.splitlines()) > 3) == (0, True)


def test_explain_takes_the_devices_stages_and_a_variant(run, folder):
    on_gpu = ["explain", folder, "--device", simulated("opencl")]
    assert "__kernel" in run(*on_gpu, "--stage=source")[1]
    assert "tile, loop, source" in run(*on_gpu, "--stage=llvm")[0]
    assert "matrix" in run(*on_gpu, "--variant=matrix")[1].split()


def test_explain_shows_one_kernel(run, folder):
    kernel = run("explain", folder)[1].splitlines()[1].split()[0]
    one, every = (run("explain", folder, "--stage=tile", *o)[1] for o in (["--kernel", kernel], []))
    assert one in every != one


@pytest.mark.parametrize("option", ["--stage", "--kernel", "--variant"])
def test_explain_lists_the_choices_after_a_wrong_one(run, folder, option):
    message, _, _ = run("explain", folder, option, "nonsense")
    assert "nonsense" in message
    assert "Use one of" in message

"""Whole runs, on a tiny model. Most have the same shapes, and so share their Programs."""

import errno
import hashlib
import itertools
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
import torch
from checkpoints import reference_model
from scarcity import only_free

import tilework as tw
from tilework.cli import main
from tilework.formats.hub import open_checkpoint
from tilework.train.examples import Encoder
from tilework.train.plan import Plan
from tilework.train.settings import parse_settings

COMMAND = Path(sys.executable).with_name("tilework")
LINES = [
    {"messages": [{"role": "user", "content": f"{n}?"}, {"role": "assistant", "content": "Arr!"}]}
    for n in range(20)
]
RUN = {"steps": 40, "batch_size": 2, "learning_rate": 0.01, "weight_decay": 0.1}
FLAGS = ["--steps", "40", "--batch-size", "2", "--learning-rate", "0.01", "--weight-decay", "0.1"]


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    path = tmp_path_factory.mktemp("data") / "data.jsonl"
    path.write_text("\n".join(map(json.dumps, LINES)))
    return path


@pytest.fixture(scope="module")
def finished(llama, data, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished")
    return out, tw.train.finetune(llama, data, out, **RUN)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


def stop_after(step):
    def on_step(report):
        if len(report.losses) == step:
            raise KeyboardInterrupt

    return on_step


@pytest.fixture
def stopped(llama, data, tmp_path):
    with pytest.raises(KeyboardInterrupt):
        tw.train.finetune(llama, data, tmp_path, checkpoint_every=3, on_step=stop_after(7), **RUN)
    return tmp_path


def answer(folder, **options):
    done = tw.llm.load(folder, **options).generate(
        [{"role": "user", "content": "3?"}], max_tokens=9
    )
    return done.text, done.finish_reason


@pytest.mark.slow
def test_a_model_learns_to_reply_and_to_stop(finished):
    out, report = finished
    assert answer(out) == (" Arr!", "stop")
    assert (report.training_lines, report.held_out_lines, len(report.losses)) == (18, 2, 40)
    assert report.held_out_losses[40] < 0.1 < 5 < report.held_out_losses[0]
    assert (out / "loss.png").read_bytes().startswith(b"\x89PNG")
    assert not (out / "checkpoint.safetensors").exists()


@pytest.mark.slow
def test_lora_resumes_and_learns_over_quantized_weights(llama, data, tmp_path):
    options = RUN | {"steps": 60, "lora": True, "weights": "int4", "precision": "bf16"}
    expected = tw.train.finetune(llama, data, tmp_path / "whole", **options)
    tmp_path /= "resumed"
    with pytest.raises(KeyboardInterrupt):
        tw.train.finetune(
            llama, data, tmp_path, checkpoint_every=5, on_step=stop_after(7), **options
        )
    report = tw.train.finetune(llama, data, tmp_path, **options)
    assert report == expected
    assert report.held_out_losses[60] < report.held_out_losses[0] / 4
    assert answer(tmp_path, weights="int4") == (" Arr!", "stop")


@pytest.mark.slow
def test_accumulation_clipping_decay_and_warmup_are_pytorchs(llama, tmp_path):
    lines = [*LINES[:8], *({"text": "Yo ho " * n} for n in range(1, 5))]
    options = {"steps": 5, "batch_size": 2, "accumulate": 2, "learning_rate": 1e-3, "warmup": 2}
    options |= {"schedule": "linear", "weight_decay": 5.0, "clip": 0.5, "held_out": 0}
    report = tw.train.finetune(llama, lines, tmp_path, **options)

    corpus = Encoder(open_checkpoint(llama), 259, np.datetime64(0, "s").item()).read(lines, 99)
    model, losses = reference_model(llama), []
    groups = [
        {"params": [x for x in model.parameters() if x.ndim == ndim], "weight_decay": decay}
        for ndim, decay in [(1, 0.0), (2, 5.0)]
    ]
    adam = torch.optim.AdamW(groups, 1e-3)
    rates = torch.optim.lr_scheduler.LambdaLR(adam, [0.5, 1, 1, 2 / 3, 1 / 3, 0].__getitem__)
    for batches in Plan(corpus.lines, parse_settings(options)):
        examples = [x for batch in batches for x in batch]
        total = 0
        for x in examples:
            ids = torch.from_numpy(x.tokens).long()[None]
            total += model(ids, labels=ids.where(torch.tensor(x.is_target), -100)).loss * x.targets
        (loss := total / sum(x.targets for x in examples)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5)
        for finish in (adam.step, adam.zero_grad, rates.step):
            finish()
        losses.append(loss.item())
    np.testing.assert_allclose(report.losses, losses, atol=1e-4)
    trained = reference_model(tmp_path).state_dict()
    torch.testing.assert_close(trained, model.state_dict(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_a_run_that_is_interrupted_and_killed_resumes_to_the_same_bits(llama, data, tmp_path):
    flags = [*FLAGS, "--steps", "400", "--checkpoint-every", "1"]
    out, checkpoint = tmp_path / "out", tmp_path / "out" / "checkpoint.safetensors"
    options = RUN | {"steps": 400}
    expected = tw.train.finetune(llama, data, tmp_path / "whole", **options)
    for number, status in [(signal.SIGINT, 130), (signal.SIGKILL, -9)]:
        before = checkpoint.exists() and checkpoint.stat().st_mtime_ns
        process = subprocess.Popen(
            [COMMAND, "finetune", llama, data, "--out", out, *flags],
            stderr=subprocess.PIPE,
            text=True,
            # A shell starts background jobs with Ctrl-C ignored, and children inherit that.
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
        )
        while (checkpoint.exists() and checkpoint.stat().st_mtime_ns) == before:
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.002)
        process.send_signal(number)
        said = process.communicate()[1]
        assert process.returncode == status
        assert "Traceback" not in said
    assert "Resuming after step" in said

    assert tw.train.finetune(llama, data, out, threads=1, **options) == expected
    own, whole = contents(out), contents(tmp_path / "whole")
    assert own.keys() == whole.keys()
    assert own["model.safetensors"] == whole["model.safetensors"]


@pytest.mark.parametrize(("step", "presses", "saved"), [(7, 1, 8), (7, 2, 5), (39, 1, 40)])
def test_one_ctrl_c_loses_no_step(llama, data, tmp_path, finished, request, step, presses, saved):
    def press(report):
        for _ in range(presses * (len(report.losses) == step)):
            signal.raise_signal(signal.SIGINT)

    before, steps = signal.signal(signal.SIGINT, signal.default_int_handler), []
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, before))
    with pytest.raises(KeyboardInterrupt):
        tw.train.finetune(llama, data, tmp_path, checkpoint_every=5, on_step=press, **RUN)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler
    tw.train.finetune(llama, data, tmp_path, on_step=lambda x: steps.append(len(x.losses)), **RUN)
    assert min(steps, default=40) == saved
    assert contents(tmp_path)["model.safetensors"] == contents(finished[0])["model.safetensors"]


def test_a_disk_that_fills_at_any_file_leaves_a_run_that_resumes(
    llama, data, tmp_path, finished, monkeypatch
):
    """Each attempt gets one file further, in the folder that the last one left."""
    sync = os.fsync
    for allowed in itertools.count():
        counter = itertools.count(-allowed)

        def fill(descriptor, counter=counter):
            if next(counter) >= 0:
                raise OSError(errno.ENOSPC, "No space left on device")
            sync(descriptor)

        monkeypatch.setattr(os, "fsync", fill)
        try:
            report = tw.train.finetune(llama, data, tmp_path, checkpoint_every=39, **RUN)
            break
        except tw.FileError as error:
            assert "Free some space" in str(error)
    own, whole = contents(tmp_path), contents(finished[0])
    assert (allowed > 5, report, own.keys()) == (True, finished[1], whole.keys())
    assert own["model.safetensors"] == whole["model.safetensors"]


def test_another_run_is_refused_and_the_stopped_one_goes_on(llama, data, stopped, finished):
    before = contents(stopped)
    with pytest.raises(tw.FileError, match="started with other data"):
        tw.train.finetune(llama, LINES[1:], stopped, **RUN)
    with pytest.raises(tw.FileError, match=r"started with learning_rate 0\.01"):
        tw.train.finetune(llama, data, stopped, **RUN | {"learning_rate": 0.02})
    with pytest.raises(tw.FileError, match="started with another model"):
        tw.train.finetune(finished[0], data, stopped, **RUN)
    assert contents(stopped) == before

    steps = []
    tw.train.finetune(llama, LINES, stopped, on_step=lambda x: steps.append(len(x.losses)), **RUN)
    assert steps == list(range(6, 41))
    assert contents(stopped)["model.safetensors"] == contents(finished[0])["model.safetensors"]


def test_a_stopped_run_has_the_layout_of_version_1(llama, stopped):
    """Later releases must resume it. A change here needs a new version, and a reader of this."""
    record = json.loads((stopped / "training.json").read_text())
    assert record.keys() == {"version", "started", "settings", "model", "data", "report"}
    assert (record["version"], record["report"]) == (1, None)
    assert record["settings"] == {
        "lora": False, "rank": 16, "alpha": None, "targets": None, "weights": "auto",
        "precision": "fp32", "epochs": 3.0, "accumulate": 1, "warmup": None, "schedule": "cosine",
        "clip": 1.0, "max_length": None, "held_out": None, "seed": 0, **RUN,
    }  # fmt: skip
    config = repr(json.loads((llama / "config.json").read_text())).encode()
    weights = (llama / "model.safetensors").read_bytes()
    assert record["model"] == hashlib.sha256(config + weights).hexdigest()
    assert record["data"] == "78b8556cb7d7926078d72fe62afaecf547421ad179e6783ebbd3508348d7d547"

    checkpoint = stopped / "checkpoint.safetensors"
    metadata = tw.load_metadata(checkpoint)
    assert metadata["version"] == "1"
    assert json.loads(metadata["report"]).keys() == {
        "steps", "trainable_parameters", "training_lines", "held_out_lines", "long_lines",
        "losses", "held_out_losses",
    }  # fmt: skip
    names = {f"model.{name}" for name in tw.load(llama / "model.safetensors")}
    moments = [f"{slot}.{name}" for slot in ("exp_avg", "exp_avg_sq") for name in names]
    state = {f"optimizer.{name}" for name in ("step", "lr", "groups.0.lr", *moments)}
    assert tw.load(checkpoint).keys() == names | state


def test_a_finished_run_is_not_repeated(llama, data, finished):
    out, report = finished
    before = contents(out)
    assert tw.train.finetune(llama, data, out, on_step=stop_after(0), **RUN) == report
    assert contents(out) == before


def test_a_finished_run_whose_weights_are_gone_is_repeated(llama, data, finished, tmp_path):
    out = shutil.copytree(finished[0], tmp_path / "out")
    (out / "model.safetensors").unlink()
    assert tw.train.finetune(llama, data, out, **RUN) == finished[1]
    assert contents(out) == contents(finished[0])


@pytest.mark.parametrize(
    "text", ['{"version": 1, "notes": "mine"}', '{"text": "a"}\n{"text": "b"}']
)
def test_another_file_with_the_records_name_is_left_alone(llama, data, tmp_path, text):
    (tmp_path / "training.json").write_text(text)
    with pytest.raises(tw.FileError, match="not the record of a fine-tuning run"):
        tw.train.finetune(llama, data, tmp_path, **RUN)
    assert contents(tmp_path) == {"training.json": text.encode()}


def test_a_file_managers_notes_leave_a_folder_empty(llama, data, finished, tmp_path):
    (tmp_path / ".DS_Store").touch()
    assert tw.train.finetune(llama, data, tmp_path, **RUN) == finished[1]


def test_a_folder_that_holds_something_else_is_left_alone(llama, data):
    before = contents(llama)
    with pytest.raises(tw.FileError, match="no fine-tuning run"):
        tw.train.finetune(llama, data, llama)
    with pytest.raises(tw.FileError, match="Not a directory"):
        tw.train.finetune(llama, data, data)
    assert contents(llama) == before


def test_two_runs_do_not_share_a_folder(llama, data, tmp_path):
    with pytest.raises(tw.FileError, match="Another run"):
        tw.train.finetune(
            llama, data, tmp_path, progress=lambda stage, _: intrude(stage, llama, data, tmp_path)
        )


def intrude(stage, *arguments):
    if stage == "Reading the weights":
        tw.train.finetune(*arguments)


def test_a_damaged_or_newer_checkpoint_is_an_error(llama, data, stopped):
    path = stopped / "checkpoint.safetensors"
    tw.save(path, tw.load(path), metadata={"version": "2"})
    with pytest.raises(tw.FormatError, match="format version 2"):
        tw.train.finetune(llama, data, stopped, **RUN)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(tw.FormatError, match="damaged"):
        tw.train.finetune(llama, data, stopped, **RUN)


def test_a_run_that_diverges_keeps_its_last_good_checkpoint(llama, data, tmp_path):
    # Each step multiplies the matrices by a thousand.
    options = RUN | {"weight_decay": 1e5, "checkpoint_every": 1}
    with pytest.raises(tw.NumericalError, match="lower learning rate") as error:
        tw.train.finetune(llama, data, tmp_path, **options)
    path = tmp_path / "checkpoint.safetensors"
    assert all(np.isfinite(x.numpy()).all() for x in tw.load(path).values())
    saved = json.loads(tw.load_metadata(path)["report"])["losses"]
    assert f"after step {len(saved) + 1}," in str(error.value)
    assert not (tmp_path / "model.safetensors").exists()


def test_a_run_that_cannot_fit_is_refused_before_it_starts(llama, data, tmp_path):
    with (
        only_free(tw.runtime.get_device(), 10**6),
        pytest.raises(tw.OutOfMemoryError, match="LoRA"),
    ):
        tw.train.finetune(llama, data, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_missing_plotting_library_costs_only_the_plot(llama, data, tmp_path, monkeypatch):
    monkeypatch.delitem(sys.modules, "tilework.train.plot", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.warns(UserWarning, match="Install matplotlib"):
        tw.train.finetune(llama, data, tmp_path, **RUN)
    assert (tmp_path / "config.json").exists()


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--steps 0", "steps is 0"),
        ("--steps 1 --epochs 1", "Leave one out"),
        ("--epochs 1e9", "below 10,000"),
        ("--steps 99999999999999999999", "steps is 9"),
        ("--weights int4", "only for LoRA"),
        ("--lora --targets query", "no layer 'query'.*q_proj"),
        ("--learning-rate nan", "learning_rate is nan"),
        ("--held-out 1", "held_out is 1"),
        ("--max-length 9999", "at most 1,024"),
        ("--max-length 4", "Raise max_length"),
        ("--precision fp8", "fp32, bf16"),
    ],
)
def test_a_mistake_gives_one_message_and_no_folder(
    llama, data, tmp_path, monkeypatch, flags, message
):
    arguments = ["tilework", "finetune", llama, data, "--out", tmp_path / "out", *flags.split()]
    monkeypatch.setattr(sys, "argv", list(map(str, arguments)))
    with pytest.raises(SystemExit, match=message):
        main()
    assert not (tmp_path / "out").exists()


def test_the_command_reports_progress_and_long_lines_on_stderr(
    llama, tmp_path, monkeypatch, capsys
):
    lines = [*LINES, {"messages": [{"role": "user", "content": "?" * 99}, *LINES[0]["messages"]]}]
    (data := tmp_path / "data.jsonl").write_text("\n".join(map(json.dumps, lines)))
    arguments = ["tilework", "finetune", llama, data, "--out", tmp_path / "out", *FLAGS]
    monkeypatch.setattr(sys, "argv", [*map(str, arguments), "--max-length", "64", "--json"])
    with pytest.raises(SystemExit, match="0"):
        main()
    out, err = capsys.readouterr()
    assert json.loads(out)["long_lines"] == 1
    assert re.search(r"left out.* 1 of the lines \(21\)", err)
    assert "Step 40 of 40" in err

"""`finetune`: from a model and lines of text to a folder that holds the trained model."""

import hashlib
import itertools
import math
import os
import time
import warnings
from collections.abc import Callable
from datetime import datetime
from pathlib import Path
from typing import Unpack

from tilework import settings as environment
from tilework.errors import ArgumentError, NumericalError
from tilework.formats.checkpoint import Checkpoint
from tilework.ir import evaluate
from tilework.llm.loading import check_progress
from tilework.llm.options import Progress, check_flag, check_integer
from tilework.runtime import default_device, get_device
from tilework.tensor.tensor import DeviceLike
from tilework.train import memory
from tilework.train.data import Data
from tilework.train.examples import Corpus, Encoder
from tilework.train.folder import FORMAT_VERSION, PLOT, Record, Report, RunFolder
from tilework.train.loading import Blueprint
from tilework.train.model import Trainable
from tilework.train.plan import Plan, digest
from tilework.train.settings import Arguments, Settings, parse_settings
from tilework.train.stopping import Stopping
from tilework.train.trainer import Trainer, Training

_MAX_LENGTH = 2048


def finetune(
    name: str | os.PathLike[str],
    data: Data,
    out: str | os.PathLike[str],
    *,
    revision: str | None = None,
    device: DeviceLike = None,
    threads: int | None = None,
    recompute: bool | None = None,
    checkpoint_every: int | None = None,
    progress: Progress | None = None,
    on_step: Callable[[Report], object] | None = None,
    make_trainer: Callable[[Trainable, Settings, Plan], Training] | None = None,
    **options: Unpack[Arguments],
) -> Report:
    """Train a model on texts or conversations. The same call resumes a run that was stopped.

    Args:
        data: A file of JSON lines, each with a `text` or `messages`, or a list of such objects.
        out: A folder that is new or empty, or that holds this run.
        recompute: Whether to run each layer twice, which saves memory. By default, if it must.
        checkpoint_every: In steps. By default it goes by the clock.
        progress: Is told of each slow stage.
        on_step: Is given the report so far, before the first step and after each.
        make_trainer: Gives what takes the steps, in place of this process, as a cluster does.
        options: See `Settings`. Only these must be the same for a run to resume.
    """
    settings, device, progress = (
        parse_settings(options),
        get_device(device),
        check_progress(progress),
    )
    threads, checkpoint_every = (
        None if value is None else check_integer(option, value, 1)
        for option, value in [("threads", threads), ("checkpoint_every", checkpoint_every)]
    )
    check_flag("recompute", recompute or False)
    if not isinstance(out, str | os.PathLike) or not os.fspath(out):
        raise ArgumentError(f"out is {out!r}. Give the path of a folder.")
    folder = RunFolder(Path(os.path.expanduser(out)))
    started = earlier.started if (earlier := folder.record()) else datetime.now()

    blueprint = Blueprint(name, revision, settings)
    progress("Checking the data", None)
    corpus = _read_corpus(blueprint, data, started)
    plan = Plan(corpus.lines, settings)
    model_digest = _digest_model(blueprint.checkpoint)
    record = Record(FORMAT_VERSION, started, settings, model_digest, digest(corpus.lines))
    folder.check(record)
    recompute = memory.must_recompute(blueprint, plan.room, device, recompute)

    with (
        folder.claimed(record) as record,
        default_device(device),
        environment.thread_limit(threads),
        Stopping(progress) as stopping,
    ):
        if record.report is not None:
            progress("This run has finished already", None)
            folder.remove_checkpoint()
            return record.report
        model = blueprint.build(device, progress, recompute=recompute)
        trainer: Training = (
            make_trainer(model, settings, plan)
            if make_trainer
            else Trainer(model, settings, plan.steps, plan.room)
        )
        count = sum(evaluate(x.size, {}) for x in model.trainable_parameters().values())
        long_lines = len(corpus.split + corpus.cut + corpus.left_out)
        report = Report(plan.steps, count, plan.training_lines, plan.held_out_lines, long_lines)
        if saved := folder.load_checkpoint():
            trainer.restore(saved[0])
            report, saved = saved[1], None
            progress(f"Resuming after step {len(report.losses):,}", None)

        progress("Compiling the model", None)
        _train(
            trainer,
            plan,
            report,
            folder,
            _Clock(checkpoint_every),
            stopping,
            on_step or (lambda _: None),
        )
        progress("Saving", None)
        trainer.model.save(folder.path, end_tokens=corpus.end_tokens)
        _save_plot(folder, report)
        folder.finish(record, report)
    return report


def _read_corpus(blueprint: Blueprint, data: Data, started: datetime) -> Corpus:
    context = blueprint.model.geometry.context
    length = blueprint.settings.max_length or min(_MAX_LENGTH, context)
    if length > context:
        raise ArgumentError(
            f"max_length is {length:,}, but this model takes at most {context:,} tokens. Lower it."
        )
    corpus = Encoder(blueprint.checkpoint, blueprint.vocabulary, started).read(data, length)
    for note in corpus.notes(length):
        warnings.warn(note, stacklevel=3)
    return corpus


def _digest_model(checkpoint: Checkpoint) -> str:
    """Of contents, so that a model may be moved or downloaded again while a run is stopped."""
    total = hashlib.sha256(repr(checkpoint.config(dict)).encode())
    for path in checkpoint.weight_files():
        with path.open("rb") as file:
            hashlib.file_digest(file, lambda: total)
    return total.hexdigest()


class _Clock:
    """Says when a checkpoint is due."""

    def __init__(self, steps: int | None) -> None:
        self._steps, self._cost = steps, 0.0
        self._start = self._last = time.monotonic()

    def is_due(self, step: int) -> bool:
        if self._steps is not None:
            return step % self._steps == 0
        # A stop loses a tenth of the run or ten minutes, unless saving would take over 5% of it.
        now = time.monotonic()
        return now - self._last > max(10, min((now - self._start) / 10, 600), 20 * self._cost)

    def time(self, save: Callable[[], None]) -> None:
        start = time.monotonic()
        save()
        self._last = time.monotonic()
        self._cost = self._last - start


def _train(
    trainer: Training,
    plan: Plan,
    report: Report,
    folder: RunFolder,
    clock: _Clock,
    stopping: Stopping,
    on_step: Callable[[Report], object],
) -> None:
    done = len(report.losses)
    if not done and plan.measures_after(0):
        report.held_out_losses[0] = _finite(trainer.measure(plan.held_out), 0)
    on_step(report)
    for step, batches in enumerate(itertools.islice(plan, done, None), done + 1):
        report.losses.append(_finite(trainer.step(batches), step - 1))
        stopping.has_unsaved_work = True
        if plan.measures_after(step):
            report.held_out_losses[step] = _finite(trainer.measure(plan.held_out), step)
        if step == plan.steps or stopping.is_asked or clock.is_due(step):
            # A step's loss says nothing of the weights that the step leaves.
            _finite(trainer.measure(batches[:1]) if trainer.is_finite() else math.nan, step)
            if step < plan.steps:
                clock.time(lambda: folder.save_checkpoint(trainer.state(), report))
                stopping.has_unsaved_work = False
                if stopping.is_asked:
                    raise KeyboardInterrupt
        on_step(report)


def _finite(loss: float, done: int) -> float:
    if math.isfinite(loss):
        return loss
    if not done:
        raise NumericalError(f"The loss is {loss} before any step. Check the model's weights.")
    raise NumericalError(
        f"The loss is {loss} after step {done:,}, so the run has stopped and saved nothing more. "
        "Start a run with a lower learning rate."
    )


def _save_plot(folder: RunFolder, report: Report) -> None:
    try:
        from tilework.train.plot import loss_plot
    except ImportError as error:
        warnings.warn(f"There is no loss plot: {error}. Install matplotlib.", stacklevel=3)
    else:
        folder.write(PLOT, loss_plot(report))

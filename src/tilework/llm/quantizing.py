"""`quantize`: a model, calibrated more thoroughly than a load has time for, as a new folder."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import accumulate
from pathlib import Path
from typing import Any, TypeAlias

from tilework.errors import ArgumentError, FileError, TileworkError
from tilework.formats.checkpoint import CONFIG, WEIGHTS
from tilework.llm.loading import check_progress, load, open_model
from tilework.llm.modes import WEIGHT_MODES, parse_weights
from tilework.llm.options import Progress, check_integer, read_defaults
from tilework.runtime import default_device
from tilework.writing import PARTIAL, staging, unwritable

PathLike: TypeAlias = str | os.PathLike[str]

CALIBRATION_TOKENS = 16384
# Holds a finished model's files while they are moved, one at a time, into a folder that existed.
_COMPLETE = ".complete"


@dataclass(frozen=True)
class QuantizationReport:
    """The new model beside the original in FP32, on text that was held out from calibration."""

    weight_bytes: int
    original_bytes: int
    # The mean over the held-out tokens, in nats.
    kl_divergence: float
    perplexity: float
    original_perplexity: float
    calibration_tokens: int
    held_out_tokens: int


@default_device("cpu")
def quantize(
    name: PathLike,
    out: PathLike,
    *,
    weights: str = "int4",
    calibration: PathLike | Sequence[PathLike] | None = None,
    tokens: int = CALIBRATION_TOKENS,
    revision: str | None = None,
    progress: Progress | None = None,
) -> QuantizationReport:
    """Write a folder that `load` runs with its values unchanged. It is never left half written.

    Args:
        out: A folder that is empty or does not exist yet.
        weights: As for `load`.
        calibration: Files of text like that which the model will see: plain, or JSON or JSON lines
            of strings or of objects with a `text` or `messages`. Tilework's own sample follows it.
        tokens: The most tokens to calibrate on. Time and memory grow with it.
        revision: A branch, tag or commit on the hub.
        progress: Is told of each slow stage.
    """
    import tilework.tensor as tw
    from tilework.llm.calibration.divergence import compare
    from tilework.llm.calibration.source import Source
    from tilework.llm.calibration.text import hold_out, read_documents, sample_documents
    from tilework.llm.conversion import THOROUGH, convert, widen_narrowest
    from tilework.llm.tracing import weight_types

    mode, tokens = WEIGHT_MODES[parse_weights(weights)], check_integer("tokens", tokens, 1)
    progress = check_progress(progress)
    if not isinstance(out, str | os.PathLike):
        raise ArgumentError(f"out is {out!r}. Give the path of a new folder.")
    target, paths = Path(os.path.realpath(os.path.expanduser(out))), _paths(calibration)
    documents = [document for path in paths for document in read_documents(path)]
    with _new_folder(target) as folder:
        source = Source(open_model(name, revision))
        # What `load` would refuse in the new folder should show before the work.
        read_defaults(source.checkpoint)
        own = source.sequences(documents if paths else sample_documents(), 2 * tokens + 2048)
        sequences, held_out = hold_out(own)
        if paths:
            sequences += source.sequences(sample_documents(), tokens)
        types = widen_narrowest(source, weight_types(source.model, source.stored, mode))
        sequences = _first_tokens(sequences, tokens)

        tensors = {}
        for key, x in convert(source, types, sequences, THOROUGH):
            tensors[key] = x.T if source.is_transposed(key, x.dtype) else x
            progress("Quantizing", len(tensors) / len(types))
        tw.save(folder / WEIGHTS, {key: tensors.pop(key) for key in types})
        for file, data in source.checkpoint.small_files().items():
            (folder / file).write_bytes(data)

    model = load(target, device="cpu", progress=progress)
    progress("Comparing it with the original", None)
    return QuantizationReport(
        model.weight_bytes,
        sum(stored.nbytes for stored in source.stored.values()),
        *compare(source, model, held_out),
        calibration_tokens=sum(map(len, sequences)),
        held_out_tokens=sum(map(len, held_out)),
    )


def _paths(calibration: object) -> list[Path]:
    given: Any = calibration if isinstance(calibration, list | tuple) else [calibration]
    if calibration is not None and not all(isinstance(x, str | os.PathLike) for x in given):
        raise ArgumentError(
            f"calibration is {calibration!r}. Give a file's path, or a list of them."
        )
    return [] if calibration is None else [Path(os.path.expanduser(path)) for path in given]


def _first_tokens(sequences: list[list[int]], count: int) -> list[list[int]]:
    starts = accumulate(map(len, sequences), initial=0)
    return [
        x[: count - start] for x, start in zip(sequences, starts, strict=False) if start < count
    ]


@contextmanager
def _new_folder(path: Path) -> Iterator[Path]:
    """A hidden folder, whose files go to `path` once they are complete."""
    # One that exists is filled and not replaced: it may be a mount, or the working directory.
    exists = os.path.lexists(path)
    try:
        if os.path.isdir(path / _COMPLETE):
            _move_in(path)
        if exists and (not path.is_dir() or _is_used(path)):
            raise FileError(f"{path} already exists. Remove it, or name a new folder.")
        with staging(path if exists else path.parent, path.name) as partial:
            partial.mkdir(parents=True)
            yield partial
            for file in partial.iterdir():
                with file.open("r+b") as opened:
                    os.fsync(opened.fileno())
            if not exists:
                partial.rename(path)
            elif _is_used(path):
                raise FileError(f"Cannot write {path}: it is no longer empty. Name a new folder.")
            else:
                partial.rename(path / _COMPLETE)
                _move_in(path)
    except TileworkError:
        raise
    except OSError as error:
        raise unwritable(path, error) from error


def _is_used(folder: Path) -> bool:
    return any(not entry.match(f".*{PARTIAL}") for entry in folder.iterdir())


def _move_in(folder: Path) -> None:
    """Nothing loads a folder before it has its config. If this is cut short, it may be repeated."""
    for file in sorted((folder / _COMPLETE).iterdir(), key=lambda file: file.name == CONFIG):
        file.rename(folder / file.name)
    (folder / _COMPLETE).rmdir()

"""The folder of a run: what it was started with, its checkpoint, and at last its report."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from datetime import datetime
from pathlib import Path
from typing import TypeVar

import filelock
import msgspec

import tilework.tensor as tw
from tilework.errors import FileError, FormatError
from tilework.formats.adapters import ADAPTER_WEIGHTS
from tilework.formats.checkpoint import WEIGHTS
from tilework.formats.text_files import parse_json, read_text
from tilework.tensor import Tensor
from tilework.train.settings import Settings
from tilework.writing import PARTIAL, replacing, unwritable

T = TypeVar("T")

FORMAT_VERSION = 1
RECORD = "training.json"
CHECKPOINT = "checkpoint.safetensors"
PLOT = "loss.png"
_LOCK = ".training.lock"
# File managers write these into a folder that is only looked at.
_LITTER = (".DS_Store", "Thumbs.db", "desktop.ini")


class Report(msgspec.Struct):
    """A run so far. A loss is the mean over the target tokens, in nats."""

    steps: int
    trainable_parameters: int
    training_lines: int
    held_out_lines: int
    # How many had more than `max_length` tokens.
    long_lines: int
    # Of each step that is done, before its update.
    losses: list[float] = []
    # By the number of steps that were done.
    held_out_losses: dict[int, float] = {}


class _Version(msgspec.Struct):
    version: int


class Record(_Version):
    started: datetime
    settings: Settings
    # Digests of the model's files and of the data's tokens.
    model: str
    data: str
    # Once the run has finished.
    report: Report | None = None

    def differences(self, other: "Record") -> list[str]:
        """What `other` was started with, where this one was not."""
        own, others = vars(self.settings), vars(other.settings)
        settings = [f"{name} {others[name]}" for name in own if own[name] != others[name]]
        model = ["another model"] if self.model != other.model else []
        # Another model or length makes other tokens of the same lines.
        return model + settings or (["other data"] if self.data != other.data else [])


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def record(self) -> Record | None:
        """That of the run whose work is here. A folder that holds anything else is an error."""
        try:
            names = {file.name for file in self._work()}
        except FileNotFoundError:
            return None
        except OSError as error:
            raise unwritable(self.path, error) from error
        if names and RECORD not in names:
            raise FileError(
                f"{self.path} holds {min(names)}, and no fine-tuning run. Name a new folder."
            )
        if not names:
            return None
        path = self.path / RECORD
        text = read_text(path)
        foreign = FileError(f"{path} is not the record of a fine-tuning run. Name a new folder.")
        _check_version(str(_parse(text, _Version, foreign).version), path)
        record = _parse(text, Record, foreign)
        if names.isdisjoint([WEIGHTS, ADAPTER_WEIGHTS]):
            # If it had finished, its result has been removed since.
            record.report = None
        # A run that has saved nothing has nothing to lose.
        return record if names != {RECORD} else None

    def _work(self) -> Iterator[Path]:
        files = self.path.iterdir()
        return (x for x in files if x.name not in (_LOCK, *_LITTER) and not x.match(f".*{PARTIAL}"))

    def check(self, record: Record) -> Record | None:
        """The record that is here, which must be of the same run."""
        found = self.record()
        if found and (differences := record.differences(found)):
            raise FileError(
                f"{self.path} holds a run that was started with {', '.join(differences)}. "
                "Give the same to resume it, or name a new folder."
            )
        return found

    @contextmanager
    def claimed(self, record: Record) -> Iterator[Record]:
        """Keeps other processes out. It gives the record that is here, or else writes this one."""
        lock = filelock.FileLock(self.path / _LOCK, timeout=0)
        try:
            self.path.mkdir(parents=True, exist_ok=True)
            lock.acquire()
        except filelock.Timeout:
            raise FileError(
                f"Another run is writing to {self.path}. Wait for it, or name a new folder."
            ) from None
        except OSError as error:
            raise unwritable(self.path, error) from error
        try:
            found = self.check(record)
            for left_by_a_kill in self.path.glob(f".*{PARTIAL}"):
                left_by_a_kill.unlink()
            if found is None or found.report is None:
                self._write_record(found or record)
            yield found or record
        finally:
            with suppress(OSError):
                (self.path / _LOCK).unlink()
            lock.release()

    def write(self, name: str, data: bytes) -> None:
        with replacing(self.path / name) as file:
            file.write(data)

    def _write_record(self, record: Record) -> None:
        self.write(RECORD, msgspec.json.format(msgspec.json.encode(record)))

    def save_checkpoint(self, state: Mapping[str, Tensor], report: Report) -> None:
        metadata = {"version": str(FORMAT_VERSION), "report": msgspec.json.encode(report).decode()}
        tw.save(self.path / CHECKPOINT, state, metadata=metadata)

    def load_checkpoint(self) -> tuple[dict[str, Tensor], Report] | None:
        path = self.path / CHECKPOINT
        if not path.exists():
            return None
        try:
            metadata = tw.load_metadata(path)
        except FormatError as error:
            raise FormatError(f"{path} is damaged. Remove it to start the run again.") from error
        _check_version(metadata.get("version"), path)
        return tw.load(path), parse_json(metadata["report"], Report, path)

    def finish(self, record: Record, report: Report) -> None:
        self._write_record(msgspec.structs.replace(record, report=report))
        self.remove_checkpoint()

    def remove_checkpoint(self) -> None:
        (self.path / CHECKPOINT).unlink(missing_ok=True)


def _parse(text: str, schema: type[T], refusal: FileError) -> T:
    try:
        return msgspec.json.decode(text, type=schema)
    except msgspec.DecodeError as error:
        raise refusal from error


def _check_version(version: str | None, path: Path) -> None:
    if version != str(FORMAT_VERSION):
        raise FormatError(
            f"{path} has format version {version}, not {FORMAT_VERSION}. "
            "Resume with the Tilework that wrote it, or name a new folder."
        )

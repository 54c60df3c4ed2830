"""The output file, and the journal beside it that proves which run its lines came from.

The journal has the run's settings, and then a digest of each line of input with its answer. An
entry is written before its answer, so however the process ends, every whole answer has one.
"""

import hashlib
import json
import os
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

import filelock

from tilework.errors import FileError
from tilework.writing import unwritable

JOURNAL = ".journal"


class Output:
    def __init__(self, path: Path, answers: BinaryIO, journal: BinaryIO) -> None:
        self._path, self._answers, self._journal = path, answers, journal

    def resume(self, settings: Mapping[str, object], lines: Iterator[tuple[int, str]]) -> int:
        """Take the lines that have their answers, and give their number.

        Nothing is changed unless all that the file holds comes from these lines and settings.
        """
        answers, journal = self._answers, self._journal
        header = json.dumps(settings, default=repr).encode() + b"\n"
        if not os.fstat(answers.fileno()).st_size:
            self._cut(0, 0)
            self._append(journal, header)
            return 0
        self._check_settings(json.loads(header), journal.readline())
        count, ends = 0, (0, journal.tell())
        while (answer := answers.readline()).endswith(b"\n"):
            number, line = next(lines, (None, ""))
            if number is None:
                raise self._refusal("has more answers than the input has lines")
            if journal.readline() != _entry(line, answer):
                raise self._refusal(
                    f"was edited at its line {count + 1:,}, "
                    f"or comes from an input whose line {number:,} was another"
                )
            count, ends = count + 1, (answers.tell(), journal.tell())
        self._cut(*ends)
        return count

    def write(self, line: str, answer: bytes) -> None:
        self._append(self._journal, _entry(line, answer))
        self._append(self._answers, answer)

    def _check_settings(self, own: dict[str, object], header: bytes) -> None:
        try:
            found = dict(json.loads(header))
        except (ValueError, TypeError):
            raise _foreign(self._path) from None
        differences = [
            "another model" if name == "model" else f"{name} {json.dumps(found.get(name))}"
            for name in own | found
            if found.get(name) != own.get(name)
        ]
        if differences:
            raise self._refusal(f"was started with {', '.join(differences)}")

    def _cut(self, *ends: int) -> None:
        for file, end in zip((self._answers, self._journal), ends, strict=True):
            file.truncate(end)

    def _append(self, file: BinaryIO, data: bytes) -> None:
        try:
            # Past the buffer, which would try a failed write again when it is closed.
            while data:
                data = data[os.write(file.fileno(), data) :]
        except OSError as error:
            raise unwritable(self._path, error) from error

    def _refusal(self, reason: str) -> FileError:
        return FileError(f"{self._path} {reason}. Give the same to resume it, or name a new file.")


@contextmanager
def claimed(path: Path) -> Iterator[Output]:
    """Keeps other processes out. A run that answers nothing leaves no journal."""
    journal = path.parent / (path.name + JOURNAL)
    with ExitStack() as stack:
        try:
            if path.exists() and not path.is_file():
                raise OSError(0, "It is not an ordinary file")
            answers = stack.enter_context(path.open("a+b"))
            if not filelock.lock_descriptor(answers.fileno(), blocking=False):
                raise FileError(
                    f"Another run is writing to {path}. Wait for it, or name a new file."
                )
            if answers.tell() and not journal.exists():
                raise _foreign(path)
            entries = stack.enter_context(journal.open("a+b"))
        except FileError:
            raise
        except OSError as error:
            raise unwritable(path, error) from error
        answers.seek(0)
        entries.seek(0)
        try:
            yield Output(path, answers, entries)
        finally:
            if not os.fstat(answers.fileno()).st_size:
                with suppress(OSError):
                    entries.close()
                    journal.unlink()


def _foreign(path: Path) -> FileError:
    return FileError(
        f"{path} exists, and there is no {path.name}{JOURNAL} to show that a batch wrote it. "
        "Remove it, or name a new file."
    )


def _entry(line: str, answer: bytes) -> bytes:
    digest = hashlib.blake2b(line.encode(errors="surrogatepass") + answer, digest_size=8)
    return digest.hexdigest().encode() + b"\n"

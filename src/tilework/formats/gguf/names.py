"""What the names of GGUF files say: their quantization, and which of them make up one model."""

import re
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from tilework.errors import ArgumentError, NotFoundError
from tilework.formats.text_files import unreadable

SUFFIX, MAGIC = ".gguf", b"GGUF"

_PART = re.compile(r"(.*)-\d{5}-of-(\d{5})\.gguf")
# An image encoder and an importance matrix are GGUF files, and are not models.
_COMPANION = re.compile(r"(.*[-_.])?mmproj.*|(.*[-_.])?imatrix(_\w+)?\.gguf", re.IGNORECASE)


def is_gguf(path: Path) -> bool:
    """Some programs keep their models under names without a suffix."""
    try:
        with path.open("rb") as file:
            return path.suffix.lower() == SUFFIX or file.read(len(MAGIC)) == MAGIC
    except OSError as error:
        raise unreadable(path, error) from error


def parts_of(name: str) -> list[str]:
    """All the files of the model that this one belongs to."""
    if not (match := _PART.fullmatch(name)) or not (count := int(match[2])):
        return [name]
    return [f"{match[1]}-{part:05}-of-{count:05}{SUFFIX}" for part in range(1, count + 1)]


def models_among(files: Iterable[str], tag: str | None = None) -> list[str]:
    """The first file of each model, or of those that a file name or a quantization picks out."""
    files = [file for file in files if file.lower().endswith(SUFFIX)]
    if tag and tag.lower().endswith(SUFFIX):
        found = [file for file in files if f"/{file}".endswith(f"/{tag}")]
        found = [tag] if tag in found else found
    else:
        models = [file for file in files if not _COMPANION.fullmatch(PurePosixPath(file).name)]
        # An underscore may go on with the name of another type: Q4_0 is not Q4_0_4_4.
        word = re.compile(rf"(^|[-_./]){re.escape(tag)}[-./]" if tag else "", re.IGNORECASE)
        found = [file for file in models if word.search(file)]
    return sorted({parts_of(file)[0] for file in found})


def choose(files: Sequence[str], tag: str | None, place: str) -> str:
    """The one model that `tag` names among the files of a folder or a repository."""
    found = models_among(files, tag)
    if len(found) == 1:
        return found[0]
    if found:
        raise ArgumentError(
            f"{place} holds several GGUF models: {', '.join(found)}. "
            f"Name one by its file or its quantization, as in {place}:{found[0]}."
        )
    if others := models_among(files):
        raise NotFoundError(f"{place} has no GGUF file for {tag}. Use one of {', '.join(others)}.")
    raise NotFoundError(
        f"{place} has no GGUF file{f' for {tag}' if tag else ', and no safetensors checkpoint'}. "
        "Check the name."
    )

"""From a model's name to its files: a file, a folder, the hub's cache, or a download."""

import glob
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from pathlib import Path, PurePosixPath

import msgspec

from tilework.errors import ArgumentError, NotFoundError
from tilework.formats import gguf
from tilework.formats.adapters import (
    ADAPTER_CONFIG,
    ADAPTER_WEIGHTS,
    Adapted,
    is_adapter,
    read_adapter_config,
)
from tilework.formats.checkpoint import (
    CHAT_TEMPLATE,
    CONFIG,
    GENERATION_CONFIG,
    SMALL_FILES,
    TOKENIZER,
    TOKENIZER_CONFIG,
    Checkpoint,
)
from tilework.runtime import DiskCache
from tilework.writing import is_full, unwritable


@dataclass(frozen=True)
class Snapshot(Checkpoint):
    """One commit in the hub's cache, which has only the files that some program has asked for."""

    repository: str
    # Named for the commit. `folder` is this one, or lies in it.
    root: Path

    def within(self, path: PurePosixPath) -> "Snapshot":
        return replace(self, folder=self.folder / path)

    def fetched(self, name: str) -> "Snapshot":
        file, commit = self.source(name).relative_to(self.root).as_posix(), self.root.name
        # Where the hub's client notes the files that a commit lacks.
        absence = self.root.parents[1] / ".no_exist" / commit / file
        if self.source(name).exists() or absence.exists():
            return self

        from huggingface_hub import constants

        # Offline, the cache is all there is, as it is for the hub's other clients.
        if constants.HF_HUB_OFFLINE:
            return self
        # Mirrors answer a request for an absent file in many ways, but all can list a commit.
        if file in _list(self.repository, commit):
            _fetch(self.repository, commit, [file], cache=self.root.parents[2])
        else:
            with suppress(OSError):
                absence.parent.mkdir(parents=True, exist_ok=True)
                absence.touch()
        return self


def open_checkpoint(
    name: str | os.PathLike[str],
    revision: str | None = None,
    vet: Callable[[Checkpoint], object] = lambda checkpoint: None,
) -> Checkpoint:
    """The checkpoint on the disk or on the hub. One that is cached takes no network call.

    A GGUF file in a folder or a repository is named after a colon, in full or by its quantization.
    Before weights are downloaded, `vet` sees the other files, and may refuse them by raising.
    A LoRA adapter comes with the base model that it names.
    """
    found = _open(name, revision, vet)
    if not is_adapter(found.folder) or _is_whole(found):
        return found
    config = read_adapter_config(found.folder)
    base = config.base_model_name_or_path
    try:
        if isinstance(found, Snapshot):
            return Adapted(found.folder, _published_base(base, config.revision, vet))
        return Adapted(found.folder, _open(_seen_from(found.folder, base), config.revision, vet))
    except NotFoundError as error:
        raise NotFoundError(
            f"Cannot find the base model that {found.folder / ADAPTER_CONFIG} names. {error}"
        ) from error


def _published_base(
    name: str, revision: str | None, vet: Callable[[Checkpoint], object]
) -> Checkpoint:
    """A stranger's adapter does not get to choose among this machine's files."""
    place, tag = _split(name)
    if _is_path(place):
        raise NotFoundError(
            f"An adapter on the hub cannot name the path {place}. Download it with `hf download "
            "--local-dir`, check its base_model_name_or_path, and load that folder."
        )
    return _from_hub(place, tag, revision, vet)


def portable_name(name: str | os.PathLike[str]) -> str:
    """A name that means the same model from any working directory."""
    place, tag = _split(os.fspath(name))
    if os.path.exists(path := os.path.expanduser(place)):
        place = os.path.abspath(path)
    return _join(place, tag)


def shareable_name(name: str, folder: Path) -> str:
    """A portable name as an adapter in `folder` records it, with no private path if it can.

    A model in a project that holds the adapter too is named from there, so both may move together.
    """
    place, tag = _split(name)
    if not os.path.isabs(place):
        return name
    with suppress(ValueError, OSError):
        relative = _join(f"./{Path(place).relative_to(Path.cwd()).as_posix()}", tag)
        if _seen_from(folder, relative) == name:
            return relative
    return name


def _seen_from(folder: Path, name: str) -> str:
    """A path that starts with `./` is sought in the folders above an adapter's, nearest first."""
    place, tag = _split(name)
    if place.startswith("./"):
        for parent in folder.resolve().parents:
            if os.path.exists(parent / place):
                return _join(str(parent / place), tag)
    return name


def _join(place: str, tag: str | None) -> str:
    return place if tag is None else f"{place}:{tag}"


def _open(
    name: str | os.PathLike[str], revision: str | None, vet: Callable[[Checkpoint], object]
) -> Checkpoint:
    if not isinstance(name, str | os.PathLike):
        raise ArgumentError(f"The model is given as {name!r}. Give its name, or its path.")
    if not isinstance(revision, str | None):
        raise ArgumentError(f"revision is {revision!r}. Name a branch, a tag or a commit.")
    place, tag = _split(os.fspath(name))
    if os.path.exists(path := os.path.expanduser(place)):
        if revision is not None:
            raise ArgumentError(f"{place} is local, and has no revisions. Leave revision out.")
        return _local(Path(path).absolute(), tag)
    if _is_path(place) or not isinstance(name, str):
        raise NotFoundError(f"There is no folder or file {place}. Check the path.")
    return _from_hub(place, tag, revision, vet)


def _is_path(place: str) -> bool:
    return os.path.isabs(place) or place.startswith((".", "~")) or place.endswith(gguf.SUFFIX)


def _from_hub(
    place: str, tag: str | None, revision: str | None, vet: Callable[[Checkpoint], object]
) -> Checkpoint:
    revision = revision or "main"
    # Both become paths in the hub's cache. Neither git nor the hub has such names.
    if re.search(r"\.\.|[\\:\x00-\x1f]|^/", f"{revision} {place}"):
        raise NotFoundError(f"The hub can have no {place!r} at {revision!r}. Check both names.")
    # Remembering where the hub's client keeps its cache saves importing the client.
    remembered = DiskCache.instance().remember(DiskCache.key("hub cache"), _hub_cache)
    return (
        _cached(remembered, place, tag, revision)
        or _cached(_hub_cache(), place, tag, revision)
        or _download(place, tag, revision, vet)
    )


def _split(name: str) -> tuple[str, str | None]:
    """The place, and which GGUF file in it is meant."""
    if os.path.exists(os.path.expanduser(name)):
        return name, None
    if match := re.fullmatch(r"(.{2,}):([^:]+)", name):
        return match[1], match[2]
    match = re.fullmatch(r"(\w[\w.-]*/[\w.-]+)/(.+\.gguf)", name)
    return (match[1], match[2]) if match and not os.path.isdir(match[1]) else (name, None)


def _local(path: Path, tag: str | None) -> Checkpoint:
    if not path.is_dir():
        if tag is not None or not path.is_file() or not gguf.is_gguf(path):
            raise NotFoundError(
                f"{path} is a file. Name a GGUF file, or the folder that holds {CONFIG}."
            )
        return _gguf(path)
    folder = Checkpoint(path)
    if tag is None and (_is_whole(folder) or not gguf.models_among(_gguf_files(path))):
        return folder
    return _gguf(path / gguf.choose(_gguf_files(path), tag, str(path)))


def _gguf(path: Path) -> Checkpoint:
    return gguf.GgufCheckpoint(path.parent, path.name)


def _gguf_files(folder: Path) -> list[str]:
    """The parts of a split model often have a folder to themselves."""
    paths = [*folder.glob(f"*{gguf.SUFFIX}"), *folder.glob(f"*/*{gguf.SUFFIX}")]
    return [path.relative_to(folder).as_posix() for path in paths]


def _is_whole(checkpoint: Checkpoint) -> bool:
    return checkpoint.source(CONFIG).exists() and checkpoint.has_weights()


def _hub_cache() -> bytes:
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.fsencode(os.path.abspath(HF_HUB_CACHE))


def _cached(hub_cache: bytes, name: str, tag: str | None, revision: str) -> Checkpoint | None:
    """The snapshot in the cache's documented layout, if it is complete."""
    repository = Path(os.fsdecode(hub_cache), "--".join(["models", *name.split("/")]))
    reference = repository / "refs" / revision
    commit = (
        reference.read_text(errors="replace").strip() if os.path.isfile(reference) else revision
    )
    folder = repository / "snapshots" / commit
    is_model = os.path.exists(folder / TOKENIZER) and _is_whole(Checkpoint(folder))
    if tag is None and (is_model or (is_adapter(folder) and (folder / ADAPTER_WEIGHTS).exists())):
        return None if _lacks_settings(folder) else Snapshot(folder, name, folder)
    # Without a tag, a GGUF file is meant only if the repository was seen to hold nothing else.
    if (file := DiskCache.instance().get(_choice_key(name, tag, commit))) is not None:
        found = [file.decode()]
    else:
        found = gguf.models_among(_gguf_files(folder), tag) if tag else []
    if len(found) == 1 and (checkpoint := _gguf(folder / found[0])).has_weights():
        return checkpoint
    return None


class _Listing(msgspec.Struct):
    files: dict[str, msgspec.Raw]


def _lacks_settings(snapshot: Path) -> bool:
    """Whether the hub's client has listed a file that changes the answers, and not fetched it."""
    with suppress(OSError, msgspec.DecodeError):
        listing = (snapshot.parents[1] / "trees" / f"{snapshot.name}.json").read_bytes()
        files = msgspec.json.decode(listing, type=_Listing).files
        wanted = GENERATION_CONFIG, TOKENIZER_CONFIG, CHAT_TEMPLATE
        return any(name in files and not (snapshot / name).exists() for name in wanted)
    return False


def _choice_key(name: str, tag: str | None, commit: str) -> str:
    return DiskCache.key("GGUF file", name, tag, commit)


def _download(
    name: str, tag: str | None, revision: str, vet: Callable[[Checkpoint], object]
) -> Checkpoint:
    if tag is None:
        folder = _fetch(name, revision, [*SMALL_FILES, ADAPTER_CONFIG])
        checkpoint = Snapshot(folder, name, folder)
        if checkpoint.source(CONFIG).exists():
            vet(checkpoint)
            # A snapshot is named for its commit, and the branch may have moved since.
            _fetch(name, folder.name, checkpoint.weight_names())
            if checkpoint.has_weights():
                return checkpoint
        if is_adapter(folder):
            read_adapter_config(folder)
            _fetch(name, folder.name, [ADAPTER_WEIGHTS])
            return checkpoint

    file = gguf.choose(_list(name, revision), tag, name)
    folder = _fetch(name, revision, gguf.parts_of(file))
    DiskCache.instance().remember(_choice_key(name, tag, folder.name), file.encode)
    return _gguf(folder / file)


def _list(name: str, revision: str) -> list[str]:
    from huggingface_hub import list_repo_files

    with _explained(name, revision):
        return list_repo_files(name, revision=revision)


def _fetch(name: str, revision: str, files: Sequence[str], cache: Path | None = None) -> Path:
    from huggingface_hub import snapshot_download

    patterns = [glob.escape(file) for file in files]
    with _explained(name, revision):
        return Path(
            snapshot_download(name, revision=revision, allow_patterns=patterns, cache_dir=cache)
        )


@contextmanager
def _explained(name: str, revision: str) -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except errors.RevisionNotFoundError as error:
        raise NotFoundError(
            f"{name} has no revision {revision!r}. Name a branch, a tag or a commit."
        ) from error
    except errors.GatedRepoError as error:
        raise NotFoundError(
            f"{name} is gated. Accept its terms on the hub, then run `hf auth login`."
        ) from error
    except (errors.RepositoryNotFoundError, errors.HFValidationError) as error:
        raise NotFoundError(
            f"{name!r} is neither a folder nor a model on the hub. Check the name; "
            "for a private model, run `hf auth login`."
        ) from error
    except Exception as error:  # The client lets its HTTP library's own errors through.
        if isinstance(error, OSError) and is_full(error):
            raise unwritable(Path(os.fsdecode(_hub_cache())), error) from error
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise NotFoundError(
            f"{name!r} is not a folder, and downloading it from the hub failed: {cause}. "
            "Check the name and the connection."
        ) from error

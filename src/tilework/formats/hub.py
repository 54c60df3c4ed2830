"""From a model's name to its files: a folder, the hub's cache, or a download."""

import os
from collections.abc import Callable, Sequence
from pathlib import Path

from tilework.errors import ArgumentError, NotFoundError
from tilework.formats.checkpoint import CONFIG, SMALL_FILES, TOKENIZER, Checkpoint
from tilework.runtime import DiskCache


def open_checkpoint(
    name: str | os.PathLike[str],
    revision: str | None = None,
    vet: Callable[[Checkpoint], object] = lambda checkpoint: None,
) -> Checkpoint:
    """The checkpoint in a folder or on the hub. One that is cached takes no network call.

    Before weights are downloaded, `vet` sees the other files, and may refuse them by raising.
    """
    if not isinstance(name, str | os.PathLike):
        raise ArgumentError(f"The model is given as {name!r}. Give its name, or its folder's path.")
    if not isinstance(revision, str | None):
        raise ArgumentError(f"revision is {revision!r}. Name a branch, a tag or a commit.")
    path = os.path.expanduser(name)
    if os.path.isdir(path):
        if revision is not None:
            raise ArgumentError(f"{name} is a folder, which has no revisions. Leave revision out.")
        return Checkpoint(Path(path).absolute())
    if os.path.exists(path):
        raise NotFoundError(f"{name} is a file. Name the folder that holds {CONFIG}.")
    if not isinstance(name, str) or os.path.isabs(name) or name.startswith((".", "~")):
        raise NotFoundError(f"There is no folder {name}. Check the path.")

    revision = revision or "main"
    # Remembering where the hub's client keeps its cache saves importing the client.
    remembered = DiskCache.instance().get_or_build(DiskCache.key("hub cache"), _hub_cache)
    return (
        _cached(remembered, name, revision)
        or _cached(_hub_cache(), name, revision)
        or _download(name, revision, vet)
    )


def _hub_cache() -> bytes:
    from huggingface_hub.constants import HF_HUB_CACHE

    return os.fsencode(os.path.abspath(HF_HUB_CACHE))


def _cached(hub_cache: bytes, name: str, revision: str) -> Checkpoint | None:
    """The snapshot in the cache's documented layout, if it is complete."""
    repository = Path(os.fsdecode(hub_cache), "--".join(["models", *name.split("/")]))
    reference = repository / "refs" / revision
    commit = reference.read_text().strip() if os.path.isfile(reference) else revision
    folder = repository / "snapshots" / commit
    if not all(os.path.exists(folder / file) for file in (CONFIG, TOKENIZER)):
        return None
    checkpoint = Checkpoint(folder)
    return checkpoint if all((folder / f).exists() for f in checkpoint.weight_names()) else None


def _download(name: str, revision: str, vet: Callable[[Checkpoint], object]) -> Checkpoint:
    checkpoint = Checkpoint(_fetch(name, revision, SMALL_FILES))
    vet(checkpoint)
    # A snapshot is named for its commit, and the branch may have moved since.
    _fetch(name, checkpoint.folder.name, checkpoint.weight_names())
    return checkpoint


def _fetch(name: str, revision: str, files: Sequence[str]) -> Path:
    from huggingface_hub import errors, snapshot_download

    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=list(files)))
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
        cause = str(error.__cause__ or error).strip().partition("\n")[0].rstrip(".")
        raise NotFoundError(
            f"{name!r} is not a folder, and downloading it from the hub failed: {cause}. "
            "Check the name and the connection."
        ) from error

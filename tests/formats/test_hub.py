import http.server
import shutil
import threading
from pathlib import PurePosixPath

import huggingface_hub
import pytest
from checkpoints import save_llama
from gguf_files import save_smallest, vector

import tilework as tw
from tilework.errors import ArgumentError, NotFoundError, UnsupportedError
from tilework.formats.hub import open_checkpoint

COMMIT = "c0ffee" * 6 + "abcd"


class Hub:
    """Stands in for the client's download, and fills a cache in the client's layout."""

    def __init__(self, source, cache):
        self.source, self.cache = source, cache
        self.downloaded = []

    def snapshot_download(self, name, revision, allow_patterns, cache_dir):
        repository = (cache_dir or self.cache) / f"models--{name.replace('/', '--')}"
        folder = repository / "snapshots" / COMMIT
        folder.mkdir(parents=True, exist_ok=True)
        if revision != COMMIT:
            (repository / "refs").mkdir(exist_ok=True)
            (repository / "refs" / revision).write_text(COMMIT)
        for file in self.list_repo_files(name, revision):
            if file in allow_patterns and not (folder / file).exists():
                (folder / file).parent.mkdir(exist_ok=True)
                shutil.copy(self.source / file, folder / file)
                self.downloaded.append(file)
        return str(folder)

    def list_repo_files(self, name, revision):
        return [path.relative_to(self.source).as_posix() for path in self.source.rglob("*.*")]


@pytest.fixture
def hub(tmp_path, monkeypatch):
    hub = Hub(save_llama(tmp_path / "source", shard_size="100KB"), tmp_path / "hub")
    monkeypatch.setenv("TILEWORK_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(hub.cache))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", hub.snapshot_download)
    monkeypatch.setattr(huggingface_hub, "list_repo_files", hub.list_repo_files)
    return hub


def test_only_the_needed_files_are_downloaded(hub):
    needed = {path.name for path in hub.source.iterdir()}
    for name in ("pytorch_model.bin", "consolidated.safetensors", "README.md"):
        (hub.source / name).touch()
    assert open_checkpoint("owner/model").tensors()
    assert set(hub.downloaded) == needed


def test_an_adapter_on_the_hub_comes_with_its_base(hub, tmp_path):
    trainer = tw.train.load("owner/model", lora=True)
    shutil.rmtree(hub.source)
    trainer.save(hub.source)
    for _ in range(2):
        assert "model.layers.0.mlp.up_proj.lora_A.weight" in open_checkpoint("owner/lora").tensors()
        shutil.rmtree(hub.source, ignore_errors=True)


def test_an_adapter_on_the_hub_cannot_name_a_local_folder(hub, tmp_path):
    base = hub.source.rename(tmp_path / "base")
    tw.train.load(base, lora=True).save(hub.source)
    with pytest.raises(NotFoundError, match="cannot name the path"):
        open_checkpoint("owner/lora")


def test_a_snapshot_that_lacks_a_listed_template_is_completed(hub):
    folder = open_checkpoint("owner/model").folder
    (folder / "chat_template.jinja").unlink()
    (trees := folder.parents[1] / "trees").mkdir()
    (trees / f"{COMMIT}.json").write_text('{"files": {"chat_template.jinja": {"size": 1}}}')
    assert open_checkpoint("owner/model").text("chat_template.jinja")


@pytest.mark.parametrize("revision", [None, "v2", COMMIT])
def test_a_cached_model_does_not_call_the_client(hub, monkeypatch, revision):
    first = open_checkpoint("owner/model", revision)
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert open_checkpoint("owner/model", revision) == first


def test_an_interrupted_download_is_completed(hub):
    shard = open_checkpoint("owner/model").weight_files()[-1]
    shard.unlink()
    open_checkpoint("owner/model")
    assert shard.exists()


def test_a_further_file_is_asked_for_once_whether_or_not_it_exists(hub, monkeypatch):
    (hub.source / "part").mkdir()
    (hub.source / "part" / "there.json").write_text("1")
    open_checkpoint("owner/model")
    # The file must join the others, even if new models now go elsewhere.
    hub.cache = hub.cache.with_name("elsewhere")
    for _ in range(2):
        part = open_checkpoint("owner/model").within(PurePosixPath("part"))
        assert [part.fetched(name).text(name) for name in ("there.json", "not.json")] == ["1", None]
        monkeypatch.setattr(huggingface_hub, "list_repo_files", None)


def test_a_file_that_cannot_be_asked_for_is_absent_only_in_offline_mode(hub, monkeypatch):
    def fail(*arguments, **keywords):
        raise TimeoutError("timed out")

    monkeypatch.setattr(huggingface_hub, "list_repo_files", fail)
    with monkeypatch.context() as offline:
        offline.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
        assert open_checkpoint("owner/model").fetched("modules.json").text("modules.json") is None
    with pytest.raises(NotFoundError, match="timed out"):
        open_checkpoint("owner/model").fetched("modules.json")


def test_a_model_is_found_after_the_hub_cache_moves(hub, tmp_path, monkeypatch):
    open_checkpoint("owner/model")
    moved = hub.cache.rename(tmp_path / "moved")
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(moved))
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert open_checkpoint("owner/model").folder.is_relative_to(moved)


def test_a_refused_model_costs_no_download_of_weights(hub):
    def refuse(checkpoint):
        raise UnsupportedError(checkpoint.config(dict)["model_type"])

    with pytest.raises(UnsupportedError, match="llama"):
        open_checkpoint("owner/model", vet=refuse)
    assert not any(name.endswith(".safetensors") for name in hub.downloaded)


@pytest.mark.parametrize(
    ("ending", "files"),
    [
        (":q4_0", ["m-Q4_0.gguf"]),
        (":m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        ("/m-Q4_0.gguf", ["m-Q4_0.gguf"]),
        (":F16", ["F16/m-00001-of-00002.gguf", "F16/m-00002-of-00002.gguf"]),
    ],
)
def test_only_the_named_gguf_model_is_downloaded_and_only_once(hub, monkeypatch, ending, files):
    (hub.source / "F16").mkdir()
    norm = {"output_norm.weight": vector([1])}
    save_smallest(hub.source / "F16" / "m.gguf", tensors=norm, split_max_tensors=1)
    for name in ("m-Q4_0.gguf", "m-Q8_0.gguf", "mmproj-F16.gguf"):
        save_smallest(hub.source / name)
    first = open_checkpoint(f"owner/model{ending}")
    assert first.tensors()
    assert sorted(hub.downloaded) == files
    assert open_checkpoint("owner/model").weight_names()[0].endswith(".safetensors")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert open_checkpoint(f"owner/model{ending}") == first


def test_a_repository_of_one_gguf_model_needs_no_tag(hub, monkeypatch):
    for path in hub.source.glob("model*"):
        path.unlink()
    with pytest.raises(NotFoundError, match="no safetensors"):
        open_checkpoint("owner/model")
    save_smallest(hub.source / "m-Q4_0.gguf")
    other = save_smallest(hub.source / "m-Q8_0.gguf")
    with pytest.raises(ArgumentError, match=r"m-Q4_0\.gguf, m-Q8_0\.gguf"):
        open_checkpoint("owner/model")
    other.unlink()
    first = open_checkpoint("owner/model")
    monkeypatch.setattr(huggingface_hub, "snapshot_download", None)
    assert open_checkpoint("owner/model") == first
    assert first.weight_names() == ["m-Q4_0.gguf"]


def test_a_failed_download_gives_the_name_and_the_cause(hub, monkeypatch):
    def fail(*arguments, **keywords):
        raise TimeoutError("timed out")

    monkeypatch.setattr(huggingface_hub, "snapshot_download", fail)
    with pytest.raises(NotFoundError, match=r"owner/model.*timed out"):
        open_checkpoint("owner/model")


@pytest.mark.parametrize(
    ("code", "cause"),
    [
        ("RepoNotFound", "neither a folder nor a model"),
        ("RevisionNotFound", "no revision 'main'"),
        ("GatedRepo", "gated"),
        ("", "404"),
    ],
)
def test_what_the_hub_refuses_is_explained(monkeypatch, code, cause):
    class Refusal(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response_only(404)
            self.send_header("X-Error-Code", code)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Refusal) as server:
        endpoint = f"http://127.0.0.1:{server.server_port}"
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        try:
            with pytest.raises(NotFoundError, match=cause):
                open_checkpoint("owner/absent")
        finally:
            server.shutdown()


@pytest.mark.parametrize("name", ["", "not a name", "a/b/c"])
def test_what_cannot_be_a_hub_name_is_an_error(name):
    with pytest.raises(NotFoundError, match="neither a folder nor a model"):
        open_checkpoint(name)


def test_a_path_is_never_taken_for_a_hub_name(hub, tmp_path):
    for name in (tmp_path / "absent", str(tmp_path / "absent"), "./absent"):
        with pytest.raises(NotFoundError, match="no folder"):
            open_checkpoint(name)
    with pytest.raises(NotFoundError, match="is a file"):
        open_checkpoint(hub.source / "config.json")
    with pytest.raises(ArgumentError, match="no revisions"):
        open_checkpoint(hub.source, "main")
    assert not hub.downloaded


@pytest.mark.parametrize("arguments", [(None,), ("owner/model", 2)])
def test_a_name_and_a_revision_must_be_text(hub, arguments):
    with pytest.raises(ArgumentError):
        open_checkpoint(*arguments)

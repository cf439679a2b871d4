"""Downloads by huggingface_hub's real client, from a hub on loopback that fails on demand."""

import errno
import os
import shutil
import time

import pytest
from huggingface_hub import constants, file_download, hf_api

from kvchat import Engine, SetupError, Worker
from kvchat.models.source import download
from support.commands import invoke
from support.hub import running_hub
from support.tiny import edit_json

REPO = "someone/tiny"
WEIGHTS = "model.safetensors"


@pytest.fixture
def hub(tiny, tmp_path, monkeypatch):
    checkpoint = tiny()
    with running_hub() as hub:
        hub.repos[REPO] = checkpoint
        # The client reads its environment once, as it is imported.
        template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
        monkeypatch.setattr(constants, "HUGGINGFACE_CO_URL_TEMPLATE", template)
        monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path))
        monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hf_api.api, "endpoint", hub.url)
        monkeypatch.setenv("NO_PROXY", "127.0.0.1")
        yield hub


def fetch(repo=REPO):
    return download(repo, lambda progress: None)


def refusal(repo=REPO):
    """The message of a download that never claimed to have begun."""
    progress = []
    with pytest.raises(SetupError) as caught:
        download(repo, progress.append)
    assert not progress
    return str(caught.value)


def is_as_published(hub, folder):
    return all(
        file.read_bytes() == (folder / file.name).read_bytes() for file in hub.repos[REPO].iterdir()
    )


def test_a_mistyped_id_is_refused(hub):
    assert "Check the spelling" in refusal("someone/tinny")


@pytest.mark.parametrize(
    ("status", "code", "named"),
    [(401, "GatedRepo", "gated"), (403, "GatedRepo", "gated"), (403, "", "refused access")],
)
def test_a_closed_repo_is_refused_with_the_cause(hub, status, code, named):
    hub.refusal = (status, code)
    assert named in refusal()


def test_offline_only_what_was_downloaded_is_found(hub, monkeypatch):
    folder = fetch()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    assert fetch() == folder
    assert "HF_HUB_OFFLINE is set" in refusal("someone/other")


def test_a_full_disk_is_named_and_the_next_try_fetches_only_the_rest(hub, monkeypatch):
    real = file_download.http_get

    def fill_disk(url, file, **options):
        if url.endswith(WEIGHTS):
            raise OSError(errno.ENOSPC, "No space left")
        real(url, file, **options)

    with monkeypatch.context() as patch:
        patch.setattr(file_download, "http_get", fill_disk)
        with pytest.raises(SetupError, match=r"No space left.*HF_HOME"):
            fetch()
    hub.fetched.clear()
    assert is_as_published(hub, fetch())
    assert hub.fetched == [WEIGHTS]


@pytest.mark.parametrize("name", [WEIGHTS, "tokenizer.json", "config.json"])
def test_a_file_cut_short_in_the_hubs_cache_is_fetched_again(hub, name):
    os.truncate(fetch() / name, 100)
    hub.fetched.clear()
    assert is_as_published(hub, fetch())
    assert hub.fetched == [name]


def test_an_oga_models_weights_are_checked_by_their_size(hub, tmp_path):
    hub.repos[REPO] = ready = tmp_path / "ready"
    ready.mkdir()
    (ready / "genai_config.json").write_bytes(b"{}")
    (ready / "model.onnx.data").write_bytes(bytes(200))
    os.truncate(fetch() / "model.onnx.data", 100)
    assert is_as_published(hub, fetch())


def test_a_worker_that_is_stopped_leaves_no_half_download(hub, tmp_path, monkeypatch):
    def trickle(name, data, stream):
        if name == "config.json":
            stream.write(data)
            return
        for at in range(0, len(data), 8):
            stream.write(data[at : at + 8])
            time.sleep(0.05)

    def interrupt(progress):
        if list(tmp_path.rglob("*.incomplete")):
            raise KeyboardInterrupt

    hub.send = trickle
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setenv("HF_HUB_OFFLINE", "0")
    with pytest.raises(KeyboardInterrupt):
        Worker(REPO, on_progress=interrupt)
    assert not list(tmp_path.rglob("*.incomplete"))


def test_a_download_first_says_what_it_is_and_how_large(hub):
    progress, sizes = [], [file.stat().st_size for file in hub.repos[REPO].iterdir()]
    download(REPO, lambda step: progress.append((step, list(hub.fetched))))
    first, fetched = progress[0]
    assert first.announcement == f"Downloading {REPO}, which has {round(sum(sizes) / 1e6)} MB."
    assert (first.subject, first.done, first.total, fetched) == (
        REPO,
        0,
        sum(sizes),
        ["config.json"],
    )


def test_a_push_during_a_download_gives_files_of_one_revision(hub):
    def push_once(name, data, stream):
        if name == "tokenizer.json":
            hub.commit = "feedface" * 5
        stream.write(data)

    hub.send = push_once
    folder = fetch()
    assert folder.name == "feedface" * 5 and is_as_published(hub, folder)


def test_a_revision_can_be_named_and_a_model_updated(hub, tmp_path):
    assert fetch(f"{REPO}@v1").name == hub.tags["v1"]
    invoke("pull", REPO)
    hub.commit = "feedface" * 5
    invoke("pull", REPO)
    assert "c0ffee0" in invoke("models").stdout
    invoke("pull", REPO, "--update")
    listing = invoke("models").stdout
    assert "feedfac" in listing and "c0ffee0" not in listing
    hub.commit, hub.repos[REPO] = "badc0de5" * 5, shutil.copytree(hub.repos[REPO], tmp_path / "bad")
    edit_json(hub.repos[REPO] / "config.json", lambda config: config.update(attention_bias=True))
    with pytest.raises(SetupError, match="lacks the tensor"):
        invoke("pull", REPO, "--update")
    assert "feedfac" in invoke("models").stdout
    invoke("models", "--remove", REPO)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"architectures": ["BertModel"]}, "can't chat"),
        ({"quantization_config": {"quant_method": "bitsandbytes"}}, "already quantised"),
        ({"model_type": "olmo2"}, "'torch' extra"),
    ],
)
def test_what_cannot_run_is_refused_before_its_weights_are_fetched(
    hub, tmp_path, monkeypatch, change, named
):
    monkeypatch.setattr("kvchat.models.convert.builder.find_spec", lambda name: None)
    hub.repos[REPO] = shutil.copytree(hub.repos[REPO], tmp_path / "changed")
    edit_json(hub.repos[REPO] / "config.json", lambda config: config.update(change))
    with pytest.raises(SetupError, match=named):
        Engine(REPO)
    assert hub.fetched == ["config.json"]

import errno
import fcntl
import logging
from pathlib import Path

import pytest
from huggingface_hub import HfApi, constants
from support.fake_hub import DROP, Repo

from ckptflow.errors import InputError, ResourceError
from ckptflow.formats.locate import default_tokenizer, locate
from ckptflow.records.checkpoint import TOKENIZER_ABOVE, Origin
from ckptflow.sources import parse_address, pin
from ckptflow.sources.hub_files import HubFolder
from ckptflow.sources.local_files import LocalFolder
from ckptflow.stages.download import download

ADDRESS = parse_address("hf://org/model")


@pytest.fixture
def repo(hub, files):
    hub.repos["org/model"] = Repo()
    hub.repos["org/model"].commit(files)
    return hub.repos["org/model"]


def test_only_the_files_needed_are_fetched(repo, files):
    source = download(ADDRESS)
    assert source.origin == Origin("hub", "hf://org/model", repo.sha, "mit")
    fetched = {
        path.name: path.read_bytes() for path in Path(source.checkpoint.weights["model.safetensors"]).parent.iterdir()
    }
    assert fetched == {name: content for name, content in files.items() if content != b"not needed"}


def test_a_pinned_source_needs_no_request_and_an_unpinned_one_follows_its_branch(hub, repo, tmp_path):
    first = download(pin(ADDRESS, tmp_path / "lock"))
    moved = repo.commit({"README.md": b"---\nlicense: isc\n---\n"})
    hub.requests.clear()
    assert download(pin(ADDRESS, tmp_path / "lock")) == first
    assert hub.requests == []
    assert download(ADDRESS).origin == Origin("hub", "hf://org/model", moved, "isc")


def test_a_subfolder_lists_its_own_files_and_the_tokenizer_above(repo):
    repo.commit({"7B/params.json": b"{}", "7B/deeper/x": b"", "7B-chat/x": b"", "tokenizer.model": b"pieces"})
    folder = HubFolder(parse_address("hf://org/model/7B"))
    assert (folder.names, folder.named) == ({"params.json", TOKENIZER_ABOVE}, None)
    assert folder.fetch(TOKENIZER_ABOVE).read_bytes() == b"pieces"


def test_named_chat_templates_are_fetched(repo):
    repo.commit({"additional_chat_templates/rag.jinja": b"{{ documents }}", "additional_chat_templates/x.txt": b"x"})
    files = download(ADDRESS).checkpoint.tokenizer
    assert [name for name in files if "/" in name] == ["additional_chat_templates/rag.jinja"]


def test_one_file_of_a_dataset(hub, llmc_file):
    hub.repos["datasets/org/pack"] = pack = Repo()
    pack.commit({"a.bin": llmc_file(16), "b.bin": llmc_file(32)})
    source = download(parse_address("hf://datasets/org/pack/b.bin"))
    assert [Path(path).read_bytes() for path in source.checkpoint.weights.values()] == [llmc_file(32)]
    assert source.origin == Origin("hub", "hf://datasets/org/pack/b.bin", pack.sha)
    assert source.tokenizer_origin is None


def test_the_default_tokenizer_is_fetched_or_its_absence_explained(hub, files, llmc_file, tmp_path, monkeypatch):
    (tmp_path / "model.bin").write_bytes(llmc_file(50257))
    address = parse_address(str(tmp_path / "model.bin"))
    with monkeypatch.context() as offline, pytest.raises(ResourceError, match="needs a tokenizer; name a local one"):
        offline.setattr(constants, "HF_HUB_OFFLINE", True)
        download(address)
    hub.repos["openai-community/gpt2"] = gpt2 = Repo()
    gpt2.files, gpt2.sha = files, parse_address(default_tokenizer(locate(LocalFolder(tmp_path), "model.bin"))).commit
    source = download(address)
    assert "tokenizer.json" in source.checkpoint.tokenizer
    assert source.tokenizer_origin == Origin("hub", "hf://openai-community/gpt2", gpt2.sha, "mit")


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("hf://org/absent", "^hf://org/absent: no such repo"),
        ("org/absent", "^org/absent is not a local path, and as hf://org/absent: no such repo"),
        ("hf://org/model@v9", "has no revision 'v9'"),
        ("hf://org/model/absent.bin", r"absent\.bin: no such file or folder in the repo"),
    ],
)
def test_what_is_missing_is_named(repo, waits, text, message):
    with pytest.raises(InputError, match=message):
        download(parse_address(text))
    assert waits == []


def test_gated(repo):
    repo.gated = True
    with pytest.raises(ResourceError, match="gated; ask for access"):
        download(ADDRESS)


@pytest.mark.parametrize("pinned", [True, False])
def test_offline_mode(repo, tmp_path, monkeypatch, pinned):
    address = pin(ADDRESS, tmp_path / "lock") if pinned else ADDRESS
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(ResourceError, match="offline mode is on"):
        download(address)


@pytest.mark.parametrize("cacher", ["ckptflow", "hf download", "from_pretrained"])
def test_offline_mode_takes_what_is_cached(hub, repo, files, monkeypatch, cacher):
    if cacher == "ckptflow":
        download(ADDRESS)
    elif cacher == "hf download":
        HfApi().snapshot_download("org/model")
    else:
        for name in ("config.json", "model.safetensors", "tokenizer.json"):
            HfApi().hf_hub_download("org/model", name)
    cached = repo.sha
    repo.commit({"config.json": b"later"})
    hub.requests.clear()
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    source = download(ADDRESS)
    assert (source.origin.commit, hub.requests) == (cached, [])
    assert Path(source.checkpoint.weights["model.safetensors"]).read_bytes() == files["model.safetensors"]
    assert any("offline" in note for note in source.checkpoint.notes) == (cacher == "from_pretrained")


def test_a_cache_that_cannot_be_written(repo, tmp_path, monkeypatch):
    first = download(ADDRESS)
    (tmp_path / "file").touch()  # unlike a folder's mode, this stops root too
    monkeypatch.setattr(constants, "HF_ASSETS_CACHE", str(tmp_path / "file/assets"))
    assert download(ADDRESS) == first
    monkeypatch.setattr(constants, "HF_HUB_CACHE", str(tmp_path / "file/hub"))
    with pytest.raises(ResourceError, match="set HF_HOME to a writable folder"):
        download(ADDRESS)


def test_pinning_needs_no_flock(repo, tmp_path, monkeypatch):
    def flock(*_):
        raise OSError(errno.ENOSYS, "Function not implemented")

    monkeypatch.setattr(fcntl, "flock", flock)
    assert download(pin(ADDRESS, tmp_path / "project/lock")).origin.commit == repo.sha
    assert [path.name for path in (tmp_path / "project").iterdir()] == ["lock"]


@pytest.mark.parametrize(("status", "expected"), [(429, [241]), (503, [1])])
@pytest.mark.parametrize("route", ["info", "resolve"])
def test_the_hubs_rate_limit_is_waited_out(hub, repo, waits, route, status, expected):
    hub.headers = {"RateLimit": '"api";r=0;t=240', "RateLimit-Policy": '"fixed window";"api";q=500;w=300'}
    hub.fail_next(route, status, times=2 if route == "resolve" else 1)  # the client repeats that one at once
    assert download(ADDRESS).origin.commit == repo.sha
    assert waits == expected


@pytest.mark.parametrize("text", ["run/checkpoint-100", "run/best", "gone/checkpoint-100", "gone/model.safetensors"])
def test_a_missing_local_path_is_not_sent_to_the_hub(hub, tmp_path, monkeypatch, text):
    (tmp_path / "run").mkdir()
    monkeypatch.chdir(tmp_path)
    with pytest.raises(InputError, match=f"{text}: no such file or folder; .*hf://{text}"):
        download(pin(parse_address(text), tmp_path / "lock"))
    assert hub.requests == []


def test_a_hub_that_is_down(hub, waits):
    hub.__exit__()
    with pytest.raises(ResourceError, match="cannot reach the Hub"):
        download(ADDRESS)
    assert waits == [1, 2]


@pytest.mark.parametrize("status", [429, 503, DROP])
@pytest.mark.parametrize("route", ["info", "resolve"])
def test_passing_failures_are_retried(hub, repo, waits, route, status):
    hub.fail_next(route, status, times=3)
    assert download(ADDRESS).origin.commit == repo.sha
    assert waits[:2] == [1, 2]


def test_the_clients_warnings_lose_their_signatures(caplog):
    logging.getLogger("huggingface_hub.file_download").warning("Error from %s", "https://cdn.example/w?sig=secret")
    assert caplog.messages == ["Error from https://cdn.example/w"]

"""Adapters and sharded checkpoints find the files that they lack. What is done with them is tested with the values."""

import json
from pathlib import Path

import pytest
from support.fake_hub import Repo

from ckptflow.errors import InputError
from ckptflow.sources import inventory, parse_address, pin, pin_base
from ckptflow.stages.download import download

SHARDS = {".metadata": b"", "__0_0.distcp": b""}


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content)
    return parse_address(str(folder))


def homes(files):
    return {name: Path(path).parent.name for name, path in files.items()}


@pytest.fixture
def lora(files):
    def of(base, **fields):
        config = {"peft_type": "LORA", "r": 2, "lora_alpha": 4, "base_model_name_or_path": base, **fields}
        return {
            "adapter_config.json": json.dumps(config).encode(),
            "adapter_model.safetensors": files["model.safetensors"],
        }

    return of


@pytest.fixture
def repo(hub, files):
    hub.repos["org/base"] = Repo()
    hub.repos["org/base"].commit(files)
    return hub.repos["org/base"]


@pytest.mark.parametrize("on_hub", [False, True])
def test_the_named_base_is_pinned_like_any_source(hub, repo, lora, tmp_path, on_hub):
    hub.repos["org/lora"] = Repo()
    hub.repos["org/lora"].commit(lora("org/base"))
    lock, first = tmp_path / "lock", repo.sha
    adapter = pin(parse_address("hf://org/lora"), lock) if on_hub else write(tmp_path / "lora", lora("org/base"))
    base = pin_base(adapter, None, lock)
    source = download(adapter, base=base)
    assert (source.base_origin.address, source.base_origin.commit) == ("hf://org/base", first)
    assert set(source.origin.files) == (set() if on_hub else set(lora("")))
    assert first in inventory(adapter, None, base=base).facts

    moved = repo.commit({"NOTICE": b"new"})
    hub.requests.clear()
    assert download(adapter, base=pin_base(adapter, None, lock)) == source
    assert hub.requests == []
    assert download(adapter).base_origin.commit == moved


def test_the_revision_or_cached_snapshot_that_an_adapter_names_is_used(repo, lora, tmp_path):
    repo.refs["v1"] = first = repo.sha
    repo.commit({"NOTICE": b"new"})
    for files in (lora("org/base", revision="v1"), lora(f"/gone/hub/models--org--base/snapshots/{first}")):
        assert download(write(tmp_path / "lora", files)).base_origin.commit == first


@pytest.mark.parametrize("name", ["{}/models/base", "models/base", "../../models/base"])
def test_a_local_base_is_found_and_digested(hub, files, lora, tmp_path, name):
    base, adapter = write(tmp_path / "models/base", files), write(tmp_path / "runs/lora", lora(name.format(tmp_path)))
    source = download(adapter)
    assert "model.safetensors" in source.base_origin.files
    assert (source.origin.card, hub.requests) == ({}, [])
    assert {"base/model.safetensors", "source/adapter_config.json"} <= set(inventory(adapter, None, base=base).files)


@pytest.mark.parametrize(
    ("name", "cause"),
    [("/gone/base", "/gone/base, cannot be found"), ("org/gone", "no such repo"), (None, "names no base")],
)
def test_a_base_that_cannot_be_found_is_one_message(hub, files, lora, tmp_path, name, cause):
    adapter = write(tmp_path / "lora", lora(name))
    for call in (download, lambda address: pin_base(address, None, tmp_path / "lock")):
        with pytest.raises(InputError, match=f"lora: the adapter's .*{cause}.*`--base`"):
            call(adapter)
    assert download(adapter, base=write(tmp_path / "base", files)).checkpoint.weights


def test_an_adapter_from_the_hub_reads_no_local_folder(hub, files, lora, tmp_path):
    hub.repos["org/lora"] = Repo()
    hub.repos["org/lora"].commit(lora(write(tmp_path / "private", files).location))
    with pytest.raises(InputError, match="cannot be found"):
        download(parse_address("hf://org/lora"))


def test_the_adapters_tokenizer_and_template_win_and_both_licences_stay(files, lora, tmp_path):
    more = {"tokenizer.model": b"", "chat_template.jinja": b"base", "LICENSE": b"base", "NOTICE": b""}
    own = {"tokenizer.json": b"{}", "tokenizer_config.json": b'{"chat_template": "own"}', "LICENSE": b"own"}
    found = download(write(tmp_path / "lora", lora(None) | own), base=write(tmp_path / "base", files | more)).checkpoint
    assert homes(found.tokenizer) == {
        "tokenizer.json": "lora",
        "tokenizer_config.json": "lora",
        "generation_config.json": "base",
    }
    assert homes(found.extras) == {"LICENSE": "lora", "LICENSE.base": "base", "NOTICE": "base"}


def test_a_whole_model_wins_over_an_adapter_beside_it_unless_that_is_meant(files, lora, tmp_path):
    both, base = write(tmp_path / "both", files | lora(str(tmp_path / "base"))), write(tmp_path / "base", files)
    assert (download(both).checkpoint.adapter, pin_base(both, None, tmp_path / "lock")) == ({}, None)
    for source in (download(both, base=base), download(parse_address(f"{both}/adapter_config.json"))):
        assert homes(source.checkpoint.weights) == {"model.safetensors": "base"}


def test_a_base_of_the_wrong_kind_is_refused(files, lora, tmp_path):
    adapter, whole = write(tmp_path / "lora", lora(None)), write(tmp_path / "whole", files)
    litgpt = write(tmp_path / "litgpt", {"lit_model.pth": b"", "model_config.yaml": b""})
    for source, base, cause in (
        (adapter, adapter, "itself an adapter"),
        (adapter, litgpt, "litgpt format"),
        (whole, whole, "a whole model"),
    ):
        with pytest.raises(InputError, match=cause):
            download(source, base=base)


@pytest.mark.parametrize("home", ["shards", "run", "base"])
def test_shards_take_config_and_tokenizer_from_the_nearest_place(files, tmp_path, home):
    description = {name: files[name] for name in ("config.json", "tokenizer.json")}
    shards, base = write(tmp_path / "run/shards", SHARDS), write(tmp_path / "base", description)
    if home != "base":
        write(tmp_path / "run", description)
        write(tmp_path / "run/shards", description if home == "shards" else {})
    else:
        with pytest.raises(InputError, match=r"no config\.json in its folder or the one above.*`--base`"):
            download(shards, identify=False)
    found = download(shards, base=base, identify=False).checkpoint
    assert homes(found.configs | found.tokenizer) == dict.fromkeys(description, home)
    assert (set(found.weights), found.extras, found.left) == (set(SHARDS), {}, {})


def test_shards_fetch_no_weights_of_their_base(repo, tmp_path):
    found = download(write(tmp_path / "shards", SHARDS), base=parse_address("hf://org/base"), identify=False).checkpoint
    assert not Path(found.configs["config.json"]).with_name("model.safetensors").exists()

import os
import shutil
import time
from pathlib import Path

import pytest

from ckptflow.errors import InputError
from ckptflow.records.card import read_card
from ckptflow.records.checkpoint import Origin
from ckptflow.records.digests import identify
from ckptflow.sources import inventory, memo, parse_address
from ckptflow.stages.download import download

READ = ["README.md", "config.json", "generation_config.json", "model.safetensors", "tokenizer.json"]


def write(folder, files):
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        (folder / name).write_bytes(content)
    return folder


def address(path):
    return parse_address(str(path))


@pytest.fixture
def folder(tmp_path, files):
    return write(tmp_path / "é $x {y} 'z' [*]", files)


@pytest.fixture
def stamp(tmp_path):
    def of(path, tokenizer=None):
        found = inventory(address(path), tokenizer)
        return found.facts, memo.identify_all(found.files, tmp_path / "memo", 2)

    return of


@pytest.fixture
def hashed(monkeypatch):
    paths = []
    monkeypatch.setattr(memo, "identify", lambda path, *_: paths.append(path) or identify(path))
    return paths


def set_clock(monkeypatch, nanoseconds):
    monkeypatch.setattr(time, "time_ns", lambda: nanoseconds)


@pytest.mark.parametrize("named", ["", "model.safetensors"])
def test_files_are_identified_where_they_are(folder, files, named):
    source = download(address(folder / named))
    assert source.checkpoint.weights == {"model.safetensors": str(folder / "model.safetensors")}
    assert source.origin == Origin("local", license="mit", files={name: identify(folder / name) for name in READ})
    assert sorted(path.name for path in folder.iterdir()) == sorted(files)


def test_nothing_is_hashed_unless_asked(folder, hashed):
    assert download(address(folder), identify=False).origin.files == {}
    assert hashed == []


def test_a_link_is_read_with_its_own_siblings(tmp_path, files, folder):
    blobs = write(tmp_path / "blobs", {str(number): content for number, content in enumerate(files.values())})
    snapshot = write(tmp_path / "snapshot", {})
    for number, name in enumerate(files):
        (snapshot / name).symlink_to(f"../blobs/{number}")
    assert download(address(snapshot / "model.safetensors")).origin == download(address(folder)).origin
    shutil.rmtree(blobs)
    with pytest.raises(InputError, match=r"a link to \.\./blobs/\d, which does not exist"):
        download(address(snapshot))


def test_what_is_not_a_file_is_refused(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    for name, message in (("pipe", "not a regular file"), ("absent", "no such file or folder")):
        with pytest.raises(InputError, match=message):
            download(address(tmp_path / name))


def test_a_named_tokenizer_replaces_all_but_the_generation_config(tmp_path, folder, stamp):
    other = write(tmp_path / "other", {"vocab.json": b"{}", "merges.txt": b"a b", "generation_config.json": b"{}"})
    source = download(address(folder), address(other))
    homes = {name: Path(path).parent for name, path in source.checkpoint.tokenizer.items()}
    assert homes == {"vocab.json": other, "merges.txt": other, "generation_config.json": folder}
    assert "tokenizer.json" not in source.origin.files
    assert "vocab.json" in source.tokenizer_origin.files

    before = stamp(folder, address(other))
    write(folder, {"tokenizer.json": b"{ }"})
    assert stamp(folder, address(other)) == before
    write(other, {"merges.txt": b"b a"})
    assert stamp(folder, address(other)) != before


def test_the_vocabulary_that_is_named_is_the_one_read(tmp_path, folder):
    other = write(
        tmp_path / "other", dict.fromkeys(("tokenizer.json", "tokenizer.model", "tokenizer_config.json"), b"{}")
    )
    files = download(address(folder), address(other / "tokenizer.model")).tokenizer_origin.files
    assert set(files) == {"tokenizer.model", "tokenizer_config.json"}


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("model.onnx", "an ONNX graph"),
        ("tf_model.h5", "a TensorFlow or Keras model"),
        ("flax_model.msgpack", "a Flax or Orbax checkpoint"),
        ("weights.npz", "a NumPy archive"),
        ("model.nemo", "a NeMo archive"),
        ("mp_rank_00/model_optim_rng.pt", "Megatron-LM"),
        ("model.tar.gz", "an archive"),
        ("checkpoint-100/model.safetensors", "subfolders that do: checkpoint-100"),
    ],
)
def test_a_neighbouring_layout_is_called_what_it_is(tmp_path, files, name, cause):
    write(tmp_path, {"config.json": files["config.json"]})
    write((tmp_path / name).parent, {Path(name).name: b"\x08\x07"})
    with pytest.raises(InputError, match=cause):
        download(address(tmp_path))


def test_the_inventory_ignores_place_times_and_unread_files(tmp_path, folder, files, stamp):
    copy = write(tmp_path / "copy", files | {"optimizer.pt": b"other", "trainer_state.json": b"{}"})
    assert stamp(copy) == stamp(folder)


@pytest.mark.parametrize("name", READ)
def test_the_inventory_sees_a_change_that_keeps_size_and_mtime(folder, files, stamp, name):
    time.sleep(0.06)  # long enough for the digests to be remembered
    before, status = stamp(folder), (folder / name).stat()
    edits = {"model.safetensors": files[name][:-1] + b"\1", "tokenizer.json": b"[]"}
    write(folder, {name: edits.get(name, files[name].replace(b": ", b":\t").replace(b"mit", b"isc"))})
    os.utime(folder / name, ns=(status.st_atime_ns, status.st_mtime_ns))
    assert stamp(folder) != before


def test_an_unchanged_file_is_read_once(tmp_path, folder, stamp, hashed, monkeypatch):
    set_clock(monkeypatch, time.time_ns() + 10**10)
    stamp(folder)
    download(address(folder), memo=tmp_path / "memo")
    assert sorted(path.name for path in hashed) == READ


def test_a_file_hashed_within_a_tick_of_its_last_write_is_read_again(folder, stamp, hashed, monkeypatch):
    set_clock(monkeypatch, (folder / "model.safetensors").stat().st_ctime_ns + 10**6)
    assert stamp(folder) == stamp(folder)
    assert hashed.count(folder / "model.safetensors") == 2


def test_a_file_that_changes_while_it_is_hashed_is_refused(folder, monkeypatch):
    monkeypatch.setattr(memo, "identify", lambda path, *_: path.write_bytes(b"new"))
    with pytest.raises(InputError, match="changed while it was being read"):
        download(address(folder))


@pytest.mark.parametrize(
    ("card", "expected"),
    [
        (b"\xef\xbb\xbf---\r\nlicense: apache-2.0\r\n---\r\n\xff", "apache-2.0"),
        (b"---\nlicense:\n- mit\ndate: 2024-13-45\n---", "mit"),
        (b"# Title\n---\nlicense: mit\n---", None),
        (b"---\nlicense:\n---", None),
        (b"---\n: [\n---", None),
    ],
)
def test_licence_from_front_matter(tmp_path, card, expected):
    assert read_card(write(tmp_path, {"README.md": card}) / "README.md").get("license") == expected

"""What `convert -o` replaces, what it never touches, and where several dtypes go."""

import json
import os
import shutil
import tarfile
from pathlib import Path

import pytest
from support.folders import names_in
from support.models import GOLDEN, edit_json, folder_bytes
from support.project import flip_bit

import ckptflow
from ckptflow.records.digests import identify
from ckptflow.sources import memo
from ckptflow.stages import convert, publish

LLAMA = GOLDEN / "llama/hf"
UNVERIFIED = ("convert", LLAMA, "--verify", "none")


@pytest.mark.parametrize("can_exchange", [True, False])
def test_only_an_empty_folder_or_our_own_result_is_replaced(cli, tmp_path, monkeypatch, can_exchange):
    if not can_exchange:
        monkeypatch.setattr(publish, "exchange", lambda *_: False)
    theirs = shutil.copytree(LLAMA, tmp_path / "theirs")
    (tmp_path / "out").mkdir()

    def convert(source, format, output):
        return cli("convert", source, "--to", format, "--verify", "none", "-o", output)

    assert convert(LLAMA, "gguf", "out").exit_code == convert(LLAMA, "hf", "out").exit_code == 0
    assert not (tmp_path / "out/model.gguf").exists()
    assert "did not write" in convert(LLAMA, "hf", "theirs").stderr
    assert "holds the source" in convert("out", "hf", "out").stderr
    assert "working folder" in convert(LLAMA, "hf", ".").stderr
    with publish.staging_beside(tmp_path / "out"):
        assert "another conversion" in convert(LLAMA, "hf", "out").stderr
    assert folder_bytes(theirs) == folder_bytes(LLAMA)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["out", "theirs"]


def test_a_swap_that_was_cut_short_gives_the_previous_result_back(tmp_path):
    for name in ("staged", "staged.previous"):
        (tmp_path / name).mkdir()
        (tmp_path / name / "file").write_text(name)
    publish.discard(tmp_path / "staged", tmp_path / "result")
    assert folder_bytes(tmp_path) == {"result/file": b"staged.previous"}


def test_everything_is_flushed_before_it_is_published(tmp_path, monkeypatch):
    flushed, fsync = set(), os.fsync

    def record(descriptor):
        fsync(descriptor)
        if not (tmp_path / "out").exists():
            flushed.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", record)
    folder = ckptflow.convert(LLAMA, "hf", tmp_path / "out", verify="none").folder
    assert {path.stat().st_ino for path in (folder, *folder.iterdir())} <= flushed


def link_in_place(path):
    path.symlink_to(path.rename(path.parent.with_name("moved")))


EDITS = {
    "tokenizer_config.json": lambda path: edit_json(path, chat_template="mine"),
    "model.safetensors": lambda path: flip_bit(path, -1),
    "manifest.json": lambda path: path.write_text(path.read_text().replace('"notes": [', '"mine": [], "notes": [')),
    "config.json": link_in_place,
}


@pytest.mark.parametrize("name", EDITS)
def test_an_edit_is_kept_though_the_manifest_is_newer(cli, tmp_path, name):
    assert cli(*UNVERIFIED, "--to", "hf", "-o", "out").exit_code == 0
    EDITS[name](tmp_path / "out" / name)
    with tarfile.open("out.tar", "w") as archive:
        for path in sorted((tmp_path / "out").iterdir(), key=lambda path: path.name == "manifest.json"):
            archive.add(path, path.name)
    with tarfile.open("out.tar") as archive:
        archive.extractall("copy", **({"filter": "fully_trusted"} if hasattr(tarfile, "data_filter") else {}))
    before = folder_bytes(tmp_path / "copy")
    assert f"changed since ({name})" in cli(*UNVERIFIED, "--to", "hf", "-o", "copy").stderr
    assert folder_bytes(tmp_path / "copy") == before


def test_an_edit_made_during_the_conversion_is_kept(tmp_path):
    out = ckptflow.convert(LLAMA, "hf", tmp_path / "out", verify="none").folder
    with pytest.raises(ckptflow.InputError, match=r"changed since \(config.json\)"):
        ckptflow.convert(LLAMA, "hf", out, verify="none", progress=lambda *_: edit_json(out / "config.json", mine=1))
    assert json.loads((out / "config.json").read_text())["mine"] == 1
    assert names_in(tmp_path) == ["out"]


def test_a_copy_of_a_result_of_the_first_release_is_replaced_and_stays_private(cli, tmp_path):
    (out := tmp_path / "out").mkdir(mode=0o700)
    (out / "model.gguf").write_bytes(b"weights")
    shutil.copy(Path(__file__).parent / "released/gguf.json", out / "manifest.json")
    edit_json(
        out / "manifest.json", files={"model.gguf": {"size": 7, "xxh3_128": identify(out / "model.gguf").xxh3_128}}
    )
    result = cli(*UNVERIFIED, "--to", "hf", "-o", "out")
    assert "note: this replaced the earlier result in the folder, which was gguf in q8_0" in result.stdout
    assert out.stat().st_mode & 0o777 == 0o700
    assert "replaced" not in cli(*UNVERIFIED, "--to", "hf", "-o", "out").stdout


def replace_by_rename(path):
    """With other bytes, of the same size and date."""
    flip_bit(other := shutil.copy2(path, path.with_name("other")), 2000 if path.stat().st_size > 9000 else -1)
    other.replace(path)


@pytest.mark.parametrize("name", ["pytorch_model-00002-of-00002.bin", "config.json", "tokenizer.model"])
@pytest.mark.parametrize("moment", ["after its header is read", "while it is written"])
def test_a_source_file_that_is_replaced_gives_no_result(tmp_path, monkeypatch, name, moment):
    source, real_load = shutil.copytree(LLAMA, tmp_path / "source"), convert.load

    def load_then_replace(*arguments):
        index = real_load(*arguments)
        replace_by_rename(source / name)
        return index

    def replace_at_the_end(done, total):
        if done == total and moment == "while it is written":
            replace_by_rename(source / name)

    if moment == "after its header is read":
        monkeypatch.setattr(convert, "load", load_then_replace)
    with pytest.raises(ckptflow.InputError, match=f"{name}: changed while it was being read"):
        ckptflow.convert(source, "hf", tmp_path / "out", verify="none", progress=replace_at_the_end)
    assert names_in(tmp_path) == ["source"]


def test_a_file_name_is_answered_with_what_to_write(cli, tmp_path):
    result = cli(*UNVERIFIED, "--to", "gguf", "-o", "my model.gguf")
    assert result.exit_code == 2 and "write `-o 'my model'`, or `-o 'my model.gguf/'`" in result.stderr
    assert not names_in(tmp_path)
    for output in ("my model.gguf/", "my model.gguf"):
        assert cli(*UNVERIFIED, "--to", "gguf", "-o", output).exit_code == 0


def test_several_dtypes_read_the_source_once_and_equal_each_alone(cli, tmp_path, monkeypatch):
    digested = []
    monkeypatch.setattr(memo, "identify", lambda path, *rest: digested.append(path) or identify(path, *rest))
    result = cli(*UNVERIFIED, "--to", "gguf", "--dtype", "F16, q8_0", "--dtype", "half", "-o", "all")
    assert sorted(digested) == sorted(set(digested)) and LLAMA / "config.json" in digested
    assert names_in("all") == ["float16", "q8_0"] and "all/q8_0/" in result.stdout
    assert result.stderr.count("wrote") == 8
    for dtype in ("float16", "q8_0"):
        alone = ckptflow.convert(LLAMA, "gguf", dtype, dtype=dtype, verify="none")
        assert folder_bytes(alone.folder) == folder_bytes(tmp_path / "all" / dtype)
    assert "is a result itself" in cli(*UNVERIFIED, "--to", "gguf", "--dtype", "q8_0,", "-o", "q8_0").stderr


def test_several_dtypes_write_nothing_if_one_folder_is_taken(tmp_path):
    (tmp_path / "float16").mkdir()
    (tmp_path / "float16/notes.txt").write_text("mine")
    with pytest.raises(ckptflow.InputError, match=r"notes\.txt"):
        ckptflow.convert(LLAMA, "hf", tmp_path, dtype=["float32", "float16"], verify="none")
    assert names_in(tmp_path) == ["float16"]


def test_a_setting_that_has_no_effect_is_named(tmp_path):
    result = ckptflow.convert(LLAMA, "hf", tmp_path / "out", name="pirate", verify="none")
    assert result.notes == ["`name` has no effect on hf in native"]

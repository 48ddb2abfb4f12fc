"""Split GGUF files, to and from `llama-gguf-split`."""

import shutil
import subprocess

import pytest
from support.ggml import tensor_digests
from support.programs import require
from support.routes import assert_same_bits, convert, hf_tensors

import ckptflow
from ckptflow.formats.gguf import files


def gguf_split(*arguments):
    subprocess.run([require("llama-gguf-split"), *arguments], check=True, capture_output=True)


@pytest.fixture
def parts(wide, tmp_path):
    """The first has keys and no tensors."""
    (folder := tmp_path / "parts").mkdir()
    gguf_split("--split-max-tensors", "50", "--no-tensor-first-split", wide / "native/model.gguf", folder / "tuned")
    return sorted(folder.iterdir())


def test_llama_cpp_runs_and_joins_our_parts(wide, tmp_path):
    result = convert(wide / "source", "gguf", tmp_path / "out", max_shard_size="2MB")
    written = sorted(result.folder.glob("*.gguf"))
    assert [path.name for path in written] == [f"model-0000{n}-of-00003.gguf" for n in (1, 2, 3)]
    assert [b"tokenizer.ggml.tokens" in path.read_bytes() for path in written] == [True, False, False]
    assert result.usage == f"llama-cli -m {written[0]}"
    gguf_split("--merge", written[0], tmp_path / "joined.gguf")
    assert tensor_digests(tmp_path / "joined.gguf") == tensor_digests(wide / "native/model.gguf")
    for name, model in ("split", written[0]), ("whole", wide / "native/model.gguf"):
        command = [require("llama-results"), "-m", model, "-p", "abcd", "-o", tmp_path / name, "-t", "1", "-c", "64"]
        subprocess.run(command, check=True, capture_output=True)
    assert tensor_digests(tmp_path / "split") == tensor_digests(tmp_path / "whole")
    assert ckptflow.verify(wide / "source", tmp_path / "joined.gguf").passed


def test_without_a_size_only_the_hubs_limit_splits(wide, tmp_path, monkeypatch):
    monkeypatch.setattr(files, "HUB_FILE_BYTES", files.gguf.MAX_HEADER_BYTES + 4_000_000)
    assert len(list(convert(wide / "source", "gguf", tmp_path / "out", verify="none").folder.glob("*.gguf"))) == 2


def test_any_part_or_their_folder_stands_for_the_whole(wide, parts, tmp_path):
    expected = hf_tensors(convert(wide / "native/model.gguf", "hf", tmp_path / "whole", verify="none").folder)
    for n, source in enumerate([parts[0], parts[2], parts[0].parent]):
        assert_same_bits(hf_tensors(convert(source, "hf", tmp_path / str(n), verify="tensors").folder), expected)
    assert ckptflow.verify(wide / "source", parts[0]).passed
    joined = convert(parts[0], "gguf", tmp_path / "joined", verify="none").folder / "model.gguf"
    assert b"split.count" not in joined.read_bytes()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda parts: parts[2].unlink(), "is missing: tuned-00003-of-00003.gguf"),
        (lambda parts: shutil.copy(parts[1], parts[2]), "00003-of-00003.gguf: its name does not fit its split.no of 1"),
        (lambda parts: parts.insert(0, parts[0].rename(parts[0].with_name("first.gguf"))), "first.gguf: its name"),
    ],
)
def test_parts_that_do_not_belong_together_are_named(parts, tmp_path, spoil, cause):
    spoil(parts)
    with pytest.raises(ckptflow.InputError, match=cause):
        convert(parts[0], "hf", tmp_path / "out")

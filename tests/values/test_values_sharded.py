"""Checkpoints that two ranks wrote give the weights that torch and DeepSpeed gather from them."""

import os
import pickle

import pytest
import torch
import transformers
from safetensors.torch import load_file
from support.models import load_hf
from support.training import FIXTURES, copy_of

import ckptflow
from ckptflow.errors import InputError

NAMES = sorted(path.stem for path in (FIXTURES / "sharded").glob("*.safetensors"))
STEP = "global_step1"


def assert_gathered(folder, name):
    expected = load_file(FIXTURES / f"sharded/{name}.safetensors")
    torch.testing.assert_close(load_hf(folder).state_dict(), expected, rtol=0, atol=0, check_dtype=False)


@pytest.mark.parametrize("name", NAMES)
def test_weights_are_those_that_the_trainer_gathers(tmp_path, name):
    ckptflow.convert(FIXTURES / "sharded" / name, "hf", tmp_path)
    assert_gathered(tmp_path, name)


def test_the_config_may_lie_in_the_parent_or_in_a_base(tmp_path):
    source = copy_of("sharded/zero3", tmp_path)
    ckptflow.convert(source / STEP, "hf", tmp_path / "parent", verify="none")
    assert_gathered(tmp_path / "parent", "zero3")
    transformers.AutoConfig.from_pretrained(source).save_pretrained(tmp_path / "base")
    (source / "config.json").unlink()
    ckptflow.convert(source, "hf", tmp_path / "out", base=tmp_path / "base", verify="none")
    assert_gathered(tmp_path / "out", "zero3")


@pytest.mark.parametrize("name", ["fsdp", "zero2", "zero3"])
def test_adams_moments_are_never_read(tmp_path, name, monkeypatch):
    sizes, preadv = [], os.preadv
    monkeypatch.setattr(os, "preadv", lambda *arguments: sizes.append(size := preadv(*arguments)) or size)
    ckptflow.convert(FIXTURES / "sharded" / name, "hf", tmp_path, verify="none")
    weights = sum(tensor.nbytes for tensor in load_file(FIXTURES / f"sharded/{name}.safetensors").values())
    assert weights / 2 < sum(sizes) < 2 * weights  # the moments are twice the weights, and a tied pair is compared


@pytest.mark.parametrize(
    ("name", "file", "message"),
    [
        ("fsdp", "__1_0.distcp", "a rank's file is missing: __1_0.distcp"),
        ("fsdp", ".metadata", ".metadata is missing"),
        (
            "zero2",
            f"{STEP}/bf16_zero_pp_rank_1_mp_rank_00_optim_states.pt",
            "optim_states.pt file of rank 1 is missing",
        ),
        ("zero2", f"{STEP}/mp_rank_00_model_states.pt", "model_states.pt file of rank 0 is missing"),
        ("zero3", f"{STEP}/zero_pp_rank_1_mp_rank_00_model_states.pt", "model_states.pt file of rank 1 is missing"),
    ],
)
def test_a_missing_file_is_named(tmp_path, name, file, message):
    ((source := copy_of(f"sharded/{name}", tmp_path)) / file).unlink()
    with pytest.raises(InputError, match=message):
        ckptflow.inspect(source)


def test_a_short_file_is_named(tmp_path):
    os.truncate((source := copy_of("sharded/torchtitan", tmp_path)) / "__1_0.distcp", 3000)
    with pytest.raises(InputError, match=r"__1_0\.distcp: truncated"):
        ckptflow.inspect(source)


def test_a_missing_chunk_is_named(tmp_path):
    path = (source := copy_of("sharded/torchtitan", tmp_path)) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.state_dict_metadata["layers.0.attention.wo.weight"].chunks.pop()
    path.write_bytes(pickle.dumps(metadata))
    with pytest.raises(InputError, match=r"a chunk of layers\.0\.attention\.wo\.weight is missing"):
        ckptflow.inspect(source)


def test_no_pickle_runs_code(tmp_path):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    path = (source := copy_of("sharded/fsdp", tmp_path)) / ".metadata"
    metadata = pickle.loads(path.read_bytes())
    metadata.storage_meta = MakesAFolder()
    path.write_bytes(pickle.dumps(metadata))
    ckptflow.convert(source, "hf", tmp_path / "out")
    assert not (tmp_path / "made").exists()

"""Verification reads adapters, shards and quantised weights for itself, so it catches a fault in our reading."""

import pytest
from msgspec.structs import replace
from support.training import FIXTURES, save_adapter, save_base

import ckptflow
from ckptflow.errors import VerificationError
from ckptflow.values.adapters import experts, litgpt, peft
from ckptflow.values.adapters.base_model import BaseModel
from ckptflow.values.adapters.peft_config import PeftConfig
from ckptflow.values.quantised import gptq
from ckptflow.values.sharded import dcp, torchtitan, zero


def assert_caught(source, tmp_path, **options):
    with pytest.raises(VerificationError):
        ckptflow.convert(source, "hf", tmp_path / "out", dtype="float32", **options)
    assert not (tmp_path / "out").exists()


def adapter(tmp_path, base=None, **settings):
    save_adapter(save_base(tmp_path / "base", **base or {}), tmp_path / "adapter", **settings)
    return tmp_path / "adapter"


def test_alpha_over_r_for_alpha_over_its_root(tmp_path, monkeypatch):
    monkeypatch.setattr(PeftConfig, "scale", lambda config, module: config.lora_alpha / config.r)
    assert_caught(adapter(tmp_path, use_rslora=True), tmp_path)


def test_a_layers_adapter_skipped(tmp_path, monkeypatch):
    update = BaseModel.update
    monkeypatch.setattr(BaseModel, "update", lambda base, name, new: ".1." in name or update(base, name, new))
    assert_caught(adapter(tmp_path), tmp_path)


def test_a_tie_kept_as_pefts_own_merge_keeps_it(tmp_path, monkeypatch):
    monkeypatch.setattr(peft, "follow_tie", lambda *_: None)
    assert_caught(adapter(tmp_path, {"tie_word_embeddings": True}, target_modules=["embed_tokens"]), tmp_path)


def test_square_experts_updated_the_wrong_way_round(tmp_path, monkeypatch):
    monkeypatch.setattr(experts, "_is_transposed", lambda *_: False)
    settings = {"target_modules": [], "target_parameters": ["experts.down_proj"]}
    assert_caught(adapter(tmp_path, {"model_type": "gpt_oss"}, **settings), tmp_path)


def test_litgpts_value_adapter_added_to_the_keys(tmp_path, monkeypatch):
    runs = litgpt._runs

    def on_keys(name, rows, settings, heads):
        return runs(name, rows, replace(settings, lora_key=True, lora_value=False), heads)

    monkeypatch.setattr(litgpt, "_runs", on_keys)
    assert_caught(FIXTURES / "litgpt/lora", tmp_path, base=FIXTURES / "litgpt/base")


@pytest.mark.parametrize("name", ["zero2", "zero3"])
def test_zero_ranks_out_of_order(tmp_path, monkeypatch, name):
    in_order = zero._in_order
    monkeypatch.setattr(zero, "_in_order", lambda *arguments: in_order(*arguments)[::-1])
    assert_caught(FIXTURES / "sharded" / name, tmp_path)


def test_dcp_ranks_out_of_order(tmp_path, monkeypatch):
    joined = dcp._joined

    def swapped(path, name, tensor):
        corners, chunks = zip(*tensor.chunks, strict=True)
        chunks = chunks[::-1] if "o_proj" in name else chunks
        return joined(path, name, tensor._replace(chunks=list(zip(corners, chunks, strict=True))))

    monkeypatch.setattr(dcp, "_joined", swapped)
    assert_caught(FIXTURES / "sharded/fsdp", tmp_path)


def test_torchtitans_q_and_k_left_in_metas_order(tmp_path, monkeypatch):
    monkeypatch.setitem(torchtitan._IS_PAIRED, "llama", False)
    assert_caught(FIXTURES / "sharded/torchtitan", tmp_path)


def test_gptqs_zero_off_by_one(tmp_path, monkeypatch):
    monkeypatch.setitem(gptq._ZERO_OFFSETS, "gptq", 0)
    assert_caught(FIXTURES / "quantised/gptq", tmp_path)


def test_awqs_nibbles_in_plain_order(tmp_path, monkeypatch):
    monkeypatch.setattr(gptq, "_AWQ_ORDER", ())
    assert_caught(FIXTURES / "quantised/awq", tmp_path)

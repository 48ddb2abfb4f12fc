"""Quantised GGUF files, judged by llama.cpp's programs."""

import shutil
import subprocess

import gguf
import numpy as np
import pytest
import torch
from support.ggml import llama_quantize, tensor_digests, write_imatrix
from support.models import hf_logits, save_tiny
from support.programs import require
from support.routes import convert, hf_tensors

import ckptflow
from ckptflow.containers.dtypes import GGUF_RECIPES, IMATRIX_RECIPES
from ckptflow.engine import assembly, rounding
from ckptflow.system import machine

CASES = [(dtype, False) for dtype in GGUF_RECIPES] + [(dtype, True) for dtype in IMATRIX_RECIPES]


def quantised(wide, output, dtype, weighted=False, **options):
    imatrix = wide / "imatrix.gguf" if weighted else None
    return convert(wide / "source", "gguf", output, dtype=dtype, imatrix=imatrix, **{"verify": "none"} | options)


@pytest.mark.parametrize(("dtype", "weighted"), CASES)
def test_every_tensor_equals_llama_quantizes_and_is_verified(wide, tmp_path, dtype, weighted):
    result = quantised(wide, tmp_path / "out", dtype, weighted, verify="tensors")
    imatrix = wide / "imatrix.gguf" if weighted else None
    expected = llama_quantize(wide / "native/model.gguf", tmp_path / "expected.gguf", dtype, imatrix)
    found = result.folder / "model.gguf"
    assert tensor_digests(found) == tensor_digests(expected)
    file_types = [gguf.GGUFReader(path).fields["general.file_type"].contents() for path in (found, expected)]
    assert file_types[0] == file_types[1]
    assert any("does not list blk.1.ffn_up.weight," in note for note in result.manifest.notes) == weighted


@pytest.mark.parametrize(("dtype", "weighted"), [("q4_k_m", True), ("iq4_xs", False)])
def test_threads_and_chunks_change_no_byte(wide, tmp_path, monkeypatch, dtype, weighted):
    plain = quantised(wide, tmp_path / "plain", dtype, weighted).folder / "model.gguf"
    monkeypatch.setattr(machine, "usable_threads", lambda granted: granted)
    monkeypatch.setattr(assembly, "CHUNK_VALUES", 1 << 16)
    monkeypatch.setattr(rounding, "SLICE_VALUES", 48 * 256)
    options = {"dtype": dtype, "imatrix": wide / "imatrix.gguf" if weighted else None, "verify": "none"}
    ckptflow.convert(wide / "source", "gguf", tmp_path / "many", threads=40, **options)
    assert (tmp_path / "many/model.gguf").read_bytes() == plain.read_bytes()


@pytest.mark.parametrize("dtype", GGUF_RECIPES)
def test_llama_cpp_runs_each_as_transformers_runs_it_when_it_is_read_back(wide, tmp_path, dtype):
    model = quantised(wide, tmp_path / "out", dtype).folder / "model.gguf"
    command = [
        require("llama-results"),
        "-m",
        model,
        "-p",
        "abcd",
        "-o",
        tmp_path / "answer.gguf",
        "-t",
        "1",
        "-c",
        "64",
    ]
    subprocess.run(command, check=True, capture_output=True)
    answer = {tensor.name: torch.tensor(tensor.data) for tensor in gguf.GGUFReader(tmp_path / "answer.gguf").tensors}
    expected = hf_logits(convert(model, "hf", tmp_path / "back", verify="none").folder, answer["tokens"].long())
    # llama.cpp rounds each activation to 8 bits.
    assert (answer["logits"].reshape(expected.shape) - expected).norm() < 0.1 * expected.norm()


@pytest.mark.parametrize(("dtype", "weighted"), [("q4_k_m", False), ("q4_k_m", True), ("q2_k", False)])
def test_another_tools_file_is_verified_and_read_back(wide, tmp_path, dtype, weighted):
    imatrix = wide / "imatrix.gguf" if weighted else None
    file = llama_quantize(wide / "native/model.gguf", tmp_path / "theirs.gguf", dtype, imatrix)
    record = ckptflow.verify(wide / "source", file)
    assert record.passed, record.verdict
    assert ("only to a bound" in str(record)) == (dtype == "q2_k")
    up = next(tensor for tensor in gguf.GGUFReader(file).tensors if tensor.name == "blk.3.ffn_up.weight")
    back = hf_tensors(convert(file, "hf", tmp_path / "back").folder)["model.layers.3.mlp.up_proj.weight"]
    assert np.array_equal(back, gguf.dequantize(up.data, up.tensor_type))


@pytest.mark.parametrize(("byte", "what"), [(100, "a value"), (5, "a group's scale"), (1, "the block's scale")])
def test_one_flipped_bit_fails(wide, tmp_path, byte, what):
    file = shutil.copy(quantised(wide, tmp_path / "out", "q4_k_m").folder / "model.gguf", tmp_path / "flipped.gguf")
    up = next(tensor for tensor in gguf.GGUFReader(file, "r+").tensors if tensor.name == "blk.3.ffn_up.weight")
    up.data[7, byte] ^= 4
    record = ckptflow.verify(wide / "source", file)
    assert not record.passed and "blk.3.ffn_up.weight" in record.verdict, what


def test_a_float32_source_that_went_through_float16_passes_and_the_route_is_named(tmp_path):
    source = save_tiny(tmp_path / "source")
    half = convert(source, "gguf", tmp_path / "half", dtype="float16", verify="none").folder / "model.gguf"
    record = ckptflow.verify(source, llama_quantize(half, tmp_path / "q8_0.gguf", "q8_0"))
    assert record.passed and "float16" in str(record), record.verdict


@pytest.fixture(scope="module")
def experts(tmp_path_factory):
    """A folder like `wide`, for 8 experts in 3 layers."""
    root = tmp_path_factory.mktemp("experts")
    sizes = {"hidden_size": 256, "intermediate_size": 96, "num_attention_heads": 8, "head_dim": 32}
    save_tiny(root / "source", "granitemoe", num_hidden_layers=3, num_local_experts=8, **sizes)
    native = convert(root / "source", "gguf", root / "native", verify="none").folder / "model.gguf"
    write_imatrix(root / "imatrix.gguf", native)
    return root


@pytest.mark.parametrize(("dtype", "weighted"), [("q4_k_m", False), ("q4_k_m", True), ("q3_k_m", True), ("q4_0", True)])
def test_each_expert_has_its_own_importance(experts, tmp_path, dtype, weighted):
    found = quantised(experts, tmp_path / "out", dtype, weighted, verify="tensors").folder / "model.gguf"
    imatrix = experts / "imatrix.gguf" if weighted else None
    expected = llama_quantize(experts / "native/model.gguf", tmp_path / "expected.gguf", dtype, imatrix)
    assert tensor_digests(found) == tensor_digests(expected)


def test_mxfp4_stays_mxfp4_unless_floats_are_asked_for(experts, tmp_path):
    source = llama_quantize(experts / "native/model.gguf", tmp_path / "source.gguf", "mxfp4_moe")
    name = "blk.1.ffn_down_exps.weight"
    for dtype, kind in ("native", "MXFP4"), ("q4_k_m", "MXFP4"), ("bfloat16", "BF16"):
        result = convert(source, "gguf", tmp_path / dtype, dtype=dtype, verify="tensors").folder / "model.gguf"
        before, after = (next(t for t in gguf.GGUFReader(p).tensors if t.name == name) for p in (source, result))
        assert after.tensor_type.name == kind
        assert np.array_equal(*(gguf.dequantize(tensor.data, tensor.tensor_type) for tensor in (before, after)))


def test_another_quantisation_is_said_to_round_twice_and_the_same_one_is_copied(wide, tmp_path):
    first = quantised(wide, tmp_path / "first", "q4_k_m", weighted=True).folder / "model.gguf"
    same, other = (convert(first, "gguf", tmp_path / to, dtype=to, verify="tensors") for to in ("q4_k_m", "q4_0"))
    assert tensor_digests(same.folder / "model.gguf") == tensor_digests(first)
    assert [any("rounds twice" in note for note in result.manifest.notes) for result in (same, other)] == [False, True]


@pytest.mark.parametrize(("model_type", "head"), [("llama", "output.weight"), ("gpt2", "token_embd.weight")])
def test_q4_0_keeps_a_narrow_head_in_8_bits_and_odd_rows_in_float16(tmp_path, model_type, head):
    sizes = {"intermediate_size" if model_type == "llama" else "n_inner": 150}
    result = convert(save_tiny(tmp_path / "source", model_type, **sizes), "gguf", tmp_path / "out", dtype="q4_0")
    types = {name: kind for name, (kind, _) in tensor_digests(result.folder / "model.gguf").items()}
    assert (types[head], types["blk.0.ffn_up.weight"], types["blk.0.ffn_down.weight"]) == ("Q8_0", "Q4_0", "F16")
    assert any("2 tensors are float16" in note for note in result.manifest.notes)
